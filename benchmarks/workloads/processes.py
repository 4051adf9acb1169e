"""Servers run in processes of their own, so that their CPU time is not counted."""

import atexit
import subprocess
import sys
from functools import cache


@cache
def address(module: str) -> str:
    """Start a module that prints its port, and keep it until this process exits."""
    process = subprocess.Popen([sys.executable, "-m", module], stdout=subprocess.PIPE)
    atexit.register(process.kill)
    return f"127.0.0.1:{int(process.stdout.readline())}"
