"""What every service shares: time limits, trouble and measurements."""

import math
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import ClassVar, TypeVar

import trio
from attrs import asdict, frozen

from pipeflow.frames import FrameDirection, MetricsFrame, ServiceCallFrame
from pipeflow.runtime.processor import FrameProcessor

T = TypeVar("T")


class ServiceError(Exception):
    """Trouble that a provider can explain. If it is `fatal`, the call ends."""

    def __init__(self, message: str, *, fatal: bool = False) -> None:
        super().__init__(message)
        self.fatal = fatal


@frozen
class TokenUsage:
    """An LLM's count for the response so far. A later one replaces it."""

    input_tokens: int
    output_tokens: int


class Service(FrameProcessor):
    """`timeout` is the seconds that the provider may take for its first result, or its next."""

    # How traces name a request. A provider sets the last two.
    operation: ClassVar[str] = "request"
    provider: str = ""
    model: str = ""

    def __init__(self, *, timeout: float = 20.0, name: str | None = None) -> None:
        super().__init__(name=name)
        if timeout <= 0:
            raise ValueError(f"timeout must be above zero, not {timeout}")
        self.timeout = timeout

    async def _consume(
        self,
        results: AsyncGenerator[T | TokenUsage, None],
        take: Callable[[T], Awaitable[None]],
        **usage: float,
    ) -> bool:
        """Hand each of a provider's results to `take`. On trouble, report it and return False."""
        call = self._new_call(trio.current_time(), usage)
        try:
            await self._stream(results, take, call, measures=True)
        except Exception as error:
            await self._report(error)
            return False
        return True

    async def _stream(
        self,
        results: AsyncGenerator[T | TokenUsage, None],
        take: Callable[[T], Awaitable[None]],
        call: ServiceCallFrame,
        *,
        measures: bool,
    ) -> None:
        try:
            with trio.move_on_after(self.timeout) as limit:
                async with aclosing(results):
                    async for result in results:
                        if isinstance(result, TokenUsage):
                            call.usage |= asdict(result)
                            continue
                        limit.deadline = math.inf  # waiting for later stages is not a stall
                        if call.ttfb is None:
                            self._note_first_result(call, measures=measures)
                        await take(result)
                        limit.relative_deadline = self.timeout
                return
            raise ServiceError(f"no answer for {self.timeout:g} s")
        except Exception as error:
            call.error = type(error).__name__
            raise
        except BaseException:
            call.interrupted = True
            raise
        finally:
            self._finish_call(call, measures=measures)

    async def _report(self, error: Exception, *, fatal: bool = False) -> None:
        if isinstance(error, ServiceError):
            await self.push_error(str(error), error, fatal=fatal or error.fatal)
        else:
            await self.push_error(f"the provider raised {type(error).__name__}", error, fatal=fatal)

    def _new_call(self, began: float, usage: dict[str, float]) -> ServiceCallFrame:
        return ServiceCallFrame(
            self.name, self.operation, began, self.provider, self.model, usage=usage
        )

    def _note_first_result(self, call: ServiceCallFrame, *, measures: bool = True) -> None:
        call.ttfb = trio.current_time() - call.began
        if measures and self.pipeline and self.pipeline.params.enable_metrics:
            self._measure("ttfb", call.ttfb)

    def _finish_call(self, call: ServiceCallFrame, *, measures: bool = True) -> None:
        if measures and self.pipeline and self.pipeline.params.enable_usage_metrics:
            for name, amount in call.usage.items():
                self._measure(name, amount)
        if self.pipeline and (observers := self.pipeline._run.observers):
            observers.notify(self, call, FrameDirection.DOWNSTREAM)

    def _measure(self, name: str, value: float) -> None:
        # Without waiting, so that an interrupted request still reports what it used.
        if stage := self._runtime_stage:
            stage.send(MetricsFrame(self.name, name, value), FrameDirection.DOWNSTREAM)
