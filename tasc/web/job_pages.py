"""What the pages of jobs show, what their buttons do, and how a group is drawn."""

import contextlib
import functools
import itertools
import math
import typing
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tasc import options
from tasc.admin import job_actions, job_facts, job_lists, sources
from tasc.admin.job_lists import Which
from tasc.admin.sources import JobInStore, Source, store_problem
from tasc.admin.words import Reply
from tasc.durable.client_sql import Kind
from tasc.durable.rows import read_job_id
from tasc.errors import InvalidSetting, TascError
from tasc.jobs.lifecycle import UNDO_FAILED
from tasc.jobs.request import JobFilter, read_filter
from tasc.web.live import ROWS_IN_A_PAGE, Preview, Visit, ask, quoted, whole_number

BOX_WIDTH, BOX_HEIGHT, COLUMN, ROW = 170, 50, 220, 66
_ON_ONE_JOB = {
    "cancel": job_actions.cancel,
    "give-up": job_actions.give_up,
    "retry": job_actions.retry,
    "settle": job_actions.settle,
}
ACTIONS = (*_ON_ONE_JOB, "cancel-all", "retry-all")
MOST_STEERED = 10_000
_FILTERS = ("pool", "status", "kind", *JobFilter._fields)


def jobs(visit: Visit) -> dict[str, Any]:
    source, before = visit.source, visit.query.get("before") or None
    which, stored = _read_which(source, visit.query), sources.working_store(source)
    is_stored_id = before is not None and read_job_id(before) is not None
    lists: dict[str, Reply | None] = {}
    if not is_stored_id:
        start = whole_number("before", before) if before else math.inf
        read = functools.partial(job_lists.memory_page, source, which, ROWS_IN_A_PAGE, start)
        lists["In memory"] = visit.slow.get((which, start), read)
    if stored is not None and (is_stored_id or not before):
        read = functools.partial(job_lists.stored_page, stored.jobs, which, ROWS_IN_A_PAGE, before)
        lists["In the store"] = visit.slow.get((which, before), read)
    shown = {
        title: each for title, each in lists.items() if each and (each["jobs"] or each["older"])
    }
    verbs = [verb for verb, among in job_actions.STATUSES_FOR.items() if which.status in among]
    partitions = functools.partial(job_lists.partitions, source, quoted(which.pool or ""))
    return {
        "filters": {name: visit.query.get(name, "") for name in _FILTERS},
        "pools": visit.pools(),
        "partitions": visit.slow.get(("partitions", which.pool), partitions),
        "lists": shown,
        "is_searching": None in lists.values(),
        "statuses": job_lists.STATUSES,
        "verbs": [verb for verb in verbs if _may_take_any(verb, which, shown)],
    }


def _may_take_any(verb: str, which: Which, lists: Mapping[str, Reply]) -> bool:
    if verb == "cancel":
        return bool(lists) and which.kind in ("all", "jobs")
    retried_kind = "groups" if which.status is UNDO_FAILED else "jobs"
    if (page := lists.get("In the store")) is None or which.kind not in ("all", retried_kind):
        return False
    # A step is retried only with its group, whose `group` is its own id.
    return bool(page["older"]) or any(job["group"] in (None, job["id"]) for job in page["jobs"])


def _read_which(source: Source, given: Mapping[str, str]) -> Which:
    pool, status, kind = (given.get(name) or None for name in ("pool", "status", "kind"))
    if pool is not None and not store_problem(source):
        job_lists.check_pool(source, pool)
    return Which(
        pool,
        job_lists.read_status("status", status) if status else None,
        read_filter(**{name: given.get(name, "").strip() or None for name in JobFilter._fields}),
        options.read_one("kind", kind or "all", options.choice(*typing.get_args(Kind))),
    )


def job(visit: Visit) -> dict[str, Any]:
    source, id, after = visit.source, visit.required("id"), visit.query.get("after")
    facts = ask(source, "job", f"{id} --after {after}" if after else id)
    graph = draw_graph(facts["members"], facts["edges"]) if "members" in facts else None
    values: dict[str, Any] = {"job": facts, "graph": graph, "after": after}
    values["on_retry"] = values["on_cancel"] = None
    found = sources.find_job(source, id)
    if found is not None and facts["status"] in job_actions.STATUSES_FOR["cancel"]:
        values["on_cancel"] = job_facts.cancelling(found)
    if isinstance(found, JobInStore) and facts["status"] in job_actions.STATUSES_FOR["retry"]:
        try:
            values["on_retry"] = job_facts.retrying(*found, sources.now_of(source))
        except TascError as refusal:
            values["no_retry"] = found.row.group is None and str(refusal)
    return values


def act(source: Source, command: str, target: str, fields: Mapping[str, str]) -> str | Preview:
    """One of `ACTIONS`. Returns what it did in words, or else what it would do."""
    if command in _ON_ONE_JOB:
        return str(_ON_ONE_JOB[command](source, target)["done"])
    verb: job_actions.Verb = "retry" if command == "retry-all" else "cancel"
    if "ticked" in fields:
        found = job_actions.choose_by_id(verb, source, set(fields["ticked"].split()))
    else:
        which = _read_which(source, fields)
        job_lists.read_status("status", which.status or "", job_actions.STATUSES_FOR[verb])
        found = job_actions.choose(verb, source, which)
    if "token" not in fields:
        now = sources.now_of(source)
        return _preview(verb, source, now, list(itertools.islice(found, MOST_STEERED)))
    seen_at, count, last = _read_token(fields["token"])
    # Only those that the preview has counted: they have not moved since, and were not cut off.
    counted = itertools.takewhile(lambda each: not last or _place(each) >= last, found)
    chosen = [each for each in counted if each.job.at <= seen_at]
    if len(chosen) > count:  # A transaction has since committed jobs that it had queued before.
        return _preview(verb, source, seen_at, chosen[:MOST_STEERED])
    return str(job_actions.steer_chosen(verb, source, chosen)["done"])


def _preview(
    verb: job_actions.Verb, source: Source, now: float, chosen: list[job_actions.Chosen]
) -> Preview:
    if not chosen:
        raise TascError(f"there is nothing here to {verb}; a step is retried only with its group")
    lines = f"This will {job_actions.describe(verb, source, chosen)}".split("; ")
    is_cut_short = len(chosen) == MOST_STEERED
    if is_cut_short:
        lines.append("These are the newest. Do it again for the rest")
    # The store's clock may be ahead of this one.
    seen_at = max(now, *(each.job.at for each in chosen))
    last = _place(chosen[-1]) if is_cut_short else ""
    return Preview(".\n".join(lines) + ".", f"{seen_at!r} {len(chosen)} {last}")


def _place(chosen: job_actions.Chosen) -> str:
    """It falls along the order in which jobs are chosen."""
    return f"stored {chosen.job.id}" if chosen.row else f"unstored {chosen.job.id:020}"


def _read_token(token: str) -> tuple[float, int, str]:
    with contextlib.suppress(ValueError):
        seen_at, count, last = token.split(" ", 2)
        return float(seen_at), int(count), last
    raise InvalidSetting("token", token, "send the one that the preview gave")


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
