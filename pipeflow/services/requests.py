"""One request to a provider: what can go wrong with it, and when to try it again."""

from collections.abc import AsyncGenerator, Callable
from typing import Generic, TypeVar

from attrs import define, frozen

T = TypeVar("T")

FIRST_DELAY, LONGEST_DELAY = 0.25, 8.0


class ServiceError(Exception):
    """Trouble that a provider can explain.

    If it is `fatal`, the call ends. If it is `transient`, the request is worth making again,
    though not before any `retry_after` seconds that the provider asked for.
    """

    def __init__(
        self,
        message: str,
        *,
        fatal: bool = False,
        transient: bool = False,
        retry_after: float = 0.0,
    ) -> None:
        super().__init__(message)
        self.fatal, self.transient, self.retry_after = fatal, transient and not fatal, retry_after


class NoAnswerError(ServiceError):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"no answer for {seconds:g} s", transient=True)


def explained(error: Exception) -> ServiceError:
    """Only an exception's type is repeated, since its text may hold anything."""
    if isinstance(error, ServiceError):
        return error
    explanation = ServiceError(f"the provider raised {type(error).__name__}")
    explanation.__cause__ = error
    return explanation


@frozen
class TokenUsage:
    """An LLM's count for the response so far. A later one replaces it."""

    input_tokens: int
    output_tokens: int


# None is a sign of life with nothing to deliver yet, such as part of a tool call's arguments.
Results = AsyncGenerator[T | TokenUsage | None, None]


@define
class Backoff:
    retries: int
    _failures: int = 0

    def next_delay(self, error: ServiceError) -> float | None:
        """Seconds to wait before another try, or None if there are no tries left."""
        if error.fatal or self._failures >= self.retries:
            return None
        self._failures += 1
        return max(min(FIRST_DELAY * 4.0 ** (self._failures - 1), LONGEST_DELAY), error.retry_after)


class Request(Generic[T]):
    """Where a provider's results go, over however many attempts. This one keeps them."""

    def __init__(self, attempt: Callable[[], Results[T]], **usage: float) -> None:
        self.attempt, self._usage = attempt, usage
        self.results: list[T] = []

    @property
    def usage(self) -> dict[str, float]:
        return self._usage

    async def take(self, result: T) -> None:
        self.results.append(result)

    async def finish(self) -> None:
        """The provider has no more. Raise `ServiceError` if what it gave won't do."""

    def rewind(self) -> bool:
        """Get ready for another attempt, or return False if one would repeat what has gone out."""
        self.results.clear()
        return True
