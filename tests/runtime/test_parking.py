"""Parking relies on how trio's scheduler talks to a task, so a change there must show here."""

import trio
from trio.lowlevel import Abort, current_task, reschedule
from trio.testing import wait_all_tasks_blocked

from pipeflow.runtime.parking import WOKEN, park, parking_request


async def test_one_request_serves_many_sleeps_and_each_can_be_cancelled():
    events = []

    def abort(_):
        events.append("aborted")
        return Abort.SUCCEEDED

    async def sleeper(task_status):
        request = parking_request(abort)
        with trio.CancelScope() as scope:
            task_status.started((current_task(), scope))
            while True:
                await park(request)
                events.append("woken")
        events.append(scope.cancelled_caught)

    async with trio.open_nursery() as nursery:
        task, scope = await nursery.start(sleeper)
        for _ in range(3):
            await wait_all_tasks_blocked()
            reschedule(task, WOKEN)
        await wait_all_tasks_blocked()
        scope.cancel()
    assert events == ["woken", "woken", "woken", "aborted", True]
