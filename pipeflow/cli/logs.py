"""A server's log: every line has its call's id, and no text can pass for a line of its own."""

import logging

from pipeflow.server.calls import call_id


class CallFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        id = getattr(record, "call_id", None) or call_id.get()
        call = f"[call {id or '-'}] "
        head = f"{self.formatTime(record)} {record.levelname} {record.process} {record.name} {call}"
        details = [self.formatException(record.exc_info)] if record.exc_info else []
        details += filter(None, [record.stack_info])
        lines = [record.getMessage().removeprefix(call)]  # pipeflow's own logger adds it too
        # An exception may quote a caller, so each line of a traceback is marked as one.
        lines += [f"| {line}" for detail in details for line in detail.split("\n")]
        return "\n".join(_escaped(head + line) for line in lines)


def _escaped(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def log_with_call_ids(level: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(CallFormatter())
    logging.basicConfig(level=level.upper(), handlers=[handler])
    logging.captureWarnings(True)
    for name in "httpx", "aioice":  # else, every request's URL and every WebRTC caller's address
        logging.getLogger(name).setLevel(logging.WARNING)
