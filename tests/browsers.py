"""A browser's side of a call, on a line that needs no socket."""

import json
from contextlib import asynccontextmanager
from io import BytesIO

import trio
from lines import FakeLine
from PIL import Image

from pipeflow.server import Limits
from pipeflow.server.calls import Calls
from pipeflow.transports.base import CallInfo
from pipeflow.transports.browser import PageTransport, codec


def picture_file(format="PNG", size=(40, 30), **options):
    Image.new("RGB", size, "teal").save(file := BytesIO(), format, **options)
    return file.getvalue()


def frame_of(type, data=None, *, label="rtvi-ai", id="1"):
    return codec.encode(json.dumps({"label": label, "type": type, "id": id, "data": data}))


class Browser:
    """Plays audio `latency` seconds after it comes, and echoes each mark that it reaches."""

    def __init__(self, nursery, latency):
        self.line, self.messages, self.audio = FakeLine(self._receive), [], []
        self._nursery, self._latency, self._plays_until = nursery, latency, 0

    def send(self, type, data=None, **options):
        self.line.on_message(frame_of(type, data, **options))

    def type(self, text):
        self.send("send-text", {"content": text})

    def got(self, type):
        return [each["data"] for each in self.messages if each["type"] == type]

    def _receive(self, frame):
        content, now = codec.decode(frame), trio.current_time()
        self._plays_until = max(self._plays_until, now + self._latency)
        if isinstance(content, codec.Audio):
            self.audio.append((now, content))
            self._plays_until += len(content.pcm) / 2 / content.sample_rate
            return
        self.messages.append(message := json.loads(content))
        if message["type"] == "clear":
            self._plays_until = 0
        elif message["type"] == "mark":
            self._nursery.start_soon(self._echo, message["data"], self._plays_until)

    async def _echo(self, number, at):
        await trio.sleep_until(at)
        self.send("mark", number, label="pipeflow")


@asynccontextmanager
async def browsing(agent, dialect=PageTransport, *, latency=0.0):
    """Yields a `Browser` that has said it is ready. Leaving hangs up."""

    def answer(line, id):
        return dialect(line, CallInfo(id, "browser"), None, apology="So sorry.")

    async with trio.open_nursery() as nursery:
        browser = Browser(nursery, latency)
        nursery.start_soon(Calls(agent, Limits()).host, browser.line, answer)
        await trio.sleep(0.001)
        browser.send("client-ready")
        await trio.sleep(0.001)
        yield browser
        browser.line.close("hang_up")
