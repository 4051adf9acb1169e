"""A transport is one call's input and output."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from attrs import define, field

from pipeflow.runtime.events import EventEmitter
from pipeflow.transports.input import BaseInputTransport
from pipeflow.transports.output import BaseOutputTransport

__all__ = ["BaseInputTransport", "BaseOutputTransport", "CallInfo", "Transport"]


@define
class CallInfo:
    """`caller` is the person on the line, whoever dialled: their number, or their token's identity.

    `dialled` is the number that was dialled. A number can be forged; an identity can't.
    """

    id: str = "local"
    kind: Literal["local", "browser", "phone"] = "local"
    caller: str | None = field(default=None, repr=False)
    dialled: str | None = field(default=None, repr=False)
    direction: Literal["inbound", "outbound"] = "inbound"
    parameters: dict[str, Any] = field(factory=dict, repr=False)


class Transport(EventEmitter):
    """What an `async def agent(transport)` is given. Each event's `client` is its `call`."""

    event_signatures: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "on_client_connected": ("client",),
        "on_client_disconnected": ("client",),
    }

    def __init__(
        self, input: BaseInputTransport, output: BaseOutputTransport, call: CallInfo | None = None
    ) -> None:
        self._input, self._output, self.call = input, output, call or CallInfo()
        self._end_reason: str | None = None
        input.announce = lambda event: self.emit_event(event, self.call)

    @property
    def end_reason(self) -> str | None:
        """Why the call ended, or None while it goes on."""
        pipeline = self._input.pipeline
        if self._end_reason or pipeline is None:
            return self._end_reason
        return pipeline.end_reason or ("hang_up" if pipeline._run.hung_up else None)

    def note_end(self, reason: str) -> None:
        """The first reason stands."""
        self._end_reason = self._end_reason or reason

    async def _handler_failed(self, event: str, error: Exception) -> None:
        await self._input._handler_failed(event, error)

    def input(self) -> BaseInputTransport:
        return self._input

    def output(self) -> BaseOutputTransport:
        return self._output
