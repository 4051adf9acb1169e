"""A local server that streams LLM responses in three dialects. It prints its port.

A request says what it wants: "Say 40 words, 10 ms apart, about 5 bookings". It is refused unless it
holds the numbers of that many bookings, which shows that the whole context was sent.
"""

import json
import re
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import cycle, islice
from typing import Any

REPLY = "Dr. Vale can see you at 9 a.m. on Monday. It costs $42.50, and takes about an hour. "


def openai_events(words: list[str]) -> list[Any]:
    def chunk(delta: dict[str, Any], reason: str | None = None) -> dict[str, Any]:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}
        head = {"id": "chatcmpl-" + "a" * 29, "object": "chat.completion.chunk", "created": 1}
        return {**head, "model": "m", "system_fingerprint": "fp_0123456789", "choices": [choice]}

    usage = {"prompt_tokens": 9, "completion_tokens": len(words), "total_tokens": len(words) + 9}
    return [
        chunk({"role": "assistant", "content": ""}),
        *(chunk({"content": word}) for word in words),
        chunk({}, "stop"),
        {**chunk({}), "choices": [], "usage": usage},
        "[DONE]",
    ]


def anthropic_events(words: list[str]) -> list[Any]:
    usage = {"input_tokens": 9, "output_tokens": len(words)}
    message = {"id": "msg_1", "type": "message", "role": "assistant", "content": [], "model": "m"}
    deltas = ({"type": "text_delta", "text": word} for word in words)
    return [
        {"type": "message_start", "message": {**message, "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        *({"type": "content_block_delta", "index": 0, "delta": delta} for delta in deltas),
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]


def gemini_events(words: list[str]) -> list[Any]:
    def chunk(count: int, word: str) -> dict[str, Any]:
        candidate = {"content": {"parts": [{"text": word}], "role": "model"}, "index": 0}
        usage = {"promptTokenCount": 9, "candidatesTokenCount": count, "totalTokenCount": count + 9}
        ending = {"finishReason": "STOP"} if count == len(words) else {}
        tail = {"modelVersion": "m", "responseId": "a" * 22}
        return {"candidates": [candidate | ending], "usageMetadata": usage, **tail}

    return [chunk(*each) for each in enumerate(words, 1)]


DIALECTS = {"/chat/": openai_events, "/messages": anthropic_events, ":stream": gemini_events}


class Provider(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_HEAD(self) -> None:
        self.send_response(204)
        self.end_headers()

    def do_POST(self) -> None:
        request = self.rfile.read(int(self.headers["content-length"])).decode()
        [wish] = re.findall(r"Say (\d+) words, (\d+) ms apart, about (\d+) bookings", request)
        count, gap, bookings = map(int, wish)
        if len(set(re.findall(r"B-\d+", request))) != bookings:
            return self.send_error(400, "part of the context is missing")
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        events = next(each for mark, each in DIALECTS.items() if mark in self.path)
        chunks = list(map(as_chunk, events([f" {w}" for w in islice(cycle(REPLY.split()), count)])))
        chunks[-1] += b"0\r\n\r\n"
        for chunk in chunks if gap else [b"".join(chunks)]:
            time.sleep(gap / 1000)
            self.wfile.write(chunk)

    def log_message(self, *_: object) -> None:
        pass


def as_chunk(event: Any) -> bytes:
    name = f"event: {event['type']}\n" if "type" in event else ""
    data = f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n"
    return f"{len(data):x}\r\n{data}\r\n".encode()


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer(("127.0.0.1", 0), Provider)
    print(server.server_port, flush=True)
    server.serve_forever()
