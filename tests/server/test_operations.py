import re

import pytest
import trio
from commands import get, metrics, phoning, until_metric
from lines import FakeLine, serving, until
from prometheus_client import REGISTRY, Counter
from websockets.exceptions import ConnectionClosed, InvalidStatus

from pipeflow import EndFrame, ErrorFrame, LLMContext, LLMContextAggregatorPair, open_pipeline
from pipeflow.server import CallApp, Limits
from pipeflow.server.http import Request
from pipeflow.testing import ScriptedLLM, ScriptedSTT, ScriptedTTS
from pipeflow.transports.base import CallInfo
from pipeflow.transports.remote import RemoteTransport


async def listen(transport):
    async with open_pipeline([transport.input(), transport.output()]) as pipeline:
        await pipeline.wait()


async def test_a_full_server_is_healthy_but_not_ready_and_a_probe_is_no_refusal(caplog):
    async with serving(listen, unauthenticated=True, limits=Limits(calls=1)) as server:
        assert (await get(f"{server.url}/ready")).status_code == 200
        async with phoning(server.url) as phone:
            ready = await get(f"{server.url}/ready")
            assert (ready.status_code, ready.text) == (
                503,
                "this server has its limit of 1 calls\n",
            )
            assert (await get(f"{server.url}/health")).status_code == 200
            assert "Refused" not in caplog.text
            with pytest.raises(InvalidStatus):
                async with phoning(server.url):
                    pass
            counts = await metrics(server.url)
            assert (counts["calls_active"], counts["calls_refused_total 503"]) == (1, 1)
            await phone.hang_up()
        await until_metric(server.url, "calls_ended_total hang_up", 1)
        assert (await metrics(server.url))["calls_active"] == 0
        assert (await get(f"{server.url}/ready")).status_code == 200


async def test_a_busy_loop_turns_calls_away_until_it_has_calmed_down(monkeypatch):
    monkeypatch.setattr("pipeflow.server.load.MEMORY", 0.4)
    async with serving(listen, unauthenticated=True, limits=Limits(load=0.1)) as server:
        calls = server.app.calls
        async with phoning(server.url):
            with trio.fail_after(20):
                while not calls.unavailable:
                    await trio.lowlevel.checkpoint()
            assert "too busy" in calls.unavailable
            await until(lambda: not calls.unavailable)


async def test_errors_are_counted_and_no_label_holds_an_agents_text():
    async def ends_in_its_own_words(transport):
        async with open_pipeline([transport.input(), transport.output()]) as pipeline:
            await pipeline.queue_frames([ErrorFrame("Ada's card failed"), EndFrame("Ada left")])
            await pipeline.wait()

    async def crashes(transport):
        raise KeyError("Ada")

    async def broken_route(request):
        raise KeyError("Ada")

    agents = [crashes, ends_in_its_own_words]
    async with serving(lambda each: agents.pop()(each), unauthenticated=True) as server:
        server.app.routes["GET", "/broken"] = broken_route
        await get(f"{server.url}/broken")
        await get(f"{server.url}/Ada")
        for reason in "other", "error":
            async with phoning(server.url) as phone:
                with pytest.raises(ConnectionClosed):
                    await phone.next("nothing")
                await until_metric(server.url, f"calls_ended_total {reason}", 1)
        counts = await metrics(server.url)
    assert [counts[f"errors_total {each}"] for each in ("pipeline", "call", "route")] == [1, 1, 1]
    assert counts["calls_started_total phone"] == 2
    assert [name for name in counts if "Ada" in name or "404" in name] == []


async def test_an_idle_call_is_counted_as_such():
    async def gives_up(transport):
        async with open_pipeline([transport.input(), transport.output()]) as pipeline:
            await pipeline.queue_frame(EndFrame("idle"))

    async with serving(gives_up, unauthenticated=True) as server:
        async with phoning(server.url) as phone:
            with pytest.raises(ConnectionClosed):
                await phone.next("nothing")
        assert (await metrics(server.url))["calls_ended_total idle"] == 1


async def test_metrics_are_kept_from_a_proxy_and_include_the_applications_own():
    bookings = Counter("bookings", "Tables booked.")
    try:
        bookings.inc(3)
        async with serving(listen) as server:
            assert (await metrics(server.url))["bookings_total"] == 3
            for header in "x-forwarded-for", "forwarded":
                assert (await get(f"{server.url}/metrics", **{header: "x"})).status_code == 404
    finally:
        REGISTRY.unregister(bookings)


async def test_turn_delay_runs_from_the_pause_to_the_first_audio(autojump_clock, jfk):
    async def agent(transport):
        user, assistant = LLMContextAggregatorPair(LLMContext())
        services = [ScriptedSTT(["Hello."]), user, ScriptedLLM(["Hi."], delay=0.6), ScriptedTTS()]
        stages = [transport.input(), *services, transport.output(), assistant]
        async with open_pipeline(stages) as pipeline:
            answered.set()
            await pipeline.wait()

    answered, line, app = trio.Event(), FakeLine(), CallApp(agent, unauthenticated=True)
    transport = None

    def answer(line, id):
        nonlocal transport
        transport = Plain(line, CallInfo(id, "phone"), app.vad(), sample_rate=8000, chunk=1, lead=1)
        transport.ready.set()
        return transport

    async with trio.open_nursery() as nursery:
        await nursery.start(app.run)
        nursery.start_soon(app.calls.host, line, answer)
        await answered.wait()
        transport.hear(jfk.read_bytes()[100:70_500] + bytes(32_000), 16_000)
        await until(lambda: line.sent)
        text = (await app.respond(Request("GET", "/metrics", "", {}))).content.decode()
        nursery.cancel_scope.cancel()
    assert "pipeflow_turn_delay_seconds_count 1.0" in text
    # The rest of the silence that ends a turn, then the LLM.
    assert float(re.search(r"delay_seconds_sum (.*)", text)[1]) == pytest.approx(0.6)


class Plain(RemoteTransport):
    def send_audio(self, pcm):
        self.line.send(pcm)
