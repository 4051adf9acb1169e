"""What the agent hears and says on every server, and how long slow services take over it."""

import sys

import numpy as np

QUESTION = "Where is my order?"
# Twenty-four tokens in two sentences, which take four seconds to say.
REPLY = (
    "We packed your parcel early today, and a driver has it now. "
    "You can expect it on Friday, between noon and six that evening."
)
WORD_SECONDS = 1 / 6
STT_TAKES, FIRST_TOKEN_TAKES, NEXT_TOKEN_TAKES, FIRST_AUDIO_TAKES = 0.15, 0.3, 0.02, 0.12


def tone(seconds: float, sample_rate: int = 24000) -> bytes:
    times = np.arange(round(seconds * sample_rate)) / sample_rate
    return (8000 * np.sin(2 * np.pi * 220 * times)).astype("<i2").tobytes()


FIFTH_OF_A_SECOND, WORD = tone(0.2), tone(WORD_SECONDS)

# A server's options, which follow its port: `name` or `name=value`.
OPTIONS = {name: value for name, _, value in (each.partition("=") for each in sys.argv[2:])}
