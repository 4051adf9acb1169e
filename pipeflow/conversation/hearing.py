"""Works out what the caller has heard, from wherever a processor stands in its pipeline.

after the output     the reply's frames, which the output releases as they are heard
before the output    the same frames, sent back upstream inside `HeardFrame`s
with no output       the reply's frames as they are generated
"""

from pipeflow.frames import (
    CancelFrame,
    EndFrame,
    Frame,
    FrameDirection,
    HeardFrame,
    InterruptionFrame,
    LLMFullResponseEndFrame,
    LLMFullResponseStartFrame,
    ReplyEndFrame,
    TextFrame,
    TTSSpeakFrame,
    TTSStoppedFrame,
    UserTextFrame,
)
from pipeflow.runtime.processor import FrameProcessor, FrameTypes


class Hearing:
    frame_types: FrameTypes = (
        *(TextFrame, HeardFrame, ReplyEndFrame, TTSSpeakFrame, TTSStoppedFrame),
        *(LLMFullResponseStartFrame, LLMFullResponseEndFrame),
    )

    def __init__(self, listener: FrameProcessor) -> None:
        chain = listener.pipeline.processors if listener.pipeline else [listener]
        here = next(index for index, each in enumerate(chain) if each is listener)
        output = next((index for index, each in enumerate(chain) if each.plays_audio), here)
        self._has_output = output != here
        self._is_before_output = here < output
        self._in_response = False
        # News of what was heard crosses these, so the listener is up to date when they are quiet.
        self.path = chain[min(here, output) : max(here, output) + 1]

    def translate(self, frame: Frame, direction: FrameDirection) -> tuple[Frame, ...]:
        """The response starts, heard text and `ReplyEndFrame`s that `frame` amounts to."""
        if isinstance(frame, EndFrame | CancelFrame):
            # On EndFrame the output may have more to play, but by then the reply is closed.
            return (ReplyEndFrame(interrupted=isinstance(frame, CancelFrame)),)
        if self._is_before_output:
            return (frame.frame,) if isinstance(frame, HeardFrame) else ()
        if direction is FrameDirection.UPSTREAM or isinstance(frame, UserTextFrame):
            return ()
        if isinstance(frame, TextFrame | ReplyEndFrame):
            return (frame,)
        if isinstance(frame, LLMFullResponseStartFrame):
            self._in_response = True
            return (frame,)
        return () if self._has_output else self._as_an_output_would(frame)

    def _as_an_output_would(self, frame: Frame) -> tuple[Frame, ...]:
        if isinstance(frame, TTSSpeakFrame):
            said = TextFrame(" " + frame.text)
            return (said,) if self._in_response else (said, ReplyEndFrame())
        if isinstance(frame, LLMFullResponseEndFrame | TTSStoppedFrame | InterruptionFrame):
            self._in_response = False
            return (ReplyEndFrame(interrupted=isinstance(frame, InterruptionFrame)),)
        return ()
