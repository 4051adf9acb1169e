"""A carrier's webhook and media stream."""

from typing import TYPE_CHECKING

from pipeflow.server.calls import Answer
from pipeflow.server.http import RefusalError, Request
from pipeflow.transports.base import CallInfo
from pipeflow.transports.twilio import TwilioTransport

if TYPE_CHECKING:
    from pipeflow.server.app import CallApp


def add_routes(app: "CallApp") -> None:
    def admit(request: Request) -> Answer:
        if not app.access.is_open:
            raise RefusalError(403, "the carrier's signature is missing or wrong")
        return lambda line, id: TwilioTransport(line, CallInfo(id, "phone"), app.vad())

    app.sockets["/twilio"] = admit
