"""Measurements. Times are seconds on trio's clock, and none of these holds conversation text."""

from attrs import define, field

from pipeflow.frames.base import SystemFrame


@define(slots=False)
class MetricsFrame(SystemFrame):
    """One measurement by one stage, such as `ttfb`: the seconds until its first result."""

    stage: str
    name: str
    value: float


@define(slots=False)
class TurnDelayFrame(SystemFrame):
    """How long the caller waited for a reply to begin, and each stage's part of that."""

    total: float
    parts: dict[str, float]


@define(slots=False)
class ServiceCallFrame(SystemFrame):
    """One finished request to a provider. Observers are shown it; it passes through no stage."""

    stage: str
    operation: str
    began: float
    provider: str = ""
    model: str = ""
    ttfb: float | None = None
    usage: dict[str, float] = field(factory=dict)
    error: str = ""  # the type of the exception, since its text may quote the conversation
    interrupted: bool = False
