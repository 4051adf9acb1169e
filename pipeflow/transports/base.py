"""A transport is one call's input and output."""

from pipeflow.transports.input import BaseInputTransport
from pipeflow.transports.output import BaseOutputTransport

__all__ = ["BaseInputTransport", "BaseOutputTransport", "Transport"]


class Transport:
    """What an `async def agent(transport)` is given."""

    def __init__(self, input: BaseInputTransport, output: BaseOutputTransport) -> None:
        self._input, self._output = input, output

    def input(self) -> BaseInputTransport:
        return self._input

    def output(self) -> BaseOutputTransport:
        return self._output
