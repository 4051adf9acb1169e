"""The record of what was said."""

from attrs import define, frozen

from pipeflow.frames.base import Frame


@frozen
class TranscriptionMessage:
    """A phrase of the caller's (`user`), or what was heard of one reply (`assistant`)."""

    role: str
    content: str


@define(slots=False)
class TranscriptionUpdateFrame(Frame):
    """The argument of `on_transcript_update`: the lines that are new."""

    messages: list[TranscriptionMessage]
