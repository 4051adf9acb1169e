"""`pipeflow serve` as a real process, and phone calls to it."""

import json
import os
import re
import subprocess
import sys
import tempfile
from base64 import b64encode
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import httpx
import trio
from lines import until
from prometheus_client.parser import text_string_to_metric_families
from websockets.trio.client import connect

COMMAND = [sys.executable, "-P", "-m", "pipeflow"]
AGENTS = Path(__file__).parent / "cli"
SILENCE = b64encode(b"\xff" * 160).decode()


class Command:
    def __init__(self, process, folder):
        self.process, self._folder = process, folder

    @property
    def output(self):
        return Path(self._folder, "output").read_text()

    @property
    def log(self):
        return Path(self._folder, "log").read_text()

    @property
    def url(self):
        return re.search(r"Listening at (\S+)", self.log)[1]

    async def ready(self):
        await until(lambda: "Open " in self.output or self.process.poll() is not None, 300)
        assert self.process.poll() is None, self.log

    async def status(self):
        await until(lambda: self.process.poll() is not None, 60)
        return self.process.returncode


@contextmanager
def started(*arguments, cwd=AGENTS, environment=(), **options):
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, "output").open("w") as output, Path(folder, "log").open("w") as log:
            process = subprocess.Popen(
                [*COMMAND, "serve", "--port=0", *arguments],
                cwd=cwd,
                env=os.environ | {"TMPDIR": folder} | dict(environment),
                stdout=output,
                stderr=log,
                **options,
            )
        with process:
            try:
                yield Command(process, folder)
            finally:
                process.kill()
                print(Path(folder, "log").read_text())


@asynccontextmanager
async def running(*arguments, **options):
    with started(*arguments, **options) as command:
        await command.ready()
        yield command


async def get(url, **headers):
    async with httpx.AsyncClient(verify=False, trust_env=False, timeout=30) as client:
        return await client.get(url, headers=headers)


async def metrics(url):
    """Each sample by its name without the prefix, then any label's value."""
    families = text_string_to_metric_families((await get(f"{url}/metrics")).text)
    return {
        " ".join([sample.name.removeprefix("pipeflow_"), *sample.labels.values()]): sample.value
        for family in families
        for sample in family.samples
    }


async def until_metric(url, name, value):
    with trio.fail_after(20):
        while (await metrics(url))[name] != value:
            await trio.sleep(0.02)


class Phone:
    def __init__(self, socket):
        self.socket = socket

    async def send(self, event, **body):
        await self.socket.send(json.dumps({"event": event, "streamSid": "MZ1", event: body}))

    async def next(self, event):
        with trio.fail_after(120):
            while (message := json.loads(await self.socket.recv()))["event"] != event:
                if message["event"] == "mark":
                    await self.send("mark", **message["mark"])
        return message

    async def press(self, digit):
        """To the agent in cli/keypad.py. Returns its prompt, once its reply has begun."""
        await self.send("dtmf", digit=digit)
        prompt = (await self.next("prompt"))["text"]
        await self.next("media")
        return prompt

    async def hang_up(self):
        await self.send("stop")
        await self.socket.wait_closed()


@asynccontextmanager
async def phoning(url, **options):
    address = url.replace("http", "ws", 1) + "/twilio"
    async with connect(address, proxy=None, open_timeout=30, **options) as socket:
        phone = Phone(socket)
        format = {"encoding": "audio/x-mulaw", "sampleRate": 8000, "channels": 1}
        ids = {"streamSid": "MZ1", "callSid": "CA1", "accountSid": "AC1"}
        await phone.send("start", **ids, customParameters={}, mediaFormat=format)
        yield phone


@asynccontextmanager
async def calling(url, **options):
    """A call to the agent in cli/keypad.py, with the `pid` of the process that answered."""
    async with phoning(url, **options) as phone:
        phone.pid = (await phone.next("answered"))["pid"]
        yield phone


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True).stdout
    return state.strip()[:1] not in (b"", b"Z")
