"""One measurement, in a process of its own: `python -m benchmarks.measure MODULE.FUNCTION ARGS`."""

from __future__ import annotations

import importlib
import json
import os
import sys
import time


def import_time(statement: str) -> dict[str, float]:
    began = time.perf_counter()
    exec(statement, {})
    return {"ms": (time.perf_counter() - began) * 1000}


def command_time(*words: str) -> dict[str, float]:
    """The best of five, with Python's own start."""
    import subprocess

    times = []
    for _ in range(5):
        began = time.perf_counter()
        subprocess.run([sys.executable, *words], check=True, stdout=subprocess.DEVNULL)
        times.append(time.perf_counter() - began)
    return {"ms": min(times) * 1000}


if __name__ == "__main__":
    module, _, name = sys.argv[1].partition(".")
    function = getattr(importlib.import_module(f"benchmarks.{module}"), name)
    print(json.dumps(function(*json.loads(sys.argv[2]))), flush=True)
    os._exit(0)  # Some leave a million jobs waiting.
