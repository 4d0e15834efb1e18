"""What the pages of jobs show, what their buttons do, and how a group is drawn."""

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tasc.admin import job_commands, sources
from tasc.admin.sources import Source, store_problem
from tasc.admin.words import Reply
from tasc.durable.rows import read_job_id
from tasc.errors import StoreError
from tasc.web.live import ROWS_IN_A_PAGE, Visit, ask, quoted, whole_number

BOX_WIDTH, BOX_HEIGHT, COLUMN, ROW = 170, 50, 220, 66
ACTIONS = ("cancel", "retry", "cancel-all", "retry-all")


def jobs(visit: Visit) -> dict[str, Any]:
    source = visit.source
    if problem := store_problem(source):  # A list without the durable jobs would mislead.
        raise StoreError(problem)
    pool, status_text, before = (
        visit.query.get(key) or None for key in ("pool", "status", "before")
    )
    status = job_commands.read_status("status", status_text) if status_text else None
    if pool is not None:
        job_commands.check_pool(source, pool)
    is_stored_id = before is not None and read_job_id(before) is not None
    lists: list[tuple[str, Reply | None]] = []
    may_retry = False
    if not is_stored_id:
        start = whole_number("before", before) if before else math.inf
        read = functools.partial(
            job_commands.memory_page, source, pool, status, ROWS_IN_A_PAGE, start
        )
        lists.append(("In memory", visit.slow.get((pool, status, start), read)))
    if (stored := sources.store_of(source)) is not None and (is_stored_id or not before):
        found = job_commands.stored_page(stored.jobs, pool, status, ROWS_IN_A_PAGE, before)
        lists.append(("In the store", found))
        may_retry = status in job_commands.TO_RETRY and bool(found["jobs"])
    return {
        "filters": {"pool": pool or "", "status": status or ""},
        "pools": visit.pools(),
        "lists": [(title, found) for title, found in lists if found and found["jobs"]],
        "statuses": job_commands.STATUSES,
        "may_retry": may_retry,
        "may_cancel": status in job_commands.TO_CANCEL,
    }


def job(visit: Visit) -> dict[str, Any]:
    found = ask(visit.source, "job", visit.required("id"))
    is_retried_alone = isinstance(found["id"], str) and not found.get("group")
    return {
        "job": found,
        "graph": draw_graph(found["members"], found["edges"]) if "members" in found else None,
        "may_retry": is_retried_alone and found["status"] in job_commands.TO_RETRY,
        "may_cancel": found["status"] in job_commands.TO_CANCEL,
    }


def act(source: Source, command: str, target: str, fields: Mapping[str, str]) -> str:
    """One of `ACTIONS`. Returns what it did, in words."""
    arguments = [quoted(target)]
    if command.endswith("-all"):
        arguments.insert(0, quoted(fields.get("status", "")))
    return str(ask(source, command, " ".join(arguments))["done"])


# Where the boxes of a group's graph go


class _Place(NamedTuple):
    x: int
    y: int


class Graph(NamedTuple):
    width: int
    height: int
    boxes: list[tuple[int, int, Reply]]
    arrows: list[str]
    """As SVG paths."""


def draw_graph(members: Sequence[Reply], edges: Sequence[Sequence[str]]) -> Graph:
    """Each member stands to the right of all that it waits for, which were queued before it."""
    rows, places = Counter[int](), dict[str, _Place]()
    for member in members:
        before = (places[a].x for a, b in edges if b == member["id"] and a in places)
        x = max(before, default=-COLUMN) + COLUMN
        places[member["id"]] = _Place(x, rows[x] * ROW)
        rows[x] += 1
    return Graph(
        max(rows, default=0) + BOX_WIDTH,
        max(rows.values(), default=1) * ROW,
        [(*places[member["id"]], member) for member in members],
        [_arrow(places[a], places[b]) for a, b in edges],
    )


def _arrow(start: _Place, end: _Place) -> str:
    x, y, to_y = start.x + BOX_WIDTH, start.y + BOX_HEIGHT // 2, end.y + BOX_HEIGHT // 2
    if end.x - start.x > COLUMN:  # It passes below the boxes in between.
        below, gap = start.y + (BOX_HEIGHT + ROW) // 2, COLUMN - BOX_WIDTH
        bend = end.x - gap // 2
        down = f"M{x} {y}C{x + gap // 2} {y} {x + gap // 4} {below} {x + gap} {below}"
        return f"{down}H{end.x - gap}C{bend} {below} {bend} {to_y} {end.x - 3} {to_y}"
    bend = (x + end.x) // 2
    return f"M{x} {y}C{bend} {y} {bend} {to_y} {end.x - 3} {to_y}"
