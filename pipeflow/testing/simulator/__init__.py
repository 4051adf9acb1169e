"""Whole calls made up from a seed, with the promises checked after each."""

from pipeflow.testing.simulator.runs import BrokenPromiseError, check_calls, current_seed

__all__ = ["BrokenPromiseError", "check_calls", "current_seed"]
