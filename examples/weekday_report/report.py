"""The function that `tasc.toml` runs each weekday morning."""

from datetime import timedelta
from pathlib import Path

import tasc

MONDAY = 0


def changed_files(folder: str) -> str:
    # From the due time and not from the clock, so that a late run or a retry covers the same span.
    until = tasc.current().due
    since = until - timedelta(days=3 if until.weekday() == MONDAY else 1)
    names = sorted(
        path.name
        for path in Path(folder).iterdir()
        if since.timestamp() < path.lstat().st_mtime <= until.timestamp()
    )
    return f"{until:%a %Y-%m-%d %H:%M %Z}: {', '.join(names) or 'nothing'} changed"
