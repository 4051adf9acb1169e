"""What a phone or a browser carries besides audio, text and pictures."""

from typing import Any

from attrs import define, field
from attrs.validators import in_

from pipeflow.frames.base import Frame


@define(slots=False)
class InputDTMFFrame(Frame):
    """A key that the caller pressed."""

    digit: str = field(validator=in_(tuple("0123456789*#ABCD")), repr=False)


@define(slots=False)
class InputTransportMessageFrame(Frame):
    """JSON from the application's own code in the caller's page."""

    message: Any


@define(slots=False)
class OutputTransportMessageFrame(Frame):
    """JSON for the caller's page. It goes when the speech before it has been heard."""

    message: Any
