"""How hard the event loop is working."""

import math
import time
from collections.abc import Callable, Sized

import trio

SAMPLE_EVERY = 0.1
# Seconds over which samples are averaged, so that a burst of new calls isn't taken for overload.
MEMORY = 2.0
# On a core that others use too, lag shows overload before our own share does.
MOST_LAG = 0.05
# Calls cost more as they begin than afterwards, so a burst is projected no further than this.
MOST_GROWTH = 3.0


class Load:
    def __init__(self, calls: Sized = ()) -> None:
        self._calls = calls
        self.cpu = self.lag = self._average_calls = 0.0
        # On `time.monotonic`, for a thread that watches for a blocked loop.
        self.sampled_at = math.inf
        # Each is told how late a sample was, and the loop's CPU seconds since the one before.
        self.on_sample: list[Callable[[float, float], object]] = []

    def is_above(self, share: float) -> bool:
        """The average has yet to feel the newest calls, so they are taken to cost as the rest."""
        growth = len(self._calls) / max(self._average_calls, 1.0)
        return self.cpu * min(max(growth, 1.0), MOST_GROWTH) > share or self.lag > MOST_LAG

    async def measure(self) -> None:
        while True:
            self.sampled_at, began, used = time.monotonic(), trio.current_time(), time.thread_time()
            await trio.sleep(SAMPLE_EVERY)
            elapsed, used = trio.current_time() - began, time.thread_time() - used
            lag = max(elapsed - SAMPLE_EVERY, 0.0)
            # One long stall counts as one sample: it is a handler's fault, and no sign of overload.
            weight = SAMPLE_EVERY / MEMORY
            self.cpu += weight * (used / elapsed - self.cpu)
            self.lag += weight * (min(lag, 4 * MOST_LAG) - self.lag)
            self._average_calls += weight * (len(self._calls) - self._average_calls)
            for listener in self.on_sample:
                listener(lag, used)
