"""Runs `workloads.py` on pipeflow and on Pipecat by turns, and prints a Markdown table.

With an argument, it runs only the workloads whose names hold that text.
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

ROUNDS = 3
# An installed package has its bytecode, so import times must too.
ENVIRONMENT = {
    name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"
}


def script(name: str) -> list[str]:
    return [sys.executable, str(Path(__file__).with_name(name))]


def measure(library: str) -> dict[str, float]:
    command = [*script("workloads.py"), library, port, "".join(sys.argv[1:])]
    return json.loads(subprocess.check_output(command, env=ENVIRONMENT))


with subprocess.Popen(script("provider.py"), stdout=subprocess.PIPE, text=True) as provider:
    try:
        port = provider.stdout.readline().strip()
        rounds = [(measure("pipeflow"), measure("pipecat")) for _ in range(ROUNDS)]
    finally:
        provider.terminate()
print("| CPU µs | pipeflow | Pipecat | Times cheaper |\n| --- | --- | --- | --- |")
for name in rounds[0][0]:
    ours, theirs = (statistics.median(each[side][name] for each in rounds) for side in (0, 1))
    print(f"| {name} | {ours:,.1f} | {theirs:,.1f} | {theirs / ours:.1f} |")
