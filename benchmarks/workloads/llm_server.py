"""A local server that streams LLM responses in two dialects. It prints its port."""

import json
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle, islice
from typing import Any

# Tokens in a response, and the seconds between them. Paced ones each arrive in a read of their own.
RESPONSES = {"40, paced": (40, 0.01), "200, paced": (200, 0.01), "4,000, at once": (4000, 0.0)}
REPLY = "Dr. Vale can see you at 9 a.m. on Monday. It costs $42.50, and takes about an hour. "


def words(count: int) -> list[str]:
    return [" " + word for word in islice(cycle(REPLY.split()), count)]


def openai_events(count: int) -> list[Any]:
    def chunk(delta: dict[str, Any], reason: str | None = None) -> dict[str, Any]:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}
        head = {"id": "chatcmpl-" + "a" * 29, "object": "chat.completion.chunk", "created": 1}
        return {**head, "model": "m", "system_fingerprint": "fp_0123456789", "choices": [choice]}

    usage = {"prompt_tokens": 9, "completion_tokens": count, "total_tokens": count + 9}
    return [
        chunk({"role": "assistant", "content": ""}),
        *(chunk({"content": word}) for word in words(count)),
        chunk({}, "stop"),
        {**chunk({}), "choices": [], "usage": usage},
        "[DONE]",
    ]


def anthropic_events(count: int) -> list[Any]:
    usage = {"input_tokens": 9, "output_tokens": count}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "content": [], "model": "m"}
    deltas = ({"type": "text_delta", "text": word} for word in words(count))
    return [
        {"type": "message_start", "message": {**message, "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]


class Provider(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        request = self.rfile.read(int(self.headers["content-length"])).decode()
        count, gap = next(each for name, each in RESPONSES.items() if f'"{name}"' in request)
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        for event in (anthropic_events if "/messages" in self.path else openai_events)(count):
            name = f"event: {event['type']}\n" if "type" in event else ""
            data = f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n"
            self.wfile.write(f"{len(data):x}\r\n{data}\r\n".encode())
            if gap:
                time.sleep(gap)
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_: object) -> None:
        pass


if __name__ == "__main__":
    server = ThreadingHTTPServer(("127.0.0.1", 0), Provider)
    print(server.server_port, flush=True)
    server.serve_forever()
