"""The base class of filters that change a caller's audio before anything listens to it."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable


class AudioFilter(ABC):
    """Changes one call's audio, after echo is taken out and before voice detection and STT."""

    @abstractmethod
    def filter(self, audio: bytes, sample_rate: int, num_channels: int) -> bytes:
        """Take the next 16-bit PCM, and return some in the same format, of any length.

        It runs on the event loop, so it must be quick.
        """

    def load(self) -> None:  # noqa: B027
        """Do any slow set-up now. It is called in a thread, before the call starts."""


# A filter, or a class or function that makes one.
Filters = Iterable[AudioFilter | Callable[[], AudioFilter]]


def made_filters(filters: Filters) -> list[AudioFilter]:
    if not isinstance(filters, Iterable):
        raise TypeError(f"filters is a list, not {type(filters).__name__}")
    made = [
        each if isinstance(each, AudioFilter) or not callable(each) else each() for each in filters
    ]
    for each in made:
        if not isinstance(each, AudioFilter):
            raise TypeError(f"a filter must be an AudioFilter, not {type(each).__name__}")
    return made


def filters_for_one_call(filters: Filters) -> list[AudioFilter]:
    """A filter remembers audio, so calls never share one."""
    if isinstance(filters, Iterable):
        filters = [_copied(each) if isinstance(each, AudioFilter) else each for each in filters]
    return made_filters(filters)


def _copied(filter: AudioFilter) -> AudioFilter:
    try:
        return copy.deepcopy(filter)
    except Exception as error:
        name = type(filter).__name__
        problem = f"each call needs its own {name}, and this one can't be copied"
        raise TypeError(f"{problem}: give a function that makes one") from error
