"""A local server for OpenAI's Realtime protocol. It prints its port.

It answers a second of the caller's audio with a second of its own, and ends the caller's turn
itself unless the client has turned that off. The transcript says how many seconds it received.
"""

import base64
import json
from contextlib import suppress
from itertools import count
from typing import Any

from websockets.exceptions import ConnectionClosed
from websockets.sync.server import ServerConnection, serve

BYTES_PER_SECOND = 48_000
FIFTH_OF_A_SECOND = base64.b64encode(bytes(range(240)) * 40).decode()
TOKENS = {"text_tokens": 9, "audio_tokens": 9, "cached_tokens": 0}
USAGE = {"total_tokens": 36, "input_tokens": 18, "output_tokens": 18}
USAGE |= {"input_token_details": TOKENS, "output_token_details": TOKENS}


def converse(connection: ServerConnection) -> None:
    def send(kind: str, **fields: Any) -> None:
        connection.send(json.dumps({"type": kind, "event_id": f"event_{next(ids)}", **fields}))

    def commit() -> None:
        item, words = f"item_{next(ids)}", f"Heard {heard / BYTES_PER_SECOND:.0f}."
        send("input_audio_buffer.committed", item_id=item)
        place = {"item_id": item, "content_index": 0}
        send("conversation.item.input_audio_transcription.completed", transcript=words, **place)

    def respond() -> None:
        id = f"resp_{next(ids)}"
        response = {"id": id, "object": "realtime.response", "status_details": None, "output": []}
        item = {"id": f"item_{next(ids)}", "type": "message", "role": "assistant", "content": []}
        send("response.created", response={**response, "status": "in_progress"})
        send("response.output_item.added", response_id=id, output_index=0, item=item)
        place = {"response_id": id, "item_id": item["id"], "output_index": 0, "content_index": 0}
        for word in ["We", " open", " at", " nine", "."] if heard else []:
            send("response.output_audio_transcript.delta", delta=word, **place)
            send("response.output_audio.delta", delta=FIFTH_OF_A_SECOND, **place)
        done = {"status": "completed", "output": [item], "usage": USAGE}
        send("response.done", response=response | done)

    ids, heard, ends_turns = count(), 0, True
    with suppress(ConnectionClosed):
        send("session.created", session={"type": "realtime"})
        for event in map(json.loads, connection):
            match event["type"]:
                case "session.update":
                    listening = event["session"].get("audio", {}).get("input", {})
                    ends_turns &= listening.get("turn_detection", True) is not None
                    send("session.updated", session={"type": "realtime"})
                case "input_audio_buffer.append":
                    heard += len(base64.b64decode(event["audio"]))
                    if ends_turns and heard == BYTES_PER_SECOND:
                        commit()
                        respond()
                case "input_audio_buffer.commit":
                    commit()
                case "response.create":
                    respond()


if __name__ == "__main__":
    with serve(converse, "127.0.0.1", 0, compression=None) as server:
        print(server.socket.getsockname()[1], flush=True)
        server.serve_forever()
