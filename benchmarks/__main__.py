"""Runs every benchmark, or those named, and prints a Markdown table for each."""

import argparse
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path

from benchmarks import calls, features
from benchmarks.chart import chart
from benchmarks.headline import Measure, headline, headline_table

DOCS = Path(__file__).parents[1] / "docs"
WORKLOADS = (
    "runtime",
    "aggregators",
    "text",
    "llms",
    "realtime",
    "tools",
    "observers",
    "memory",
    "kit",
)

# The headline is made of figures that other tables have too.
measure, capacities = cache(features.measure), cache(calls.capacities)


def headline_measures() -> list[Measure]:
    return headline(capacities()[0], measure("runtime"))


TABLES: dict[str, Callable[[], str]] = {
    "headline": lambda: headline_table(headline_measures()),
    "capacity": lambda: calls.capacity_table(capacities()),
    "routes": lambda: calls.cost_table(calls.costs()),
    "delay": lambda: calls.delay_table(calls.delays()),
    "talk": lambda: calls.talk_table(calls.talks()),
    **{name: lambda name=name: features.feature_table(measure(name)) for name in WORKLOADS},
}


def update_docs(name: str, table: str) -> None:
    page = DOCS / "performance.md"
    marked = rf"(?m)(?<=^<!-- {name} -->\n)(?:\|.*\n)*"
    text, count = re.subn(marked, lambda _: table + "\n", page.read_text("utf-8"))
    if count != 1:
        raise SystemExit(f"{page} needs one line that says <!-- {name} -->")
    page.write_text(text, "utf-8")
    if name == "headline":
        (DOCS / "performance.svg").write_text(chart(headline_measures()), "utf-8")


parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(TABLES))
parser.add_argument("--update-docs", action="store_true", help="rewrite docs/performance.md's too")
options = parser.parse_args()
if unknown := set(options.names) - set(TABLES):
    parser.error(f"there is no benchmark named {unknown.pop()}: use {', '.join(TABLES)}")
for name in options.names or TABLES:
    table = TABLES[name]()
    print(f"## {name}\n\n{table}\n", flush=True)
    if options.update_docs:
        update_docs(name, table)
