"""The front page over WebRTC, in Chromium with a recorded microphone."""

import shutil
import sys
import wave
from contextlib import contextmanager

import numpy as np
import pytest
import trio
from lines import serving, until
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from stages import Probe, make_agent, said
from tones import ToneTTS

from pipeflow import (
    InputImageRawFrame,
    LLMContext,
    LLMContextAggregatorPair,
    OutputImageRawFrame,
    TTSSpeakFrame,
    open_pipeline,
)
from pipeflow.testing import ScriptedLLM, ScriptedSTT

CHROMIUM = shutil.which("chromium")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium")

KEEP_PEER = """
window.RTCPeerConnection = class extends RTCPeerConnection {
  constructor(...options) { super(...options); window.peer = this; }
};
"""
ENERGY_PLAYED = """async () => [...(await peer.getStats()).values()]
  .find((each) => each.type === "inbound-rtp").totalAudioEnergy"""


@contextmanager
def calling(server, *flags):
    flags = [
        "--use-fake-device-for-media-stream",
        "--use-fake-ui-for-media-stream",
        "--disable-features=WebRtcHideLocalIpsWithMdns",  # which would announce a name to the LAN
        *flags,
    ]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=flags).new_page()
        page.add_init_script(KEEP_PEER)
        page.goto(server.link("ada") + "&transport=webrtc")
        page.click("#call")
        yield page


def has_text(page, selector, text):
    expect(page.locator(selector).first).to_contain_text(text, timeout=20_000)


async def test_a_caller_talks_interrupts_sends_a_picture_and_hangs_up(jfk, tmp_path):
    with wave.open(str(jfk)) as file, wave.open(str(tmp_path / "mic.wav"), "wb") as microphone:
        microphone.setparams(file.getparams())
        microphone.writeframes(file.readframes(36000) + bytes(64000))
    noise = np.random.default_rng(0).integers(0, 255, (600, 800, 3), np.uint8)
    Image.fromarray(noise).save(tmp_path / "noise.png")
    llm, ended, sizes = ScriptedLLM(["word " * 100, "Fine."]), [], []

    async def show_it(stage, frame):
        sizes.append(len(frame.image))
        await stage.push_frame(OutputImageRawFrame(frame.image, frame.size, frame.format))

    async def agent(transport):
        user, assistant = LLMContextAggregatorPair(LLMContext())
        stages = [
            transport.input(),
            Probe({InputImageRawFrame: show_it}),
            ScriptedSTT(["Fellow Americans."]),
            user,
            llm,
            ToneTTS(),
        ]
        async with open_pipeline([*stages, transport.output(), assistant]) as pipeline:
            await pipeline.wait()

    def call():
        with calling(
            server, f"--use-file-for-fake-audio-capture={tmp_path}/mic.wav%noloop"
        ) as page:
            has_text(page, ".caller", "Fellow Americans.")
            has_text(page, ".agent .words", "word word word")
            page.fill("#text", "Stop.")
            page.press("#text", "Enter")
            has_text(page, ".agent del", "word")
            has_text(page, "#transcript", "Fine.")
            assert page.evaluate(ENERGY_PLAYED) > 0.001
            assert page.evaluate("peer.getConfiguration().iceServers") == []
            page.set_input_files("#file", tmp_path / "noise.png")
            expect(page.locator(".agent img")).to_have_js_property(
                "naturalWidth", 800, timeout=20_000
            )
            page.click("#call")
            trio.from_thread.run(until, lambda: ended)
            return page.locator(".agent .words").first.inner_text()

    async with serving(agent) as server:
        server.app.calls.on_end.append(ended.append)
        shown = await trio.to_thread.run_sync(call)
    assert said(llm.requests[1])[1:] == [("assistant", shown.strip()), ("user", "Stop.")]
    assert sizes[0] > 256 << 10
    assert (type(ended[0]).__name__, ended[0].end_reason) == ("WebRTCTransport", "hang_up")


async def test_the_page_says_that_the_agent_ended_the_call():
    async def agent(transport):
        async with open_pipeline([transport.input(), ToneTTS(), transport.output()]) as pipeline:
            await pipeline.queue_frame(TTSSpeakFrame("Goodbye."))

    def call():
        with calling(server) as page:
            has_text(page, "#notice", "The agent ended the call.")

    async with serving(agent, vad=lambda: None) as server:
        await trio.to_thread.run_sync(call)


async def test_without_the_extra_the_page_says_so_and_its_socket_still_works(monkeypatch):
    for name in list(sys.modules):
        if name.startswith("pipeflow.transports.webrtc"):
            monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "aiortc", None)

    def call():
        with calling(server) as page:
            has_text(page, "#notice", "This server has no WebRTC: aiortc")
            has_text(page, "#notice", 'pip install ".[webrtc]"')
            page.goto(server.link())
            page.click("#call")
            has_text(page, ".agent", "Hello.")

    agent = make_agent(ScriptedLLM([]), greeting="Hello.")
    async with serving(agent, vad=lambda: None) as server:
        await trio.to_thread.run_sync(call)
