"""The error that a failed pipeline raises, and the log that all of pipeflow writes to."""

import logging

import trio

logger = logging.getLogger("pipeflow")


class PipelineError(Exception):
    """A stage failed or got stuck. `stage` is its processor's name."""

    def __init__(self, message: str, stage: str = "") -> None:
        super().__init__(message)
        self.stage = stage


def not_a(expected: str, value: object) -> str:
    """Describe a wrong value by its type alone, since its content may be private."""
    if isinstance(value, type):
        return f"expected {expected}, got the class {value.__name__}: pass an instance"
    return f"expected {expected}, got {type(value).__name__}"


def unless_cancelled(error: BaseException) -> BaseException:
    """The part of `error` that is a real failure. A mere cancellation is raised again."""
    real: BaseException | None = None if isinstance(error, trio.Cancelled) else error
    if isinstance(error, BaseExceptionGroup) and error.subgroup(trio.Cancelled):
        real = error.split(trio.Cancelled)[1]
    if real is None:
        raise error
    return real


def check_seconds(name: str, seconds: object) -> None:
    if not (isinstance(seconds, int | float) and seconds >= 0):
        raise ValueError(f"{name} must be zero or more seconds, not {seconds!r}")
