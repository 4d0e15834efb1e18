"""Prints the SHA-256 of each file under a folder (by default this one), with a progress bar."""

import hashlib
import sys
from concurrent.futures import as_completed
from pathlib import Path

from rich.console import Console
from rich.progress import track

import tasc


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def main(folder: Path) -> int:
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    pool = tasc.Pool(size=8)  # Threads will do, since hashlib releases the GIL.
    try:
        jobs = {pool.submit(sha256, path): path for path in paths}
        ended = track(as_completed(jobs), "Hashing", len(jobs), console=Console(stderr=True))
        errors = {job: job.exception() for job in ended}
    finally:
        pool.stop()  # After a Ctrl-C this drops the backlog, which `with pool` would wait for.
    for job, path in jobs.items():
        if errors[job] is None:
            print(f"{job.result()}  {path}")
        else:
            print(f"{path}: {errors[job]}", file=sys.stderr)
    return 1 if any(errors.values()) else 0


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent
    sys.exit(main(folder) if folder.is_dir() else f"{folder} is not a folder")
