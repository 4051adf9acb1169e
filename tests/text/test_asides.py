"""What a model writes for itself is taken out, wherever its text is cut."""

import random

import pytest

from pipeflow.text.asides import AsideFilter

TOOLS = frozenset({"hours", "book", "book_table"})
OPEN = "We are open."


def filtered(pieces, **options):
    asides = AsideFilter(TOOLS, **options)
    return "".join(map(asides.feed, pieces)) + asides.flush()


def cuts(text):
    yield list(text)
    for at in range(len(text)):
        yield [text[:at], text[at:]]


WITH_ASIDES = [
    "<think>Is 1 < 2? Yes.</think>We are open.",
    "<THINKING>\nLook it up.\n</Thinking>\n\nWe are open.",
    "We are <thought>or are we?</thought> open.",
    "We are open.<think>And the limit of tokens comes he",
    "[THINK]Hm.[/THINK]We are open.",
    "<|channel>thought\nHm.<channel|>We are open.",
    "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>" + OPEN,
    "We are open.<|im_end|>",
    '<tool_call>\n{"name": "hours"}\n</tool_call>\nWe are open.',
    "<function=hours><parameter=day>1</parameter></function></tool_call>We are open.",
    'We are open.[TOOL_CALLS]hours{"day": 1}',
    "```tool_code\nprint(hours())\n```\nWe are open.",
    'hours({"day": "a \\" ) b"}) We are open.',
    "We are open.functions.book_table(day='Friday', at=[1, 2])",
    '[hours(), book(day="x")]\nWe are open.',
    "`hours()` We are open.",
    '```json\n{"arguments": {"day": "}"}, "name": "hours"}\n```\nWe are open.',
    'We are open.hours(day="Fri',
]
PLAIN = [
    "Our hours (nine to five) are long hours",
    "Bring the book(s), or a notebook(size=4).",
    "3 < 4, <b>bold</b> and a [link](there) <",
    "I think <3 of you, [think about it].",
    "Models write a <think> tag, or `<tool_call>` to act.",
    'It is {"name": "Robin"} or `code` or ```json\n{"a": [1]}\n```',
    'An open {"brace, and hours(Monday: nine)',
    "  日本語 🎉\n",
]


@pytest.mark.parametrize("text", WITH_ASIDES)
def test_an_aside_is_taken_out(text):
    assert {filtered(pieces) for pieces in cuts(text)} == {OPEN}


@pytest.mark.parametrize("text", PLAIN)
def test_other_text_is_untouched(text):
    assert {filtered(pieces) for pieces in cuts(text)} == {text}


def test_any_mixture_gives_the_same_however_it_is_cut():
    chance = random.Random(1)
    for _ in range(500):
        parts = chance.choices(WITH_ASIDES + PLAIN, k=4)
        text = "".join(each[: chance.randrange(2 * len(each))] for each in parts)
        assert filtered(text) == filtered([text]), text


def test_ordinary_words_do_not_wait():
    asides, words = AsideFilter(TOOLS), ["We", " are", " open", ".", " Come", " in!"]
    assert list(map(asides.feed, words)) == words


@pytest.mark.parametrize("text", ["They want hours.\n</think>\n\nWe are open.", OPEN])
def test_a_thought_that_the_template_opened(text):
    assert {filtered(pieces, may_open_in_thought=True) for pieces in cuts(text)} == {OPEN}
