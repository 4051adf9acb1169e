"""Asserts on a sequence of frames, and explains a mismatch."""

from collections.abc import Iterator, Sequence
from itertools import takewhile
from types import EllipsisType

from attrs import frozen

from pipeflow.frames import Frame
from pipeflow.runtime.errors import not_a
from pipeflow.testing.frames import FrameLog

FrameTypes = type[Frame] | tuple[type[Frame], ...]
Timed = tuple[float | None, Frame]


@frozen
class At:
    """Expects `frame`, a type or a value, at this second."""

    seconds: float
    frame: Frame | type[Frame]


Expected = Frame | type[Frame] | At | EllipsisType


def assert_frames(
    actual: Sequence[Frame],
    expected: Sequence[Expected],
    *,
    only: FrameTypes = Frame,
    ignore: FrameTypes = (),
) -> None:
    """Each expectation is a type, a value, an `At`, or `...` for any number of any frames."""
    __tracebackhide__ = True
    for each in expected:
        wanted = each.frame if isinstance(each, At) else each
        is_type = isinstance(wanted, type) and issubclass(wanted, Frame)
        if not (is_type or isinstance(wanted, Frame | EllipsisType)):
            raise TypeError(not_a("a frame, a frame type, At or ...", wanted))
    times = actual.times if isinstance(actual, FrameLog) else [None] * len(actual)
    frames: list[Timed] = [
        (at, frame)
        for at, frame in zip(times, actual, strict=True)
        if isinstance(frame, only) and not isinstance(frame, ignore)
    ]
    if not _all_match(frames, expected):
        lines = "\n".join(_diff(frames, expected))
        raise AssertionError(f"frames differ (- expected but missing, + unexpected):\n{lines}")


def _matches(timed: Timed, expected: Expected) -> bool:
    at, frame = timed
    if isinstance(expected, At):
        on_time = at is not None and abs(at - expected.seconds) < 1e-3
        return on_time and _matches(timed, expected.frame)
    return isinstance(frame, expected) if isinstance(expected, type) else frame == expected


def _all_match(frames: list[Timed], expected: Sequence[Expected]) -> bool:
    """As a shell matches `*`: on a mismatch, the latest `...` takes one more frame."""
    got = wanted = 0
    retry: tuple[int, int] | None = None
    while got < len(frames):
        if wanted < len(expected) and expected[wanted] is ...:
            wanted += 1
            retry = (got + 1, wanted)
        elif wanted < len(expected) and _matches(frames[got], expected[wanted]):
            got, wanted = got + 1, wanted + 1
        elif retry:
            got, wanted = retry
            retry = (got + 1, wanted)
        else:
            return False
    return all(each is ... for each in expected[wanted:])


def _diff(frames: list[Timed], expected: Sequence[Expected]) -> Iterator[str]:
    """The search takes quadratic time, so it is given only what lies between the matching ends."""
    start = _count_matching(frames, expected)
    tail = _count_matching(frames[start:][::-1], expected[start:][::-1])
    end = len(frames) - tail
    yield from (_line(" ", *each) for each in frames[:start])
    yield from _fewest_edits(frames[start:end], expected[start : len(expected) - tail])
    yield from (_line(" ", *each) for each in frames[end:])


def _count_matching(frames: list[Timed], expected: Sequence[Expected]) -> int:
    return sum(takewhile(bool, map(_matches, frames, expected)))


def _fewest_edits(frames: list[Timed], expected: Sequence[Expected]) -> Iterator[str]:
    # edits[g][w]: the fewest lines to flag between frames[g:] and expected[w:].
    edits = [[0] * (len(expected) + 1) for _ in range(len(frames) + 1)]

    def moves(got: int, wanted: int) -> Iterator[tuple[int, str, int, int]]:
        has_frame, has_wish = got < len(frames), wanted < len(expected)
        is_wild = has_wish and expected[wanted] is ...
        if has_frame and has_wish and not is_wild and _matches(frames[got], expected[wanted]):
            yield edits[got + 1][wanted + 1], " ", 1, 1
        if has_wish:
            yield edits[got][wanted + 1] + (not is_wild), "" if is_wild else "-", 0, 1
        if has_frame:
            yield edits[got + 1][wanted] + (not is_wild), " " if is_wild else "+", 1, 0

    for got in reversed(range(len(frames) + 1)):
        for wanted in reversed(range(len(expected) + 1)):
            edits[got][wanted] = min((move[0] for move in moves(got, wanted)), default=0)
    got = wanted = 0
    while move := min(moves(got, wanted), key=lambda move: move[0], default=None):
        _, mark, frames_used, wishes_used = move
        if mark:
            yield _line(mark, *(frames[got] if frames_used else _as_timed(expected[wanted])))
        got, wanted = got + frames_used, wanted + wishes_used


def _as_timed(expected: Expected) -> tuple[float | None, object]:
    return (expected.seconds, expected.frame) if isinstance(expected, At) else (None, expected)


def _line(mark: str, at: float | None, frame: object) -> str:
    when = "" if at is None else f"{at:.3f} s"
    return f"{mark} {when:>10}  {frame.__name__ if isinstance(frame, type) else repr(frame)}"
