"""Checks what comes from outside before aiortc acts on it: offers, and the list of ICE servers."""

import ipaddress
from collections.abc import Iterable, Mapping
from typing import Any

from aiortc.rtcicetransport import parse_stun_turn_uri
from aiortc.sdp import SessionDescription

MOST_CANDIDATES = 20


class OfferError(ValueError):
    """Its text is for the caller to read."""


def checked_offer(sdp: str) -> str:
    """The offer, keeping only the candidates that the server may send packets to.

    A caller must not aim it at private addresses or have it look up names. One who is on the same
    network still connects, since the server answers whoever reaches it with the right password.
    """
    try:
        offer = SessionDescription.parse(sdp)
    except Exception:  # the parser has no one error for bad input
        raise OfferError("the offer is not valid SDP") from None
    if sorted(media.kind for media in offer.media) != ["application", "audio"]:
        raise OfferError("the offer must have one audio track and a data channel, and no more")
    codecs = (codec.mimeType.lower() for media in offer.media for codec in media.rtp.codecs)
    if "audio/opus" not in codecs:
        raise OfferError("the offer's audio must allow Opus")
    for media in offer.media:
        has_ports = media.port and (media.kind == "audio" or media.sctp_port or media.sctpmap)
        if not (has_ports and media.dtls and media.dtls.fingerprints):
            raise OfferError(f"the offer's {media.kind} lacks a port, a fingerprint or a role")
        public = [each for each in media.ice_candidates if _is_public(each.ip)]
        media.ice_candidates, media.ice_candidates_complete = public[:MOST_CANDIDATES], False
    try:
        return str(offer)
    except Exception:  # some fields, such as addresses, are checked only as they are written
        raise OfferError("the offer is not valid SDP") from None


def _is_public(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return address.is_global and not address.is_multicast


def checked_ice_servers(servers: Iterable[str | Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Each as the `RTCIceServer` that browsers and aiortc both take."""
    if isinstance(servers, str | Mapping):
        raise TypeError("ice_servers is a list of servers, not one server")
    return [_checked({"urls": each} if isinstance(each, str) else dict(each)) for each in servers]


def _checked(server: dict[str, Any]) -> dict[str, Any]:
    if not server.get("urls") or set(server) - {"urls", "username", "credential"}:
        raise ValueError(f"an ICE server has urls, username and credential, not {list(server)}")
    urls = [server["urls"]] if isinstance(server["urls"], str) else list(server["urls"])
    for url in urls:
        try:
            scheme = parse_stun_turn_uri(url)["scheme"]
        except ValueError:
            raise ValueError(f"{url!r} is not like stun:HOST:PORT or turn:HOST:PORT") from None
        if scheme.startswith("turn") and not (server.get("username") and server.get("credential")):
            raise ValueError(f"{url} needs a username and a credential")
    return server | {"urls": urls}
