"""python -m benchmarks.calls [cost | capacity | delay | talk] [TEXT THAT A ROUTE'S NAME HOLDS]"""

import argparse

from benchmarks import calls

PARTS = {
    "cost": lambda route: calls.cost_table(calls.costs(route)),
    "capacity": lambda route: calls.capacity_table(calls.capacities(route)),
    "delay": lambda _: calls.delay_table(calls.delays()),
    "talk": lambda _: calls.talk_table(calls.talks()),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("part", nargs="?", choices=PARTS)
parser.add_argument("route", nargs="?", default="")
options = parser.parse_args()
for name in [options.part] if options.part else PARTS:
    print(PARTS[name](options.route), end="\n\n", flush=True)
