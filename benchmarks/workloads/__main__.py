"""Times the workloads of one module whose names hold some text, and prints them as JSON."""

import importlib
import json
import sys

from benchmarks.workloads.harness import is_pipecat

RUNS = 3

module, text = sys.argv[1:]
figures = [
    {
        "name": each.name,
        "unit": each.unit,
        "sizes": each.sizes,
        "seconds": [min(each.run(size) for _ in range(RUNS)) for size in each.sizes],
    }
    for each in importlib.import_module(f"benchmarks.workloads.{module}").WORKLOADS
    if text in each.name and (each.has_peer or not is_pipecat)
]
print(json.dumps(figures))
