"""Turns on their way to a store: one call's, and those that ended calls have left behind."""

import logging
from collections import deque
from typing import TYPE_CHECKING

import trio

if TYPE_CHECKING:
    from pipeflow.memory.store import MemoryStore, Turn

logger = logging.getLogger("pipeflow.memory")

# Seconds for one save, and for all that is left once a call has stopped. It is below the
# default `cleanup_timeout`, so that a failure is reported as one.
SAVE_TIMEOUT = 4.0
RETRY_AFTER = 5.0
# The most that a store's backlog holds, in bytes or so, and for how many seconds.
LARGEST_BACKLOG, LONGEST_WAIT = 100_000_000, 24 * 3600.0
_TURN_OVERHEAD = 250


async def save_waiting(
    store: "MemoryStore", caller: str, turns: "deque[Turn]", *, shield: bool = False
) -> None:
    """Move `turns` to the store in order. After an error, the rest are still there."""
    async with store._lock_for(caller):
        while turns:
            await trio.lowlevel.checkpoint_if_cancelled()
            turn = turns[0]
            if not store._has_forgotten(caller, since=turn.call_began):
                # Shielded, a save that is under way when the call stops is not made twice.
                with trio.fail_after(SAVE_TIMEOUT, shield=shield):
                    await store.save(caller, [turn])
            if turns and turns[0] is turn:
                turns.popleft()


class Backlog:
    """Saves what ended calls could not. Its task outlives them, so it is the trio run's own."""

    def __init__(self, store: "MemoryStore") -> None:
        self._store = store
        # By call, oldest first: the caller, the turns, and their size when the call ended.
        self._calls: dict[str, tuple[str, deque[Turn], int]] = {}
        self._size = 0
        self._is_running = False

    def keep(self, call: str, caller: str, turns: "deque[Turn]") -> None:
        self._remove(call)
        size = sum(len(turn.text) + _TURN_OVERHEAD for turn in turns)
        self._calls[call] = caller, turns, size
        self._size += size
        while self._size > LARGEST_BACKLOG:
            lost = self._remove(next(iter(self._calls)))
            logger.error("%d unsaved turns were dropped, since too many were waiting", lost)
        self.resume()

    def resume(self) -> None:
        if self._calls and not self._is_running:
            self._is_running = True
            trio.lowlevel.spawn_system_task(self._keep_trying)

    async def try_once(self) -> None:
        """For when the store closes, or the program ends."""
        if self._calls:
            with trio.move_on_after(SAVE_TIMEOUT, shield=True):
                for call in list(self._calls):
                    await self._save(call)
        if left := sum(len(turns) for _, turns, _ in self._calls.values()):
            logger.error("%d turns are still unsaved, and will be lost with this process", left)

    async def _keep_trying(self) -> None:
        # Each call's turns are tried in turn, so those that are refused hold up no others.
        first_tried: dict[str, float] = {}
        try:
            while self._calls:
                await trio.sleep(RETRY_AFTER)
                now = trio.current_time()
                first_tried = {call: first_tried.get(call, now) for call in self._calls}
                for call, since in first_tried.items():
                    if await self._save(call):
                        continue
                    if trio.current_time() > since + LONGEST_WAIT:
                        lost = self._remove(call)
                        logger.error("%d unsaved turns were dropped after a day of trying", lost)
                    else:
                        await trio.sleep(1)  # so that a store that is down gets no flood
        finally:
            await self.try_once()
            self._is_running = False

    async def _save(self, call: str) -> bool:
        if call in self._calls:
            caller, turns, _ = self._calls[call]
            try:
                await save_waiting(self._store, caller, turns)
            except BaseException as error:  # one that left this task would end the trio run
                await trio.lowlevel.checkpoint_if_cancelled()
                logger.debug("saving an ended call failed with %s", type(error).__name__)
                return False
            self._remove(call)
        return True

    def _remove(self, call: str) -> int:
        _, turns, size = self._calls.pop(call, ("", (), 0))
        self._size -= size
        return len(turns)
