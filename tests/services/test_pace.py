import re

import pytest

from pipeflow.services.wire.pace import Pace


def pauses(text, gap):
    """The text that had been read at each pause."""
    pace, now, read, found = Pace(), 100.0, "", []
    for token in re.findall(r"\s*\S+", text):
        now, read = now + gap, read + token
        if pause := pace.pause_after(token, now):
            now += pause
            found.append(read)
    return found


def test_nothing_is_held_up_until_whole_sentences_have_a_second_of_speech():
    first = "Sure. Your appointment tomorrow morning is with Dr. Vale at nine."
    assert pauses(first + " Bring your card with you.", 0.01)[0] == first + " Bring"


@pytest.mark.parametrize("gap", [0, 0.5])
def test_tokens_that_are_already_there_or_barely_keep_up_with_speech_are_not_held_up(gap):
    assert pauses("It is open. " * 50, gap) == []
