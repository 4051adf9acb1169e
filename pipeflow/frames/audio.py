"""Audio, and signals about who is speaking."""

from attrs import define, field

from pipeflow.frames.base import Delivery, Frame, ReplyFrame, SystemFrame


@define(slots=False)
class AudioRawFrame(Frame):
    """Interleaved 16-bit little-endian PCM."""

    audio: bytes = field(repr=lambda audio: f"<{len(audio)} bytes>")
    sample_rate: int
    num_channels: int = 1

    @property
    def duration(self) -> float:
        return len(self.audio) / (2 * self.num_channels * self.sample_rate)


class InputAudioRawFrame(AudioRawFrame, SystemFrame):
    """The caller's audio."""

    delivery = Delivery.AMBIENT


class OutputAudioRawFrame(AudioRawFrame, ReplyFrame):
    """Audio to play to the caller."""


class TTSAudioRawFrame(OutputAudioRawFrame):
    """Synthesised speech."""


@define(slots=False)
class UserStartedSpeakingFrame(SystemFrame):
    """Voice detection heard the caller begin."""


@define(slots=False)
class UserStoppedSpeakingFrame(SystemFrame):
    """Voice detection heard the caller pause. Their turn may go on."""


@define(slots=False)
class BotStartedSpeakingFrame(SystemFrame):
    """The output began to play. Sent in both directions."""


@define(slots=False)
class BotStoppedSpeakingFrame(SystemFrame):
    """The output finished playing or was interrupted. Sent in both directions."""
