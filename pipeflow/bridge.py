"""Lets trio code wait for asyncio code or a blocking function, and lets those call back.

Each side keeps its own thread. Outcomes cross in a `concurrent.futures.Future`, and asyncio is
imported on first use.
"""

import logging
import math
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import CancelledError, Future
from contextlib import asynccontextmanager, closing, suppress
from contextvars import ContextVar, copy_context
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import trio
from attrs import define, field

if TYPE_CHECKING:
    import asyncio

__all__ = ["run_asyncio", "run_trio"]

T = TypeVar("T")
Queue = tuple[Callable[[Any], object], Callable[[], Awaitable[Any]]]

# Seconds that a cancelled coroutine has for its cleanup before it is left behind.
CLEANUP_TIME = 4.0
MOST_THREADS = 200

logger = logging.getLogger("pipeflow")


class CallerGoneError(RuntimeError):
    """The trio task that started this work is no longer waiting for it."""

    def __init__(self) -> None:
        super().__init__("the trio call that started this code has ended, so it can't be called")


async def run_asyncio(function: Callable[..., Awaitable[T]], *args: Any) -> T:
    """From trio, await `function(*args)` on asyncio. Cancelling waits for its cleanup.

    The loop is one that the whole process shares or, under `run_trio`, that of its caller.
    """
    loop = _this_run().loop
    if loop is None:
        with _starting:
            loop = _shared_loop()
    job = _AsyncioJob(partial(function, *args), loop)
    await trio.lowlevel.checkpoint_if_cancelled()
    async with _waiting_outside() as caller:
        finished = trio.Event()
        job.outcome.add_done_callback(lambda _: caller.soon(finished.set))
        loop.call_soon_threadsafe(job.start)
        try:
            await finished.wait()
        except BaseException:
            loop.call_soon_threadsafe(job.cancel)
            with trio.CancelScope(shield=True):
                await finished.wait()
            if not isinstance(error := job.outcome.exception(), CancelledError | None):
                logger.error("A cancelled asyncio call went wrong", exc_info=error)
            raise
    return job.outcome.result()


async def run_trio(function: Callable[..., Awaitable[T]], *args: Any) -> T:
    """From asyncio, await `function(*args)` on trio. Cancelling waits for its cleanup.

    It gets a trio run in a new thread or, under `run_asyncio`, goes back to that call's run.
    """
    return await _run_trio_by(_caller.get(), function, *args)


async def _run_trio_by(
    caller: "_Caller | None", function: Callable[..., Awaitable[T]], *args: Any
) -> T:
    import asyncio

    job = _TrioJob(partial(function, *args))
    finished = asyncio.wrap_future(job.outcome)
    if caller:
        caller.submit(job)
    else:
        start = partial(job.context.run, trio.run, _host, job, asyncio.get_running_loop())
        threading.Thread(target=start, name="pipeflow-trio", daemon=True).start()
    try:
        await asyncio.wait([finished])
    except asyncio.CancelledError:
        job.cancel()
        while not finished.done():
            with suppress(asyncio.CancelledError):
                await asyncio.wait([finished])
        if not isinstance(finished.exception(), Exception):
            raise
    return finished.result()


@define
class Portal:
    """`enter` runs `function, *args` on trio, and `leave` runs it on the opener's loop.

    `open_queue` gives a `put` for trio that never waits, and a `get` to await on the opener's loop.
    """

    enter: Callable[..., Awaitable[Any]]
    leave: Callable[..., Awaitable[Any]]
    open_queue: Callable[[], Queue]


@asynccontextmanager
async def open_portal(service: Callable[..., Awaitable[object]]) -> AsyncIterator[Portal]:
    """From trio or asyncio, keep `service` running on trio, as by `nursery.start`, for the block.

    From asyncio that takes one thread, which all that enters by the portal shares.
    """
    if trio.lowlevel.in_trio_run():
        async with trio.open_nursery() as nursery:
            await nursery.start(service)
            yield Portal(_call, _call, _open_trio_queue)
            nursery.cancel_scope.cancel()
        return

    import asyncio

    async def host() -> None:
        async with trio.open_nursery() as nursery:
            await nursery.start(service)
            with closing(_Caller(nursery)) as caller:
                loop.call_soon_threadsafe(opened.set_result, caller)
                await trio.sleep_forever()

    def open_queue() -> Queue:
        queue: asyncio.Queue[Any] = asyncio.Queue()
        return lambda item: loop.call_soon_threadsafe(queue.put_nowait, item), queue.get

    def log_failure(_: object) -> None:
        """Now, since the block may go on for days before it is raised."""
        if opened.done() and not hosting.cancelled():
            logger.error("The trio thread has stopped", exc_info=hosting.exception())

    loop = asyncio.get_running_loop()
    opened: asyncio.Future[Any] = loop.create_future()
    hosting = loop.create_task(_run_trio_by(None, host))
    hosting.add_done_callback(log_failure)
    try:
        await asyncio.wait([opened, hosting], return_when=asyncio.FIRST_COMPLETED)
        if not hosting.done():
            yield Portal(partial(_run_trio_by, opened.result()), run_asyncio, open_queue)
    finally:
        hosting.cancel()
        await asyncio.wait([hosting])
        if not hosting.cancelled():
            hosting.result()


def _open_trio_queue() -> Queue:
    send, receive = trio.open_memory_channel[Any](math.inf)
    return send.send_nowait, receive.receive


async def _call(function: Callable[..., Awaitable[T]], *args: Any) -> T:
    return await function(*args)


async def run_blocking(function: Callable[[], T], threads: trio.CapacityLimiter | None = None) -> T:
    """Call `function` in a thread, which a cancellation abandons. It may use `call_trio`."""
    outcome: Future[T] = Future()

    def call() -> None:
        try:
            outcome.set_result(function())
        except Exception as error:
            outcome.set_exception(error)
        except BaseException as error:
            import asyncio

            if not isinstance(error, asyncio.CancelledError):
                raise
            outcome.set_exception(CancelledError())  # of the function's own loop, not of the call

    async with _waiting_outside():
        limiter = threads or _this_run().threads
        await trio.to_thread.run_sync(call, abandon_on_cancel=True, limiter=limiter)
    return outcome.result()


def call_trio(function: Callable[..., Awaitable[T]], *args: Any) -> T:
    """From the thread of `run_blocking`, run `function(*args)` on trio and wait for it."""
    if trio.lowlevel.in_trio_run() or (caller := _caller.get()) is None:
        raise RuntimeError("only a blocking tool's own thread may block; in async code, use await")
    job = _TrioJob(partial(function, *args))
    caller.submit(job)
    return job.outcome.result()


@define
class _Run:
    """What the bridge keeps for one trio run."""

    loop: "asyncio.AbstractEventLoop | None" = None
    # Not trio's default limiter, or slow tools would hold up name lookups and models.
    threads: trio.CapacityLimiter = field(factory=lambda: trio.CapacityLimiter(MOST_THREADS))
    _at_work: set["_Caller"] = field(factory=set)

    def note(self, caller: "_Caller", is_at_work: bool) -> None:
        """Hold one of trio's thread tokens during outside work: a test's clock waits for those."""
        (self._at_work.add if is_at_work else self._at_work.discard)(caller)
        tokens = trio.to_thread.current_default_thread_limiter()
        with suppress(RuntimeError, trio.WouldBlock):  # it is already as it should be
            if self._at_work:
                tokens.acquire_on_behalf_of_nowait(_run)
            else:
                tokens.release_on_behalf_of(_run)


_run = trio.lowlevel.RunVar[_Run | None]("pipeflow_bridge", None)
_caller: ContextVar["_Caller | None"] = ContextVar("pipeflow_caller", default=None)
_starting = threading.Lock()


def _this_run() -> _Run:
    if (run := _run.get()) is None:
        _run.set(run := _Run())
    return run


@cache
def _shared_loop() -> "asyncio.AbstractEventLoop":
    import asyncio

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="pipeflow-asyncio", daemon=True).start()
    return loop


async def _host(job: "_TrioJob[Any]", loop: "asyncio.AbstractEventLoop") -> None:
    _this_run().loop = loop
    await job.run()


class _AsyncioJob(Generic[T]):
    """Its methods run on the loop."""

    def __init__(
        self, function: Callable[[], Awaitable[T]], loop: "asyncio.AbstractEventLoop"
    ) -> None:
        self.outcome: Future[T] = Future()
        self._function, self._loop = function, loop

    def start(self) -> None:
        self._task = self._loop.create_task(self._run())
        self._task.add_done_callback(lambda _: self._fail(CancelledError()))

    async def _run(self) -> None:
        import asyncio

        try:
            result = await self._function()
        except asyncio.CancelledError:
            raise
        except BaseException as error:  # even SystemExit, which would stop the loop for everyone
            self._fail(error)
        else:
            if not self.outcome.done():
                self.outcome.set_result(result)

    def cancel(self) -> None:
        self._task.cancel()
        stuck = TimeoutError(f"it was still running {CLEANUP_TIME:g} s after being cancelled")
        timer = self._loop.call_later(CLEANUP_TIME, self._fail, stuck)
        self.outcome.add_done_callback(lambda _: timer.cancel())

    def _fail(self, error: BaseException) -> None:
        if not self.outcome.done():
            self.outcome.set_exception(error)


class _TrioJob(Generic[T]):
    """Made, and perhaps cancelled, in another thread than the one that runs it."""

    def __init__(self, function: Callable[[], Awaitable[T]]) -> None:
        self.outcome: Future[T] = Future()
        self.context = copy_context()
        self._function = function
        self._cancelled: Future[None] = Future()

    def cancel(self) -> None:
        self._cancelled.cancel()

    async def run(self) -> None:
        # Shielded, so that the asyncio code that waits for it is cancelled once and not twice.
        scope, token = trio.CancelScope(shield=True), trio.lowlevel.current_trio_token()
        self._cancelled.add_done_callback(lambda _: _soon(token, scope.cancel))
        try:
            with scope:
                return self.outcome.set_result(await self._function())
            raise CancelledError
        except BaseException as error:
            self.outcome.set_exception(error)


class _Caller:
    """A trio task that waits for outside work, and meanwhile runs what that work sends back."""

    def __init__(self, nursery: trio.Nursery) -> None:
        self._nursery: trio.Nursery | None = nursery
        self._jobs: set[_TrioJob[Any]] = set()
        self.soon = partial(_soon, trio.lowlevel.current_trio_token())
        self._note_work()

    def submit(self, job: _TrioJob[Any]) -> None:
        if not self.soon(partial(self._start, job)):
            job.outcome.set_exception(CallerGoneError())

    def _start(self, job: _TrioJob[Any]) -> None:
        if self._nursery is None:
            return job.outcome.set_exception(CallerGoneError())
        self._jobs.add(job)
        self._note_work()
        job.context.run(self._nursery.start_soon, self._serve, job)

    async def _serve(self, job: _TrioJob[Any]) -> None:
        await job.run()
        self._jobs.remove(job)
        self._note_work()

    def close(self) -> None:
        self._nursery = None
        self._note_work()
        for job in self._jobs:
            job.cancel()

    def _note_work(self) -> None:
        _this_run().note(self, self._nursery is not None and not self._jobs)


@asynccontextmanager
async def _waiting_outside() -> AsyncIterator[_Caller]:
    async with trio.open_nursery() as nursery:
        caller = _Caller(nursery)
        previous = _caller.set(caller)
        try:
            yield caller
        finally:
            _caller.reset(previous)
            caller.close()


def _soon(token: trio.lowlevel.TrioToken, function: Callable[[], object]) -> bool:
    """From any thread, have `function` called in a trio run. False if that run is over."""
    try:
        token.run_sync_soon(function)
    except trio.RunFinishedError:
        return False
    return True
