"""Requests and responses, the same under our own listener and under ASGI."""

import json
from collections.abc import Awaitable, Callable, Mapping
from typing import Any
from urllib.parse import parse_qsl

from attrs import define, field, frozen

LONGEST_BODY = 256 << 10


@frozen
class Request:
    """`path` is relative to `root`, where the app is mounted. Header names are in lower case."""

    method: str
    path: str
    query: str = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    body: bytes = field(default=b"", repr=False)
    root: str = ""
    is_secure: bool = False

    def parameter(self, name: str) -> str:
        return dict(parse_qsl(self.query)).get(name, "")

    def forwarded(self, name: str) -> str:
        """What the proxy nearest to the caller put in `X-Forwarded-NAME`."""
        return self.headers.get(f"x-forwarded-{name}", "").partition(",")[0].strip()

    @property
    def token(self) -> str:
        """It comes as `?token=`, or as a bearer in `Authorization`."""
        bearer = self.headers.get("authorization", "").partition("Bearer ")[2]
        return self.parameter("token") or bearer.strip()


@define
class Response:
    """`then` runs once the response has been sent, or has failed to be."""

    body: bytes | str = b""
    status: int = 200
    content_type: str = "text/plain; charset=utf-8"
    headers: dict[str, str] = field(factory=dict)
    then: Callable[[], Awaitable[None]] | None = None

    @property
    def content(self) -> bytes:
        return self.body.encode() if isinstance(self.body, str) else self.body

    def all_headers(self) -> list[tuple[bytes, bytes]]:
        """In Latin-1, as a request's are read, so that any of those can be sent back."""
        usual = {
            "content-type": self.content_type,
            "content-length": str(len(self.content)),
            "cache-control": "no-store",
            "x-content-type-options": "nosniff",
        }
        headers = (usual | self.headers).items()
        return [(name.lower().encode(), value.encode("latin-1")) for name, value in headers]


class RefusalError(Exception):
    """Raised by a route, to answer with `status` and the reason."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.response = Response(f"{reason}\n", status)


def json_response(content: Any) -> Response:
    return Response(json.dumps(content), content_type="application/json")


def check_size(size: int) -> None:
    if size > LONGEST_BODY:
        raise RefusalError(413, f"a request may have {LONGEST_BODY:,} bytes")


def too_slow() -> RefusalError:
    return RefusalError(408, "the request took too long")
