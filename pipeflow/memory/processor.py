"""The stage that recalls before each reply, and saves each turn as it ends.

A turn joins `_unsaved` at once, and a background task moves those to the store in order, so no
reply waits for a save. They stay there while the caller has no identity, or the store is failing.
What is left is tried on `EndFrame`, and a last time, against one deadline, from `cleanup` on.
"""

import secrets
from collections import deque
from itertools import islice

import trio

from pipeflow.conversation.assistant import LLMAssistantAggregator
from pipeflow.conversation.context import LLMContext
from pipeflow.conversation.user import LLMUserAggregator
from pipeflow.frames import EndFrame, Frame, FrameDirection, LLMContextFrame
from pipeflow.frames.messages import Message, text_of
from pipeflow.memory import block
from pipeflow.memory.sqlite import SQLiteStore
from pipeflow.memory.store import MemoryStore, Speaker, Turn, checked_caller
from pipeflow.runtime.errors import not_a
from pipeflow.runtime.processor import FrameProcessor

# Seconds for one save, and for all that is left once the call has stopped. It is below the
# default `cleanup_timeout`, so that a loss is reported as one.
SAVE_TIMEOUT = 4.0
RETRY_AFTER = 5.0
MOST_UNSAVED = 1000


class CallerMemory(FrameProcessor):
    """Goes between the user aggregator and the LLM.

    It recalls and saves nothing until it has an identity, from `caller` or from `identify`.
    """

    handles = (LLMContextFrame,)

    def __init__(
        self,
        store: MemoryStore | None = None,
        *,
        caller: str | None = None,
        recall_timeout: float = 1.0,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        if not isinstance(store, MemoryStore | None):
            raise TypeError(not_a("a MemoryStore", store))
        if not recall_timeout > 0:
            raise ValueError("recall_timeout must be above zero")
        self.store = SQLiteStore() if store is None else store
        self._owns_store = store is None
        self._recall_timeout = recall_timeout
        self._caller = None if caller is None else checked_caller(caller)
        self._call = secrets.token_hex(8)
        self._context: LLMContext | None = None
        self._known: str | None = None
        self._is_forgotten = False
        self._begun_before_identity: list[Message] = []
        self._unsaved: deque[Turn] = deque(maxlen=MOST_UNSAVED)
        self._has_news = trio.Event()
        self._saving = trio.Lock()
        self._last_chance: float | None = None

    @property
    def caller(self) -> str | None:
        return self._caller

    async def identify(self, caller: str, *, save_earlier_turns: bool = True) -> None:
        """Say who is calling, once you have checked. The block is filled when this returns."""
        if checked_caller(caller) == self._caller:
            return
        if self._caller is not None:
            raise ValueError(
                "this call already has another identity, and its context may quote that caller's "
                "memory: start a new pipeline, with a new context, for the next person"
            )
        self._caller = caller
        if not save_earlier_turns:
            self._unsaved.clear()
            if self._context and (assistant := LLMAssistantAggregator.serving(self._context, self)):
                self._begun_before_identity = assistant.responses_under_way
        if self._context is not None:
            # What the caller wants came before their answers to the check.
            await self._recall(self._context, user_messages=3)
            await self._save_soon()

    async def forget(self) -> None:
        """Delete this caller's memory, and save no more of this call. A store's error is raised."""
        if self._caller is None:
            raise RuntimeError("the caller has not been identified, so there is nobody to forget")
        self._is_forgotten = True
        self._unsaved.clear()
        if self._context is not None:
            block.put_block(self._context.messages, self._block_body())
        async with self._saving:  # or a save under way could land afterwards
            await self.store.forget(self._caller)

    async def setup(self) -> None:
        stages = self.pipeline.processors if self.pipeline else [self]
        users = [s for s in stages[: stages.index(self)] if isinstance(s, LLMUserAggregator)]
        assistant = LLMAssistantAggregator.serving(users[-1].context, self) if users else None
        if assistant is None:
            raise ValueError(
                f"{self.name} needs a user aggregator before it, and that pair's assistant "
                "aggregator in the same pipeline"
            )
        self._context = assistant.context
        # First, since an application's handler may be slow or be cancelled.
        users[-1].add_event_handler(
            "on_user_message", lambda text: self._keep("caller", text), first=True
        )
        assistant.add_event_handler(
            "on_assistant_message", lambda text, _: self._keep("agent", text), first=True
        )
        # Daemons, because a stage that counts as busy can hold up a reply.
        self.start_task(self._keep_saving, daemon=True)
        self.start_task(self._expire, daemon=True)

    async def process_frame(self, frame: Frame, direction: FrameDirection) -> None:
        if isinstance(frame, LLMContextFrame):
            await self._recall(frame.context)
        elif isinstance(frame, EndFrame):  # a backlog may need longer than cleanup allows
            with self.working(has_own_timeout=True):
                await self._save()
        await self.push_frame(frame, direction)

    async def cleanup(self) -> None:
        await self._save_the_rest()

    async def _recall(self, context: LLMContext, user_messages: int = 1) -> None:
        if self._caller is not None and not self._is_forgotten:
            said = (text_of(each) for each in reversed(context.messages) if each["role"] == "user")
            query = " ".join(islice(filter(None, said), user_messages))
            try:
                with trio.move_on_after(self._recall_timeout) as limit:
                    turns = await self.store.recall(self._caller, query, except_call=self._call)
                    self._known = block.describe(turns)
            except Exception as error:
                await self.push_error(f"recall failed with {type(error).__name__}", error)
            if limit.cancelled_caught:
                await self.push_error(f"recall took over {self._recall_timeout:g} s")
        block.put_block(context.messages, self._block_body())

    def _block_body(self) -> str:
        if self._caller is None:
            return block.UNIDENTIFIED
        return block.NOTHING_KNOWN if self._is_forgotten else self._known or block.UNAVAILABLE

    async def _keep(self, speaker: Speaker, text: str) -> None:
        # The reply that asked for the check is still playing, and may repeat the secret.
        if speaker == "agent" and self._begun_before_identity:
            earlier = self._begun_before_identity
            self._begun_before_identity = [each for each in earlier if text_of(each) != text]
            if len(self._begun_before_identity) < len(earlier):
                return
        if not self._is_forgotten:
            self._unsaved.append(Turn(speaker, text, call=self._call))
            await self._save_soon()

    async def _save_soon(self) -> None:
        self._has_news.set()
        # Stages stop in no fixed order, so an aggregator's last turn can come after `cleanup`.
        if self._last_chance is not None:
            await self._save_the_rest()

    async def _keep_saving(self) -> None:
        while True:
            await self._has_news.wait()
            self._has_news = trio.Event()
            while not await self._save(shield=True):
                await trio.sleep(RETRY_AFTER)

    async def _save(self, *, shield: bool = False) -> bool:
        """Save the waiting turns in order, and say whether that worked."""
        async with self._saving:
            while self._unsaved and self._caller is not None:
                await trio.lowlevel.checkpoint_if_cancelled()
                turn = self._unsaved[0]
                try:
                    # Shielded, a save that is under way when the call stops is not made twice.
                    with trio.fail_after(SAVE_TIMEOUT, shield=shield):
                        await self.store.save(self._caller, [turn])
                except Exception as error:
                    await self.push_error(f"saving failed with {type(error).__name__}", error)
                    return False
                if self._unsaved and self._unsaved[0] is turn:
                    self._unsaved.popleft()
        return True

    async def _save_the_rest(self) -> None:
        if self._last_chance is None:
            self._last_chance = trio.current_time() + SAVE_TIMEOUT
        is_saved = False
        with trio.move_on_at(self._last_chance):
            is_saved = await self._save()
        if self._unsaved and not is_saved:
            await self.push_error(f"the call ended with {len(self._unsaved)} of its turns unsaved")
        if self._owns_store:
            await self.store.aclose()

    async def _expire(self) -> None:
        try:
            await self.store.expire()
        except Exception as error:
            await self.push_error(f"expiry failed with {type(error).__name__}", error)
