"""How many phone calls one core holds."""

from attrs import frozen

from benchmarks.calls.cost import PROVIDERS, TWILIO, trials
from benchmarks.calls.trial import Setup, Trial, run_trial
from benchmarks.tables import table
from pipeflow.server import Limits

# Replies begin to be late at about this share of a core.
FULL = 0.87
MOST_TRIALS = 3
# A load that was aimed at a full core and failed is seldom too high by more than this leaves.
NEAR_MISS = 0.88
# As shares of the load: the least step up, and a gap to a failure that is not worth halving.
LEAST_STEP, CLOSE_ENOUGH = 0.06, 0.04


@frozen
class Capacity:
    """Each library's largest trial that was held, and the least load above it that was not."""

    name: str
    ours: Trial
    theirs: Trial
    ours_failed_at: int | None
    theirs_failed_at: int | None


def capacities(text: str = "") -> list[Capacity]:
    """For the routes whose name has `text`."""
    rows = []
    for route in TWILIO, PROVIDERS:
        if text in route.name:
            ours, ours_failed_at = _search(route.ours, route.loads)
            theirs, theirs_failed_at = _search(route.theirs, route.loads)
            rows.append(Capacity(route.name, ours, theirs, ours_failed_at, theirs_failed_at))
    return rows


def _search(setup: Setup, loads: tuple[int, int]) -> tuple[Trial, int | None]:
    tried = [*trials(setup, loads)]
    if tried[-1].cpu_share < FULL / 2:  # too far off to aim from, since calls get cheaper in bulk
        tried.append(run_trial(setup, _next_load(tried)))
    for _ in range(MOST_TRIALS):
        if calls := _next_load(tried):
            tried.append(run_trial(setup, calls, cycles=2))
    held, failed_at = _bracket(tried)
    return held[-1], failed_at


def _bracket(tried: list[Trial]) -> tuple[list[Trial], int | None]:
    held = sorted((each for each in tried if each.is_held), key=lambda each: each.calls)
    if not held:
        raise RuntimeError("not even the smallest load was held: is the machine busy?")
    return held, min((each.calls for each in tried if each.calls > held[-1].calls), default=None)


def _next_load(tried: list[Trial]) -> int | None:
    """Where the line through the two largest loads held fills the core, short of any failure."""
    held, failed_at = _bracket(tried)
    best = held[-1]
    calls, share = (held[-2].calls, held[-2].cpu_share) if len(held) > 1 else (0, 0.0)
    # Close trials give a slope that is mostly noise.
    slope = max((best.cpu_share - share) / (best.calls - calls), best.cpu_share / best.calls / 2)
    step = max(round(LEAST_STEP * best.calls), 1)
    aim = best.calls + max(round((FULL - best.cpu_share) / slope), step)
    if failed_at is None:
        return min(aim, Limits().calls) if best.calls < Limits().calls else None
    if failed_at - best.calls <= max(CLOSE_ENOUGH * best.calls, 1):
        return None
    return min(aim, max((best.calls + failed_at) // 2, round(NEAR_MISS * failed_at)))


def capacity_table(rows: list[Capacity]) -> str:
    def cells(name: str, held: Trial, failed_at: int | None) -> list[str]:
        costs = f"{held.cpu_ms_per_call_second:.1f}", f"{held.mb_per_call:.2f}"
        return [name, str(held.calls), str(failed_at or "not tried"), *costs]

    lines = []
    for row in rows:
        lines.append([row.name, *cells("pipeflow", row.ours, row.ours_failed_at)])
        lines.append(["", *cells("Pipecat", row.theirs, row.theirs_failed_at)])
    return table(
        ["Route", "Library", "Calls held", "Not held", "CPU ms per call-second", "MB a call"], lines
    )
