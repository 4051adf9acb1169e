"""Whole calls through the Twilio route, with Piper, Silero and Whisper, on lines that echo."""

import base64
import json
import re
from collections import deque

import numpy as np
import pytest
import trio
from carrier import start
from lines import FakeLine, serving, until
from sounds import PERSON, RATE, across_the_room, hiss, room, spoken
from websockets.trio.client import connect

from pipeflow import LLMContext, LLMContextAggregatorPair, LLMRunFrame, open_pipeline
from pipeflow.audio import mulaw
from pipeflow.audio.pcm import to_pcm, to_samples
from pipeflow.server import CallApp
from pipeflow.server.http import Request
from pipeflow.services.local.models import Whisper
from pipeflow.services.stt import SegmentedSTTService
from pipeflow.services.tts import TTSService
from pipeflow.testing import ScriptedLLM
from pipeflow.testing.clock import on_virtual_clock

PACKET, LONGEST = 160, 40 * RATE
MENU = [
    "If this is an emergency, hang up and dial for an ambulance.",
    "For test results, say results.",
    "For a nurse, say nurse.",
    "Otherwise, stay on the line and somebody will help you.",
]
THANKS = "Thank you."
PROGRAMME = "Heavy rain is moving in from the west tonight, with strong winds along the coast."


class Telephone:
    """Twilio and the caller's handset. It plays in packets, `behind` seconds late."""

    def __init__(self, *, echo=None, delay=0.3, behind=0.1, noise=-70):
        self.sounds, self.heard = hiss(noise, LONGEST), np.zeros(LONGEST)
        self.delay, self.clears, self.now = delay, 0, 0
        self._path = room(0.08, 0.6) * (0 if echo is None else 10 ** (echo / 20))
        self.is_stalled, self._unsent = False, []
        self._behind, self._coming, self._queue = round(behind * RATE), deque(), deque()

    def receive(self, message):
        self._coming.append((self.now + self._behind, json.loads(message)))

    def say(self, samples):
        self.sounds[self.now :][: len(samples)] += samples[: LONGEST - self.now]

    async def run(self, send):
        await send(json.dumps(start()))
        began = trio.current_time()
        while self.now < LONGEST:
            await trio.sleep_until(began + (self.now + PACKET) / RATE)
            self._unsent += self._play()
            payload = base64.b64encode(mulaw.encode(to_pcm(self._record()))).decode()
            self.now += PACKET
            self._unsent.append({"event": "media", "media": {"payload": payload}})
            while self._unsent and not self.is_stalled:
                await send(json.dumps(self._unsent.pop(0)))

    def _play(self):
        queue = self._queue
        while self._coming and self._coming[0][0] <= self.now:
            message = self._coming.popleft()[1]
            if message["event"] == "media":
                queue.extend(
                    to_samples(mulaw.decode(base64.b64decode(message["media"]["payload"])))
                )
            elif message["event"] == "mark":
                queue.append(message)
            else:
                self.clears += 1
                self._queue = queue = deque(each for each in queue if isinstance(each, dict))
        at = self.now
        while queue and (at < self.now + PACKET or isinstance(queue[0], dict)):
            if isinstance(item := queue.popleft(), dict):
                yield item
            else:
                self.heard[at], at = item, at + 1

    def _record(self):
        end, size = self.now + PACKET - round(self.delay * RATE), PACKET + len(self._path) - 1
        played = np.pad(self.heard[max(end - size, 0) : max(end, 0)], (size, 0))[-size:]
        echo = np.convolve(played.clip(-9000, 9000), self._path, "valid")
        return self.sounds[self.now :][:PACKET] + echo


class Voice(TTSService):
    async def synthesize(self, text):
        yield to_pcm(await trio.to_thread.run_sync(spoken, text.strip()))


class Ears(SegmentedSTTService):
    async def transcribe(self, audio):
        async def listen():
            return await (await Whisper.load()).transcribe(audio, "en")

        return await trio.to_thread.run_sync(trio.run, listen)  # which takes no virtual time


class Clinic:
    """Reads the menu, at once or after the caller's first turn, and thanks them for any other."""

    def __init__(self, *, speaks_first=True):
        self.context, self._speaks_first = LLMContext(), speaks_first

    async def __call__(self, transport):
        user, assistant = LLMContextAggregatorPair(self.context)
        llm = ScriptedLLM(lambda _: THANKS if self.said("assistant") else " ".join(MENU))
        stages = [transport.input(), Ears(), user, llm, Voice(sample_rate=RATE), transport.output()]
        async with open_pipeline([*stages, assistant]) as pipeline:
            await pipeline.queue_frames([LLMRunFrame()] * self._speaks_first)
            await pipeline.wait()

    def said(self, role):
        return [each["content"] for each in self.context.messages if each["role"] == role]

    @property
    def turns(self):
        return [" ".join(re.findall(r"\w+", each.lower())) for each in self.said("user")]


def call(clinic, telephone, script):
    async def run():
        app, line = CallApp(clinic, unauthenticated=True), FakeLine(telephone.receive)

        async def send(message):
            line.on_message(message)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(app.calls.host, line, app.admit(Request("GET", "/twilio", "", {})))
            async with trio.open_nursery() as calling:
                await trio.testing.wait_all_tasks_blocked()
                calling.start_soon(telephone.run, send)
                await script()
                calling.cancel_scope.cancel()
            await send(json.dumps({"event": "stop"}))

    trio.run(on_virtual_clock, run)


def seconds_of(sentences):
    return sum(len(spoken(each)) for each in sentences) / RATE


LINES = {
    "clean": {},
    "echo": {"echo": -12},
    "faint, slow echo on a slow line": {"echo": -28, "delay": 0.75, "behind": 0.4},
    "echo and hiss": {"echo": -15, "delay": 0.12, "noise": -45},
}


@pytest.mark.parametrize("line", LINES)
@pytest.mark.parametrize(("words", "when"), [("this is an emergency", 1.6), ("test results", 5.6)])
def test_a_caller_who_says_the_bots_words_over_it_is_heard(line, words, when):
    clinic, telephone, voice = Clinic(), Telephone(**LINES[line]), spoken(f"{words}.", PERSON)

    async def script():
        await trio.sleep(when)
        telephone.say(voice)
        await trio.sleep(6)

    call(clinic, telephone, script)
    assert (clinic.turns, clinic.said("assistant")[1:]) == ([words], [THANKS])


@pytest.mark.parametrize("line", list(LINES)[1:])
@pytest.mark.parametrize("jump", [0, 0.04, -0.08])
def test_an_echo_neither_pauses_the_bot_nor_takes_a_turn_though_its_delay_jumps(line, jump):
    clinic, telephone, length = Clinic(), Telephone(**LINES[line]), seconds_of(MENU)

    async def script():
        await trio.sleep(4.4)
        telephone.delay += jump
        await trio.sleep(length)

    call(clinic, telephone, script)
    assert (clinic.turns, clinic.said("assistant"), telephone.clears) == ([], [" ".join(MENU)], 0)


@pytest.mark.parametrize("seconds", [2, 4])
def test_an_echo_that_a_stall_in_the_network_held_up_takes_no_turn(seconds):
    clinic, telephone, length = Clinic(), Telephone(echo=-12), seconds_of(MENU)

    async def script():
        for telephone.is_stalled, wait in (False, 2.5), (True, seconds), (False, length):
            await trio.sleep(wait)

    call(clinic, telephone, script)
    assert (clinic.turns, clinic.said("assistant")) == ([], [" ".join(MENU)])


@pytest.mark.parametrize("echo", [None, -18])
@pytest.mark.parametrize("noise", ["hiss", "hum", "television", "crowd"])
def test_noise_makes_no_turn_and_a_softer_answer_is_heard_through_it(noise, echo):
    talk = np.resize(spoken(PROGRAMME), LONGEST)[::-1] if noise == "crowd" else 0
    talk += np.resize(spoken(PROGRAMME, PERSON), LONGEST)
    hum = sum(np.sin(np.arange(LONGEST) * 2 * np.pi * 50 * n / RATE) / n for n in range(1, 12))
    sound = across_the_room(-42, {"hiss": hiss(0, LONGEST), "hum": hum}.get(noise, talk))
    first, second = spoken("Good morning.", PERSON), spoken("Test results.", PERSON) / 2
    clinic, telephone, length = Clinic(speaks_first=False), Telephone(echo=echo), seconds_of(MENU)

    async def script():
        await trio.sleep(0.5)
        telephone.say(first)
        while not telephone.heard.any():
            await trio.sleep(0.1)
        telephone.say(sound)
        await trio.sleep(length + 2)
        telephone.say(second)
        await trio.sleep(4)

    call(clinic, telephone, script)
    assert clinic.turns == ["good morning", "test results"]
    assert clinic.said("assistant") == [" ".join(MENU), THANKS]


def test_the_same_over_a_real_socket_in_real_time():
    clinic, telephone, voice = Clinic(), Telephone(echo=-12), spoken("Test results.", PERSON)
    seconds_of([*MENU, THANKS])  # so that Piper has them ready

    async def listen(socket):
        async for message in socket:
            telephone.receive(message)

    async def run():
        async with (
            serving(clinic, unauthenticated=True) as server,
            connect(f"ws://127.0.0.1:{server.port}/twilio", proxy=None) as socket,
            trio.open_nursery() as nursery,
        ):
            nursery.start_soon(telephone.run, socket.send)
            nursery.start_soon(listen, socket)
            await until(lambda: np.count_nonzero(telephone.heard) > 4 * RATE)
            telephone.say(voice)
            await until(lambda: clinic.said("assistant")[1:] == [THANKS], 60)
            nursery.cancel_scope.cancel()

    trio.run(run)
    assert clinic.turns == ["test results"]
