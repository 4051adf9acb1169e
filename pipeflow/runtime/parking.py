"""How a stage's task sleeps until its next frame, which it does at nearly every hop.

`wait_task_rescheduled` builds a request for trio's scheduler and gets an outcome back. Using the
same two objects each time makes a hop cheaper.
"""

import types
from collections.abc import Callable, Generator

from outcome import Outcome, Value
from trio.lowlevel import Abort, wait_task_rescheduled

# What to `reschedule` a parked task with. It is never unwrapped, so it is never used up.
WOKEN = Value(None)


def parking_request(abort: Callable[[object], Abort]) -> object:
    waiting = wait_task_rescheduled(abort)
    try:
        return waiting.send(None)
    finally:
        waiting.close()


@types.coroutine
def park(request: object) -> Generator[object, Outcome[None], None]:
    outcome = yield request
    if outcome is not WOKEN:  # cancelled
        outcome.unwrap()
