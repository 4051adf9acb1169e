import errno
import json
import subprocess
import sys
import threading
import tracemalloc
from dataclasses import dataclass

import pytest
import trio
from booking import HEARD, VERSION_1, record_booking, recorded
from stages import Note, Probe, audio, make_agent
from wire import KEY, http_server, refuse

from pipeflow import (
    FrameProcessor,
    InputTransportMessageFrame,
    LLMContext,
    LLMContextFrame,
    LLMSetToolsFrame,
    LLMUpdateSettingsFrame,
    OutputTransportMessageFrame,
    TextFrame,
    TTSAudioRawFrame,
    open_pipeline,
)
from pipeflow.observers import disk
from pipeflow.observers.frames import FrameRecorder, recorder
from pipeflow.observers.frames.lines import Pushed
from pipeflow.observers.frames.reading import read_recording
from pipeflow.services.openai import OpenAILLMService
from pipeflow.testing import ScriptedLLM, ToolCall, simulate_call
from pipeflow.testing.clock import on_virtual_clock


@pytest.fixture
def path(tmp_path):
    return tmp_path / "call.jsonl"


def frames_in(path):
    return [each for each in read_recording(path).events if isinstance(each, Pushed)][1:-1]


async def record(path, frames, stages=None):
    errors = []
    async with open_pipeline(stages or [Probe(), Probe()], observers=[FrameRecorder(path)]) as run:
        run.add_event_handler("on_error", errors.append)
        await run.queue_frames(frames)
    return [each.error for each in errors]


async def test_the_file_is_private_and_begins_with_its_version(path):
    assert (await record_booking(path)).heard == HEARD
    assert path.stat().st_mode & 0o777 == 0o600
    header, *lines = map(json.loads, path.read_bytes().splitlines())
    assert (header["format"], header["version"]) == ("pipeflow-frames", 1)
    assert [each["t"] for each in lines] == sorted(each["t"] for each in lines)


async def test_a_frame_is_recorded_once_and_again_when_it_is_changed(path):
    async def shout(stage, frame):
        await stage.push_frame(TextFrame(frame.text.upper()))

    await record(path, [TextFrame("hi")], [Probe(), Probe({TextFrame: shout}, forwards=False)])
    assert [(each.stage, each.fields) for each in frames_in(path)] == [
        (None, {"text": "hi"}),
        (1, {"text": "HI"}),
    ]


async def test_audio_is_recorded_by_its_length(path):
    await record(path, [TTSAudioRawFrame(b"ab" * 4000, 8000), *(audio() for _ in range(101))])
    assert [each.fields["audio"] for each in frames_in(path)] == pytest.approx([0.5, 1, 1])
    assert path.stat().st_size < 1000


async def test_odd_frames_and_values_do_not_break_it(path):
    @dataclass
    class Bare(TextFrame):
        pass

    loop = []
    loop.append(loop)
    values = [loop, {(1, 2): 3, "n": float("nan"), "o": object()}, "\ud800\u2028\n日本"]
    frames = [Note(object()), Bare(), *map(InputTransportMessageFrame, values)]
    assert await record(path, frames) == []
    note, bare, *messages = frames_in(path)
    assert (note.subclass, bare.subclass, bare.fields) == ("Note", "Bare", {"text": None})
    kept = [each.fields["message"] for each in messages]
    assert kept == ["<list>", {"n": "NaN", "o": "<object>"}, values[2]]


async def test_no_api_key_is_written(path):
    frames = [
        Note({"api_key": KEY}),
        LLMUpdateSettingsFrame({"api_key": KEY}),
        LLMSetToolsFrame([{"type": "mcp", "authorization": KEY}]),
        OutputTransportMessageFrame({"token": KEY}),
        LLMContextFrame(LLMContext([{"role": "user", "content": "Hi."}], state={"key": KEY})),
    ]
    async with http_server(refuse(400, f"what is {KEY}?")) as server:
        llm = OpenAILLMService(model="any", api_key=KEY, base_url=server.url)
        await record(path, frames, [llm])
    await record(other := path.with_stem("other"), frames, [ScriptedLLM([KeyError(KEY)])])
    written = path.read_text() + other.read_text()
    assert "what is [hidden]?" in written and "raised KeyError" in written
    assert KEY not in written


async def test_no_secret_digit_is_written(path):
    pins = []

    async def agent(transport):
        async def check_pin():
            with transport.secret_keys() as keys:
                pins.extend([await keys.read(), await keys.read()])
            return True

        llm = ScriptedLLM([ToolCall("check_pin"), "Thanks."])
        await make_agent(llm, tools=[check_pin])(transport)

    async def script(caller):
        await caller.say("My balance.")
        await caller.wait(1)
        await caller.press("7391#")
        await caller.type("86420531")
        await caller.listen()

    await simulate_call(recorded(agent, path), script)
    assert pins == ["7391", "86420531"]
    strings = json.dumps(
        [json.loads(each, parse_float=bool) for each in path.read_bytes().splitlines()][1:]
    )
    assert not any(each in strings for each in [*pins, "DTMF", "digit"])


async def test_an_existing_file_is_left_alone(path):
    path.write_text("precious")
    assert await record(path, [Note()]) == [f"stopped recording to {path}: File exists"]
    assert path.read_text() == "precious"


async def test_a_disk_that_fills_up_costs_only_the_recording(path, monkeypatch):
    class Small(recorder.FileIO):
        def write(self, lines):
            if self.tell() >= 5000:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(lines[: 5000 - self.tell()])

    monkeypatch.setattr(recorder, "FileIO", Small)
    call = await record_booking(path)
    assert (call.heard, len(call.errors)) == (HEARD, 1)
    assert "No space left" in call.errors[0].error
    assert read_recording(path).duration > 0


async def test_lines_do_not_pile_up_without_limit(path):
    (error,) = await record(
        path, [TextFrame("x" * recorder.MOST_BEHIND), Note()], [last := Probe()]
    )
    assert "over 8 MB behind" in error and Note() in last.seen


async def test_a_disk_that_hangs_holds_up_nothing(path, monkeypatch):
    disk_is_back, last = threading.Event(), Probe()
    monkeypatch.setattr(recorder._File, "_write", lambda *_: disk_is_back.wait(30))
    monkeypatch.setattr(disk, "SLOWEST_WRITE", 0.2)
    try:
        (error,) = await record(path, [TextFrame("x") for _ in range(100)], [last])
    finally:
        disk_is_back.set()
    assert "took over 0.2 s" in error and len(last.texts) == 100


async def test_memory_is_flat(path):
    async def call():
        sizes = []
        async with open_pipeline([FrameProcessor()], observers=[FrameRecorder(path)]) as pipeline:
            for _ in range(30):
                await pipeline.queue_frames(TextFrame("x" * 1000) for _ in range(100))
                await trio.sleep(1)
                sizes.append(tracemalloc.get_traced_memory()[0])
        return sizes

    tracemalloc.start()
    try:
        sizes = await on_virtual_clock(call)
    finally:
        tracemalloc.stop()
    assert path.stat().st_size > 3_000_000 and sizes[-1] - sizes[3] < 300_000


KILLED = """
import os, pathlib, sys, trio
from pipeflow import FrameProcessor, TextFrame, open_pipeline
from pipeflow.observers.frames import FrameRecorder

async def main(path):
    async with open_pipeline([FrameProcessor()], observers=[FrameRecorder(path)]) as pipeline:
        await pipeline.queue_frame(TextFrame("last words"))
        while not (path.exists() and b"last words" in path.read_bytes()):
            await trio.sleep(0.02)
        os._exit(9)

trio.run(main, pathlib.Path(sys.argv[1]))
"""


def test_it_can_be_read_after_the_process_has_died(path):
    assert subprocess.run([sys.executable, "-c", KILLED, path], timeout=60).returncode == 9
    left = read_recording(path)
    assert (left.events[-1].fields, left.last_frame) == ({"text": "last words"}, None)


def test_the_last_line_may_be_torn_at_any_byte(path):
    start = b"".join(VERSION_1.read_bytes().splitlines(keepends=True)[:2])
    last = '{"kind":"frame","t":1,"type":"TextFrame","fields":{"text":"日本"}}'.encode()
    for torn in [*(last[:size] for size in range(len(last))), bytes(100)]:
        path.write_bytes(start + torn)
        assert [each.type for each in read_recording(path).events] == ["StartFrame"]
