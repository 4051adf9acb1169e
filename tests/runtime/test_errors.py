"""P8: nothing fails silently. Also the errors for misuse."""

import pytest
import trio
from stages import Note, Probe, boom

from pipeflow import (
    BaseObserver,
    EndFrame,
    ErrorFrame,
    Pipeline,
    PipelineError,
    TextFrame,
    open_pipeline,
)
from pipeflow.testing import Pause, run_frames


async def test_a_stage_error_names_the_stage_and_frame_type_but_no_content(autojump_clock):
    with pytest.raises(PipelineError) as caught:
        async with open_pipeline([Probe(), Probe({TextFrame: boom}, name="Bad")]) as pipeline:
            await pipeline.queue_frame(TextFrame("my PIN is 1234"))
            await trio.sleep(99)
    assert trio.current_time() == 0
    assert str(caught.value) == "Bad (stage 2) raised KeyError on TextFrame"
    assert isinstance(caught.value.__cause__, KeyError)
    assert pipeline.end_reason == "error"


async def test_an_error_in_background_work_fails_the_pipeline():
    async def start(stage, _):
        stage.start_task(boom)

    with pytest.raises(PipelineError, match="KeyError in background work"):
        await run_frames(Probe({Note: start}), [Note()])


@pytest.mark.parametrize(
    "error", [ValueError(), KeyboardInterrupt(), ExceptionGroup("", [OSError()])]
)
async def test_an_exception_from_the_body_leaves_as_itself(error, autojump_clock):
    with pytest.raises(type(error)) as caught:
        async with open_pipeline([Probe()]):
            raise error
    assert caught.value is error


async def test_the_first_error_wins_and_later_ones_are_logged(caplog):
    class BadCleanup(Probe):
        cleanup = boom

    with pytest.raises(PipelineError, match="First"):
        await run_frames([Probe({Note: boom}, name="First"), BadCleanup()], [Note()])
    assert "BadCleanup (stage 2) raised KeyError in cleanup()" in caplog.text


async def test_one_failure_leaves_other_pipelines_alone(autojump_clock):
    async with open_pipeline([healthy := Probe()]) as other:
        with pytest.raises(PipelineError):
            await run_frames(Probe({Note: boom}), [Note()])
        await other.queue_frame(Note())
    assert healthy.seen[1:] == [Note(), EndFrame()]


def reporting(**options):
    errors = []
    stage = Probe({Note: lambda stage, _: stage.push_error("busy", **options)}, name="Provider")
    pipeline = Pipeline([Probe(), stage])
    pipeline.add_event_handler("on_error", errors.append)
    return pipeline, errors


async def test_trouble_is_logged_and_reported_once_and_the_call_goes_on(caplog):
    pipeline, errors = reporting()
    run = await run_frames(pipeline, [Note(), TextFrame("next")])
    assert errors == run.upstream == [ErrorFrame("busy")]
    assert caplog.messages == ["Provider: busy"]
    assert run.downstream.texts == ["next"]


async def test_fatal_trouble_is_reported_and_ends_the_call(autojump_clock):
    pipeline, errors = reporting(fatal=True)
    with pytest.raises(PipelineError, match="Provider: busy"):
        await run_frames(pipeline, [Note(), Pause(99)])
    assert (errors, trio.current_time()) == ([ErrorFrame("busy", fatal=True)], 0)


async def test_a_broken_error_handler_is_only_logged(caplog):
    pipeline, errors = reporting()
    pipeline.add_event_handler("on_error", boom)
    await run_frames(pipeline, [Note()])
    assert len(errors) == 1
    assert "A handler of on_error raised" in caplog.text


@pytest.mark.parametrize("is_async", [False, True])
async def test_an_observer_sees_every_push_and_its_trouble_is_an_error_frame(
    is_async, autojump_clock
):
    seen, errors = [], []

    def see(_, pushed):
        seen.append((pushed.source, pushed.frame, pushed.timestamp))
        raise KeyError

    async def see_slowly(self, pushed):
        await trio.sleep(0.1)
        see(self, pushed)

    class Broken(BaseObserver):
        handles = (Note,)
        on_push_frame = see_slowly if is_async else see

    pipeline = Pipeline([stage := Probe({Note: 1})])
    pipeline.add_event_handler("on_error", errors.append)
    run = await run_frames(pipeline, [Note()], observers=[Broken()])
    assert seen == [(None, Note(), 0), (stage, Note(), 1)]
    assert [(each.stage, each.error) for each in errors] == [("Broken", "raised KeyError on Note")]
    assert run.downstream == [Note()]


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ([Probe(), "tts"], "stage 2: expected a FrameProcessor, got str"),
        ([Probe], "got the class Probe: pass an instance"),
        ([Probe()] * 2, "stage 2: this Probe is in the pipeline twice"),
        ([], "at least one processor"),
        (Probe(), "expected a list of processors"),
    ],
)
def test_bad_stages_are_refused(stages, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Pipeline(stages)


async def test_a_processor_serves_one_pipeline():
    await run_frames(stage := Probe(), [])
    with pytest.raises(ValueError, match="Probe has already been used"):
        await run_frames(stage, [])
    assert stage.cleanups == 1


async def test_only_frames_can_be_queued_or_pushed(autojump_clock):
    async with open_pipeline([stage := Probe()]) as pipeline:
        with pytest.raises(TypeError, match="expected a Frame, got str"):
            await pipeline.queue_frames([Note(), "hello"])
        with pytest.raises(TypeError, match="got the class EndFrame: pass an instance"):
            await pipeline.queue_frame(EndFrame)
        with pytest.raises(TypeError, match="expected a Frame, got NoneType"):
            await stage.push_frame(None)
    assert Note() not in stage.seen
