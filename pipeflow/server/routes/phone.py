"""Twilio's webhook, media stream and status callbacks, all behind its signature."""

from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import parse_qsl

from pipeflow.server.calls import Answer
from pipeflow.server.http import RefusalError, Request, Response
from pipeflow.transports.base import CallInfo
from pipeflow.transports.transfer import checked_number
from pipeflow.transports.twilio import TwilioAccount, TwilioTransport, twiml
from pipeflow.transports.twilio.callbacks import Callbacks

if TYPE_CHECKING:
    from pipeflow.server.app import CallApp

PATH, STATUS_PATH = "/twilio", "/twilio/status"


def add_routes(app: "CallApp", account: TwilioAccount | None, fallback_number: str | None) -> None:
    twilio = account or TwilioAccount()
    if fallback_number is not None:
        checked_number(fallback_number, "fallback_number")
        if not twilio.has_token:
            raise ValueError("fallback_number needs Twilio's auth token: set TWILIO_AUTH_TOKEN")
    rescue, callbacks = twiml.Rescue(app.apology, fallback_number), Callbacks(twilio)

    def check_signature(request: Request, url: str, form: list[tuple[str, str]]) -> None:
        """Anyone can claim a `url`, but only the one that Twilio used fits its signature."""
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
        form, url = _form_of(request), app.url_for(request) + PATH
        if not app.access.is_open:
            check_signature(request, url, form)
        app.calls.check_room()
        try:
            details = twiml.Details.of_webhook(fields := dict(form), request.query)
            parameters = details.as_parameters()
        except ValueError:
            raise RefusalError(400, "the call's parameters are malformed or too long") from None
        if twilio.has_token:
            parameters = twilio.sign_stream(fields.get("CallSid", ""), parameters)
        verbs = [twiml.stream(_as_socket(url), parameters)]
        # With no token there is no hanging up, so a rescue would follow every goodbye as well.
        if twilio.has_token and details.answered_by not in ("machine", "fax"):
            verbs += rescue.verbs(details.own_number)
        return Response(twiml.document(*verbs), content_type="text/xml; charset=utf-8")

    async def status(request: Request) -> Response:
        """It moves calls, so even an open server checks it, and even a full one takes it."""
        check_signature(request, app.url_for(request) + STATUS_PATH, form := _form_of(request))
        try:
            await callbacks.receive(dict(parse_qsl(request.query)), dict(form))
        except ValueError:
            raise RefusalError(400, "the callback is malformed") from None
        return Response(twiml.document(), content_type="text/xml; charset=utf-8")

    def admit(request: Request) -> Answer:
        url, is_checked = app.url_for(request), not app.access.is_open
        if is_checked:
            check_signature(request, _as_socket(url + PATH), [])
        return lambda line, id: TwilioTransport(
            line,
            CallInfo(id, "phone"),
            app.vad(),
            twilio,
            rescue,
            needs_signature=is_checked,
            expect=partial(callbacks.expect, url + STATUS_PATH),
        )

    app.routes["POST", PATH] = webhook
    app.routes["POST", STATUS_PATH] = status
    app.sockets[PATH] = admit


def _form_of(request: Request) -> list[tuple[str, str]]:
    return parse_qsl(request.body.decode(errors="replace"), keep_blank_values=True)


def _as_socket(url: str) -> str:
    return url.replace("http", "ws", 1)
