"""What each page shows, as the values of its template."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, TypeVar

from supervisors.lowlevel import safe_repr, summary
from tasc.admin import census, health, paths, pools, previews, queries, stored_jobs, words
from tasc.admin.replies import Reply, value_fields
from tasc.admin.sources import Source, now_of, source_for, store_of
from tasc.admin.store_commands import key_of_task
from tasc.durable import ids
from tasc.engine.engine import Engine
from tasc.errors import InvalidSetting, StoreError, TascError, UnknownScheduler, suggest
from tasc.settings import options
from tasc.tasks.views import STATUSES, TROUBLES
from tasc.web import drawing
from tasc.web.acting import ask, inspect_exactly, quoted, schedule_in
from tasc.web.cache import Reading
from tasc.web.following import Following

T = TypeVar("T")

ROWS_IN_A_PAGE, SHOWN_RUNS, SHOWN_TROUBLED, SHOWN_FAILURES = 50, 20, 8, 5


@dataclasses.dataclass(frozen=True)
class Visit:
    source: Source
    query: Mapping[str, str]
    slow: Reading
    following: Following

    def census(self) -> census.Census | None:
        return self.slow.get("census", lambda: census.of_all(self.source))

    def pools(self) -> list[Reply] | None:
        return self.slow.get("pools", lambda: pools.pool_rows(self.source))

    def required(self, name: str) -> str:
        if not (value := self.query.get(name)):
            raise InvalidSetting(name, ..., "it is missing from the address; follow a link to here")
        return value


def overview(visit: Visit) -> dict[str, Any]:
    """A store that fails is one of its problems, and leaves the other parts standing."""
    source, store_errors = visit.source, list[str]()

    def part(read: Callable[[], T]) -> T | None:
        try:
            return read()
        except StoreError as error:
            store_errors.append(str(error))
            return None

    def slow(key: str, read: Callable[[], T]) -> T | None:
        return part(lambda: visit.slow.get(key, read))

    problems = slow("problems", lambda: list(_problems(source))) or []
    if (stored := store_of(source)) is not None:
        problems = problems + (slow("jobs", lambda: list(stored_jobs.problems(stored.jobs))) or [])
    pool_rows = part(visit.pools)
    charts = slow("charts", lambda: drawing.charts(queries.activity(source), now_of(source)))
    failures = slow("failures", lambda: ask(source, "runs", f"--failed -n {SHOWN_FAILURES}"))
    values: dict[str, Any] = {"census": (counted := part(visit.census))}
    if counted is not None:
        troubled = [each for each in counted.entries[:SHOWN_TROUBLED] if each.trouble]
        values["troubled"] = slow("troubled", lambda: census.rows_of(source, troubled))
        values["nodes"] = slow("nodes", lambda: census.node_rows(source, counted))
    failing_store = list(health.of_store(source)) if isinstance(source, Engine) else []
    return values | {
        "problems": [*(failing_store or store_errors[:1]), *problems],
        "pools": pool_rows,
        "charts": charts,
        "failures": failures and failures["runs"][::-1],
    }


def _problems(source: Source) -> Iterator[str]:
    if not isinstance(source, Engine):
        if not source.tasks.nodes():
            yield "no node is up, so nothing runs; start one with `tasc run`"
        return
    yield from health.stalls(source)
    for each in paths.above_tasks(source):
        if each.eviction is not None:
            yield f"{each.path} is evicted: {summary(each.eviction)}"


def tree(visit: Visit) -> dict[str, Any]:
    path = visit.query.get("path", "")
    stored = store_of(visit.source)
    name, id_text = words.split_path(path)
    is_a_stored_scheduler = name and not id_text and stored and name in stored.tasks.schedulers()
    source = source_for(visit.source, path) if is_a_stored_scheduler else visit.source

    def read() -> dict[str, Any]:
        root = ask(source, "tree", quoted(path))["tree"]
        if not isinstance(source, Engine):
            return {"root": _with_paths(root, "", ()), "is_live": False}
        root = _with_paths(root, paths.resolve(source, path).path, source.schedulers)
        return {"root": root, "is_live": True, **ask(source, "crashes", quoted(path))}

    return {"path": path, **(visit.slow.get(("tree", path), read) or {"root": None})}


def _with_paths(node: Reply, path: str, schedulers: Container[str]) -> Reply:
    """Each node with the path by which a command finds it."""
    children = []
    for child in node["children"]:
        if child["kind"] == "scheduler":
            own = child["name"]
        elif node["kind"] != "scheduler" and path in ("", words.ROOT):
            own = paths.path_below_root(child["name"], schedulers)
        elif node["kind"] == "scheduler" or child["kind"] == "pool":
            own = f"{path}/{child['name']}"
        else:
            own = f"{path}/{words.spell_child(child['name'])}"
        children.append(_with_paths(child, own, schedulers))
    return node | {"path": path, "children": children, "scheduler": words.split_path(path)[0]}


def tasks(visit: Visit) -> dict[str, Any]:
    scheduler, status, text = (visit.query.get(key, "") for key in ("scheduler", "status", "q"))
    if status:
        options.read_one("status", status, options.choice(*dict.fromkeys(TROUBLES + STATUSES)))
    page = _whole_number("page", visit.query.get("page") or "1")
    filters = {"scheduler": scheduler, "status": status, "q": text}
    if (counted := visit.census()) is None:
        return {"filters": filters, "census": None}
    if scheduler and scheduler not in counted.schedulers:
        remedy = suggest(scheduler, counted.schedulers, "schedulers")
        raise UnknownScheduler(f"there is no scheduler {safe_repr(scheduler)}; {remedy}")
    found = counted.matching(scheduler, status, text.strip())
    last_page = max(-(-len(found) // ROWS_IN_A_PAGE), 1)
    start = (min(page, last_page) - 1) * ROWS_IN_A_PAGE
    return {
        "filters": filters,
        "census": counted,
        "rows": census.rows_of(visit.source, found[start : start + ROWS_IN_A_PAGE]),
        "total": len(found),
        "page": min(page, last_page),
        "last_page": last_page,
    }


def task(visit: Visit) -> dict[str, Any]:
    path = visit.required("path")
    source = source_for(visit.source, path)
    runs = ask(source, "runs", f"-n {SHOWN_RUNS} {quoted(path)}")["runs"]
    try:
        facts = inspect_exactly(source, path, must_be_task=True)
    except TascError as error:
        runs = [run for run in runs if run["path"] == path]
        if isinstance(error, StoreError) or not runs:
            raise
        return {"path": path, "task": None, "runs": runs}  # It has ended, and left its history.
    values = {"path": facts["path"], "task": facts, "runs": runs}
    values |= {"is_live": isinstance(source, Engine), "messages": _messages(visit, source, path)}
    if facts["status"] not in ("evicted", "unreadable"):
        values["schedule"] = previews.schedule(source, facts)
        if "preview" in visit.query:
            try:
                changes = words.read_schedule(schedule_in(visit.query))
                values["preview"] = previews.schedule(source, facts, changes)
            except (ValueError, OverflowError) as error:  # Also for a time past the year 9999.
                values["preview"] = {"error": str(error)}
    return values


def _messages(visit: Visit, source: Source, path: str) -> list[Reply]:
    if isinstance(source, Engine):
        return visit.following.messages(source, path)
    seq, message = source.tasks.last_message(key_of_task(source, path))
    row = {"event": "emitted", "n": seq, "seq": seq}
    return [row | value_fields("message", message)] if seq else []


def jobs(visit: Visit) -> dict[str, Any]:
    source, pool, before = visit.source, visit.query.get("pool") or None, visit.query.get("before")
    status = pools.read_status("status", text) if (text := visit.query.get("status")) else None
    if pool is not None:
        pools.check_pool(source, pool)
    is_stored_id = before is not None and ids.read_id(before) is not None
    lists: list[tuple[str, Reply | None]] = []
    may_retry = False
    if not is_stored_id:
        start = _whole_number("before", before) if before else float("inf")
        read = functools.partial(pools.in_memory, source, pool, status, ROWS_IN_A_PAGE, start)
        lists.append(("In memory", visit.slow.get((pool, status, start), read)))
    if (stored := store_of(source)) is not None and (is_stored_id or not before):
        found = stored_jobs.listing(stored.jobs, pool, status, ROWS_IN_A_PAGE, before or None)
        lists.append(("In the store", found))
        may_retry = status in pools.TO_RETRY and bool(found["jobs"])
    return {
        "filters": {"pool": pool or "", "status": status or ""},
        "pools": visit.pools(),
        "lists": [(title, found) for title, found in lists if found and found["jobs"]],
        "statuses": pools.STATUSES,
        "may_retry": may_retry,
        "may_cancel": status in pools.TO_CANCEL,
    }


def job(visit: Visit) -> dict[str, Any]:
    found = ask(visit.source, "job", visit.required("id"))
    is_durable, is_group = isinstance(found["id"], str), "members" in found
    return {
        "job": found,
        "graph": drawing.graph(found["members"], found["edges"]) if is_group else None,
        "may_retry": is_durable and found["status"] in pools.TO_RETRY and not found.get("group"),
        "may_cancel": found["status"] in pools.TO_CANCEL,
    }


def _whole_number(name: str, text: str) -> int:
    with contextlib.suppress(ValueError):
        if (number := int(text[:30])) > 0:
            return number
    raise InvalidSetting(name, text, "use a whole number from 1 up")


PAGES: dict[str, Callable[[Visit], dict[str, Any]]] = {
    "overview": overview,
    "tree": tree,
    "tasks": tasks,
    "task": task,
    "jobs": jobs,
    "job": job,
}
