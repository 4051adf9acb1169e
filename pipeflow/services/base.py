"""What every service shares: time limits, trouble and measurements."""

import math
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import TypeVar

import trio

from pipeflow.frames import MetricsFrame
from pipeflow.runtime.processor import FrameProcessor

T = TypeVar("T")


class ServiceError(Exception):
    """Trouble that a provider can explain. If it is `fatal`, the call ends."""

    def __init__(self, message: str, *, fatal: bool = False) -> None:
        super().__init__(message)
        self.fatal = fatal


class Service(FrameProcessor):
    """`timeout` is the seconds that the provider may take for its first result, or its next."""

    def __init__(self, *, timeout: float = 20.0, name: str | None = None) -> None:
        super().__init__(name=name)
        if timeout <= 0:
            raise ValueError(f"timeout must be above zero, not {timeout}")
        self.timeout = timeout

    async def _consume(
        self, results: AsyncGenerator[T, None], take: Callable[[T], Awaitable[None]]
    ) -> bool:
        """Hand each of a provider's results to `take`. On trouble, report it and return False."""
        began: float | None = trio.current_time()

        async def measure_and_take(result: T) -> None:
            nonlocal began
            if began is not None:
                await self._measure("ttfb", trio.current_time() - began)
                began = None
            await take(result)

        try:
            await self._stream(results, measure_and_take)
        except Exception as error:
            await self._report(error)
            return False
        return True

    async def _stream(
        self, results: AsyncGenerator[T, None], take: Callable[[T], Awaitable[None]]
    ) -> None:
        with trio.move_on_after(self.timeout) as limit:
            async with aclosing(results):
                async for result in results:
                    limit.deadline = math.inf  # waiting for later stages is not a stall
                    await take(result)
                    limit.relative_deadline = self.timeout
            return
        raise ServiceError(f"no answer for {self.timeout:g} s")

    async def _report(self, error: Exception, *, fatal: bool = False) -> None:
        if isinstance(error, ServiceError):
            await self.push_error(str(error), error, fatal=fatal or error.fatal)
        else:
            await self.push_error(f"the provider raised {type(error).__name__}", error, fatal=fatal)

    async def _measure(self, name: str, value: float) -> None:
        if self.pipeline and self.pipeline.params.enable_metrics:
            await self.push_frame(MetricsFrame(self.name, name, value))
