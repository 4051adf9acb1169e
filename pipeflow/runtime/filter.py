"""Lets only some frames through."""

import inspect
from collections.abc import Callable

from pipeflow.channels import Filter
from pipeflow.frames import Frame
from pipeflow.runtime.adapter import ChannelProcessor
from pipeflow.runtime.processor import FrameTypes

Selector = type[Frame] | FrameTypes | Callable[[Frame], bool]


class FrameFilter(ChannelProcessor):
    """Drops the ordered frames going downstream that `keep` does not select."""

    def __init__(self, keep: Selector, *, name: str | None = None) -> None:
        predicate = as_predicate(keep)
        super().__init__(lambda out: Filter(predicate, out), name=name)


def as_predicate(selector: Selector) -> Callable[[Frame], bool]:
    """A frame type, a tuple of them, or a function that says yes or no to a frame."""
    if callable(selector) and not isinstance(selector, type):
        if inspect.iscoroutinefunction(selector):
            raise TypeError("a predicate on frames must be a plain function, not an async one")
        return selector
    kinds = tuple(selector) if isinstance(selector, tuple | list) else (selector,)
    if not kinds:
        raise TypeError("expected frame types or a predicate, got none")
    for kind in kinds:
        if not (isinstance(kind, type) and issubclass(kind, Frame)):
            got = kind.__name__ if isinstance(kind, type) else f"a {type(kind).__name__} value"
            raise TypeError(f"expected frame types or a predicate, got {got}")
    return lambda frame: isinstance(frame, kinds)
