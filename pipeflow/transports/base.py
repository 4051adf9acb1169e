"""A transport is one call's input and output."""

from collections.abc import Mapping
from typing import ClassVar

from pipeflow.runtime.events import EventEmitter
from pipeflow.transports.input import BaseInputTransport
from pipeflow.transports.output import BaseOutputTransport

__all__ = ["BaseInputTransport", "BaseOutputTransport", "Transport"]


class Transport(EventEmitter):
    """What an `async def agent(transport)` is given."""

    event_signatures: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "on_client_connected": ("client",),
        "on_client_disconnected": ("client",),
    }

    def __init__(
        self, input: BaseInputTransport, output: BaseOutputTransport, client: object = None
    ) -> None:
        self._input, self._output = input, output
        input.announce = lambda event: self.emit_event(event, client)

    async def _handler_failed(self, event: str, error: Exception) -> None:
        await self._input._handler_failed(event, error)

    def input(self) -> BaseInputTransport:
        return self._input

    def output(self) -> BaseOutputTransport:
        return self._output
