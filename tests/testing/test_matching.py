import pytest
from stages import Note, Probe

from pipeflow import EndFrame, TextFrame
from pipeflow.testing import At, Pause, assert_frames, run_frames

FRAMES = [TextFrame("a"), Note(1), TextFrame("b"), Note(2)]


@pytest.mark.parametrize(
    ("expected", "options", "matches"),
    [
        ([TextFrame, Note(1), TextFrame("b"), Note], {}, True),
        ([..., Note], {}, True),
        ([..., TextFrame, Note(2), ...], {}, True),
        ([Note, Note], {"only": Note}, True),
        ([TextFrame, TextFrame], {"ignore": Note}, True),
        ([TextFrame, Note], {}, False),
        ([..., TextFrame], {}, False),
        ([..., Note(2), ..., Note(1), ...], {}, False),
        ([*FRAMES, EndFrame], {}, False),
        ([At(0, TextFrame), ...], {}, False),
        ([], {}, False),
    ],
)
def test_types_values_and_wildcards(expected, options, matches):
    if matches:
        assert_frames(FRAMES, expected, **options)
    else:
        with pytest.raises(AssertionError, match=r"\n[-+] "):
            assert_frames(FRAMES, expected, **options)


async def test_a_mismatch_shows_a_diff_with_times():
    run = await run_frames(Probe(), [TextFrame("a"), Pause(1.5), TextFrame("b"), Note()])
    with pytest.raises(AssertionError) as caught:
        assert_frames(run.downstream, [TextFrame, At(1, TextFrame("b")), Note])
    assert str(caught.value).splitlines()[1:] == [
        "     0.000 s  TextFrame(text='a')",
        "-    1.000 s  TextFrame(text='b')",
        "+    1.500 s  TextFrame(text='b')",
        "     1.500 s  Note(value=None)",
    ]


def test_an_expectation_that_could_never_match_is_refused():
    with pytest.raises(TypeError, match="got str"):
        assert_frames(FRAMES, ["a"])


def flagged(actual, expected):
    with pytest.raises(AssertionError) as caught:
        assert_frames(actual, expected)
    return [" ".join(line.split()) for line in str(caught.value).splitlines() if line[0] in "-+"]


def test_a_long_run_of_unexpected_frames_leaves_the_rest_lined_up():
    texts = [TextFrame(str(number)) for number in range(300)]
    actual = [*texts[:9], *[Note()] * 300, *texts[9:]]
    assert flagged(actual, [*texts, EndFrame]) == [
        *["+ Note(value=None)"] * 300,
        "- EndFrame",
    ]


class Counted(int):
    comparisons = 0

    def __eq__(self, other):
        Counted.comparisons += 1
        return int(self) == other


@pytest.mark.parametrize("all_differ", [False, True])
def test_explaining_a_mismatch_takes_work_in_step_with_its_length(all_differ):
    def comparisons(length):
        Counted.comparisons = 0
        inner = [Note(n + length * all_differ) for n in range(1, length - 1)]
        lines = flagged([Note(Counted(n)) for n in range(length)], [EndFrame, *inner, EndFrame])
        assert len(lines) == (2 * length if all_differ else 4)
        return Counted.comparisons

    assert comparisons(1200) <= 2.1 * comparisons(600)
