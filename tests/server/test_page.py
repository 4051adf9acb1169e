"""The front page in a real Chromium, with a recording for its microphone."""

import shutil
import threading
import wave
from base64 import b64decode
from contextlib import ExitStack, contextmanager
from io import BytesIO
from queue import Queue

import numpy as np
import pytest
import trio
from browsers import picture_file
from lines import serving
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from stages import Probe, boom, make_agent, said

from pipeflow import (
    EndFrame,
    InputImageRawFrame,
    InputTransportMessageFrame,
    LLMContextFrame,
    OutputImageRawFrame,
    OutputTransportMessageFrame,
    UserStartedSpeakingFrame,
)
from pipeflow.server import Limits
from pipeflow.services.tts import TTSService, WordTiming
from pipeflow.testing import ScriptedLLM, ScriptedSTT
from pipeflow.transports.browser import PageTransport
from pipeflow.transports.line import CLOSE_CODES

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="chromium is not installed")
expect.set_options(timeout=30_000)

# Notes the page's microphone, its flushes, what it says aloud and the loudest sound it plays.
SPIES = """
window.spied = { spoken: [], peak: 0, clears: 0 };
const post = MessagePort.prototype.postMessage;
MessagePort.prototype.postMessage = function (message, ...rest) {
  spied.clears += message === "clear";
  post.call(this, message, ...rest);
};
speechSynthesis.speak = (utterance) => spied.spoken.push(utterance.text);
const getUserMedia = navigator.mediaDevices.getUserMedia.bind(navigator.mediaDevices);
navigator.mediaDevices.getUserMedia = async (wanted) => {
  const stream = await getUserMedia(wanted);
  spied.track = stream.getAudioTracks()[0];
  return stream;
};
const connect = AudioNode.prototype.connect;
AudioNode.prototype.connect = function (target) {
  if (target instanceof AudioDestinationNode) {
    const analyser = connect.call(this, new AnalyserNode(this.context));
    const samples = new Float32Array(analyser.fftSize);
    setInterval(() => {
      analyser.getFloatTimeDomainData(samples);
      spied.peak = Math.max(spied.peak, ...samples);
    }, 50);
  }
  return connect.call(this, target);
};
"""


class Humming(TTSService):
    """A fifth of a second of tone for each word."""

    async def synthesize(self, text):
        tone = (8192 * np.sin(2 * np.pi * 440 * np.arange(4800) / 24000)).astype("<i2").tobytes()
        for index, word in enumerate(text.split(), 1):
            yield WordTiming(word, index * 0.2)
            yield tone


class Guessing(ScriptedSTT):
    async def process_frame(self, frame, direction):
        await super().process_frame(frame, direction)
        if isinstance(frame, UserStartedSpeakingFrame):
            await self.push_transcript("Hmm", final=False)


@pytest.fixture(scope="module")
def chromium(jfk, tmp_path_factory):
    """Its microphone says a phrase, waits four seconds, and says it again."""
    recording = tmp_path_factory.mktemp("page") / "microphone.wav"
    with wave.open(str(jfk)) as source, wave.open(str(recording), "wb") as target:
        target.setparams(source.getparams())
        target.writeframes((source.readframes(36_000) + bytes(4 * 32_000)) * 2)
    flags = [
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={recording}%noloop",
        "--deny-permission-prompts",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=flags)


@contextmanager
def serving_in_a_thread(agent, **options):
    started, stop = Queue(), threading.Event()

    async def main():
        async with serving(agent, **options) as server:
            started.put(server)
            await trio.to_thread.run_sync(stop.wait)

    thread = threading.Thread(target=trio.run, args=[main])
    thread.start()
    try:
        yield started.get(timeout=60)
    finally:
        stop.set()
        thread.join()


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda agent, **options: stack.enter_context(serving_in_a_thread(agent, **options))


@pytest.fixture
def visit(chromium, serve):
    """Opens a page. Any exception in it, or any breach of its policy, fails the test."""
    problems = []

    def open_page(url, permissions=()):
        page = chromium.new_page(permissions=list(permissions))
        page.on("pageerror", lambda error: problems.append(error))
        page.on("console", lambda line: "Content Security" in line.text and problems.append(line))
        page.add_init_script(SPIES)
        page.goto(url)
        return page

    yield open_page
    for context in chromium.contexts:
        context.close()
    assert problems == []


def type_in(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def test_barging_in_strikes_out_the_words_that_the_context_lacks(serve, visit):
    reply = " ".join(f"word{number}" for number in range(100)) + "."
    llm, stt = ScriptedLLM([reply, "Of course."], delay=0.1), Guessing(["Count.", "Stop."])
    page = visit(serve(make_agent(llm, stt=stt, tts=Humming())).link(), ["microphone"])
    press(page, "Start talking")
    expect(page.locator(".interim")).to_have_text("Hmm")
    expect(page.locator(".agent .words").nth(1)).to_have_text("Of course.")

    heard, unheard = (page.locator(each).first.text_content() for each in (".agent .words", "del"))
    assert f"{heard} {unheard}" == reply
    assert said(llm.requests[1]) == [("user", "Count."), ("assistant", heard), ("user", "Stop.")]
    assert page.locator(".words").all_text_contents() == ["Count.", heard, "Stop.", "Of course."]
    expect(page.locator(".delay")).to_contain_text(["End of turn", "LLM"])
    assert page.evaluate("spied.peak") == pytest.approx(0.25, abs=0.01)
    assert page.evaluate("spied.clears") == 1
    assert page.evaluate("spied.track.getSettings().echoCancellation")

    press(page, "Microphone")
    expect(page.locator("#status")).to_have_text("Microphone off")
    assert not page.evaluate("spied.track.enabled")
    press(page, "Hang up")
    assert page.evaluate("spied.track.readyState") == "ended"


def test_a_guess_that_is_taken_back_leaves_no_bubble(serve, visit):
    page = visit(serve(boom).url)
    script = """async () => {
      const { Transcript } = await import("./page/transcript.js");
      const log = document.createElement("div");
      const transcript = new Transcript(log);
      const steps = [["Hmm", false], ["", false], ["Yes.", true], ["Hmm", false], ["", false]];
      return steps.map((step) => (transcript.addCallerText(...step), log.textContent));
    }"""
    assert page.evaluate(script) == ["YouHmm", "", "YouYes.", "YouYes. Hmm", "YouYes."]


def test_clearing_drops_queued_audio_and_its_marks(serve, visit):
    page = visit(serve(boom).url)
    page.get_by_label("Message").click()
    script = """async () => {
      const { Speaker } = await import("./page/audio.js");
      let played;
      const speaker = new Speaker((number) => played(number));
      await speaker.ready;
      speaker.play(new Int16Array(24000 * 10));
      speaker.mark(1);
      speaker.clear();
      speaker.play(new Int16Array(24000 / 4));
      speaker.mark(2);
      const began = performance.now();
      return [await new Promise((resolve) => (played = resolve)), performance.now() - began];
    }"""
    number, waited = page.evaluate(script)
    assert number == 2
    assert waited > 150  # a mark waits for the audio before it


def test_with_the_microphone_refused_typing_works_and_markup_stays_text(serve, visit):
    markup = "<img src=x onerror=alert(1)><script>alert(2)</script> &amp; <b>bold</b>"
    llm = ScriptedLLM([markup], name="<i>Stage</i>", delay=0.01)
    page = visit(serve(make_agent(llm, tts=Probe())).link())
    press(page, "Start talking")
    expect(page.get_by_role("alert")).to_contain_text("microphone is blocked")
    type_in(page, markup)
    expect(page.locator(".words")).to_have_text([markup, markup])
    expect(page.locator(".legend")).to_contain_text("<i>Stage</i>")
    assert page.locator("#transcript :is(img, script, i), .words *").count() == 0


def test_pictures_and_json_travel_both_ways(serve, visit):
    async def draw(stage, frame):
        await stage.push_frame(OutputImageRawFrame(bytes(12 * 8 * 3), (12, 8), "RGB"))

    async def echo(stage, frame):
        await stage.push_frame(OutputTransportMessageFrame({"echo": frame.message}))

    llm = ScriptedLLM(["Teal."])
    stages = Probe({InputImageRawFrame: draw, InputTransportMessageFrame: echo})
    page = visit(serve(make_agent(llm, tts=stages)).link())
    file = {"name": "work.png", "mimeType": "image/png"}
    page.set_input_files("#file", file | {"buffer": b"no picture"})
    expect(page.get_by_role("alert")).to_contain_text("not a picture")
    page.set_input_files("#file", file | {"buffer": picture_file(size=(3136, 400))})
    expect(page.get_by_alt_text("A picture from the agent")).to_have_js_property("naturalWidth", 12)
    type_in(page, "What colour?")
    expect(page.locator(".agent .words")).to_have_text("Teal.")

    (_, [part]), question = said(llm.requests[0])
    picture = Image.open(BytesIO(b64decode(part["image_url"]["url"].split(",")[1])))
    assert (picture.format, picture.size, question[1]) == ("JPEG", (1568, 200), "What colour?")
    assert picture.getpixel((9, 9)) == pytest.approx((0, 128, 128), abs=3)
    script = """new Promise((resolve) => {
      pipeflow.addEventListener("message", (event) => resolve(event.detail));
      pipeflow.send({ type: "mark", é: [1, null] });
    })"""
    assert page.evaluate(script) == {"echo": {"type": "mark", "é": [1, None]}}


def test_a_crash_is_seen_and_heard_as_the_apology(serve, visit):
    page = visit(serve(boom, apology="Oh dear.").link())
    type_in(page, "Hello")
    expect(page.get_by_role("alert")).to_have_text("Oh dear.")
    assert page.evaluate("spied.spoken") == ["Oh dear."]


def test_each_refusal_says_why(serve, visit):
    server = serve(make_agent(ScriptedLLM([])), limits=Limits(calls=1))
    first = visit(server.link())
    press(first, "Start talking")
    expect(first.locator("#status")).to_have_text("Microphone off")
    page = visit(server.url)
    for link, why in [
        (f"{server.url}/#", "needs a link with a token"),
        (server.link(expires_in=-5), "has expired"),
        (server.link()[:-2], "not valid here"),
        (server.link(), "another call"),
    ]:
        page.goto(link)
        type_in(page, "Kept")
        expect(page.get_by_role("alert")).to_contain_text(why)
        expect(page.get_by_label("Message")).to_have_value("Kept")


def test_an_ending_says_why_and_the_caller_can_call_again(serve, visit):
    reasons = iter(["ended", "lesson over"])

    async def end(stage, frame):
        await stage.push_frame(EndFrame(next(reasons)))

    def agent(transport):
        return make_agent(Probe({LLMContextFrame: end}))(transport)

    page = visit(serve(agent).link())
    for notice in ["The agent ended the call.", "The call ended: lesson over."]:
        type_in(page, "Bye")
        expect(page.get_by_role("alert")).to_have_text(notice)
    script = "async (all) => all.map((await import('./page/notices.js')).describeEnd)"
    notices = page.evaluate(script, list(CLOSE_CODES))
    assert len({each for each in notices if ":" not in each}) == len(CLOSE_CODES)


def test_an_idle_page_keeps_its_call_alive_with_a_heartbeat(serve, visit, monkeypatch):
    kinds, act_on = Queue(), PageTransport.act_on

    def note_kind(transport, label, kind, data, id):
        act_on(transport, label, kind, data, id)
        kinds.put(kind)

    monkeypatch.setattr(PageTransport, "act_on", note_kind)
    page = visit(serve(make_agent(ScriptedLLM(["One.", "Two."]))).link())
    page.clock.install()
    type_in(page, "Hello.")
    expect(page.locator(".agent .words")).to_have_text("One.")
    page.clock.fast_forward(60_000)
    while kinds.get(timeout=30) != "heartbeat":
        pass
    type_in(page, "Still there?")
    expect(page.locator(".agent .words")).to_have_text(["One.", "Two."])
