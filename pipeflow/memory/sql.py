"""What the SQLite and PostgreSQL stores share: threads, connections and the steps of a recall."""

import weakref
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import trio

from pipeflow.memory.search import best_first, query_terms
from pipeflow.memory.store import MATCHES, RECENT, MemoryStore, Turn, checked_caller

SCHEMA_VERSION = 1
# Seconds that a thread may wait for the database, since nothing can cancel it.
DATABASE_TIMEOUT = 3
# Deleting goes in steps, so that other calls' saves get their turn.
DELETE_BATCH = 500

_TURNS = "SELECT id, speaker, text, said_at, call FROM pipeflow_turns WHERE caller = ?"
_LATEST = f"{_TURNS} AND coalesce(call != ?, true) ORDER BY id DESC LIMIT {RECENT}"
_WITH_ITS_ANSWER = f"{_TURNS} AND id >= ? ORDER BY id LIMIT 2"


class _Closable(Protocol):
    def close(self) -> None: ...


Connection = TypeVar("Connection", bound=_Closable)
T = TypeVar("T")


class SQLStore(MemoryStore, Generic[Connection]):
    """Connects on first use. The methods that a database supplies all run in worker threads."""

    _WRITERS: ClassVar[int]

    def __init__(self, *, retention: timedelta | None) -> None:
        super().__init__(retention=retention)
        # Separate, so that no recall waits behind a save.
        self._readers = trio.CapacityLimiter(4)
        self._writers = trio.CapacityLimiter(self._WRITERS)
        self._idle: deque[Connection] = deque()
        weakref.finalize(self, _close_all, self._idle)

    async def save(self, caller: str, turns: Sequence[Turn]) -> None:
        await self._run(self._writers, self._insert, checked_caller(caller), turns)

    async def recall(
        self, caller: str, query: str, *, except_call: str | None = None
    ) -> list[Turn]:
        return await self._run(
            self._readers, self._recall, checked_caller(caller), query, except_call
        )

    async def forget(self, caller: str) -> None:
        await self._delete_all("caller = ?", checked_caller(caller))

    async def expire(self) -> None:
        if self.retention:
            await self._delete_all("said_at < ?", self._cutoff())

    async def aclose(self) -> None:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(_close_all, self._idle)

    async def _delete_all(self, condition: str, value: object) -> None:
        batch = f"SELECT caller, id FROM pipeflow_turns WHERE {condition} LIMIT {DELETE_BATCH}"
        while await self._run(self._writers, self._delete, batch, value):
            pass

    def _recall(
        self, db: Connection, caller: str, query: str, except_call: str | None
    ) -> list[Turn]:
        rows = self._query(db, _LATEST, caller, except_call)
        if len(rows) == RECENT:  # otherwise there is nothing older to search
            hits = self._search(db, caller, query_terms(query), before=rows[-1][0])
            for match in best_first(hits)[:MATCHES]:
                rows += self._query(db, _WITH_ITS_ANSWER, caller, match)
        turns = (
            Turn(speaker, text, datetime.fromtimestamp(said_at, UTC), call)
            for _, speaker, text, said_at, call in sorted(rows)
        )
        return self._recallable(turns, except_call)

    async def _run(self, limiter: trio.CapacityLimiter, job: Callable[..., T], *args: Any) -> T:
        # Held here, since the test kit's clock waits only for threads under the default limiter.
        async with limiter:
            return await trio.to_thread.run_sync(self._connected, job, args, abandon_on_cancel=True)

    def _connected(self, job: Callable[..., T], args: tuple[Any, ...]) -> T:
        db = self._idle_connection() or self._connect()
        try:
            result = job(db, *args)
        except BaseException:
            db.close()
            raise
        self._idle.append(db)
        return result

    def _idle_connection(self) -> Connection | None:
        with suppress(IndexError):
            while not self._is_alive(db := self._idle.pop()):
                db.close()
            return db
        return None

    def _is_alive(self, db: Connection) -> bool:
        return True

    @abstractmethod
    def _connect(self) -> Connection:
        """Connect, create the schema if there is none, and check its version."""

    @abstractmethod
    def _query(self, db: Connection, sql: str, *values: object) -> list[Any]:
        """The rows of `sql`, which has a `?` for each value."""

    @abstractmethod
    def _insert(self, db: Connection, caller: str, turns: Sequence[Turn]) -> None: ...

    @abstractmethod
    def _search(
        self, db: Connection, caller: str, terms: list[str], before: int
    ) -> Iterable[list[int]]:
        """For each term, the ids of the caller's latest turns that have it, below `before`."""

    @abstractmethod
    def _delete(self, db: Connection, batch: str, value: object) -> bool:
        """Delete the turns that the query `batch` selects, and say whether there were any."""


def check_version(found: int, where: object) -> None:
    if found != SCHEMA_VERSION:
        raise RuntimeError(
            f"{where} has memory schema version {found}, "
            f"but this pipeflow reads only version {SCHEMA_VERSION}"
        )


def _close_all(idle: deque[Connection]) -> None:
    with suppress(IndexError):
        while True:
            idle.pop().close()
