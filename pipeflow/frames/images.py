"""Pictures."""

from attrs import define, field

from pipeflow.frames.base import Frame, ReplyFrame


@define(slots=False)
class ImageFrame(Frame):
    """`size` is (width, height). `format` is a file type such as "PNG", or a mode such as "RGB"."""

    image: bytes = field(repr=lambda image: f"<{len(image)} bytes>")
    size: tuple[int, int]
    format: str | None = None


class InputImageRawFrame(ImageFrame):
    """A picture from the caller."""


class OutputImageRawFrame(ImageFrame, ReplyFrame):
    """A picture that is part of the bot's reply."""


@define(slots=False)
class VisionImageFrame(Frame):
    """A question about a picture."""

    text: str
    image: bytes = field(repr=lambda image: f"<{len(image)} bytes>")
    size: tuple[int, int]
    format: str | None = None
