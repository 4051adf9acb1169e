"""Endings, leaks, branches and gates."""

import gc
import threading
import weakref

import pytest
import trio
import trio.testing
from carrier import Carrier
from faults.scenes import Typed, conversation, now
from stages import Probe, Speaker, audio, make_agent

from pipeflow import (
    AudioRawFrame,
    EndFrame,
    FrameDirection,
    FrameProcessor,
    GatedAggregator,
    OutputAudioRawFrame,
    ParallelPipeline,
    PipelineError,
    StartFrame,
    StatelessTextTransformer,
    TextFrame,
    open_pipeline,
)
from pipeflow.testing import (
    At,
    Pause,
    ScriptedLLM,
    ScriptedTTS,
    assert_frames,
    run_frames,
    simulate_call,
)

TEN_SECONDS = "word " * 20


async def test_f1_a_write_that_never_returns_does_not_hang_the_end(turns, autojump_clock):
    class Blocked(Speaker):
        async def write_audio(self, audio):
            await trio.sleep_forever()

    probes = [Probe(), Probe()]
    stages = conversation(turns, ["Hello."], ScriptedTTS(), probes[0], Blocked(), probes[1])
    with pytest.raises(PipelineError, match="Blocked"):
        await run_frames(stages, [Typed("Hi"), Pause(1), EndFrame()], drain_timeout=5)
    assert (now(), [each.cleanups for each in probes]) == (6, [1, 1])


async def test_f1_a_cancel_cuts_a_stuck_end_short(autojump_clock):
    async with open_pipeline([stage := Probe({EndFrame: 60})]) as pipeline:
        await pipeline.queue_frame(EndFrame())
        await trio.sleep(1)
        await pipeline.cancel()
    assert (now(), stage.cleanups, pipeline.end_reason) == (1, 1, "cancelled")


async def test_f10_a_hundred_calls_leave_no_processor_frame_or_thread(turns, autojump_clock):
    class Watch(FrameProcessor):
        async def process_frame(self, frame, direction):
            if isinstance(frame, StartFrame):
                alive.extend(map(weakref.ref, self.pipeline.processors))
            elif isinstance(frame, AudioRawFrame):
                alive.append(weakref.ref(frame))
            await self.push_frame(frame, direction)

    class Voice(ScriptedTTS):
        async def push_frame(self, frame, direction=FrameDirection.DOWNSTREAM):
            alive.append(weakref.ref(frame))
            await super().push_frame(frame, direction)

    async def script(caller):
        with trio.move_on_after(10):
            await caller.say("Tell me more")
            await trio.sleep_forever()

    async def one_call():
        agent = make_agent(ScriptedLLM([TEN_SECONDS]), tts=Voice(), extra=[Watch()], **turns)
        call = await simulate_call(agent, script)
        assert (call.duration, len(call.heard)) == (10, 1)

    alive = []
    await one_call()
    threads = set(threading.enumerate())
    for _ in range(99):
        await one_call()
    await trio.sleep(1)
    gc.collect()
    assert len(alive) > 1000
    assert [each() for each in alive if each()] == []
    assert set(threading.enumerate()) <= threads  # an earlier test's idle thread may have gone


class Steps(trio.abc.Instrument):
    count = 0

    def before_task_step(self, task):
        self.count += 1


async def test_f11_endless_audio_stops_with_the_socket(turns, autojump_clock):
    class Music(FrameProcessor):
        async def setup(self):
            self.start_task(self.play, daemon=True)

        async def play(self):
            while True:
                await trio.sleep(0.02)
                await self.push_frame(OutputAudioRawFrame(bytes(320), 8000))

    async with trio.open_nursery() as nursery:
        carrier, tried = Carrier(nursery), []
        transport, send = carrier.transport, carrier.transport.send_payload
        transport.send_payload = lambda payload: (tried.append(now()), send(payload))
        stages = [transport.input(), *conversation(turns, [""], Music(), transport.output())]
        async with open_pipeline(stages) as pipeline:
            await trio.sleep(1)
            trio.lowlevel.add_instrument(steps := Steps())
            carrier.line.close("hang_up")
            await pipeline.wait()
        assert now() == 1
        nursery.cancel_scope.cancel()
    assert len(tried) > 40
    assert sum(at >= 1 for at in tried) <= 1
    assert steps.count < 200


async def test_f11_twenty_calls_keep_the_time_of_one(turns, autojump_clock):
    async def one_call(writes):
        began, stages = now(), conversation(turns, [TEN_SECONDS], ScriptedTTS(), out := Speaker())
        async with open_pipeline(stages) as pipeline:
            await pipeline.queue_frame(Typed("Hi"))
            for tick in range(500):
                await trio.sleep_until(began + 0.02 * tick)
                await pipeline.queue_frame(audio())
        writes.append([round(at - began, 6) for at in out.writes])

    alone, together, tasks = [], [], []
    await one_call(alone)
    async with trio.open_nursery() as nursery:
        for _ in range(20):
            nursery.start_soon(one_call, together)
        for seconds in 1, 8:
            await trio.sleep(seconds)
            await trio.testing.wait_all_tasks_blocked()
            tasks.append(trio.lowlevel.current_statistics().tasks_living)
    assert (len(alone[0]), together) == (100, alone * 20)
    assert tasks[0] == tasks[1]


@pytest.mark.parametrize("lockstep", [True, False])
async def test_f12_frames_come_out_of_two_branches_once_and_are_not_kept(lockstep):
    branches = ParallelPipeline([FrameProcessor()], [FrameProcessor()], lockstep=lockstep)
    async with open_pipeline([branches]) as pipeline:
        output, frames = pipeline.output(), [audio(), audio(), audio(), TextFrame("hi")]
        await pipeline.queue_frames(frames)
        await trio.testing.wait_all_tasks_blocked()
        assert [id(output.receive_nowait()) for _ in range(4)] == list(map(id, frames))
        with pytest.raises(trio.WouldBlock):
            output.receive_nowait()
        references, frames = list(map(weakref.ref, frames)), None
        gc.collect()
        assert [each() for each in references] == [None] * 4


async def test_f12_each_branch_works_at_its_own_pace_and_the_end_comes_once():
    parallel = ParallelPipeline([Probe({TextFrame: 2})], [StatelessTextTransformer(str.upper)])
    run = await run_frames(parallel, [TextFrame("hi"), EndFrame()])
    assert_frames(run.downstream, [At(0, TextFrame("HI")), At(2, TextFrame("hi")), At(2, EndFrame)])


def closed_gate(**options):
    return GatedAggregator(lambda _: False, lambda _: False, **options)


async def test_f13_a_request_to_end_passes_a_closed_gate(turns, autojump_clock):
    class Leaves(FrameProcessor):
        async def setup(self):
            self.start_task(self.leave, daemon=True)

        async def leave(self):
            await trio.sleep(1)
            await self.push_frame(EndFrame(), FrameDirection.UPSTREAM)

    stages = conversation(
        turns, ["Held."], closed_gate(), Leaves(), ScriptedTTS(), out := Speaker()
    )
    async with open_pipeline(stages) as pipeline:
        await pipeline.queue_frame(Typed("Hi"))
        await pipeline.wait()
    assert (now(), out.writes) == (1, [])


async def test_f13_a_gate_with_no_verdict_opens_in_time(turns):
    stages = conversation(
        turns, ["Hello there."], closed_gate(timeout=3), ScriptedTTS(), out := Speaker()
    )
    await run_frames(stages, [Typed("Hi"), Pause(9)])
    assert (out.words, out.writes[0], len(out.played)) == ("Hello there.", 3, 16_000)
