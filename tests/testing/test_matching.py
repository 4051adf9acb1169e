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
