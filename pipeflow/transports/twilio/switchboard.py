"""Transfers and hang-ups, by Twilio's REST API. It asks, since a callback could land elsewhere."""

import math
from typing import TYPE_CHECKING
from xml.etree.ElementTree import Element

import trio

from pipeflow.runtime.errors import logger
from pipeflow.services.requests import ServiceError
from pipeflow.transports.transfer import Progress, Switchboard
from pipeflow.transports.twilio import twiml
from pipeflow.transports.twilio.account import TwilioAccount, UnconfirmedError

if TYPE_CHECKING:
    from pipeflow.transports.twilio.stream import TwilioTransport

# Twilio refuses to ring for less or more.
SHORTEST_RING, LONGEST_RING = 5, 600
# How long the stream has to stop, to show that a redirection worked though its answer was lost.
STOPS_WITHIN = 3.0

_PROGRESS: dict[str, Progress] = {
    "in-progress": "answered",
    "busy": "busy",
    "no-answer": "no_answer",
    "failed": "failed",
    "canceled": "failed",
    "completed": "no_answer",  # picked up, but put down again
}


def progress_of(status: str) -> Progress:
    return _PROGRESS.get(status, "ringing")


def ring_timeout(seconds: float) -> str:
    return str(math.ceil(min(max(seconds, SHORTEST_RING), LONGEST_RING)))


class TwilioSwitchboard(Switchboard):
    def __init__(
        self,
        transport: "TwilioTransport",
        account: TwilioAccount,
        sid: str,
        own_number: str | None,
        rescue: Element | None,
    ) -> None:
        self._transport, self._account, self._sid = transport, account, sid
        self._own_number, self._rescue = own_number, rescue
        self.is_joining = False

    @property
    def has_caller(self) -> bool:
        return not self._transport.line.closed.is_set()

    @property
    def _meeting(self) -> str:
        return twiml.document(twiml.meeting(f"transfer-{self._sid}"))

    async def ring(self, number: str, from_: str | None, seconds: float) -> str | None:
        if not (from_ := from_ or self._own_number):
            logger.error("A transfer needs from_, since this call's own number is unknown")
            return None
        try:
            return await self._account.create_call(
                To=number, From=from_, Twiml=self._meeting, Timeout=ring_timeout(seconds)
            )
        except ServiceError as error:
            logger.error("A transfer could not be dialled: %s", error)
            return None

    async def progress(self, other: str) -> Progress:
        try:
            return progress_of((await self._account.fetch_call(other)).get("status", ""))
        except ServiceError as error:
            logger.warning("A transfer's progress is unknown: %s", error)
            return "ringing"

    async def join(self, other: str) -> bool:
        self.is_joining = True
        try:
            was_moved = await self._move_caller()
        finally:
            self.is_joining = False
        if not was_moved:
            if not self.has_caller:
                self._transport.correct_end_to_hang_up()
            return False
        self._transport.note_end("transferred")
        self._transport.line.close("transferred")
        with trio.move_on_after(STOPS_WITHIN, shield=True):  # nothing may undo the transfer now
            if await self.progress(other) not in ("answered", "ringing"):
                await self._rescue_caller()
        return True

    async def _move_caller(self) -> bool:
        try:
            await self._account.redirect_call(self._sid, self._meeting)
        except UnconfirmedError as error:
            logger.warning("A transfer was not confirmed: %s", error)
            with trio.move_on_after(STOPS_WITHIN):
                await self._transport.line.closed.wait()
            return not self.has_caller
        except ServiceError as error:
            logger.error("A transfer could not be joined: %s", error)
            return False
        return True

    async def _rescue_caller(self) -> None:
        """The other side left just as the caller came, who would wait there for ever."""
        verbs = [] if self._rescue is None else [self._rescue]
        try:
            await self._account.redirect_call(self._sid, twiml.document(*verbs))
        except ServiceError as error:
            logger.error("A transferred caller was left waiting: %s", error)

    async def drop(self, other: str) -> None:
        try:
            await self._account.end_call(other)
        except ServiceError as error:
            logger.warning("A call could not be hung up: %s", error)

    async def hang_up(self) -> None:
        await self.drop(self._sid)
