"""Whatever one call raises, or leaves stuck in a thread, the others go on."""

import asyncio
import json
import signal
import threading
from contextlib import asynccontextmanager
from functools import partial

import pytest
import trio
from carrier import start
from lines import FakeLine, until
from stages import Probe

from pipeflow import (
    BaseObserver,
    PipelineError,
    StartFrame,
    open_pipeline,
    run_asyncio,
)
from pipeflow.bridge import run_blocking
from pipeflow.server import CallApp, load
from pipeflow.server.http import Request


class UnprintableError(BaseException):
    def __str__(self):
        raise RecursionError


def stray_cancellation():
    async def catch():
        with trio.move_on_after(0):
            try:
                await trio.sleep_forever()
            except trio.Cancelled as error:
                return error

    return trio.run(catch)


ERRORS = [
    asyncio.CancelledError(),
    KeyboardInterrupt(),
    SystemExit(),
    GeneratorExit(),
    UnprintableError(),
    BaseExceptionGroup("", [KeyboardInterrupt(), asyncio.CancelledError()]),
    stray_cancellation(),
]


def throw(error, *_):
    raise error


@asynccontextmanager
async def hosting():
    """Yields the app, and a function that starts a call with an agent and gives its line."""
    agents = []
    app = CallApp(lambda transport: agents.pop()(transport), unauthenticated=True, vad=lambda: None)

    async def call(agent):
        agents.append(agent)
        answer = app.admit(Request("GET", "/twilio", "", {}))
        nursery.start_soon(app.calls.host, line := FakeLine(), answer)
        await trio.testing.wait_all_tasks_blocked()
        line.on_message(json.dumps(start()))
        await until(lambda: not agents)
        return line

    async with trio.open_nursery() as nursery:
        await nursery.start(app.run)
        yield app, call
        nursery.cancel_scope.cancel()


async def status_of(app, path):
    return (await app.respond(Request("GET", path, "", {}))).status


async def in_the_body(error, transport):
    raise error


async def in_a_thread(error, transport):
    await run_blocking(partial(throw, error))


async def in_a_stage(error, transport):
    async def fail(stage, frame):
        raise error

    async with open_pipeline([transport.input(), Probe({StartFrame: fail})]):
        pass


async def in_a_handler(error, transport):
    transport.add_event_handler("on_client_connected", lambda call: throw(error))
    async with open_pipeline([transport.input()]):
        pass


async def in_an_observer(error, transport):
    class Failing(BaseObserver):
        def on_push_frame(self, pushed):
            raise error

    async with open_pipeline([transport.input()], observers=[Failing()]):
        pass


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
@pytest.mark.parametrize(
    "where", [in_the_body, in_a_thread, in_a_stage, in_a_handler, in_an_observer]
)
async def test_no_exception_reaches_another_call(where, error):
    async with hosting() as (app, call):
        app.calls.on_end.append(partial(throw, error))
        neighbour = await call(lambda _: trio.sleep_forever())
        line = await call(partial(where, error))
        await until(lambda: len(app.calls.active) == 1)
        goes_on = error is ERRORS[0] and where in (in_a_handler, in_an_observer)
        assert (line.reason, neighbour.reason) == ("ended" if goes_on else "error", None)


async def test_asyncios_cancellation_in_a_stage_is_that_stages_failure():
    async def fail(stage, frame):
        raise asyncio.CancelledError

    with pytest.raises(PipelineError, match="raised CancelledError on StartFrame"):
        async with open_pipeline([Probe({StartFrame: fail})]):
            pass


def test_a_real_ctrl_c_that_lands_in_a_call_still_stops_the_server():
    async def interrupted(transport):
        signal.raise_signal(signal.SIGINT)

    async def main():
        async with hosting() as (_, call):
            await call(interrupted)
            await trio.sleep(20)

    with pytest.raises(BaseExceptionGroup) as caught:
        trio.run(main)
    assert caught.group_contains(KeyboardInterrupt)


async def test_the_shared_asyncio_loop_outlives_a_task_that_exits():
    async def exit_later():
        asyncio.get_running_loop().call_soon(throw, SystemExit())

    await run_asyncio(exit_later)
    assert await run_asyncio(asyncio.sleep, 0, "alive") == "alive"


@pytest.fixture
def stuck():
    """A blocking function that returns only when the test sets its event, or ends."""
    event = threading.Event()
    yield event
    event.set()


async def get_stuck(run, count, transport):
    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(run)
        await transport.line.closed.wait()
        nursery.cancel_scope.cancel()


@pytest.mark.parametrize("run", [run_blocking, trio.to_thread.run_sync])
async def test_threads_that_are_stuck_in_some_calls_keep_no_other_waiting(run, stuck):
    async with hosting() as (app, call):
        try:
            for _ in range(5):
                await call(partial(get_stuck, partial(run, stuck.wait), 60))
            line = await call(lambda _: run(int))
            await until(lambda: line.reason)
            assert (line.reason, await status_of(app, "/ready")) == ("ended", 200)
        finally:
            stuck.set()


async def test_a_server_short_of_trios_threads_is_not_ready(stuck, monkeypatch):
    monkeypatch.setattr(load, "SHARED_THREADS", 50)
    async with hosting() as (app, call):
        try:
            await call(partial(get_stuck, partial(trio.to_thread.run_sync, stuck.wait), 46))
            await until(lambda: app.calls.unavailable)
            assert "threads" in app.calls.unavailable
            assert await status_of(app, "/ready") == 503
        finally:
            stuck.set()
        await until(lambda: not app.calls.unavailable)


async def test_a_server_full_of_abandoned_threads_asks_for_a_restart_once_idle(stuck, monkeypatch):
    monkeypatch.setattr(load, "MOST_STUCK", 3)
    begun = []

    def block():
        begun.append(True)
        stuck.wait()

    async with hosting() as (app, call):
        neighbour = await call(lambda transport: transport.line.closed.wait())
        line = await call(partial(get_stuck, partial(run_blocking, block), 3))
        await until(lambda: len(begun) == 3)
        line.close("hang_up")
        await until(lambda: len(app.calls.active) == 1)
        assert [await status_of(app, path) for path in ("/ready", "/health")] == [503, 200]
        neighbour.close("hang_up")
        await until(lambda: not app.calls.active)
        assert await status_of(app, "/health") == 503
        stuck.set()
        await until(lambda: not app.calls.unavailable)
        assert await status_of(app, "/health") == 200
