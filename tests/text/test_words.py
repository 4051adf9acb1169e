import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeflow.text.alignment import WordAligner
from pipeflow.text.words import estimate_word_ends, join_phrases, split_words

FRAGMENTS = [*" \n.,*_<>「」$4½ßﬁé\u0301你がกั내😊", "one", "and", '<a b="c d"/>', "](x)"]
texts = st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join)
seeded = settings(derandomize=True, deadline=None, max_examples=200)


@pytest.mark.parametrize(
    "case",
    [
        " Well,|  it's|\n$4.50. ",
        "は|い、|「承|知」|OK|で|す。",
        "ส|วั|ส|ดี",
        "내일| 만나요",
        '<rate value="1.25"/>That| <break time="1s"/> is| it. <mark name="end"/>',
        " ",
    ],
)
def test_words_keep_their_spacing_punctuation_and_markup(case):
    assert split_words(case.replace("|", "")) == case.split("|")


@seeded
@given(texts)
def test_words_join_to_the_text(text):
    words = split_words(text)
    assert "".join(words) == text
    assert all(words)


@seeded
@given(texts.filter(bool), st.floats(0, 100))
def test_word_ends_rise_to_the_duration(text, duration):
    words = split_words(text)
    ends = estimate_word_ends(words, duration)
    assert len(ends) == len(words)
    assert ends == sorted(ends)
    assert ends[-1] == duration


def seconds(text):
    return estimate_word_ends(split_words(text), None)[-1]


@pytest.mark.parametrize(
    ("longer", "shorter"),
    [("elephant", "ant"), ("747", "jet"), ("你好吗", "abc"), ("yes, sir", "yes sir"), ("$5", "5")],
)
def test_some_text_takes_longer_to_say(longer, shorter):
    assert seconds(longer) > seconds(shorter)


def test_markup_takes_no_time():
    assert seconds('<rate value="1.25"/>**Go** 😊 [home](https://example.org)') == seconds(
        "Go home"
    )


def test_a_pause_comes_after_the_end_of_its_word():
    assert estimate_word_ends(["Yes,", " sir"], None)[0] == seconds("Yes")


def test_the_pace_without_a_duration_is_unhurried():
    text = "Your parcel left the depot this morning, and it should be with you before noon."
    assert 120 < len(text.split()) / seconds(text) * 60 < 165


def test_no_words_have_no_ends():
    assert estimate_word_ends(split_words(""), 1.0) == []


@pytest.mark.parametrize("duration", [-1, float("nan"), float("inf")])
def test_an_impossible_duration_is_refused(duration):
    with pytest.raises(ValueError, match="duration"):
        estimate_word_ends(["Hi"], duration)


@seeded
@given(texts, st.lists(texts | st.sampled_from(FRAGMENTS), max_size=10))
def test_slices_and_rest_are_the_text_whatever_is_reported(text, tokens):
    aligner = WordAligner(text)
    assert "".join(map(aligner.advance, tokens)) + aligner.rest == text


@pytest.mark.parametrize(
    ("parts", "joined"),
    [
        ([" Hello ", "", " ", "there"], "Hello there"),
        (["Hello", ", you", "?", "(Yes", ")"], "Hello, you? (Yes)"),
        (["I use", ".NET"], "I use .NET"),
        (["你好。", "我用", "iPhone"], "你好。我用iPhone"),
        (["はい", "そうです"], "はいそうです"),
        (["สวัสดี", "ครับ"], "สวัสดีครับ"),
        (["내일", "만나요"], "내일 만나요"),
        ([], ""),
    ],
)
def test_phrases_are_joined_as_their_script_would_be(parts, joined):
    assert join_phrases(iter(parts)) == joined
