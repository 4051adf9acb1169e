"""Asserts on a sequence of frames, and explains a mismatch."""

from collections import deque
from collections.abc import Iterator, Sequence
from types import EllipsisType

from attrs import frozen

from pipeflow.frames import Frame
from pipeflow.runtime.errors import not_a
from pipeflow.testing.frames import FrameLog

FrameTypes = type[Frame] | tuple[type[Frame], ...]
Timed = tuple[float | None, Frame]
# How many frames, and how many expectations, have been accounted for.
Place = tuple[int, int]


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
    came_from = _search(frames, expected)
    place = got, wanted = max(came_from, key=sum)
    lines = []
    while place != (0, 0):
        place, mark = came_from[place]
        if mark == "-":
            lines.append(_line(mark, *_as_timed(expected[place[1]])))
        elif mark:
            lines.append(_line(mark, *frames[place[0]]))
    yield from reversed(lines)
    if (got, wanted) != (len(frames), len(expected)):
        yield "from here on, too much differs to line them up:"
        yield from (_line("-", *_as_timed(each)) for each in expected[wanted:] if each is not ...)
        yield from (_line("+", *each) for each in frames[got:])


def _search(frames: list[Timed], expected: Sequence[Expected]) -> dict[Place, tuple[Place, str]]:
    """For each place reached, the step to it on the way that flags the fewest lines.

    Steps that flag nothing go first, so it strays only as far as the two differ. Where they have
    little in common that would take quadratic time, so it gives up.
    """
    end, most_places = (len(frames), len(expected)), 100_000 + 50 * (len(frames) + len(expected))
    came_from: dict[Place, tuple[Place, str]] = {}
    steps = deque([((0, 0), "", (0, 0))])
    while end not in came_from and len(came_from) < most_places:
        before, mark, place = steps.popleft()
        if place in came_from:
            continue
        came_from[place] = before, mark
        got, wanted = place
        has_frame, has_wish = got < len(frames), wanted < len(expected)
        if has_wish and expected[wanted] is ...:
            if has_frame:
                steps.appendleft((place, " ", (got + 1, wanted)))
            steps.appendleft((place, "", (got, wanted + 1)))
        elif has_frame and has_wish and _matches(frames[got], expected[wanted]):
            steps.appendleft((place, " ", (got + 1, wanted + 1)))
        else:
            if has_wish:
                steps.append((place, "-", (got, wanted + 1)))
            if has_frame:
                steps.append((place, "+", (got + 1, wanted)))
    return came_from


def _as_timed(expected: Expected) -> tuple[float | None, object]:
    return (expected.seconds, expected.frame) if isinstance(expected, At) else (None, expected)


def _line(mark: str, at: float | None, frame: object) -> str:
    when = "" if at is None else f"{at:.3f} s"
    return f"{mark} {when:>10}  {frame.__name__ if isinstance(frame, type) else repr(frame)}"
