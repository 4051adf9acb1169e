"""Runs a test's conversation on a virtual clock, whichever clock the test itself is on."""

import math
from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio
from trio.testing import MockClock

T = TypeVar("T")


class _JumpUnlessThreadsRun(trio.abc.Instrument):
    """Work in a thread takes no virtual time, or every timeout around it would expire."""

    def __init__(self, clock: MockClock) -> None:
        self._clock = clock
        self._threads = trio.to_thread.current_default_thread_limiter()

    def after_task_step(self, task: trio.lowlevel.Task) -> None:
        threshold = math.inf if self._threads.borrowed_tokens else 0
        if self._clock.autojump_threshold != threshold:
            self._clock.autojump_threshold = threshold


async def on_virtual_clock(function: Callable[[], Awaitable[T]]) -> T:
    """Use the test's `MockClock` if it has one, and otherwise a trio run of its own."""
    clock = trio.lowlevel.current_clock()
    if not isinstance(clock, MockClock):

        def run() -> T:
            return trio.run(lambda: on_virtual_clock(function), clock=MockClock())

        return await trio.to_thread.run_sync(run, abandon_on_cancel=True)
    instrument = _JumpUnlessThreadsRun(clock)
    trio.lowlevel.add_instrument(instrument)
    try:
        return await function()
    finally:
        trio.lowlevel.remove_instrument(instrument)
        clock.autojump_threshold = 0
