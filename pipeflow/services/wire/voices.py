"""The base class of text to speech on a WebSocket that carries many utterances, each with an id.

A call holds one socket. When it ends, the socket stays open for a while, for the next call.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from typing import Any

import trio

from pipeflow.services.requests import NoAnswerError, Results, ServiceError, explained
from pipeflow.services.tts import StreamingTTSService, Utterance
from pipeflow.services.tts.speech import Sound
from pipeflow.services.wire.hosted import HostedService
from pipeflow.services.wire.messages import Json
from pipeflow.services.wire.socket import Socket

UNUSED_SECONDS = 60.0
MOST_UNREAD = 20_000


class Recital:
    """One utterance, in a provider's dialect. No I/O: each method returns messages or sounds."""

    # The provider has said that nothing more is to come.
    is_over = False

    def say(self, text: str) -> Iterable[Json]:
        raise NotImplementedError

    def end(self) -> Iterable[Json]:
        raise NotImplementedError

    def cancel(self) -> Iterable[Json]:
        raise NotImplementedError

    def read(self, message: Json) -> Iterable[Sound]:
        """Raises `ServiceError` for a message that reports trouble."""
        raise NotImplementedError


class _Line:
    """A socket that outlives calls. Messages for an id that nobody waits on are dropped."""

    def __init__(self, socket: Socket, id_of: Callable[[Json], object]) -> None:
        self.socket, self._id_of = socket, id_of
        self.ids = map("utterance-{}".format, itertools.count(1))
        self.listeners: dict[object, trio.MemorySendChannel[Json]] = {}
        self.scope = trio.CancelScope()
        self.error: ServiceError | None = None
        self.has_opened = False
        trio.lowlevel.spawn_system_task(self._run)

    @property
    def address(self) -> Hashable:
        return self.socket.url, self.socket.endpoint.identity

    async def _run(self) -> None:
        error = self.socket.endpoint.error("closed the connection", transient=True)
        try:
            with self.scope:
                await self.socket.run(self._route, self._note_open)
        except Exception as trouble:
            error = explained(trouble)
        finally:
            self.error = error
            for listener in self.listeners.values():
                listener.close()
            with suppress(ValueError):
                _unused().remove(self)

    def send(self, messages: Iterable[Json]) -> None:
        with suppress(ServiceError):  # a socket that has stopped reading gives no answer either
            for message in messages:
                self.socket.send(message)

    async def _note_open(self) -> None:
        self.has_opened = True

    async def _route(self, message: Json) -> None:
        wanted = self._id_of(message)
        for each, listener in self.listeners.items():
            if not wanted or wanted == each:
                listener.send_nowait(message)


_unused_lines = trio.lowlevel.RunVar[list[_Line] | None]("pipeflow_unused_sockets", None)


def _unused() -> list[_Line]:
    if (lines := _unused_lines.get()) is None:
        _unused_lines.set(lines := [])
    return lines


class SocketTTSService(HostedService, StreamingTTSService):
    """A provider writes `socket`, `recital` and `id_of`."""

    def __init__(self, model: str, *, retries: int = 3, **options: Any) -> None:
        super().__init__(model, retries=retries, **options)
        self._line: _Line | None = None
        self._fruitless_lines = 0

    def socket(self) -> Socket:
        """For the settings as they are now."""
        raise NotImplementedError

    def recital(self, id: str) -> Recital:
        raise NotImplementedError

    @staticmethod
    def id_of(message: Json) -> object:
        """The utterance that `message` is about, or None if it is for all of them."""
        raise NotImplementedError

    async def setup(self) -> None:
        self._connect()

    async def cleanup(self) -> None:
        self._let_go()

    async def prepare(self, phrase: str) -> None:
        try:
            await super().prepare(phrase)
        finally:
            if not self.pipeline:
                self._let_go()

    def _connect(self) -> _Line:
        socket, line = self.socket(), self._line
        address = (socket.url, socket.endpoint.identity)
        if line and line.address == address and (not line.error or line.error.fatal):
            return line
        self._let_go()
        waiting = (each for each in reversed(_unused()) if each.address == address)
        if line := next((each for each in waiting if not each.scope.cancel_called), None):
            _unused().remove(line)
            line.scope.deadline = math.inf
        self._line = line or _Line(socket, self.id_of)
        return self._line

    def _let_go(self) -> None:
        line, self._line = self._line, None
        if line and line.error:
            self._fruitless_lines += line.has_opened
        elif line:
            line.scope.relative_deadline = UNUSED_SECONDS
            _unused().append(line)

    async def stream(self, utterance: Utterance) -> Results[Sound]:
        line = self._connect()
        id, has_begun = next(line.ids), False
        recital = self.recital(id)
        inbox, messages = trio.open_memory_channel[Json](MOST_UNREAD)

        def forward(text: str | None) -> None:
            nonlocal has_begun
            if has_begun := has_begun or text is not None:
                line.send(recital.end() if text is None else recital.say(text))
            else:
                inbox.close()  # an earlier attempt had said it all

        if line.error:
            raise line.error
        line.listeners[id] = inbox
        try:
            with utterance.forwarding_to(forward):
                async for message in messages:
                    for sound in recital.read(message):
                        self._fruitless_lines = 0
                        yield sound
                    if recital.is_over:
                        break
        finally:
            del line.listeners[id]
            if has_begun and not recital.is_over:
                line.send(recital.cancel())
        if has_begun and not (recital.is_over and utterance.is_closed):
            raise line.error or self.endpoint.error("ended an utterance early", transient=True)

    def _note_trouble(self, error: ServiceError) -> None:
        if not (line := self._line):
            return
        if isinstance(error, NoAnswerError):
            line.scope.cancel()  # it may be dead without knowing
            self._line = None
        # A provider that keeps accepting a connection and then closing it won't change its mind.
        elif line.error and line.has_opened and self._fruitless_lines >= self.retries > 0:
            error.fatal, error.transient = True, False
