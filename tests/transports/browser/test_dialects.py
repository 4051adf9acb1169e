from base64 import b64decode, b64encode
from io import BytesIO

import pytest
import trio
from browsers import browsing, frame_of, picture_file
from PIL import Image
from stages import Probe, boom, make_agent, pushing, said

from pipeflow import (
    FrameProcessor,
    InputDTMFFrame,
    InputImageRawFrame,
    InputTransportMessageFrame,
    InterimTranscriptionFrame,
    LLMContextAggregatorPair,
    OutputImageRawFrame,
    OutputTransportMessageFrame,
    TextFrame,
    TranscriptionFrame,
    TTSSpeakFrame,
    TurnAwareTranscriptProcessor,
    TurnDelayFrame,
    UserStartedSpeakingFrame,
    UserStoppedSpeakingFrame,
    open_pipeline,
)
from pipeflow.testing import ScriptedLLM, ScriptedTTS
from pipeflow.transports.browser import PageTransport, RTVITransport, codec

REPLY = "Your table is booked for Friday. See you then."


def plain_agent(*stages, frames=()):
    async def agent(transport):
        async with open_pipeline([transport.input(), *stages, transport.output()]) as pipeline:
            await pipeline.queue_frames(frames)
            await pipeline.wait()

    return agent


class Redactor(FrameProcessor):
    async def process_frame(self, frame, direction):
        if isinstance(frame, TextFrame):
            frame = TextFrame(frame.text.replace("1234", "####"))
        await self.push_frame(frame, direction)


@pytest.mark.parametrize("assistant_first", [False, True])
@pytest.mark.parametrize(
    ("latency", "heard", "unheard"),
    [
        (0, "Your table is", " booked for Friday. See you then."),
        (0.3, "Your table", " is booked for Friday. See you then."),
    ],
)
async def test_the_page_and_the_context_have_what_was_played(
    latency, heard, unheard, assistant_first, autojump_clock
):
    llm = ScriptedLLM([REPLY, "Yes."])
    async with browsing(make_agent(llm, assistant_first=assistant_first), latency=latency) as page:
        page.type("Book it.")
        await trio.sleep(1.45)
        page.type("No.")
        await trio.sleep(5)
    assert said(llm.requests[1])[1] == ("assistant", heard)
    assert "".join(page.got("heard")) == f"{heard}Yes."
    assert page.got("reply-end")[:2] == [
        {"interrupted": True, "unheard": unheard},
        {"interrupted": False, "unheard": ""},
    ]
    assert len(page.got("clear")) == 1
    assert [each["text"] for each in page.got("user-transcription")] == ["Book it.", "No."]


async def test_the_delay_is_shown_by_stage_without_a_frame_in_the_pipeline(autojump_clock):
    llm, tts, after = ScriptedLLM(["Yes."], delay=0.4), ScriptedTTS(delay=0.1), Probe()
    async with browsing(make_agent(llm, tts=tts, extra=[after])) as page:
        page.type("Hi")
        await trio.sleep(5)
    [delay] = page.got("delay")
    assert delay["total"] == pytest.approx(0.5)
    assert dict(delay["parts"]) == pytest.approx({"ScriptedLLM": 0.4, "ScriptedTTS": 0.1})
    assert not any(isinstance(frame, TurnDelayFrame) for frame in after.seen)


@pytest.mark.parametrize("dialect", [PageTransport, RTVITransport])
@pytest.mark.parametrize("place", ["llm", "tts", "output"])
async def test_no_message_undoes_a_redactor(dialect, place, autojump_clock):
    guess, final = InterimTranscriptionFrame("Pin 1234"), TranscriptionFrame("Pin 1234.")
    stt = Probe({InputDTMFFrame: pushing(guess, guess, final)})

    async def agent(transport):
        user, assistant = LLMContextAggregatorPair()
        llm = ScriptedLLM(lambda _: "So 1234 it is, and I repeat 1234.")
        stages = [transport.input(), stt, Redactor(), user]
        for name, stage in {"llm": llm, "tts": ScriptedTTS(), "output": transport.output()}.items():
            stages += [stage, Redactor()] if name == place else [stage]
        async with open_pipeline([*stages, assistant]) as pipeline:
            await pipeline.wait()

    async with browsing(agent, dialect) as page:
        page.send("dtmf", {"buttons": ["#"]})
        await trio.sleep(2)
        page.type("Not 1234!")
        await trio.sleep(5)
    assert [each["text"] for each in page.got("user-transcription")] == ["Pin ####.", "Not ####!"]
    heard = page.got("heard") or [each["text"] for each in page.got("bot-llm-text")]
    assert "".join(heard).startswith("So #### it")
    assert "1234" not in str([each for each in page.messages if each["type"] != "delay"])


async def test_guesses_pass_a_stage_that_keeps_text_and_no_aggregator_is_needed(autojump_clock):
    words = [InterimTranscriptionFrame("Hel"), TranscriptionFrame("Hello.")]
    stt = Probe({InputDTMFFrame: pushing(*words, TTSSpeakFrame("Hi there."))})
    agent = plain_agent(stt, TurnAwareTranscriptProcessor(), ScriptedTTS())

    async with browsing(agent) as page:
        page.send("dtmf", {"buttons": ["1"]})
        await trio.sleep(5)
    shown = [(each["text"], each["final"]) for each in page.got("user-transcription")]
    assert shown == [("Hel", False), ("Hello.", True)]
    assert page.got("heard") == ["Hi", " there."]


@pytest.mark.parametrize(
    ("words", "last_shown", "requests"),
    [
        ("[cough]", ("", False), 1),
        ("Your table is booked", ("Your table is booked", True), 2),
        ("Mm-hm", ("Mm-hm", True), 1),
        ("Make it Monday", ("Make it Monday", True), 2),
    ],
)
async def test_a_noise_is_not_captioned_and_its_guess_is_taken_back(
    words, last_shown, requests, autojump_clock
):
    sound = UserStartedSpeakingFrame(), InterimTranscriptionFrame("Hmm"), UserStoppedSpeakingFrame()
    stt = Probe({InputTransportMessageFrame: pushing(*sound, TranscriptionFrame(words))})
    llm = ScriptedLLM([REPLY, "Yes."])
    async with browsing(make_agent(llm, stt=stt)) as page:
        page.type("Book it.")
        await trio.sleep(2.2)
        page.send("message", label="pipeflow")
        await trio.sleep(10)
    shown = [(each["text"], each["final"]) for each in page.got("user-transcription")]
    assert shown[:2] == [("Book it.", True), ("Hmm", False)]
    assert shown[-1] == last_shown
    assert len(llm.requests) == requests


async def test_a_heard_word_is_marked_as_spoken_in_the_form_of_the_clients_version(autojump_clock):
    async with browsing(make_agent(ScriptedLLM(["One.", "Two."])), RTVITransport) as client:
        for version in "2.1.0", "1.4.0":
            client.send("client-ready", {"version": version})
            client.type("Hi")
            await trio.sleep(5)
    new, completed, old = client.got("bot-output")
    assert (new["text"], new["will_be_spoken"], new["spoken_status"]) == ("One.", True, "new")
    assert (completed["segment_id"], completed["spoken_status"]) == (new["segment_id"], "completed")
    assert completed["spoken_progress"] == {"accumulated_text": "One.", "remaining_text": ""}
    assert old == {"text": "Two.", "aggregated_by": "word", "spoken": True}


async def test_pipecats_client_gets_only_rtvi_and_audio_just_in_time(autojump_clock):
    async with browsing(make_agent(ScriptedLLM(["One two."])), RTVITransport) as client:
        client.type("Hi")
        await trio.sleep(5)
    assert {each["label"] for each in client.messages} == {"rtvi-ai"}
    assert client.got("bot-ready") == [{"version": "2.1.0"}]
    assert client.got("bot-tts-text") == [{"text": "One"}, {"text": "two."}]
    assert len(client.got("bot-started-speaking")) == len(client.got("bot-stopped-speaking")) == 1
    seconds, began = 0, client.audio[0][0]
    for at, audio in client.audio:
        seconds += len(audio.pcm) / 48000
        assert seconds - (at - began) < 0.101
    assert seconds == pytest.approx(1)


async def test_pipecats_client_can_ask_and_be_told(autojump_clock):
    async def answer(stage, frame):
        request = frame.message
        reply = {"reply_to": request["id"], "type": request["type"], "data": request["data"] + 1}
        await pushing(*map(OutputTransportMessageFrame, [reply, [1, None]]))(stage, frame)

    agent = plain_agent(Probe({InputTransportMessageFrame: answer}))
    async with browsing(agent, RTVITransport) as client:
        client.send("client-message", {"t": "next", "d": 41}, id="a")
        await trio.sleep(1)
        client.send("describe-config", id="b")
        client.send("anything", label="another")
        client.send("disconnect-bot")
    assert [(each["type"], each["id"], each["data"]) for each in client.messages[1:]] == [
        ("server-response", "a", {"t": "next", "d": 42}),
        ("server-message", None, [1, None]),
        ("error-response", "b", {"error": "This request is not supported."}),
    ]
    assert client.line.reason == "hang_up"


@pytest.mark.parametrize("dialect", [PageTransport, RTVITransport])
async def test_a_crash_sends_the_apology_and_not_the_exception(dialect, autojump_clock):
    async with browsing(boom, dialect) as client:
        await client.line.closed.wait()
    assert client.got("error") == [{"error": "So sorry.", "fatal": True}]
    assert client.line.reason == "error"


@pytest.mark.parametrize(
    "message",
    [
        "text",
        b"\xff",
        *map(codec.encode, ["", "[]", "{}", "[" * 100_000, '{"type": "x", "data": NaN}']),
        *(codec.encode(codec.Audio(*each)) for each in [(b"a", 16000), (b"ab", 0), (b"", 8000, 2)]),
        *(frame_of("send-text", data) for data in [None, {"content": 1}, {"content": ["a"]}]),
        frame_of("dtmf", {"buttons": ["Z"]}),
        frame_of("mark", "x", label="pipeflow"),
        frame_of("picture", "not base64", label="pipeflow"),
    ],
    ids=lambda message: repr(message[-24:]),
)
async def test_a_malformed_message_costs_only_its_call(message, autojump_clock):
    agent = make_agent(ScriptedLLM(["Yes."]))
    async with browsing(agent) as good, browsing(plain_agent()) as bad:
        bad.line.on_message(message)
        good.type("Hi")
        await trio.sleep(2)
        assert (bad.line.reason, good.line.reason) == ("bad_message", None)
    assert good.got("heard") == ["Yes."]


async def test_the_sample_rate_may_change_but_not_all_the_time(autojump_clock):
    async with browsing(plain_agent()) as page:
        for rate in [16000, 48000] * 10:
            for _ in range(10):
                page.line.on_message(codec.encode(codec.Audio(bytes(640), rate)))
            await trio.sleep(10)
        assert page.line.reason is None
        for rate in range(44101, 44111):
            page.line.on_message(codec.encode(codec.Audio(bytes(2), rate)))
        assert page.line.reason == "too_fast"


async def test_a_flood_of_keys_is_the_callers_fault_and_no_crash(autojump_clock, caplog):
    async with browsing(make_agent(ScriptedLLM(["Yes."]))) as page:
        for _ in range(400):
            page.send("dtmf", {"buttons": ["1"] * 64})
        await trio.sleep(5)
    assert page.line.reason == "too_fast"
    assert "crashed" not in caplog.text


async def test_json_of_very_many_values_is_turned_down(autojump_clock):
    async with browsing(plain_agent(probe := Probe())) as page:
        for count in 60_000, 40_000:
            page.send("message", [[]] * count, label="pipeflow")
        await trio.sleep(1)
    taken = [each.message for each in probe.seen if isinstance(each, InputTransportMessageFrame)]
    assert list(map(len, taken)) == [40_000]
    assert [each["fatal"] for each in page.got("error")] == [False]


async def test_typed_text_is_bounded_and_valid_unicode(autojump_clock):
    llm = ScriptedLLM(["Yes."])
    async with browsing(make_agent(llm)) as page:
        for text in ["a" * 10_001, "  ", "half \ud83d"]:
            page.type(text)
        await trio.sleep(2)
    assert page.got("error") == [{"error": "A message may have 10,000 characters.", "fatal": False}]
    assert said(llm.requests[0]) == [("user", "half ?")]


@pytest.mark.parametrize(("format", "progressive"), [("PNG", 0), ("JPEG", 0), ("JPEG", 1)])
async def test_a_picture_reaches_the_stages_and_the_llm(format, progressive, autojump_clock):
    file, llm, seen = picture_file(format, progressive=progressive), ScriptedLLM(["Teal."]), Probe()
    async with browsing(make_agent(llm, extra=[seen])) as page:
        page.send("picture", b64encode(file).decode(), label="pipeflow")
        page.type("What is it?")
        await trio.sleep(2)
    assert InputImageRawFrame(file, (40, 30), format) in seen.seen
    url = f"data:image/{format.lower()};base64,{b64encode(file).decode()}"
    picture = [{"type": "image_url", "image_url": {"url": url}}]
    assert said(llm.requests[0]) == [("user", picture), ("user", "What is it?")]


@pytest.mark.parametrize(
    ("file", "problem"),
    [
        (b"<svg onload='alert(1)'/>", "PNG or JPEG"),
        (picture_file("GIF"), "PNG or JPEG"),
        (picture_file("JPEG")[:30], "damaged"),
        (picture_file("JPEG")[:-5], "damaged"),
        (picture_file()[:-20], "damaged"),
        (picture_file()[:-30] + b"?" + picture_file()[-29:], "damaged"),
        (picture_file(size=(8001, 1)), "8,000 pixels"),
        (picture_file() + bytes(3 << 20), "3 MB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_picture_is_refused_and_the_call_goes_on(file, problem, autojump_clock):
    llm = ScriptedLLM(["Yes."])
    async with browsing(make_agent(llm)) as page:
        page.send("picture", b64encode(file).decode(), label="pipeflow")
        page.type("Hi")
        await trio.sleep(2)
    assert problem in page.got("error")[0]["error"]
    assert said(llm.requests[0]) == [("user", "Hi")]


async def test_the_agents_pictures_and_messages_arrive_in_order(caplog):
    originals = [Image.effect_noise((7, 5), 60).convert(mode) for mode in ("L", "RGB", "RGBA")]
    frames = [
        *(OutputImageRawFrame(each.tobytes(), each.size, each.mode) for each in originals),
        OutputImageRawFrame(picture_file(), (40, 30), "PNG"),
        OutputImageRawFrame(b"abc", (7, 5), "RGB"),
        OutputTransportMessageFrame({"done": True}),
    ]

    async def agent(transport):
        async with open_pipeline([transport.input(), transport.output()]) as pipeline:
            await pipeline.queue_frames(frames)

    async with browsing(agent) as page:
        await page.line.closed.wait()
    assert [each["type"] for each in page.messages[1:6]] == [*["picture"] * 4, "message"]
    files = [b64decode(url.removeprefix("data:image/png;base64,")) for url in page.got("picture")]
    assert files.pop() == picture_file()
    assert [Image.open(BytesIO(each)).tobytes() for each in files] == [
        each.tobytes() for each in originals
    ]
    assert "3 bytes are not 7x5 RGB pixels" in caplog.text
