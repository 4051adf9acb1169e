"""Runs one processor in its own task, and keeps count of what it has to do.

Every frame of every call passes through `receive` and `_handle_frames`. They wait only when they
must, and keep to plain attribute tests, since each extra call is paid at every hop.
"""

from typing import TYPE_CHECKING

import trio
from trio.lowlevel import Abort, ParkingLot, Task, checkpoint, reschedule, wait_task_rescheduled

from pipeflow.frames import CancelFrame, Delivery, Frame, FrameDirection, InterruptionFrame
from pipeflow.runtime.errors import PipelineError, logger, unless_cancelled
from pipeflow.runtime.inbox import CAPACITY, LIMIT, Inbox
from pipeflow.runtime.link import DOWNSTREAM, Link
from pipeflow.runtime.work import AsyncCallback, Call, Work, current_work, give_way, unwinding

if TYPE_CHECKING:
    from pipeflow.runtime.processor import FrameProcessor
    from pipeflow.runtime.run import Run

ORDERED, SYSTEM, AMBIENT = Delivery.ORDERED, Delivery.SYSTEM, Delivery.AMBIENT

# A handler still unfinished after this many scheduler turns is waiting, not just yielding.
GRACE_TURNS = 4


class Stage(Link):
    __slots__ = (
        *("_ambient", "_begun", "_inbox", "_main", "_ordered_in_hand", "_others", "_parked"),
        *("_queued", "_room", "_second", "_selective", "_system", "_waiting_on", "_wanted"),
        *("dropped", "ending", "expectant", "holds", "load", "position"),
    )

    processor: "FrameProcessor"

    def __init__(self, processor: "FrameProcessor", run: "Run", position: int) -> None:
        self.processor = processor
        self.run = run
        self.position = position
        self.ending = False
        # The types of frame that the latest interruption dropped here.
        self.dropped: set[type] = set()
        self.unseen_interruptions = 0
        self._selective = processor.handles != (Frame,) or bool(processor.ignores)
        self._wanted: dict[type[Frame], bool] = {}
        self._inbox = Inbox()
        self._inbox.put((run.start_frame, DOWNSTREAM, SYSTEM))
        self._begun = False
        self._queued = 1
        # Frames queued or in hand; how many of those are not ordered; how many are input audio.
        self.load, self._system, self._ambient = 1, 1, 0
        # Background work that counts as busy, and how much of that only waits for more input.
        self.holds = self.expectant = 0
        self._main = Work(run)
        self._others: dict[Work, None] = {}
        self._parked: Task | None = None
        self._room: ParkingLot | None = None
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
        if not self._begun:
            return "in setup()"
        return _describe(self._main.frame or (self._second.frame if self._second else None))

    def receive(
        self, frame: Frame, direction: FrameDirection, delivery: Delivery
    ) -> AsyncCallback | None:
        if self._selective and self._can_be_skipped_by(frame, delivery):
            neighbour = self.downstream if direction is DOWNSTREAM else self.upstream
            return neighbour.receive(frame, direction, delivery)
        if self.run.stopping:
            return give_way
        self._inbox.put((frame, direction, delivery))
        self._queued += 1
        self.load += 1
        if delivery is not ORDERED:
            self._system += 1
            if delivery is AMBIENT:
                self._ambient += 1
            if self._ordered_in_hand:
                self._start_second_task()
        if self._parked:
            reschedule(self._parked)
            self._parked = None
        if self.load < CAPACITY:
            return None
        if self.load > LIMIT:
            self.fail(f"fell {LIMIT:,} frames behind {self.activity}")
        return self._wait_for_room if delivery is ORDERED and direction is DOWNSTREAM else give_way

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
        if self._room is None:
            self._room = ParkingLot()
        await self._room.park()

    def _release_producers(self) -> None:
        if self._room is not None:
            self._room.unpark_all()
            self._room = None

    def interrupt(self, frame: InterruptionFrame, interrupter: Work | None) -> None:
        items = self._inbox.interrupt((frame, DOWNSTREAM, SYSTEM), self._queued)
        dropped = [delivery for _, _, delivery in items]
        self.dropped.update(type(item[0]) for item in items)
        self._queued += 1 - len(dropped)
        self.load += 1 - len(dropped)
        self._system += 1 - len(dropped) + dropped.count(ORDERED)
        self._ambient -= dropped.count(AMBIENT)
        self.unseen_interruptions += 1
        for work in (self._main, *self._others):
            if work.on_reply and work is not interrupter:
                work.dropped = True
                self.dropped.add(type(work.frame))
                work.scope.cancel()
        if self._ordered_in_hand and not self._main.dropped:
            self._start_second_task()
        self.wake()

    def stop(self) -> None:
        if self._main.frame is not None or self in self.run.setting_up:
            self._main.scope.cancel()
        for work in self._others:
            work.scope.cancel()
        self._release_producers()
        self.wake()

    def fail(self, problem: str, cause: BaseException | None = None) -> None:
        error = PipelineError(f"{self} {problem}", self.processor.name)
        error.__cause__ = cause
        self.run.fail(error)

    def _crashed(self, where: str, error: BaseException) -> None:
        error = unless_cancelled(error)
        if isinstance(error, Exception):
            self.fail(f"raised {type(error).__name__} {where}", error)
        else:  # such as KeyboardInterrupt, which lands in whichever task is running
            self.run.fail(error)

    def wake(self) -> None:
        if self._parked:
            reschedule(self._parked)
            self._parked = None

    def _abort_parking(self, _: object) -> Abort:
        self._parked = None
        return Abort.SUCCEEDED

    async def _park(self) -> None:
        self._parked = trio.lowlevel.current_task()
        await wait_task_rescheduled(self._abort_parking)

    async def serve(self) -> None:
        """The processor's own task, from `setup` to `cleanup`."""
        run, work = self.run, self._main
        current_work.set(work)
        try:
            with work.scope:
                if self in run.setting_up:
                    await self._attempt("in setup()", self.processor.setup)
                    run.note_set_up(self)
                while not (run.started or run.stopping):
                    await self._park()
                self._begun = not run.stopping
                await self._handle_frames(work)
            while not run.stopping:  # an interruption used up the scope
                work.dropped, work.scope = False, trio.CancelScope()
                with work.scope:
                    await self._handle_frames(work)
        finally:
            if not run.stopping:
                run.stop(CancelFrame())
            await self._shut_down()

    async def _handle_frames(self, work: Work) -> None:
        run, processor, inbox = self.run, self.processor, self._inbox
        overtaken, receive = inbox.overtaken, inbox.receive
        is_main, task, abort = work is self._main, trio.lowlevel.current_task(), self._abort_parking
        streak = 0
        while not (work.dropped or run.stopping):
            if not is_main:
                if not await self._system_frame_may_overtake():
                    return
                item = inbox.receive_system()
            elif not self._queued or (self._second and self._second.frame is not None):
                streak, self._parked = 0, task
                await wait_task_rescheduled(abort)
                continue
            elif streak == CAPACITY:  # so that a burst doesn't starve other calls
                streak = 0
                await checkpoint()
                continue
            else:
                item = overtaken.popleft() if overtaken else receive()
            streak += 1
            self._queued -= 1
            frame, direction, delivery = item
            work.frame, work.on_reply = frame, frame.interruptible
            if delivery is ORDERED:
                self._ordered_in_hand = item
                if self._system:
                    self._start_second_task()
            elif self.unseen_interruptions and isinstance(frame, InterruptionFrame):
                work.fresh_at = run.interruptions - self.unseen_interruptions + 1
            try:
                if type(frame) is Call:
                    await frame.callback()
                elif not self._selective or self._wants(frame):
                    await processor.process_frame(frame, direction)
                else:
                    await self._pass_on(frame, direction, delivery)
            except BaseException as error:
                self._crashed(_describe(frame), error)
            finally:
                work.frame = work.on_reply = None
                self.load -= 1
                if delivery is ORDERED:
                    self._ordered_in_hand = None
                else:
                    self._system -= 1
                    if delivery is AMBIENT:
                        self._ambient -= 1
                    elif self.unseen_interruptions and isinstance(frame, InterruptionFrame):
                        self.unseen_interruptions -= 1
                if self._room is not None and self.load - self._system <= CAPACITY // 2:
                    self._release_producers()
                if run.timed:
                    run.note_handled(delivery)
                del item, frame  # a stage at rest keeps no frame alive
                if run.watchers and not self.is_busy(True):
                    run.check_watchers()

    async def _pass_on(self, frame: Frame, direction: FrameDirection, delivery: Delivery) -> None:
        neighbour = self.downstream if direction is DOWNSTREAM else self.upstream
        if wait := neighbour.receive(frame, direction, delivery):
            await wait()

    def _start_second_task(self) -> None:
        if self._second is None:
            work = self._second = Work(self.run)
            self.spawn(work, lambda: self._handle_frames(work), busy=False)

    async def _system_frame_may_overtake(self) -> bool:
        while self._system and (item := self._ordered_in_hand) and not self._main.dropped:
            if self._waiting_on is item:
                return True
            for _ in range(GRACE_TURNS):
                await checkpoint()
            self._waiting_on = item
        return False

    def spawn(self, work: Work, job: AsyncCallback, *, busy: bool) -> None:
        """Run `job` in the pipeline's nursery, as part of this stage."""
        if not self.run.stopping:
            self._others[work] = None
            self.holds += busy
            self.run.nursery.start_soon(self._run_job, work, job, busy, name=self.processor.name)

    async def _run_job(self, work: Work, job: AsyncCallback, busy: bool) -> None:
        current_work.set(work)
        try:
            with work.scope:
                await self._attempt("in background work", job)
        finally:
            del self._others[work]
            if work is self._second:
                self._second = None
                if self._system and self._ordered_in_hand and not self._main.dropped:
                    self._start_second_task()  # an interruption cut this one short
            if self._queued or self.run.stopping:
                self.wake()
            if busy:
                self.release_hold()

    def release_hold(self) -> None:
        self.holds -= 1
        if self.run.timed:
            self.run.note_handled(SYSTEM)
        if self.run.watchers and not self.is_busy(True):
            self.run.check_watchers()

    async def _attempt(self, where: str, job: AsyncCallback) -> None:
        try:
            await job()
        except BaseException as error:
            self._crashed(where, error)

    async def _shut_down(self) -> None:
        run, processor = self.run, self.processor
        self._main.dropped = False
        try:
            if self._others:
                await self._shielded("in background work", self._join_others)
            if isinstance(run.last_frame, CancelFrame) and run.started:
                await self._shielded("on CancelFrame", self._deliver_cancel)
            if processor._defines("cleanup"):
                await self._shielded("in cleanup()", processor.cleanup)
        finally:
            run.note_finished()

    async def _join_others(self) -> None:
        while self._others:
            await self._park()

    async def _deliver_cancel(self) -> None:
        assert self.run.last_frame is not None
        if not self._begun:  # a processor may count on having seen its StartFrame
            await self.processor.process_frame(self.run.start_frame, DOWNSTREAM)
        await self.processor.process_frame(self.run.last_frame, DOWNSTREAM)

    async def _shielded(self, where: str, job: AsyncCallback) -> None:
        with trio.move_on_after(self.run.cleanup_timeout, shield=True) as limit:
            await self._attempt(where, job)
        if limit.cancelled_caught:
            logger.error("%s was stopped after %g s %s", self, self.run.cleanup_timeout, where)


def _describe(frame: Frame | None) -> str:
    if frame is None or isinstance(frame, Call):
        return "in background work"
    return f"on {type(frame).__name__}"
