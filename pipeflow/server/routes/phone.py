"""Twilio's webhook and media stream, both at /twilio and both behind its signature."""

from typing import TYPE_CHECKING
from urllib.parse import parse_qsl

from pipeflow.server.calls import Answer
from pipeflow.server.http import RefusalError, Request, Response
from pipeflow.transports.base import CallInfo
from pipeflow.transports.transfer import checked_number
from pipeflow.transports.twilio import TwilioAccount, TwilioTransport, twiml

if TYPE_CHECKING:
    from pipeflow.server.app import CallApp

PATH = "/twilio"


def add_routes(app: "CallApp", account: TwilioAccount | None, fallback_number: str | None) -> None:
    twilio = account or TwilioAccount()
    if fallback_number is not None:
        checked_number(fallback_number, "fallback_number")
        if not twilio.has_token:
            raise ValueError("fallback_number needs Twilio's auth token: set TWILIO_AUTH_TOKEN")
    rescue = twiml.rescue(app.apology, fallback_number)

    def check_signature(request: Request, url: str, form: list[tuple[str, str]]) -> None:
        """Anyone can claim a `url`, but only the one that Twilio used fits its signature."""
        if app.access.is_open:
            return
        if not twilio.has_token:
            raise RefusalError(403, "Twilio's signature can't be checked: set TWILIO_AUTH_TOKEN")
        if not (signature := request.headers.get("x-twilio-signature")):
            raise RefusalError(403, "a phone call needs Twilio's signature")
        whole = f"{url}?{request.query}" if request.query else url
        try:
            is_signed = twilio.has_signed(signature, whole, form)
        except ValueError:
            raise RefusalError(400, "the request's host is malformed") from None
        if not is_signed:
            hint = "check the auth token, and set public_url if Twilio uses another address"
            raise RefusalError(403, f"Twilio's signature does not fit {url!r}: {hint}")

    async def webhook(request: Request) -> Response:
        form = parse_qsl(request.body.decode(errors="replace"), keep_blank_values=True)
        url = app.url_for(request) + PATH
        check_signature(request, url, form)
        app.calls.check_room()
        try:
            details = twiml.Details.of_webhook(dict(form), request.query)
            verbs = [twiml.stream(_as_socket(url), details)]
        except ValueError:
            raise RefusalError(400, "the call's parameters are malformed or too long") from None
        # With no token there is no hanging up, so a rescue would follow every goodbye as well.
        if twilio.has_token and details.answered_by not in ("machine", "fax"):
            verbs.append(rescue)
        return Response(twiml.document(*verbs), content_type="text/xml; charset=utf-8")

    def admit(request: Request) -> Answer:
        check_signature(request, _as_socket(app.url_for(request) + PATH), [])
        return lambda line, id: TwilioTransport(
            line, CallInfo(id, "phone"), app.vad(), twilio, rescue
        )

    app.routes["POST", PATH] = webhook
    app.sockets[PATH] = admit


def _as_socket(url: str) -> str:
    return url.replace("http", "ws", 1)
