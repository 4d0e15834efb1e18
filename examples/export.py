"""Exports a long table, and goes on where it was after a stop or a `kill -9`.

    python examples/export.py FOLDER

Kill it while it counts, and run it again with the same folder.
"""

import os
import sys
import time
from pathlib import Path

import tasc

PAGES, ROWS_IN_A_PAGE = 20, 1000

folder = Path(sys.argv[1])
rt = tasc.Runtime(f"sqlite:///{folder}/tasc.db", lease="1s")


def read_page(page: int) -> bytes:
    time.sleep(0.05)  # This stands for a slow query.
    rows = range(page * ROWS_IN_A_PAGE, (page + 1) * ROWS_IN_A_PAGE)
    return "".join(f"{row},{row * row}\n" for row in rows).encode()


@rt.job(once=lambda path: path)
def export(path: Path) -> None:
    job = tasc.current()
    progress = job.progress or {"pages": 0, "bytes": 0}
    with path.open("ab") as file:
        file.truncate(progress["bytes"])  # A killed attempt may have written more than it saved.
        for page in range(progress["pages"], PAGES):
            if job.stopping:
                raise tasc.Reschedule(0)
            file.write(read_page(page))
            file.flush()
            os.fsync(file.fileno())
            job.save_progress({"pages": page + 1, "bytes": file.tell()})
            print(f"exported page {page + 1} of {PAGES}", flush=True)


if __name__ == "__main__":
    with rt:
        export.queue(folder / "squares.csv").result()
