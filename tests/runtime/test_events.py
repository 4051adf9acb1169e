import pytest
from stages import Note, Probe, boom

from pipeflow import ErrorFrame
from pipeflow.testing import run_frames


class Doorbell(Probe):
    event_signatures = {"on_ring": ("who",)}  # noqa: RUF012


async def test_handlers_may_be_sync_or_async_with_or_without_the_emitter():
    bell, calls = Doorbell(), []

    @bell.event_handler("on_ring")
    async def with_emitter(emitter, who):
        calls.append((emitter, who))

    bell.add_event_handler("on_ring", calls.append)
    bell.add_event_handler("on_ring", lambda who, into=calls: into.append(who.upper()))
    await bell.emit_event("on_ring", "me")
    assert calls == [(bell, "me"), "me", "ME"]


def test_an_unknown_event_or_a_wrong_signature_fails_at_registration():
    with pytest.raises(ValueError, match="no event 'on_knock'; it has: on_ring"):
        Doorbell().event_handler("on_knock")
    with pytest.raises(TypeError, match=r"on_ring takes \(who\)"):
        Doorbell().add_event_handler("on_ring", lambda a, b, c: None)


async def test_a_handler_that_raises_is_an_error_frame_and_the_rest_still_run():
    bell, calls = Doorbell({Note: lambda stage, _: stage.emit_event("on_ring", "me")}), []
    bell.add_event_handler("on_ring", boom)
    bell.add_event_handler("on_ring", calls.append)
    run = await run_frames(bell, [Note()])
    assert run.upstream == [ErrorFrame("a handler of on_ring raised KeyError")]
    assert (calls, run.downstream) == (["me"], [Note()])
