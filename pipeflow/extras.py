"""Turns a missing optional dependency into an error that says how to install it."""

from collections.abc import Iterator
from contextlib import contextmanager


class MissingExtraError(ImportError):
    """A feature needs a package that is not installed."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports that `extra` provides."""
    try:
        yield
    except ModuleNotFoundError as error:
        # Never suggest a bare name: `pipeflow` on PyPI is another project.
        raise MissingExtraError(
            f"{error.name} is not installed; it comes with pipeflow's '{extra}' extra. "
            f'In a clone of pipeflow, run: pip install ".[{extra}]"',
            name=error.name,
        ) from error
