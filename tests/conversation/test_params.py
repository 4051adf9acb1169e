"""Each field of the params, for both aggregators, in a pipeline and outside one."""

import pytest

from pipeflow import (
    FrameDirection,
    LLMAssistantAggregator,
    LLMAssistantAggregatorParams,
    LLMFullResponseEndFrame,
    LLMFullResponseStartFrame,
    LLMTextFrame,
    LLMUserAggregator,
    LLMUserAggregatorParams,
    TextFrame,
    UserStartedSpeakingFrame,
    UserStoppedSpeakingFrame,
)
from pipeflow.testing import run_frames

SIDES = {
    LLMUserAggregator: (UserStartedSpeakingFrame, TextFrame, UserStoppedSpeakingFrame),
    LLMAssistantAggregator: (LLMFullResponseStartFrame, LLMTextFrame, LLMFullResponseEndFrame),
}


@pytest.fixture(params=SIDES)
def kind(request):
    return request.param


@pytest.fixture(params=["in a pipeline", "outside"])
def stored(request, kind):
    async def store(pieces, **params):
        start, text, end = SIDES[kind]
        aggregator = kind(params=kind.params_type(**params))
        frames = [start(), *map(text, pieces), end()]
        if request.param == "outside":
            for frame in frames:
                await aggregator.process_frame(frame, FrameDirection.DOWNSTREAM)
        else:
            await run_frames([aggregator], frames)
        assert {message["role"] for message in aggregator.context.messages} <= {kind.role}
        return [message["content"] for message in aggregator.context.messages]

    return store


async def test_pieces_keep_their_own_spacing(stored):
    assert await stored(["Hel", "lo", " ", "big", " world"]) == ["Hello big world"]


async def test_stripped_words_get_spaces(stored):
    assert await stored(["Hello", "big", " world"], expect_stripped_words=True) == [
        "Hello big world"
    ]


async def test_without_accumulating_each_piece_is_a_message(stored):
    assert await stored(["One.", " ", " Two."], accumulate_text_parts=False) == ["One.", "Two."]


async def test_an_empty_turn_adds_nothing(stored):
    assert await stored([" "]) == []


async def test_callbacks_decide_what_is_kept_and_what_is_added(stored):
    async def accumulate(aggregator, frame):
        aggregator._accumulate_text(frame.text.replace("darn", "***"))

    def append(aggregator):
        content = f"[{aggregator._accumulated_text}]"
        aggregator._context.add_message({"role": aggregator.role, "content": content})

    params = {"custom_accumulate_callback": accumulate, "custom_append_callback": append}
    assert await stored(["Oh", " darn"], **params) == ["[Oh ***]"]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: LLMUserAggregator(params=LLMAssistantAggregatorParams()), "UserAggregatorParams"),
        (lambda: LLMAssistantAggregator(params={}), "AssistantAggregatorParams, got dict"),
        (lambda: LLMAssistantAggregatorParams(custom_append_callback="f"), "must be callable"),
        (lambda: LLMUserAggregatorParams(end_of_turn_silence=-1), "end_of_turn_silence"),
    ],
)
def test_bad_params_fail_at_once(make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        make()
