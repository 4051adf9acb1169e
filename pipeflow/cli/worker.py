"""One process of `pipeflow serve --workers N`.

It shares a socket with the supervisor. Connections arrive on that, each as a byte with a file
descriptor, and reports go back, each as a line of JSON.
"""

import json
import os
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import trio
from attrs import asdict, frozen

from pipeflow.runtime.errors import logger
from pipeflow.server import CallApp, Server, serve

# Makes `pipeflow serve` a worker. It holds that socket's descriptor, and the supervisor's port.
WORKER_VARIABLE = "PIPEFLOW_WORKER"
REPORT_EVERY = 0.1
# Seconds that a worker has to hang up on its calls and save them.
LAST_SECONDS = 15.0


@frozen
class Report:
    calls: int
    # How many more calls it would take.
    room: int
    # How many of its connections have been answered, or have become calls.
    settled: int
    # What to tell the user. Only the first report has it.
    greeting: str = ""


class Handovers(trio.abc.Listener[trio.SocketStream]):
    def __init__(self, channel: socket.socket) -> None:
        self._channel, self._received = channel, 0
        self._unsettled: list[trio.socket.SocketType] = []

    @property
    def settled(self) -> int:
        # A request's socket is closed once it is answered, and a call's is detached as it begins.
        self._unsettled = [each for each in self._unsettled if each.fileno() != -1]
        return self._received - len(self._unsettled)

    async def accept(self) -> trio.SocketStream:
        while True:
            await trio.lowlevel.wait_readable(self._channel)
            byte, descriptors = b"", list[int]()
            with suppress(ConnectionResetError):
                byte, descriptors, *_ = socket.recv_fds(self._channel, 1, 1)
            if not byte:
                await trio.sleep_forever()  # `end_with_the_supervisor` takes over
            self._received += 1
            if descriptors:  # there is none if this process is out of them
                os.set_inheritable(descriptors[0], False)
                self._unsettled.append(sock := trio.socket.socket(fileno=descriptors[0]))
                return trio.SocketStream(sock)

    async def aclose(self) -> None:
        await trio.lowlevel.checkpoint()


async def work(
    descriptor: int, host: str, port: int, greet: Callable[[Server], str], app: CallApp
) -> None:
    channel = socket.socket(fileno=descriptor)
    channel.set_inheritable(False)
    handovers = Handovers(channel)

    async def report(server: Server) -> None:
        greeting, calls = greet(server), app.calls
        tell, changes = trio.open_memory_channel[object](float("inf"))
        for listeners in calls.on_start, calls.on_end:
            listeners.append(lambda _: tell.send_nowait(None))
        with suppress(trio.BrokenResourceError):
            while True:
                if calls.needs_restart and not calls.is_draining:
                    logger.error("This worker is full of stuck threads, so it gives way to another")
                    server.stop()
                room = 0 if calls.unavailable else app.limits.calls - len(calls.active)
                latest = Report(len(calls.active), room, handovers.settled, greeting)
                await stream.send_all(json.dumps(asdict(latest)).encode() + b"\n")
                greeting = ""
                with trio.move_on_after(REPORT_EVERY):
                    await changes.receive()

    with channel:
        stream = trio.SocketStream(trio.socket.from_stdlib_socket(channel))
        channel.setblocking(False)
        async with stream, trio.open_nursery() as reporting:
            async with trio.open_nursery() as serving:
                start = partial(serve, app, host=host, port=port, listener=handovers)
                reporting.start_soon(report, await serving.start(start))
            reporting.cancel_scope.cancel()


def end_with_the_supervisor() -> None:
    """Its end of our stdin closes when it wants us gone, and when it is killed."""

    def watch() -> None:
        os.read(0, 1)
        os.kill(os.getpid(), signal.SIGINT)
        threading.Event().wait(LAST_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, name="pipeflow lifeline", daemon=True).start()
