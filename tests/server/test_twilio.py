"""Twilio's webhook and stream over real sockets. Twilio's own SDK signs, and models the TwiML."""

import base64
import json
import wave
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlencode, urlsplit
from xml.etree import ElementTree

import httpx
import pytest
import trio
from carrier import CALL, CALLER, DESK, OURS, TOKEN, lose_answer, refuse, rest_api, start
from lines import serving, until
from twilio.request_validator import RequestValidator
from twilio.twiml.voice_response import VoiceResponse
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.trio.client import connect

from pipeflow import LLMContext, LLMContextAggregatorPair, ToolContext, open_pipeline
from pipeflow.audio import mulaw
from pipeflow.audio.convert import AudioConverter
from pipeflow.server import CallApp
from pipeflow.server.http import Request
from pipeflow.testing import ScriptedLLM, ScriptedSTT, ScriptedTTS, ToolCall
from pipeflow.transports import transfer
from pipeflow.transports.base import CallInfo
from pipeflow.transports.twilio import TwilioAccount, dial, switchboard

PUBLIC = "https://agent.example"
URL = f"{PUBLIC}/twilio"
FORM = {"CallSid": CALL, "From": CALLER, "To": OURS, "Direction": "inbound", "CallerCity": ""}
OTHER = "CA" + "1".zfill(32)
HANG_UP = {"Status": "completed"}
sign = RequestValidator(TOKEN).compute_signature


@pytest.fixture(autouse=True)
def no_real_account(monkeypatch):
    monkeypatch.delenv("TWILIO_AUTH_TOKEN", raising=False)
    monkeypatch.setattr(transfer, "POLL_EVERY", 0.001)


async def nobody(transport):
    pass


def app_with(**options):
    account = TwilioAccount(auth_token=TOKEN, base_url="http://127.0.0.1")  # no call is started
    return CallApp(nobody, **{"twilio": account, "public_url": PUBLIC, **options})


def webhook(form=FORM, url=URL, signature=None, root="", **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    headers["x-twilio-signature"] = sign(url, form) if signature is None else signature
    return Request("POST", "/twilio", urlsplit(url).query, headers, urlencode(form).encode(), root)


def parameters_in(twiml):
    found = ElementTree.fromstring(twiml).iter("Parameter")
    return {each.get("name"): each.get("value") for each in found}


def same_xml(ours, theirs):
    return ElementTree.canonicalize(ours) == ElementTree.canonicalize(str(theirs))


@asynccontextmanager
async def phoning(server, form=FORM, url=URL, stream_to=None):
    """Does what Twilio does with a call: the webhook, and then the stream that it names."""
    async with httpx.AsyncClient(verify=False, trust_env=False) as client:
        headers = {"X-Twilio-Signature": sign(url, form)}
        answer = await client.post(url.replace(PUBLIC, server.url), data=form, headers=headers)
    named = ElementTree.fromstring(answer.text).find("Connect/Stream").get("url")
    local = f"ws://127.0.0.1:{(stream_to or server).port}/twilio"
    headers = {"X-Twilio-Signature": sign(named, {})}
    with trio.fail_after(30):
        async with connect(local, additional_headers=headers, proxy=None) as socket:
            await socket.send(json.dumps({"event": "connected"}))
            await socket.send(json.dumps(start(parameters_in(answer.text))))
            yield socket


def served(agent, twilio, **options):
    options = {"vad": lambda: None, **options}
    return serving(agent, twilio=twilio.account, public_url=PUBLIC, **options)


@pytest.mark.parametrize("fallback", [None, DESK, "sip:desk@example.com", "client:desk"])
async def test_the_twiml_is_a_stream_and_then_the_rescue(fallback):
    apology = "Sorry <Hangup/> & goodbye."
    response = await app_with(apology=apology, fallback_number=fallback).respond(webhook())
    expected = VoiceResponse()
    stream = expected.connect().stream(url="wss://agent.example/twilio")
    for name, value in parameters_in(response.body).items():
        stream.parameter(name=name, value=value)
    if fallback is None:
        expected.say(apology)
    elif fallback.startswith("client:"):
        expected.dial().client("desk")
    else:
        getattr(expected.dial(), "number" if fallback == DESK else "sip")(fallback)
    assert same_xml(response.body, expected)
    assert response.content_type.startswith("text/xml")


async def test_no_rescue_follows_for_a_machine_or_with_no_way_to_hang_up():
    for app, form in [
        (app_with(fallback_number=DESK), FORM | {"AnsweredBy": "machine_end_beep"}),
        (app_with(twilio=None, unauthenticated=True), FORM),
    ]:
        verbs = ElementTree.fromstring((await app.respond(webhook(form))).body)
        assert [each.tag for each in verbs] == ["Connect"]


@pytest.mark.parametrize(
    ("public_url", "signed", "headers"),
    [
        (PUBLIC, "https://agent.example:443/twilio", {}),
        (f"{PUBLIC}:8443/bot/", f"{PUBLIC}/bot/twilio?team=a+b&x=%3F", {}),
        (PUBLIC, f"{URL}?why=?", {}),
        (None, "http://agent.example:8000/twilio", {"host": "agent.example:8000"}),
        (None, URL, {"host": "agent.example", "x_forwarded_proto": "https"}),
        (None, "http://a.example/m/twilio", {"x_forwarded_host": "a.example, b", "root": "/m"}),
    ],
)
async def test_the_signature_is_checked_against_the_public_address(public_url, signed, headers):
    response = await app_with(public_url=public_url).respond(webhook(url=signed, **headers))
    assert response.status == 200


@pytest.mark.parametrize(
    "request_",
    [
        webhook(signature=""),
        webhook(signature="é"),
        webhook(signature=RequestValidator("another").compute_signature(URL, FORM)),
        webhook(FORM | {"From": DESK}, signature=sign(URL, FORM)),
        webhook(url=f"{URL}?admin=1", signature=sign(URL, FORM)),
        webhook(url="https://other.example/twilio", x_forwarded_host="other.example"),
    ],
)
async def test_a_wrong_signature_is_refused(request_):
    response = await app_with().respond(request_)
    assert (response.status, "signature" in response.body) == (403, True)


async def test_without_a_token_both_routes_refuse_and_say_why():
    app = app_with(twilio=None)
    request = webhook(signature=RequestValidator("").compute_signature(URL, FORM))
    for response in (await app.respond(request), app.admit(request)):
        assert (response.status, "set TWILIO_AUTH_TOKEN" in response.body) == (403, True)


def test_a_fallback_number_is_checked_at_the_start():
    with pytest.raises(ValueError, match="fallback_number must be written"):
        app_with(fallback_number="555")
    with pytest.raises(ValueError, match="set TWILIO_AUTH_TOKEN"):
        app_with(fallback_number=DESK, twilio=None)


@pytest.mark.parametrize("query", ["pipeflow_data=!", "pipeflow_data=W10", "a=" + "x" * 20_000])
async def test_unusable_parameters_are_refused(query):
    assert (await app_with().respond(webhook(url=f"{URL}?{query}"))).status == 400


async def test_a_server_with_no_room_says_so_at_the_webhook():
    app = app_with()
    app.calls.is_draining = True
    assert (await app.respond(webhook())).status == 503


async def test_the_stream_needs_its_own_signature():
    async with rest_api() as twilio, served(nobody, twilio) as server:
        url = f"ws://127.0.0.1:{server.port}/twilio"
        for headers in ({}, {"X-Twilio-Signature": sign(URL, FORM)}):
            with pytest.raises(InvalidStatus, match="403"):
                async with connect(url, additional_headers=headers, proxy=None):
                    pass
        headers = {"X-Twilio-Signature": sign("wss://agent.example/twilio/", {})}
        async with connect(url, additional_headers=headers, proxy=None):
            await until(lambda: server.app.calls.active)


async def call_as_the_agent_sees_it(twilio, form, url):
    """The webhook goes to one server and the stream to another."""
    calls = []

    async def agent(transport):
        calls.append(transport.call)

    async with (
        served(nobody, twilio) as first,
        served(agent, twilio) as second,
        phoning(first, form, url, stream_to=second) as socket,
    ):
        await socket.wait_closed()
    return calls[0]


@pytest.mark.parametrize(
    ("from_", "caller"), [(CALLER, CALLER), ("Anonymous", None), ('"/><Dial>\0', '"/><Dial>\0')]
)
async def test_the_agent_knows_an_inbound_call(from_, caller):
    async with rest_api() as twilio:
        form = FORM | {"From": from_, "admin": "1"}
        call = await call_as_the_agent_sees_it(twilio, form, f"{URL}?team=sales")
    parameters = {"team": "sales"}
    assert call == CallInfo(call.id, "phone", caller, OURS, "inbound", parameters, None, CALL)


async def test_an_outbound_calls_data_reaches_whichever_server_answers():
    data = {"name": 'Zoë "<&#?>" 李', "visits": [1, None], "notes": "x" * 2700}
    async with rest_api(["in-progress machine_end_beep"]) as twilio:
        await dial(CALLER, from_=OURS, url=f"{URL}?team=a", data=data, account=twilio.account)
        form = {"From": OURS, "To": CALLER, "Direction": "outbound-api"}
        form["AnsweredBy"], url = "machine_end_beep", twilio.created[0]["Url"]
        call = await call_as_the_agent_sees_it(twilio, form, url)
    assert (call.caller, call.direction, call.answered_by) == (CALLER, "outbound", "machine")
    assert call.parameters == {"team": "a", **data}
    parameters = parameters_in((await app_with().respond(webhook(form, url))).body)
    assert max(len(name + value) for name, value in parameters.items()) < 500


@pytest.mark.parametrize("crashes", [False, True])
async def test_only_a_crash_leaves_the_caller_on_the_line_for_the_rescue(crashes):
    async def agent(transport):
        assert not crashes

    async with rest_api() as twilio, served(agent, twilio) as server, phoning(server) as socket:
        await socket.wait_closed()
        assert twilio.updates == ([] if crashes else [(CALL, HANG_UP)])


async def transferring(*course, faults=(), leaves_when=None):
    """The result and the end reason of a call that only transfers, and what Twilio was asked."""
    results, reasons = [], []

    async def agent(transport):
        results.append(await transport.transfer(DESK))

    async with rest_api(course, faults=faults) as twilio, served(agent, twilio) as server:
        server.app.calls.on_end.append(lambda transport: reasons.append(transport.end_reason))
        async with phoning(server) as socket:
            if leaves_when:
                await until(lambda: leaves_when(twilio))
                with suppress(ConnectionClosed):
                    await socket.send('{"event":"stop"}')
            await until(lambda: reasons)
    return (*results, *reasons), twilio


@pytest.mark.parametrize("faults", [(), (None, lose_answer)])
async def test_an_answered_transfer_joins_the_two_calls(faults):
    ending, twilio = await transferring(
        "ringing", "in-progress", faults=faults, leaves_when=lambda twilio: twilio.updates
    )
    [other], [(moved, fields)] = twilio.created, twilio.updates
    meeting = VoiceResponse()
    meeting.dial().conference(f"transfer-{CALL}", beep=False, end_conference_on_exit=True)
    assert (other["To"], other["From"], moved) == (DESK, OURS, CALL)
    assert same_xml(other["Twiml"], meeting)
    assert same_xml(fields["Twiml"], meeting)
    assert ending == ("connected", "transferred")


@pytest.mark.parametrize(("status", "result"), [("busy", "busy"), ("no-answer", "no_answer")])
async def test_an_unanswered_transfer_never_moves_the_caller(status, result):
    ending, twilio = await transferring("ringing", status)
    assert (ending, twilio.updates) == ((result, "ended"), [(CALL, HANG_UP)])


async def test_a_caller_who_hangs_up_stops_the_ringing():
    ending, twilio = await transferring("ringing", leaves_when=lambda twilio: twilio.created)
    assert (ending, twilio.updates) == (("hung_up", "hang_up"), [(OTHER, HANG_UP)])


@pytest.mark.parametrize("status", [400, 500])
async def test_a_failure_to_join_lets_the_other_side_go(status, monkeypatch):
    monkeypatch.setattr(switchboard, "STOPS_WITHIN", 0.01)
    ending, twilio = await transferring("in-progress", faults=[None, refuse(status)])
    assert (ending, twilio.updates) == (("failed", "ended"), [(OTHER, HANG_UP), (CALL, HANG_UP)])


async def test_a_caller_is_not_left_waiting_for_someone_who_has_gone():
    _, twilio = await transferring("in-progress", "completed")
    assert ElementTree.fromstring(twilio.updates[-1][1]["Twiml"])[0].tag == "Say"


async def test_a_whole_call_with_real_speech(jfk):
    with wave.open(str(jfk)) as recording:
        phrase = AudioConverter(8000, 1).convert(recording.readframes(35_200), 16_000, 1)
    audio, context, played = mulaw.encode(phrase + bytes(16_000)), LLMContext(), bytearray()

    async def agent(transport):
        async def put_through(ctx: ToolContext):
            ctx.end_call()
            return await transport.transfer(DESK, "One moment.", say=ctx.say)

        context.set_tools([put_through])
        user, assistant = LLMContextAggregatorPair(context)
        stt, tts = ScriptedSTT(["A person, please."]), ScriptedTTS(seconds_per_word=0.2)
        llm = ScriptedLLM([ToolCall("put_through"), "They are busy. Goodbye."])
        stages = [transport.input(), stt, user, llm, tts, transport.output(), assistant]
        async with open_pipeline(stages) as pipeline:
            await pipeline.wait()

    async with (
        rest_api(["ringing", "busy"]) as twilio,
        serving(agent, twilio=twilio.account, public_url=PUBLIC) as server,
        phoning(server) as socket,
    ):
        at_hang_up = []
        twilio.on_update = lambda *update: at_hang_up.append((*update, len(played)))
        for at in range(0, len(audio), 160):
            payload = base64.b64encode(audio[at : at + 160]).decode()
            await socket.send(json.dumps({"event": "media", "media": {"payload": payload}}))
        async for text in socket:
            if (message := json.loads(text))["event"] == "mark":
                await socket.send(text)
            else:
                played += base64.b64decode(message["media"]["payload"])
    said = [each["content"] for each in context.messages]
    assert said == ["A person, please.", "One moment.", "busy", "They are busy. Goodbye."]
    assert at_hang_up == [(CALL, HANG_UP, 6 * 1600)]
