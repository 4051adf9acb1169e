"""Stands in for Deepgram and Cartesia, in their own messages: `python providers.py PORT`.

The listener sends a guess for every second of audio, and a transcript when asked to finalize. The
voice sends each word's audio and timing as messages of their own, five times as fast as speech.
"""

import asyncio
import json
import sys
from base64 import b64encode
from collections import Counter
from contextlib import suppress
from functools import cache
from urllib.parse import parse_qs, urlsplit

import numpy as np
import uvloop
from scripted import QUESTION, WORD_SECONDS, tone
from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed

LOUD = 1000
TIMES_REAL_TIME = 5


def results(text: str, start: float, end: float, *, final: bool) -> str:
    words = [{"word": each, "start": start, "end": end, "confidence": 1} for each in text.split()]
    model = {"name": "general", "version": "1", "arch": "nova-3"}
    message = {
        "type": "Results",
        "channel_index": [0, 1],
        "start": start,
        "duration": end - start,
        "is_final": final,
        "from_finalize": final,
        "speech_final": False,
        "channel": {"alternatives": [{"transcript": text, "confidence": 1, "words": words}]},
        "metadata": {"request_id": "request", "model_uuid": "model", "model_info": model},
    }
    return json.dumps(message)


async def listen(socket: ServerConnection) -> None:
    sample_rate = int(parse_qs(urlsplit(socket.request.path).query)["sample_rate"][0])
    text, start, seconds = "", 0.0, 0.0
    async for message in socket:
        if isinstance(message, bytes):
            samples, before = np.frombuffer(message, "<i2"), seconds
            seconds += len(samples) / sample_rate
            if samples.max() > LOUD:
                text = QUESTION
            if int(seconds) > int(before):
                await socket.send(results(text, start, seconds, final=False))
        elif json.loads(message)["type"] == "Finalize":
            await socket.send(results(text, start, seconds, final=True))
            text, start = "", seconds


@cache
def word_audio(sample_rate: int) -> str:
    return b64encode(tone(WORD_SECONDS, sample_rate)).decode()


async def speak(socket: ServerConnection) -> None:
    words_said: Counter[str] = Counter()

    async def send(kind: str, **fields: object) -> None:
        common = {"type": kind, "context_id": id, "status_code": 206, "done": kind == "done"}
        await socket.send(json.dumps(common | fields))

    async for message in socket:
        request = json.loads(message)
        id = request["context_id"]
        for word in request.get("transcript", "").split():
            start = words_said[id] * WORD_SECONDS
            words_said[id] += 1
            timing = {"words": [word], "start": [start], "end": [start + WORD_SECONDS]}
            await send("chunk", data=word_audio(request["output_format"]["sample_rate"]))
            await send("timestamps", word_timestamps=timing)
            await asyncio.sleep(WORD_SECONDS / TIMES_REAL_TIME)
        if request.get("continue") is False:
            await send("done")


async def answer(socket: ServerConnection) -> None:
    with suppress(ConnectionClosed):
        await (listen if "/listen" in socket.request.path else speak)(socket)


async def main(port: int) -> None:
    async with serve(answer, "127.0.0.1", port, compression=None, backlog=1024) as server:
        await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1])))
