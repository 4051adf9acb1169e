"""Where a provider is, the key that it needs, and what its refusals mean."""

import functools
import hashlib
import json
import math
import os
import ssl
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
from attrs import field, frozen

from pipeflow.services.requests import ServiceError

Params = Mapping[str, Any]

LONGEST_EXPLANATION = 300


@frozen
class API:
    """What is fixed about a provider."""

    name: str
    base_url: str
    # For each domain, the variables that may hold its key. No other host is sent their values.
    key_variables: Mapping[str, tuple[str, ...]]
    key_header: str = "Authorization"
    key_prefix: str = "Bearer "
    headers: Mapping[str, str] = field(factory=dict)
    # Text that marks a bad key in an error's body, for a provider that doesn't answer 401.
    bad_key_marker: str = ""


class Endpoint:
    """Every error about a provider is made here, so that none can hold its key."""

    def __init__(
        self,
        api: API,
        base_url: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        connect_timeout: float = 5.0,
    ) -> None:
        self._api, self.connect_timeout = api, connect_timeout
        self.base_url = _checked_url(base_url or api.base_url)
        self.host = self.base_url.host
        known = (names for domain, names in api.key_variables.items() if self.is_in(domain))
        variables = next(known, ())
        sources = {"api_key": api_key or ""} | {name: os.getenv(name, "") for name in variables}
        self._key_source = next((name for name in sources if sources[name].strip()), "api_key")
        key = sources[self._key_source].strip()
        own = {name: value.strip() for name, value in (headers or {}).items()}
        self._secrets = [key, *own.values()]
        if not all(each.isascii() and each.isprintable() for each in self._secrets):
            raise ValueError(f"{self._key_source} or a header has a character that HTTP forbids")
        # A provider may quote a header's token without its scheme, such as "Bearer".
        self._secrets += [value.rpartition(" ")[2] for value in own.values()]
        self.missing_key = " or ".join(variables) if not key else ""
        self._headers = httpx.Headers(api.headers)
        self._headers.update({api.key_header: api.key_prefix + key} if key else {})
        self._headers.update(own)
        # Tells accounts apart, where calls share sockets and phrases, without holding the key.
        self.identity = hashlib.sha256(repr((self.base_url, dict(self._headers))).encode()).digest()

    def __repr__(self) -> str:
        return f"Endpoint({self.host!r})"

    def is_in(self, *domains: str) -> bool:
        return any(f".{self.host}".endswith(f".{domain}") for domain in domains)

    def headers(self) -> dict[str, str]:
        if self.missing_key:  # the test kit let it be made, but has not replaced it
            raise self.error(f"needs a key: set {self.missing_key}", fatal=True)
        return dict(self._headers)

    def url(self, path: str, params: Params | None = None) -> httpx.URL:
        """`path` is taken as escaped. A parameter that is None is left out."""
        given = {name: value for name, value in (params or {}).items() if value is not None}
        url = _joined(self.base_url, path)
        return url.copy_merge_params(given) if given else url

    def error(self, problem: str, **kind: Any) -> ServiceError:
        """`problem` may quote the provider, which may quote the key."""
        for secret in self._secrets:
            if len(secret) > 3:
                problem = problem.replace(secret, "[hidden]")
        problem = " ".join(problem.split())[:LONGEST_EXPLANATION]
        return ServiceError(f"{self.host} {problem}", **kind)

    def refusal(
        self, status: int, body: str = "", headers: Mapping[str, str] | None = None
    ) -> ServiceError:
        """For an HTTP status, or an error inside a stream that stands for one."""
        marker, headers = self._api.bad_key_marker, headers or {}
        if status == 401 or (marker and marker in body):  # the body tends to hold part of the key
            return self.error(f"rejected the key ({status}): check {self._key_source}", fatal=True)
        is_transient = status in (408, 409, 429) or status >= 500
        return self.error(
            f"answered {status}: {_explanation(body)}".removesuffix(": "),
            fatal=status == 403 and "flagged" not in body,  # moderation is about one request
            transient=headers.get("x-should-retry", str(is_transient)).lower() == "true",
            retry_after=_retry_after(headers),
        )

    def blocked(self, reason: str) -> ServiceError:
        return self.error(f"blocked the response ({reason})")

    def cut_off_in_call(self) -> ServiceError:
        return self.error("reached the token limit in a tool call: raise max_tokens")

    def lost(self, error: Exception) -> ServiceError:
        reason = f"{type(error).__name__}: {error}".removesuffix(": ")
        return self.error(f"could not be reached, or broke off ({reason})", transient=True)


@functools.cache
def tls() -> ssl.SSLContext:
    """Loading the certificates blocks, so call it in a thread."""
    return httpx.create_ssl_context()


@functools.lru_cache(maxsize=256)
def _joined(base: httpx.URL, path: str) -> httpx.URL:
    return base.copy_with(path=base.path.rstrip("/") + path)


def _checked_url(text: str) -> httpx.URL:
    with suppress(httpx.InvalidURL):
        url = httpx.URL(text.strip())
        if url.userinfo:  # HTTP clients log their URLs
            raise ValueError("base_url must hold no password: pass api_key or headers")
        if url.scheme in ("http", "https", "ws", "wss") and url.host:
            return url.copy_with(scheme=url.scheme.replace("ws", "http"))
    raise ValueError("base_url must be a whole URL, such as http://localhost:8080/v1")


def _explanation(body: str) -> str:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        return str(json.loads(body)["error"]["message"])
    return body


def _retry_after(headers: Mapping[str, str]) -> float:
    value, seconds = headers.get("retry-after", ""), 0.0
    with suppress(ValueError, TypeError, OverflowError):
        seconds = (parsedate_to_datetime(value) - datetime.now(UTC)).total_seconds()
    with suppress(ValueError):
        seconds = float(value)
    return seconds if 0 < seconds < math.inf else 0.0
