"""A store in Geniffy, a hosted service that distils facts from what is said."""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from hashlib import sha256

import trio

from pipeflow.extras import needs_extra
from pipeflow.memory.store import MATCHES, RECENT, MemoryStore, Speaker, Turn, checked_caller
from pipeflow.runtime.errors import not_a

with needs_extra("geniffy"):
    from geniffy import AsyncGeniffy, Memory, NotFoundError

_ROLES = {"caller": "user", "agent": "assistant", "note": "user"}
_SPEAKERS: dict[str, Speaker] = {"caller": "caller", "agent": "agent"}


def space_of(caller: str) -> str:
    """The name of a caller's space. It is a hash, since a name can't hold `+` or `@`."""
    return f"pipeflow_{_digest(checked_caller(caller))}"


class GeniffyStore(MemoryStore):
    """Without a `client`, it makes one from GENIFFY_API_KEY. `aclose` closes either."""

    def __init__(
        self, client: AsyncGeniffy | None = None, *, retention: timedelta | None = None
    ) -> None:
        if retention is not None:
            raise ValueError(
                "Geniffy's API has no expiry, so GeniffyStore can't keep to a retention period: "
                "call forget() on your own schedule, or use another store"
            )
        if not isinstance(client, AsyncGeniffy | None):
            raise TypeError(not_a("an AsyncGeniffy", client))
        if client and client.max_retries:
            raise ValueError("use AsyncGeniffy(max_retries=0): its retries work only under asyncio")
        super().__init__()
        self._client = client or AsyncGeniffy(max_retries=0)

    async def save(self, caller: str, turns: Sequence[Turn]) -> None:
        space = self._client.space(space_of(caller))
        # Not a session: only a source of its own gives a turn a speaker's label and a safe retry.
        for turn in turns:
            await space.memories.add(
                messages=[{"role": _ROLES[turn.speaker], "content": turn.text}],
                title="Call",
                said_at=turn.said_at,
                external_id=_digest(f"{turn.call} {turn.said_at} {turn.speaker} {turn.text}"),
                labels={"speaker": turn.speaker} | ({"call": turn.call} if turn.call else {}),
            )

    async def recall(
        self, caller: str, query: str, *, except_call: str | None = None
    ) -> list[Turn]:
        space = self._client.space(space_of(caller))
        latest: list[Turn] = []
        matches: list[Turn] = []

        async def list_latest() -> None:
            cursor: int | None = 0
            while cursor is not None and len(latest) < RECENT:
                page = await space.memories.list(limit=100, cursor=cursor)
                latest.extend(_turns(page.memories, except_call))
                cursor = page.next

        async def search() -> None:
            # Not `context`, which has a model judge the results, and takes seconds.
            matches.extend(_turns(await space.search(query), except_call))

        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(list_latest)
                if query.strip():
                    nursery.start_soon(search)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from errors.exceptions[0].__cause__
        return self._recallable([*matches[:MATCHES], *reversed(latest[:RECENT])], except_call)

    async def forget(self, caller: str) -> None:
        await super().forget(caller)
        try:
            await self._client.forget_space(space_of(caller))
        except NotFoundError as error:
            if error.code != "not_found":  # a wrong address must not pass for an unknown caller
                raise

    async def aclose(self) -> None:
        await self._client.close()


def _turns(memories: Iterable[Memory], except_call: str | None) -> Iterator[Turn]:
    for memory in memories:
        labels = memory.source.labels if memory.source else {}
        call, when = labels.get("call", ""), memory.said_at or memory.learned_at
        if when and call != except_call:
            said_at = datetime.fromisoformat(when)
            speaker = _SPEAKERS.get(labels.get("speaker", ""), "note")
            yield Turn(speaker, memory.text, said_at.replace(tzinfo=said_at.tzinfo or UTC), call)


def _digest(text: str) -> str:
    return sha256(text.encode()).hexdigest()
