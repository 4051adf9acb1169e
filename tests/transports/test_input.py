"""The one audio path, on each kind of transport: filters, audio that stops, and silent calls."""

import base64
import json
import threading
import wave

import pytest
import trio
from carrier import start
from lines import FakeLine
from stages import Probe, Speaker, make_agent

from pipeflow import (
    InputAudioRawFrame,
    PipelineError,
    UserStartedSpeakingFrame,
    UserStoppedSpeakingFrame,
    open_pipeline,
)
from pipeflow.audio import mulaw
from pipeflow.audio.filters import AudioFilter
from pipeflow.server import CallApp, Limits
from pipeflow.server.http import Request
from pipeflow.testing import Pause, Phone, ScriptedLLM, run_frames, simulate_call, speech
from pipeflow.testing.clock import on_virtual_clock
from pipeflow.testing.echo import LoudnessVAD
from pipeflow.transports.base import BaseInputTransport, Transport
from pipeflow.transports.file import FileTransport

SOUND = mulaw.decode(mulaw.encode(speech.sound_of("word", 0.96)))


class Mute(AudioFilter):
    def __init__(self):
        self.given, self.loaded_in = b"", None

    def load(self):
        self.loaded_in = threading.get_ident()

    def filter(self, audio, sample_rate, num_channels):
        self.given += audio
        return bytes(len(audio))


class Broken(AudioFilter):
    def filter(self, audio, sample_rate, num_channels):
        raise SystemExit


class Input(BaseInputTransport):
    """A user's own, whose audio stops in the middle of a word."""

    async def capture(self):
        await self.push_audio(SOUND, 8000)
        if not self.vad:
            await self.push_frame(UserStartedSpeakingFrame())


def audio_in(frames):
    return b"".join(each.audio for each in frames if isinstance(each, InputAudioRawFrame))


async def phone(app, until):
    """One Twilio call that sends `SOUND`, and hangs up after `until` seconds. Returns its line."""
    line, payload = FakeLine(), base64.b64encode(mulaw.encode(SOUND)).decode()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(app.calls.host, line, app.admit(Request("GET", "/twilio", "", {})))
        await trio.testing.wait_all_tasks_blocked()
        line.on_message(json.dumps(start()))
        line.on_message(json.dumps({"event": "media", "media": {"payload": payload}}))
        with trio.move_on_after(until):
            await line.closed.wait()
        line.close("hang_up")
    return line


def listening(probes, **options):
    async def agent(transport):
        probes.append(probe := Probe())
        probe.filters = transport.input().audio_path.filters
        async with open_pipeline([transport.input(), probe]) as pipeline:
            await pipeline.wait()

    return CallApp(agent, unauthenticated=True, vad=LoudnessVAD, **options)


@pytest.mark.parametrize("kind", ["own", "file"])
async def test_filters_run_in_order_ahead_of_voice_detection(kind, tmp_path):
    filters = first, second = Mute(), Mute()
    transport = Transport(Input(LoudnessVAD()), Speaker(), filters=filters)
    if kind == "file":
        with wave.open(str(path := tmp_path / "in.wav"), "wb") as file:
            file.setparams((1, 2, 8000, 0, "NONE", ""))
            file.writeframes(SOUND)
        transport = FileTransport(path, vad=LoudnessVAD(), filters=filters)
    run = await run_frames([transport.input()], [Pause(5)])
    assert (first.given, second.given) == (SOUND, bytes(len(SOUND)))
    assert audio_in(run.downstream) == second.given
    assert not run.downstream.of(UserStartedSpeakingFrame)
    assert first.loaded_in is not None


@pytest.mark.parametrize("given", [Mute, Mute()], ids=["a maker", "a filter"])
async def test_each_call_of_a_server_has_filters_of_its_own(given, mock_clock):
    app = listening(probes := [], filters=[given])
    for _ in range(2):
        await on_virtual_clock(lambda: phone(app, 5))
    assert [each.filters[0].given for each in probes] == [SOUND, SOUND]
    assert [audio_in(each.seen) for each in probes] == [bytes(len(SOUND))] * 2
    assert probes[0].filters[0].loaded_in not in (None, threading.get_ident())


def test_filters_that_cannot_serve_are_refused_at_the_start():
    locked = Mute()
    locked.lock = threading.Lock()
    for filters, problem in (
        ([locked], "give a function that makes one"),
        (["hum"], "must be an AudioFilter, not str"),
        (Mute(), "filters is a list, not Mute"),
    ):
        with pytest.raises(TypeError, match=problem):
            listening([], filters=filters)


async def test_a_filter_that_raises_fails_its_call_by_name():
    transport = Transport(Input(None), Speaker(), filters=[Broken()])
    with pytest.raises(PipelineError, match="the filter Broken raised SystemExit"):
        await run_frames([transport.input()], [Pause(1)])


async def test_no_filter_hears_the_tones_of_secret_keys():
    transport = Transport(Input(None), Speaker(), filters=[spy := Mute()])

    async def run():
        with transport.secret_keys():
            await run_frames([transport.input()], [Pause(1)])

    await on_virtual_clock(run)
    assert spy.given == bytes(len(SOUND))


@pytest.mark.parametrize("has_vad", [True, False])
async def test_speech_whose_audio_stops_is_ended_on_a_users_own_transport(has_vad):
    input = Input(LoudnessVAD(stop_after=3) if has_vad else None)
    run = await run_frames([input], [Pause(9)])
    assert run.downstream.times_of(UserStoppedSpeakingFrame) == [2]
    assert audio_in(run.downstream).startswith(SOUND)


@pytest.mark.parametrize(("is_framed", "signal_at"), [(True, 0), (False, 5)])
async def test_it_is_ended_however_the_audio_and_the_signal_came(is_framed, signal_at):
    class Own(BaseInputTransport):
        async def capture(self):
            frame = InputAudioRawFrame(SOUND, 8000)
            await (self.push_frame(frame) if is_framed else self.push_audio(SOUND, 8000))
            await trio.sleep(signal_at)
            await self.push_frame(UserStartedSpeakingFrame())

    run = await run_frames([Own(None)], [Pause(9)])
    assert run.downstream.times_of(UserStoppedSpeakingFrame) == [signal_at + 2]


@pytest.mark.parametrize(("limits", "after"), [(None, 302), (Limits(idle_seconds=30), 32)])
async def test_a_server_ends_a_call_on_which_nobody_speaks(limits, after, mock_clock):
    line = await on_virtual_clock(lambda: phone(listening([], limits=limits), 3600))
    assert (line.reason, line.closed_at) == ("idle", pytest.approx(after, abs=0.2))


@pytest.mark.parametrize("act", ["say", "type", "press"])
async def test_silence_is_counted_from_the_last_thing_that_either_side_did(act):
    async def script(caller):
        await caller.wait(290)
        await getattr(caller, act)("1#")
        await caller.pipeline.wait()

    call = await simulate_call(make_agent(ScriptedLLM(["On. " * 800])), script, phone=Phone())
    assert (call.end_reason, call.duration) == ("idle", pytest.approx(290 + 400 + 300, abs=2))


async def test_a_local_call_may_stay_silent():
    call = await simulate_call(make_agent(ScriptedLLM([])), lambda caller: caller.wait(3600))
    assert call.end_reason == "hang_up"
