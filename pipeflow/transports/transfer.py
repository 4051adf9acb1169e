"""Hands a caller to another number, whichever carrier does the switching.

The other number is rung as a call of its own, and the two are joined only once it answers. Until
then the caller never leaves the agent, so after a failure there is nothing to restore.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Literal

import trio

from pipeflow.frames import TTSSpeakFrame
from pipeflow.runtime.errors import logger
from pipeflow.runtime.processor import FrameProcessor

TransferResult = Literal[
    "connected", "busy", "no_answer", "failed", "interrupted", "hung_up", "unsupported"
]
Progress = Literal["ringing", "answered", "busy", "no_answer", "failed"]
Say = Callable[[str], Awaitable[bool]]

POLL_EVERY = 0.5
# Ringing stops this long before a tool's timeout, so that the model is told what happened.
TIME_TO_REPORT = 3.0
# The limit on each step that a cancellation must not cut short.
LONGEST_STEP = 10.0

_NUMBER = re.compile(r"\+[1-9][0-9]{1,14}|(sips?|client):[!-~]{1,250}")


def checked_number(number: str, name: str = "number") -> str:
    if not (isinstance(number, str) and _NUMBER.fullmatch(number)):
        raise ValueError(f"{name} must be written like +15551234567, or begin sip: or client:")
    return number


class Switchboard(ABC):
    """What a carrier can do for one call. It logs its own trouble, and raises none."""

    is_in_use = False

    @property
    @abstractmethod
    def has_caller(self) -> bool: ...

    @abstractmethod
    async def ring(self, number: str, from_: str | None, seconds: float) -> str | None:
        """Start a second call. Returns its id, or None if that failed."""

    @abstractmethod
    async def progress(self, other: str) -> Progress: ...

    @abstractmethod
    async def join(self, other: str) -> bool:
        """Put the caller through, and end the agent's part as `transferred`."""

    @abstractmethod
    async def drop(self, other: str) -> None: ...


async def put_through(
    board: Switchboard,
    output: FrameProcessor,
    number: str,
    announcement: str | None,
    say: Say | None,
    from_: str | None,
    ring_seconds: float,
) -> TransferResult:
    if board.is_in_use:
        logger.warning("A transfer was refused, since another is under way")
        return "failed"
    board.is_in_use = True
    try:
        was_heard = board.has_caller and await _announce(output, announcement, say)
        if not board.has_caller:
            return "hung_up"
        return await _connect(board, number, from_, ring_seconds) if was_heard else "interrupted"
    finally:
        board.is_in_use = False


async def _announce(output: FrameProcessor, text: str | None, say: Say | None) -> bool:
    """Whether `text`, and whatever was being said already, played to its end."""
    pipeline = output.pipeline
    if pipeline is None or pipeline.end_reason:
        if text:
            raise RuntimeError("an announcement needs a running pipeline to say it")
        return True
    if text and say:
        return await say(text)
    stages = pipeline.processors[: pipeline.processors.index(output) + 1]
    interruptions, asker = pipeline._run.interruptions, pipeline._run.processor_at_work()
    send = pipeline.queue_frame
    if asker in stages:  # it stays busy until the transfer is over, so can't be waited for
        stages, send = stages[stages.index(asker) + 1 :], asker.push_frame
    if text:
        await send(TTSSpeakFrame(text))
    await pipeline.wait_until_quiet(stages)
    return pipeline._run.interruptions == interruptions and not pipeline.end_reason


async def _connect(
    board: Switchboard, number: str, from_: str | None, seconds: float
) -> TransferResult:
    seconds = min(seconds, trio.current_effective_deadline() - TIME_TO_REPORT - trio.current_time())
    if seconds <= 0:
        logger.warning("A transfer had no time left to ring: give its tool a longer timeout")
        return "failed"
    gives_up_at, other = trio.current_time() + seconds, None
    with _uninterrupted():  # or a call could be left ringing, with its id unknown
        other = await board.ring(number, from_, seconds)
    if other is None:
        return "failed"
    progress: Progress = "ringing"
    is_joined = False
    try:
        with trio.move_on_at(gives_up_at):
            while progress == "ringing" and board.has_caller:
                await trio.sleep(POLL_EVERY)
                progress = await board.progress(other)
        if progress == "answered" and board.has_caller:
            with _uninterrupted():
                is_joined = await board.join(other)
    finally:
        if progress in ("ringing", "answered") and not is_joined:
            with _uninterrupted():
                await board.drop(other)
    if is_joined:
        return "connected"
    if not board.has_caller:
        return "hung_up"
    if progress == "ringing":
        return "no_answer"
    return "failed" if progress == "answered" else progress


def _uninterrupted() -> trio.CancelScope:
    return trio.move_on_after(LONGEST_STEP, shield=True)
