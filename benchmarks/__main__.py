"""Runs each side in a fresh process, in turn, and prints medians with their range as Markdown."""

from __future__ import annotations

import argparse
import compileall
import contextlib
import functools
import json
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import supervisors
import tasc
from benchmarks.gauges import Figures
from benchmarks.table import (
    GROUPS,
    LAST_RELEASE,
    LAST_RELEASE_COMMIT,
    POSTGRES,
    QUICK,
    RUN_ONCE,
    SQLITE,
    Measurement,
    Row,
)
from tests.postgres import Postgres

_cleanup = contextlib.ExitStack()


@functools.cache
def _postgres() -> Postgres:
    return _cleanup.enter_context(Postgres(durable=True))


def _made_real(argument: object) -> object:
    if argument == SQLITE:
        return f"sqlite:///{_cleanup.enter_context(tempfile.TemporaryDirectory())}/tasc.db"
    return _postgres().new_database() if argument == POSTGRES else argument


@functools.cache
def _last_release() -> Path:
    """A folder with that release's packages, and today's benchmarks."""
    folder = Path(_cleanup.enter_context(tempfile.TemporaryDirectory()))
    archive = subprocess.check_output(
        ["git", "archive", LAST_RELEASE_COMMIT, "tasc", "supervisors"]
    )
    subprocess.run(["tar", "x"], input=archive, cwd=folder, check=True)
    compileall.compile_dir(folder, quiet=1)
    (folder / "benchmarks").symlink_to(Path(__file__).parent)
    return folder


def measure(measurement: Measurement) -> Figures:
    folder = _last_release() if measurement[0] == LAST_RELEASE else None
    name, *arguments = measurement[1:] if folder else measurement
    real = json.dumps([_made_real(each) for each in arguments])
    command = [sys.executable, "-m", "benchmarks.measure", str(name), real]
    return json.loads(subprocess.check_output(command, cwd=folder))


def _number(value: float) -> str:
    if value == float("inf"):
        return "∞"
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


def _cell(values: list[float], unit: str) -> str:
    spread = f" ({_number(min(values))} to {_number(max(values))})" if len(values) > 1 else ""
    return f"{_number(statistics.median(values))} {unit}".strip() + spread


def _report(row: Row, results: dict[Measurement, list[Figures]]) -> float | None:
    ours = [figures[row.figure] for figures in results[row.ours]]
    beside, ratio = "", None
    if row.theirs:
        theirs = [figures[row.their_figure or row.figure] for figures in results[row.theirs]]
        beside = f"{row.beside}: {_cell(theirs, row.unit)}"
        if row.unit != "%":  # Near zero, a ratio would be noise.
            ratio = statistics.median(ours) / statistics.median(theirs)
    shown = "" if ratio is None else _number(ratio)
    print(f"| {row.work} | {_cell(ours, row.unit)} | {beside} | {shown} |", flush=True)
    return ratio


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"of {', '.join(GROUPS)}")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help=f"only {', '.join(QUICK)}")
    parser.add_argument("--plot", type=Path, help="draw the ratios to peers in this image file")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"there is no group {min(unknown)}; the groups are {', '.join(GROUPS)}")
    for package in (supervisors, tasc):  # As pip has done for the peers.
        compileall.compile_dir(package.__path__[0], quiet=1)
    print("| work | tasc | beside | ratio |\n|---|---|---|---|")
    ratios = []
    for group in options.groups or (QUICK if options.quick else GROUPS):
        rows, results = GROUPS[group], defaultdict(list)
        measurements = dict.fromkeys(
            each for row in rows for each in (row.ours, row.theirs) if each
        )
        for _ in range(1 if group in RUN_ONCE else options.repeat):
            for measurement in measurements:
                results[measurement].append(measure(measurement))
        ratios += [(row, _report(row, results)) for row in rows]
    if options.plot:
        from benchmarks.plot import draw

        draw(ratios, options.plot)


if __name__ == "__main__":
    with _cleanup:
        main()
