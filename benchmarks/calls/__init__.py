"""Whole calls, against a pipeflow server and a Pipecat server that do the same work."""

from benchmarks.calls.capacity import Capacity, capacities, capacity_table
from benchmarks.calls.cost import Cost, cost_table, costs
from benchmarks.calls.delay import Delay, delay_table, delays
from benchmarks.calls.talk import Talk, talk_table, talks
from benchmarks.calls.trial import Trial

__all__ = [
    "Capacity",
    "Cost",
    "Delay",
    "Talk",
    "Trial",
    "capacities",
    "capacity_table",
    "cost_table",
    "costs",
    "delay_table",
    "delays",
    "talk_table",
    "talks",
]
