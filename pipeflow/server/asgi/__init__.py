"""A `CallApp` as an ASGI app, for a server on trio or on asyncio.

Calls always run on trio, so under asyncio they are in another thread than the server. A `Portal`
hides the difference: the server's side `enter`s trio, and trio `leave`s to use a connection.

    app      what the server and the site call, on the server's side
    service  one lifespan's requests and calls, on trio
    client   one connection, whose async methods run on the server's side
    line     a call's WebSocket, which has a part on each side
"""

from pipeflow.server.asgi.app import ASGIApp

__all__ = ["ASGIApp"]
