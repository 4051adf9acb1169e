"""Callers' WebSockets, all read by one task on a fixed beat.

Waking a task for each 20 ms packet would cost more than all the rest of a call.
"""

import math
import selectors
import socket

import trio
from websockets.frames import Frame, Opcode
from websockets.protocol import State
from websockets.server import ServerProtocol

from pipeflow.transports.line import Allowance, Line, Message

BEAT = 0.01
# A ping goes out this often. A caller that hasn't answered the last one is gone, or not reading.
PING_EVERY = 15.0
MOST_UNSENT = 32 << 20
# How long a closing socket waits for its last bytes to be taken and its close to be answered.
LINGER = 2.0
READ_SIZE = 1 << 16
# Control frames and fragments: a second's worth, and at once.
OTHER_FRAMES = (200, 2000)


def close_text(reason: str) -> str:
    """As much of it as a close frame holds."""
    return reason.encode()[:120].decode(errors="ignore")


class Poller:
    def __init__(self) -> None:
        self.selector = selectors.DefaultSelector()
        self._has_lines = trio.Event()

    def add(self, line: "SocketLine") -> None:
        self.selector.register(line.socket, selectors.EVENT_READ, line)
        self._has_lines.set()

    async def wait_until_empty(self) -> None:
        for key in list(self.selector.get_map().values()):
            await key.data.released.wait()

    async def run(self) -> None:
        lines, checked_at = self.selector.get_map(), -math.inf
        try:
            while True:
                if not lines:
                    self._has_lines = trio.Event()
                    await self._has_lines.wait()
                now = trio.current_time()
                for key, events in self.selector.select(0):
                    key.data.transfer(events)
                if now > checked_at + 0.5:
                    checked_at = now
                    for key in list(lines.values()):
                        key.data.check(now)
                await trio.sleep_until(now + BEAT)
        finally:
            for key in list(lines.values()):
                key.data.close("shutdown")  # so that the caller is told why
                key.data.drop("shutdown")
            self.selector.close()


class SocketLine(Line):
    """`protocol` has accepted its handshake, and still holds the response."""

    def __init__(self, sock: socket.socket, protocol: ServerProtocol, poller: Poller) -> None:
        super().__init__()
        self.socket, self._protocol, self._selector = sock, protocol, poller.selector
        self._unsent = bytearray()
        self._fragments: list[Frame] = []
        self._other_frames = Allowance(*OTHER_FRAMES)
        self._due = trio.current_time() + PING_EVERY
        self._awaits_pong = self._has_spoken = False
        self.released = trio.Event()
        poller.add(self)
        self._write()

    def send(self, message: Message) -> None:
        if self._protocol.state is not State.OPEN or self.closed.is_set():
            return
        if isinstance(message, str):
            self._protocol.send_text(message.encode(errors="replace"))
        else:
            self._protocol.send_binary(message)
        self._write()

    def disconnect(self, code: int, reason: str) -> None:
        self._due = trio.current_time() + LINGER
        if self._protocol.state is State.OPEN and not self.released.is_set():
            self._protocol.send_close(code, close_text(reason))
            self._write()

    def drop(self, reason: str) -> None:
        if not self.released.is_set():
            self.released.set()
            self._selector.unregister(self.socket)
            self.socket.close()
        self.close(reason)

    def check(self, now: float) -> None:
        if now < self._due:
            return
        if self._awaits_pong or self._protocol.state is not State.OPEN:
            return self.drop("not_reading" if self._has_spoken else "lost")
        self._awaits_pong, self._has_spoken, self._due = True, False, now + PING_EVERY
        self._protocol.send_ping(b"")
        self._write()

    def transfer(self, events: int) -> None:
        if events & selectors.EVENT_WRITE:
            self._send_unsent(was_waiting=True)
        if not events & selectors.EVENT_READ or self.released.is_set():
            return
        try:
            data = self.socket.recv(READ_SIZE)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            return self.drop("lost")
        protocol, self._has_spoken = self._protocol, True
        protocol.receive_data(data)
        for frame in protocol.events_received():
            assert isinstance(frame, Frame)
            self._take(frame)
        if protocol.writes:
            self._write()
        if protocol.parser_exc:
            is_big = protocol.close_sent and protocol.close_sent.code == 1009
            self.close("message_too_big" if is_big else "bad_message")

    def _take(self, frame: Frame) -> None:
        opcode, data = frame.opcode, frame.data
        if not (frame.fin and (opcode is Opcode.TEXT or opcode is Opcode.BINARY)):
            if not self._other_frames.spend(1):
                return self.drop("too_fast")
            if opcode is Opcode.CLOSE:
                return self.close("hang_up")
            if opcode in (Opcode.PING, Opcode.PONG):
                self._awaits_pong &= opcode is Opcode.PING
                return
            self._fragments.append(frame)
            if not frame.fin:
                return
            opcode, data = (
                self._fragments[0].opcode,
                b"".join(each.data for each in self._fragments),
            )
            self._fragments.clear()
        try:
            message = str(data, "utf-8") if opcode is Opcode.TEXT else bytes(data)
        except UnicodeDecodeError:
            return self.close("bad_message")
        self.on_message(message)

    def _write(self) -> None:
        was_waiting = bool(self._unsent)
        for data in self._protocol.data_to_send():
            self._unsent += data
        if len(self._unsent) > MOST_UNSENT:
            self.drop("not_reading")
        elif not was_waiting:
            self._send_unsent(was_waiting=False)

    def _send_unsent(self, *, was_waiting: bool) -> None:
        if self.released.is_set():
            return
        try:
            del self._unsent[: self.socket.send(self._unsent)]
            if self._protocol.eof_sent and not self._unsent:
                self.socket.shutdown(socket.SHUT_WR)
        except BlockingIOError:
            pass
        except OSError:
            return self.drop("lost")
        if bool(self._unsent) != was_waiting:
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if self._unsent else 0)
            self._selector.modify(self.socket, events, self)
