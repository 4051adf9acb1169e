"""What is remembered, and what a place to keep it must do."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Literal, get_args
from weakref import WeakValueDictionary

import trio
from attrs import Factory, field, frozen, validators

from pipeflow.memory.unsaved import Backlog
from pipeflow.runtime.errors import not_a

# A recall gives this many of the latest turns, and this many older ones that fit the query.
RECENT = 20
MATCHES = 6

LONGEST_ID = 256
# A store notes that it has forgotten a caller for this long, which no call or late save outlasts.
FORGOTTEN_FOR = timedelta(days=7)

Speaker = Literal["caller", "agent", "note"]


def _storable(text: str) -> str:
    """PostgreSQL takes no NUL, and UTF-8 has no lone surrogates."""
    return re.sub("[\0\ud800-\udfff]", "\ufffd", text)


def _in_utc(moment: datetime) -> datetime:
    return moment.astimezone(UTC)


@frozen
class Turn:
    """One thing said. A `note` is something that a store knows from outside any call."""

    speaker: Speaker = field(validator=validators.in_(get_args(Speaker)))
    text: str = field(converter=_storable, repr=False)
    said_at: datetime = field(factory=lambda: datetime.now(UTC), converter=_in_utc)
    call: str = ""
    # Once a caller is forgotten, no call of theirs that had begun is saved. It is not stored.
    call_began: datetime = field(
        default=Factory(lambda turn: turn.said_at, takes_self=True),
        converter=_in_utc,
        kw_only=True,
        eq=False,
        repr=False,
    )


def checked_caller(caller: str) -> str:
    """A missing id must not become one that all unknown callers share."""
    if not isinstance(caller, str):
        raise TypeError(not_a("a caller's id as a str", caller))
    if not (caller.strip() and caller.isprintable() and len(caller) <= LONGEST_ID):
        raise ValueError(f"a caller's id is 1 to {LONGEST_ID} printable characters, and not blank")
    return caller


class MemoryStore(trio.abc.AsyncResource):
    """Keeps each caller's turns apart. Many calls may share one store."""

    retention: timedelta | None = None

    def __init__(self, *, retention: timedelta | None = None) -> None:
        if not isinstance(retention, timedelta | None):
            raise TypeError(not_a("retention as a timedelta", retention))
        if retention is not None and retention <= timedelta(0):
            raise ValueError("retention must be above zero; None keeps turns for good")
        self.retention = retention

    @abstractmethod
    async def save(self, caller: str, turns: Sequence[Turn]) -> None:
        """Return once `turns` are safe. After a failure, the same turns may be given again."""

    @abstractmethod
    async def recall(
        self, caller: str, query: str, *, except_call: str | None = None
    ) -> list[Turn]:
        """The latest turns and those that best fit `query`, oldest first."""

    @abstractmethod
    async def forget(self, caller: str) -> None:
        """Delete all that is kept of `caller`. An override begins by awaiting this one.

        That stops this process from saving any more of the calls that have already begun.
        """
        now, forgotten = datetime.now(UTC), self._forgotten
        forgotten.pop(checked_caller(caller), None)
        forgotten[caller] = now
        while forgotten[oldest := next(iter(forgotten))] < now - FORGOTTEN_FOR:
            del forgotten[oldest]
        async with self._lock_for(caller):  # or a save under way could land afterwards
            pass

    async def expire(self) -> None:
        """Delete every caller's turns that are older than `retention`."""
        if self.retention:
            raise NotImplementedError(f"{type(self).__name__} has a retention but no expire()")

    async def aclose(self) -> None:
        """Release any connections."""

    async def __aexit__(self, *_: object) -> None:
        await self._backlog.try_once()
        await self.aclose()

    # These three are made on first use, since a subclass need not call `__init__`.

    @cached_property
    def _backlog(self) -> Backlog:
        return Backlog(self)

    @cached_property
    def _forgotten(self) -> dict[str, datetime]:
        return {}

    @cached_property
    def _locks(self) -> WeakValueDictionary[tuple[object, str], trio.Lock]:
        return WeakValueDictionary()

    def _lock_for(self, caller: str) -> trio.Lock:
        # A lock works within one trio run, and simulated calls may each have their own.
        return self._locks.setdefault((trio.lowlevel.current_trio_token(), caller), trio.Lock())

    def _has_forgotten(self, caller: str, *, since: datetime) -> bool:
        return caller in self._forgotten and self._forgotten[caller] >= since

    def _cutoff(self) -> float:
        """The Unix time before which turns have expired."""
        if self.retention is None:
            return float("-inf")
        return datetime.now(UTC).timestamp() - self.retention.total_seconds()

    def _recallable(self, turns: Iterable[Turn], except_call: str | None) -> list[Turn]:
        """Oldest first, each once, and none that has expired but is yet to be deleted."""
        cutoff = self._cutoff()
        kept = (t for t in turns if t.call != except_call and t.said_at.timestamp() >= cutoff)
        return sorted(dict.fromkeys(kept), key=lambda turn: turn.said_at)
