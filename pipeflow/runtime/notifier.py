"""A signal from the application to a gate."""

import trio


class BaseNotifier:
    """`notify` wakes everyone who is waiting or, with nobody waiting, the next to wait."""

    _waiting: trio.lowlevel.ParkingLot | None = None
    _is_pending = False

    async def notify(self) -> None:
        """By the time this returns, those who were waiting have acted on it."""
        if self._waiting:
            self._waiting.unpark_all()
        else:
            self._is_pending = True
        # They run in the scheduler's next batch, in any order with this task's first turn.
        await trio.lowlevel.checkpoint()
        await trio.lowlevel.checkpoint()

    async def wait(self) -> None:
        if self._is_pending:
            self._is_pending = False
        else:
            if self._waiting is None:
                self._waiting = trio.lowlevel.ParkingLot()
            await self._waiting.park()
