"""Hands one processor its frames, and keeps count of what it has to do.

Every frame of every call passes through `receive` and `handle_frames`. They wait only when they
must, and keep to plain attribute tests, since each extra call is paid at every hop.
"""

from typing import TYPE_CHECKING

import trio
from trio.lowlevel import Abort, Task, checkpoint, reschedule, wait_task_rescheduled

from pipeflow.frames import Delivery, Frame, FrameDirection, InterruptionFrame
from pipeflow.runtime.errors import PipelineError, as_ordinary, unless_cancelled
from pipeflow.runtime.inbox import CAPACITY, LIMIT, Inbox
from pipeflow.runtime.link import DOWNSTREAM, FRAMES_PER_TURN, Link
from pipeflow.runtime.parking import WOKEN, park, parking_request
from pipeflow.runtime.work import AsyncCallback, Call, Work, current_work, give_way, unwinding

if TYPE_CHECKING:
    from pipeflow.runtime.processor import FrameProcessor
    from pipeflow.runtime.run import Run

ORDERED, SYSTEM, AMBIENT = Delivery.ORDERED, Delivery.SYSTEM, Delivery.AMBIENT

# A handler still unfinished after this many scheduler turns is waiting, not just yielding.
GRACE_TURNS = 4


class Stage(Link):
    __slots__ = (
        *("_ambient", "_inbox", "_ordered_in_hand", "_parked", "_producers", "_put", "_second"),
        *("_selective", "_system", "_waiting_on", "_wanted"),
        *("begun", "ending", "expectant", "holds", "load", "main", "others", "position"),
    )

    processor: "FrameProcessor"

    def __init__(self, processor: "FrameProcessor", run: "Run", position: int) -> None:
        self.processor = processor
        self.run = run
        self.position = position
        self.ending = False
        self.unseen_interruptions = 0
        self._selective = processor.handles != (Frame,) or bool(processor.ignores)
        self._wanted: dict[type[Frame], bool] = {}
        self._inbox = Inbox()
        self._put = self._inbox.put
        self._put((run.start_frame, DOWNSTREAM, SYSTEM))
        self.begun = False
        # Frames queued or in hand; how many of those are not ordered; how many are input audio.
        self.load, self._system, self._ambient = 1, 1, 0
        # Background work that counts as busy, and how much of that only waits for more input.
        self.holds = self.expectant = 0
        self.main = Work(run)
        self.others: dict[Work, None] = {}
        self._parked: Task | None = None
        self._producers: list[Task] = []
        # While the handler of an ordered item waits, a second task handles system frames.
        self._ordered_in_hand: object = None
        self._waiting_on: object = False
        self._second: Work | None = None

    def __str__(self) -> str:
        return f"{self.processor.name} (stage {self.position + 1})"

    @property
    def busy(self) -> bool:
        return self.is_busy(False)

    def is_busy(self, until_input: bool) -> bool:
        """With `until_input`, a stage that can do no more before its next frame is not busy."""
        return self.load > self._ambient or self.holds > (self.expectant if until_input else 0)

    @property
    def activity(self) -> str:
        if not self.begun:
            return "in setup()"
        return _describe(self.main.frame or (self._second.frame if self._second else None))

    def receive(
        self, frame: Frame, direction: FrameDirection, delivery: Delivery
    ) -> AsyncCallback | None:
        if self._selective:
            if delivery is AMBIENT and direction is DOWNSTREAM and self._is_past_use(frame):
                return self.run.tail.receive(frame, direction, delivery)
            if self._can_be_skipped_by(frame, delivery):
                neighbour = self.downstream if direction is DOWNSTREAM else self.upstream
                return neighbour.receive(frame, direction, delivery)
        if self.run.closing:
            if self.run.stopping:
                return give_way
            self._tell_drain()
        put = self._put
        put((frame, direction, delivery))
        self.load += 1
        if delivery is not ORDERED:
            self._system += 1
            if delivery is AMBIENT:
                self._ambient += 1
            if self._ordered_in_hand:
                self._start_second_task()
        if self._parked:
            reschedule(self._parked, WOKEN)
            self._parked = None
        if self.load < CAPACITY:
            return None
        if self.load > LIMIT:
            self.fail(f"fell {LIMIT:,} frames behind {self.activity}")
        return self._wait_for_room if delivery is ORDERED and direction is DOWNSTREAM else give_way

    def _is_past_use(self, frame: Frame) -> bool:
        """Input audio goes no further than the last stage that wants it."""
        run, kind = self.run, type(frame)
        if (last := run.last_to_want.get(kind)) is None:
            wanting = (stage.position for stage in run.stages if stage._wants(frame))
            last = run.last_to_want[kind] = max(wanting, default=-1)
        return self.position > last and not run.tail.listeners

    def _can_be_skipped_by(self, frame: Frame, delivery: Delivery) -> bool:
        """Only if the frame would overtake nothing that it couldn't overtake in the queue."""
        if self.load and (
            delivery is ORDERED or self._system or self._waiting_on is not self._ordered_in_hand
        ):
            return False
        return not self._wants(frame)

    def _wants(self, frame: Frame) -> bool:
        wanted = self._wanted.get(type(frame))
        if wanted is None:
            wanted = isinstance(frame, Call) or self.processor._wants(frame)
            self._wanted[type(frame)] = wanted
        return wanted

    async def _wait_for_room(self) -> None:
        run = self.run
        if self.load - self._system < CAPACITY or run.stopping or not run.started or unwinding():
            return await give_way()
        task = trio.lowlevel.current_task()

        def abort(_: object) -> Abort:
            self._producers.remove(task)
            return Abort.SUCCEEDED

        self._producers.append(task)
        await wait_task_rescheduled(abort)

    def _release_producers(self) -> None:
        for task in self._producers:
            reschedule(task)
        self._producers.clear()

    def interrupt(self, frame: InterruptionFrame, interrupter: Work | None) -> None:
        item = (frame, DOWNSTREAM, SYSTEM)
        if self.load:
            for dropped, _, delivery in self._inbox.interrupt(item):
                self._note_dropped(dropped)
                self.load -= 1
                self._system -= delivery is not ORDERED
                self._ambient -= delivery is AMBIENT
        else:
            self._put(item)
        self.load += 1
        self._system += 1
        self.unseen_interruptions += 1
        for work in (self.main, *self.others):
            if work.is_interruptible and work is not interrupter:
                work.dropped = True
                self._note_dropped(work.frame)
                work.scope.cancel()
        if self._ordered_in_hand and not self.main.dropped:
            self._start_second_task()
        self._tell_drain()
        self.wake()

    def _note_dropped(self, frame: Frame | None) -> None:
        first = self.run.dropped_at.get(type(frame), self.position)
        self.run.dropped_at[type(frame)] = min(first, self.position)

    def _tell_drain(self) -> None:
        if self.run.drain:
            self.run.drain.note_work_for(self)

    def stop(self) -> None:
        if self.main.frame is not None or self in self.run.setting_up:
            self.main.scope.cancel()
        for work in self.others:
            work.scope.cancel()
        self._release_producers()
        self.wake()

    def close(self) -> None:
        """Stages refer to each other, so their queues would otherwise wait for the collector."""
        del self._inbox, self._put

    def fail(self, problem: str, cause: BaseException | None = None) -> None:
        error = PipelineError(f"{self} {problem}", self.processor.name)
        error.__cause__ = cause
        self.run.fail(error)

    def _crashed(self, where: str, error: BaseException) -> None:
        error = unless_cancelled(error)
        if as_ordinary(error) is not None:
            self.fail(f"raised {type(error).__name__} {where}", error)
        else:  # such as KeyboardInterrupt, which lands in whichever task is running
            self.run.fail(error)

    def wake(self) -> None:
        if self._parked:
            reschedule(self._parked, WOKEN)
            self._parked = None

    def _abort_parking(self, _: object) -> Abort:
        self._parked = None
        return Abort.SUCCEEDED

    async def park(self) -> None:
        self._parked = trio.lowlevel.current_task()
        await park(parking_request(self._abort_parking))

    async def handle_frames(self, work: Work) -> None:
        run, processor, inbox = self.run, self.processor, self._inbox
        overtaken, receive = inbox.overtaken, inbox.receive
        is_main, task = work is self.main, trio.lowlevel.current_task()
        streak, request = 0, parking_request(self._abort_parking)
        while not (work.dropped or run.stopping):
            if not is_main:
                if not await self._system_frame_may_overtake():
                    return
                item = inbox.receive_system()
            elif not self.load or (self._second and self._second.frame is not None):
                streak, self._parked = 0, task
                await park(request)
                continue
            elif streak == FRAMES_PER_TURN:  # so that a burst doesn't starve other calls
                streak = 0
                await checkpoint()
                continue
            else:
                item = overtaken.popleft() if overtaken else receive()
            streak += 1
            frame, direction, delivery = item
            work.frame = frame
            if delivery is ORDERED:
                self._ordered_in_hand = item
                if self._system:
                    self._start_second_task()
            elif self.unseen_interruptions and isinstance(frame, InterruptionFrame):
                work.fresh_at = run.interruptions - self.unseen_interruptions + 1
            try:
                if frame.__class__ is Call:
                    await frame.callback()
                elif not self._selective or self._wants(frame):
                    await processor.process_frame(frame, direction)
                else:
                    await self._pass_on(frame, direction, delivery)
            except BaseException as error:
                self._crashed(_describe(frame), error)
            finally:
                work.frame = None
                self.load -= 1
                if delivery is ORDERED:
                    self._ordered_in_hand = None
                else:
                    self._system -= 1
                    if delivery is AMBIENT:
                        self._ambient -= 1
                    elif self.unseen_interruptions and isinstance(frame, InterruptionFrame):
                        self.unseen_interruptions -= 1
                if self._producers and self.load - self._system <= CAPACITY // 2:
                    self._release_producers()
                if run.timed:
                    run.note_handled(delivery)
                del item, frame  # a stage at rest keeps no frame alive
                if run.watchers and not self.is_busy(True):
                    run.watchers.check()

    async def _pass_on(self, frame: Frame, direction: FrameDirection, delivery: Delivery) -> None:
        neighbour = self.downstream if direction is DOWNSTREAM else self.upstream
        if wait := neighbour.receive(frame, direction, delivery):
            await wait()

    def _start_second_task(self) -> None:
        if self._second is None:
            work = self._second = Work(self.run)
            self.spawn(work, lambda: self.handle_frames(work), busy=False)

    async def _system_frame_may_overtake(self) -> bool:
        while self._system and (item := self._ordered_in_hand) and not self.main.dropped:
            if self._waiting_on is item:
                return True
            for _ in range(GRACE_TURNS):
                await checkpoint()
            self._waiting_on = item
        return False

    def spawn(self, work: Work, job: AsyncCallback, *, busy: bool) -> None:
        """Run `job` in the pipeline's nursery, as part of this stage."""
        if not self.run.stopping:
            self.others[work] = None
            if busy:
                self.hold()
            self.run.nursery.start_soon(self._run_job, work, job, busy, name=self.processor.name)

    async def _run_job(self, work: Work, job: AsyncCallback, busy: bool) -> None:
        current_work.set(work)
        try:
            with work.scope:
                await self.attempt("in background work", job)
        finally:
            del self.others[work]
            if work is self._second:
                self._second = None
                if self._system and self._ordered_in_hand and not self.main.dropped:
                    self._start_second_task()  # an interruption cut this one short
            if self.load or self.run.stopping:
                self.wake()
            if busy:
                self.release_hold()

    def hold(self) -> None:
        self.holds += 1
        self._tell_drain()

    def release_hold(self) -> None:
        self.holds -= 1
        if self.run.timed:
            self.run.note_handled(SYSTEM)
        if self.run.watchers and not self.is_busy(True):
            self.run.watchers.check()

    async def attempt(self, where: str, job: AsyncCallback) -> None:
        try:
            await job()
        except BaseException as error:
            self._crashed(where, error)


def _describe(frame: Frame | None) -> str:
    if frame is None or isinstance(frame, Call):
        return "in background work"
    return f"on {type(frame).__name__}"
