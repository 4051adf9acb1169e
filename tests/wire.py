"""Local servers that stand in for providers, with the faults that real ones have."""

import json
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

import h11
import trio
from websockets.exceptions import ConnectionClosed
from websockets.trio.server import serve

KEY = "sk-test-0123456789abcdef"


@dataclass
class Answer:
    """Each of `chunks` is one write. `then` is "end", "cut" or "stall"."""

    chunks: list = field(default_factory=list)
    status: int = 200
    headers: dict = field(default_factory=dict)
    content_type: str = "text/event-stream"
    then: str = "end"
    delay: float = 0.0

    def bytewise(self):
        """HTTP chunks keep their bounds, so the client gets each byte on its own."""
        body = b"".join(self.chunks)
        self.chunks = [body[at : at + 1] for at in range(len(body))]
        return self


def sse(*events, then="end", newline="\n"):
    """A stream of events, each a dict or raw data."""
    data = (
        each if isinstance(each, str) else json.dumps(each, ensure_ascii=False) for each in events
    )
    return Answer([f"data: {each}{newline * 2}".encode() for each in data], then=then)


def as_json(body, status=200, **headers):
    headers = {name.replace("_", "-"): str(value) for name, value in headers.items()}
    return Answer([json.dumps(body).encode()], status, headers, "application/json")


def refuse(status, message="no", **headers):
    return as_json({"error": {"message": message}}, status, **headers)


@dataclass
class Received:
    target: str
    headers: dict
    body: bytes
    at: float

    @property
    def json(self):
        return json.loads(self.body)


@dataclass
class Server:
    url: str = ""
    requests: list = field(default_factory=list)  # POSTs, or WebSocket handshakes
    others: list = field(default_factory=list)  # requests that only keep a connection open
    connections: int = 0
    stalled: int = 0  # answers that their clients are still waiting on


@asynccontextmanager
async def _listening(server, start):
    failure = None
    async with trio.open_nursery() as nursery:
        listeners = await start(nursery)
        server.url = f"http://127.0.0.1:{listeners[0].socket.getsockname()[1]}"
        try:
            yield server
        except Exception as error:  # raised below, so that it is not wrapped in a group
            failure = error
        nursery.cancel_scope.cancel()
    if failure:
        raise failure


def http_server(*answers, otherwise=None):
    """Gives each POST the next answer: an `Answer`, or a function of what was `Received`.

    The last one is repeated. Other methods get `otherwise`, or 404.
    """
    server = Server()

    async def converse(stream):
        server.connections += 1
        http = h11.Connection(h11.SERVER)
        with suppress(trio.BrokenResourceError, h11.RemoteProtocolError):
            while request := await _next_request(http, stream):
                method, received = request
                answer = otherwise or Answer(status=404)
                if method == b"POST":
                    answer = answers[min(len(server.requests), len(answers) - 1)]
                    server.requests.append(received)
                else:
                    server.others.append(received)
                answer = answer(received) if callable(answer) else answer
                if not await _send(server, http, stream, answer):
                    return
                http.start_next_cycle()

    listen = partial(trio.serve_tcp, converse, 0, host="127.0.0.1")
    return _listening(server, lambda nursery: nursery.start(listen))


async def _next_request(http, stream):
    body = bytearray()
    while not isinstance(event := http.next_event(), h11.ConnectionClosed):
        if event is h11.NEED_DATA:
            http.receive_data(await stream.receive_some())
        elif isinstance(event, h11.Request):
            head = event
        elif isinstance(event, h11.Data):
            body += event.data
        else:
            headers = {name.decode(): value.decode() for name, value in head.headers}
            now = trio.current_time()
            return head.method, Received(head.target.decode(), headers, bytes(body), now)


async def _send(server, http, stream, answer):
    await trio.sleep(answer.delay)
    headers = [("content-type", answer.content_type), *answer.headers.items()]
    await stream.send_all(http.send(h11.Response(status_code=answer.status, headers=headers)))
    for chunk in answer.chunks:
        await stream.send_all(http.send(h11.Data(chunk)))
    if answer.then == "stall":
        server.stalled += 1
        try:
            await stream.receive_some()  # until the client gives up
        finally:
            server.stalled -= 1
    if answer.then == "end":
        await stream.send_all(http.send(h11.EndOfMessage()))
    return answer.then == "end"


def socket_server(*handlers):
    """Gives each connection the next handler: an async function of it, or an `Answer` refusing it.

    The last one is repeated. A handler's exception fails the test.
    """
    server, failures = Server(), []

    def admit(connection, request):
        connection.handler_for_test = handler = handlers[min(server.connections, len(handlers) - 1)]
        server.connections += 1
        headers = {name.lower(): value for name, value in request.headers.raw_items()}
        server.requests.append(Received(request.path, headers, b"", trio.current_time()))
        if isinstance(handler, Answer):
            response = connection.respond(handler.status, b"".join(handler.chunks).decode())
            response.headers.update(handler.headers)
            return response

    async def converse(connection):
        try:
            await connection.handler_for_test(connection)
        except ConnectionClosed:
            pass
        except Exception as error:
            failures.append(error)

    async def start(nursery):
        listen = partial(serve, converse, 0, host="127.0.0.1", process_request=admit, max_size=None)
        return (await nursery.start(listen)).listeners

    @asynccontextmanager
    async def running():
        try:
            async with _listening(server, start):
                yield server
        finally:
            if failures:
                raise failures[0]

    return running()
