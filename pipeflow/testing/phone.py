"""Makes a simulated call a phone call."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import trio
from attrs import field, frozen
from attrs.validators import deep_iterable, in_

from pipeflow.transports.base import AnsweredBy, CallInfo, Transport
from pipeflow.transports.transfer import Progress, Switchboard

ANSWERS_AFTER = 3.0
_PROGRESS: dict[str, Progress] = {
    "connected": "answered",
    "busy": "busy",
    "no_answer": "ringing",
    "failed": "failed",
}


@frozen(kw_only=True)
class Phone:
    """What `transport.call` says, and how each transfer in turn comes out."""

    caller: str | None = "+15555550100"
    dialled: str | None = "+15555550199"
    direction: Literal["inbound", "outbound"] = "inbound"
    parameters: Mapping[str, Any] = field(factory=dict)
    answered_by: AnsweredBy | None = None
    transfers: Sequence[str] = field(default=(), validator=deep_iterable(in_(tuple(_PROGRESS))))

    def connect(self, transport: Transport, rung: list[str]) -> None:
        transport.call = CallInfo(
            "simulated",
            "phone",
            self.caller,
            self.dialled,
            self.direction,
            dict(self.parameters),
            self.answered_by,
        )
        transport.switchboard = _ScriptedSwitchboard(transport, self.transfers, rung)


class _ScriptedSwitchboard(Switchboard):
    def __init__(self, transport: Transport, outcomes: Sequence[str], rung: list[str]) -> None:
        self._transport, self._outcomes, self._rung = transport, outcomes, rung
        self._answers_at = 0.0

    @property
    def has_caller(self) -> bool:
        return self._transport.end_reason not in ("hang_up", "transferred")

    async def ring(self, number: str, from_: str | None, seconds: float) -> str | None:
        self._rung.append(number)
        self._answers_at = trio.current_time() + ANSWERS_AFTER
        turn = len(self._rung) - 1
        return self._outcomes[turn] if turn < len(self._outcomes) else None

    async def progress(self, other: str) -> Progress:
        return _PROGRESS[other] if trio.current_time() >= self._answers_at else "ringing"

    async def join(self, other: str) -> bool:
        if not self.has_caller:
            return False
        self._transport.note_end("transferred")
        await self._transport.input().hang_up()
        return True

    async def drop(self, other: str) -> None:
        """No call was placed, so there is none to end."""
