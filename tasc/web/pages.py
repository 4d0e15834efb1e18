"""What each page of the dashboard shows, what its buttons do, and how it is drawn.

A page is a function in `PAGES`. It returns the values for the template of the same name.
"""

import contextlib
import functools
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from importlib import resources
from typing import Any, Literal, NamedTuple, TypeVar
from urllib.parse import urlencode

import jinja2
import msgspec
from markupsafe import Markup

from supervisors.lowlevel import printable, safe_repr, summary
from tasc import options
from tasc.admin import actions, census, job_lists, queries, sources, words
from tasc.admin.sources import Source, source_for, store_problem, working_store
from tasc.admin.words import Reply
from tasc.engine.engine import Engine, Sample
from tasc.errors import (
    InvalidSetting,
    StoreError,
    TascError,
    UnknownScheduler,
    UnknownTask,
    error_summary,
    suggest,
)
from tasc.schedules import SCHEDULE_KEYS
from tasc.tasks.stats import SLOT_SECONDS, SLOTS
from tasc.tasks.views import STATUSES, TROUBLES
from tasc.values.showing import key_part
from tasc.web import job_pages
from tasc.web.live import ROWS_IN_A_PAGE, Preview, Visit, ask, quoted, whole_number

T = TypeVar("T")

SHOWN_RUNS, SHOWN_TROUBLED, SHOWN_FAILURES = 20, 8, 5
SHOWN_LETTERS = 20
BARS, BAR_HEIGHT = 60, 60
MEDIA_TYPES = {"style.css": "text/css", "script.js": "text/javascript", "icon.svg": "image/svg+xml"}

_TONES = {
    "bad": "evicted stuck unreadable failing crashed timed_out lost error undo_failed init_failed",
    "warn": "overdue restarting paused retrying undoing skipped lagged dormant expired",
    "good": "ok success running doing",
    "undone": "undone",
}
_TONE_OF = {status: tone for tone, statuses in _TONES.items() for status in statuses.split()}
_ON_A_TASK = ("pause", "resume", "trigger", "stop", "rerun", "reschedule")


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
    if (stored := working_store(source)) is not None:
        problems = problems + (slow("cluster", lambda: queries.problems_in(stored)) or [])
    pool_rows, nodes = part(visit.pools), slow("nodes", lambda: queries.node_rows(source))
    charts = failures = dead_letters = None
    if not store_problem(source):
        charts = slow("charts", lambda: _charts(source))
        failures = slow("failures", lambda: ask(source, "runs", f"--failed -n {SHOWN_FAILURES}"))
        dead_letters = slow("dead", lambda: queries.dead_letters(source, "", 0)["has_more"])
    tasks = part(visit.tasks)
    troubled = tasks.most_troubled(SHOWN_TROUBLED) if tasks else []
    failing_store = [store_problem(source), tasks and tasks.problem, *store_errors]
    return {
        "census": tasks,
        "troubled": census.rows_of(source, troubled),
        "nodes": nodes,
        "problems": [*itertools.islice(filter(None, failing_store), 1), *problems],
        "pools": pool_rows,
        "charts": charts,
        "failures": failures and failures["runs"][::-1],
        "has_dead_letters": dead_letters,
    }


def _charts(source: Source) -> "list[Chart]":
    samples = queries.activity(source)
    return draw_charts(samples, sources.now_of(source), queries.backlog(source, samples))


def _problems(source: Source) -> Iterator[str]:
    if not isinstance(source, Engine):
        if not source.tasks.nodes():
            yield "no node is up, so nothing runs; start one with `tasc run`"
        return
    yield from queries.stalls(source)
    for each in sources.above_tasks(source):
        if each.eviction is not None:
            yield f"{each.path} is evicted: {summary(each.eviction)}"


def tree(visit: Visit) -> dict[str, Any]:
    path = visit.query.get("path", "")
    stored = working_store(visit.source)
    name, id_text = words.split_path(path)
    is_a_stored_scheduler = name and not id_text and stored and name in stored.tasks.schedulers()
    source = source_for(visit.source, path) if is_a_stored_scheduler else visit.source

    def read() -> dict[str, Any]:
        root = ask(source, "tree", quoted(path))["tree"]
        if not isinstance(source, Engine):
            return {"root": _with_paths(root, "", ()), "offers": None}
        root = _with_paths(root, sources.find_live(source, path).path, source.schedulers)
        offers = dict(_offers(source, root))
        return {"root": root, "offers": offers, **ask(source, "crashes", quoted(path))}

    return {"path": path, **(visit.slow.get(("tree", path), read) or {"root": None})}


def _offers(engine: Engine, root: Reply) -> Iterator[tuple[str, list[str]]]:
    """The paths in this tree, each with the commands that it would take."""
    shown = [root]
    for node in shown:  # It grows by each one's children.
        shown += node["children"]
    yield from ((each.path, actions.offered_for(each)) for each in sources.above_tasks(engine))
    for node in (each for each in shown if each["kind"] == "task"):
        name, id_text = words.split_path(node["path"])
        scheduler = engine.schedulers.get(name)
        task = None if scheduler is None else scheduler.table.live.get(words.read_id(id_text))
        runs_here = task is not None and task.owner_token is not None and task.actor is not None
        yield node["path"], ["restart", "kill"] if runs_here else []


def _with_paths(node: Reply, path: str, schedulers: Container[str]) -> Reply:
    """Each node with the path by which a command finds it."""
    children = []
    for child in node["children"]:
        if child["kind"] == "scheduler":
            own = child["name"]
        elif node["kind"] != "scheduler" and path in ("", words.ROOT):
            own = sources.path_below_root(child["name"], schedulers)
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
    page = whole_number("page", visit.query.get("page") or "1")
    filters = {"scheduler": scheduler, "status": status, "q": text}
    tasks = visit.tasks()
    if tasks is None:
        return {"filters": filters, "census": None}
    if scheduler and scheduler not in tasks.schedulers:
        remedy = suggest(scheduler, tasks.schedulers, "schedulers")
        raise UnknownScheduler(f"there is no scheduler {safe_repr(scheduler)}; {remedy}")
    text = text.strip()
    values: dict[str, Any] = {"filters": filters, "census": tasks}
    values["dead"] = _dead_letters_of(visit, scheduler)
    if scheduler in tasks.schedulers and "after" in visit.query:
        return values | _in_order(visit, scheduler, status, text)
    found, cut_short = census.matching(tasks.entries, scheduler, status), tasks.cut_short
    if text or (status and cut_short):
        names = [scheduler] if scheduler else tasks.schedulers
        search = functools.partial(census.Search, visit.source, names, status, text)
        if (searched := visit.slow.get(("search", scheduler, status, text), search)) is None:
            return values | {"is_searching": True}
        found, cut_short = searched.entries, {}
        values["unfinished"] = {
            name: (end.looked_at, _end_of_key(name, end.key))
            for name, end in searched.unfinished.items()
        }
    last_page = math.ceil(len(found) / ROWS_IN_A_PAGE) or 1
    page = min(page, last_page)
    start = (page - 1) * ROWS_IN_A_PAGE
    return values | {
        "rows": census.rows_of(visit.source, found[start : start + ROWS_IN_A_PAGE]),
        "total": len(found),
        "page": page,
        "last_page": last_page,
        "cut_short": [name for name in cut_short if scheduler in ("", name)],
    }


def _dead_letters_of(visit: Visit, scheduler: str) -> Reply | None:
    """With no scheduler, of all. The tasks are still shown if the store fails."""
    path = scheduler and words.spell_scheduler(scheduler)
    read = functools.partial(queries.dead_letters, visit.source, path, SHOWN_LETTERS)
    with contextlib.suppress(TascError):
        return visit.slow.get(("dead letters", scheduler), read)
    return None


def _in_order(visit: Visit, scheduler: str, status: str, text: str) -> dict[str, Any]:
    """A page of a scheduler's stored tasks. `after` is the end of the key that came last."""
    after, stored = visit.query["after"], working_store(visit.source)
    if not (after.isascii() and after.isprintable()):
        raise InvalidSetting("after", after, "follow a link to here")
    if stored is None:
        raise StoreError(store_problem(visit.source) or "the store was down; try again")
    key = f"{key_part(scheduler)}\t{after}"
    found = census.Search(visit.source, [scheduler], status, text, key, ROWS_IN_A_PAGE)
    end = found.unfinished.get(scheduler)
    return {
        "is_in_order": True,
        "rows": census.rows_of(visit.source, found.entries),
        "after": end and _end_of_key(scheduler, end.key),
        "looked_at": end and (status or text) and end.looked_at,
    }


def _end_of_key(scheduler: str, key: str) -> str:
    return key.removeprefix(f"{key_part(scheduler)}\t")


def task(visit: Visit) -> dict[str, Any]:
    path = visit.required("path")
    source = source_for(visit.source, path)
    try:
        facts = inspect_exactly(source, path, must_be_task=True, flags=" --full")
    except StoreError:
        raise
    except TascError:
        return _ended_task(source, path)
    values = {"path": facts["path"], "task": facts, "runs": []}
    if not _lacks_its_store(source, path):
        values |= _history_of(source, path) | _mail_of(source, path)
    values |= {"is_live": isinstance(source, Engine), "messages": _messages(visit, source, path)}
    if facts["status"] not in ("evicted", "unreadable"):
        values["schedule"] = queries.preview_schedule(source, facts)
        if "preview" in visit.query:
            try:
                changes = words.read_schedule(schedule_in(visit.query))
                values["preview"] = queries.preview_schedule(source, facts, changes)
            except (ValueError, OverflowError) as error:  # Also for a time past the year 9999.
                values["preview"] = {"error": str(error)}
    return values


def _ended_task(source: Source, path: str) -> dict[str, Any]:
    """A task that was stopped may leave no trace, and its open page must not turn into an error."""
    name, id_text = words.split_path(path)
    if not (name and id_text):
        raise UnknownTask(f"{safe_repr(path)} is no task")
    values = {"path": path, "task": None, "runs": [], **_mail_of(source, path)}
    with contextlib.suppress(TascError):
        values |= _history_of(source, path)
    return values


def _history_of(source: Source, path: str) -> dict[str, Any]:
    runs = ask(source, "runs", f"-n {SHOWN_RUNS} {quoted(path)}")["runs"]
    failures = ask(source, "runs", f"--failed -n 1 {quoted(path)}")["runs"]
    return {
        "runs": [run for run in runs if run["path"] == path],
        "last_failure": next((run for run in failures if run["path"] == path), None),
    }


def _mail_of(source: Source, path: str) -> dict[str, Any]:
    mailbox = sources.find_mailbox(source, quoted(path))
    waiting = [
        {"is_delayed": is_delayed} | words.value_fields("message", message)
        for message, is_delayed in mailbox.waiting(SHOWN_LETTERS + 1)
    ]
    return {
        "waiting": waiting[:SHOWN_LETTERS],
        "more_wait": len(waiting) > SHOWN_LETTERS,
        "dead": queries.dead_letters(source, quoted(path), SHOWN_LETTERS),
    }


def _lacks_its_store(source: Source, path: str) -> bool:
    name, _ = words.split_path(path)
    scheduler = source.schedulers.get(name) if isinstance(source, Engine) else None
    return scheduler is not None and not scheduler.is_local and bool(store_problem(source))


def _messages(visit: Visit, source: Source, path: str) -> list[Reply]:
    if _lacks_its_store(source, path):
        return []
    if isinstance(source, Engine):
        return visit.following.messages(source, path)
    seq, message = source.tasks.last_message(sources.find_stored(source, path).key)
    row = {"event": "emitted", "n": seq, "seq": seq}
    return [row | words.value_fields("message", message)] if seq else []


PAGES: dict[str, Callable[[Visit], dict[str, Any]]] = {
    "overview": overview,
    "tree": tree,
    "tasks": tasks,
    "task": task,
    "jobs": job_pages.jobs,
    "job": job_pages.job,
}


# Buttons


def inspect_exactly(source: Source, path: str, must_be_task: bool, flags: str = "") -> Reply:
    """The REPL forgives a near miss. Here that would turn a stale button on something else."""
    found = ask(source, "inspect", quoted(path) + flags)
    if found["path"] != path or (must_be_task and "schedule" not in found):
        raise UnknownTask(f"{safe_repr(path)} is no task, or has ended")
    return found


class Action(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    command: Literal[
        "pause", "resume", "trigger", "stop", "rerun", "reschedule",
        "kill", "restart", "revive", "redeliver", "discard",
        "cancel", "give-up", "retry", "settle", "cancel-all", "retry-all",
    ]  # fmt: skip
    target: str
    """A path, a job's id, or nothing for those on many jobs."""
    fields: dict[str, str] = {}


def act(source: Source, action: Action) -> str | Preview:
    """Returns what it did in words, or else what it would do."""
    command, arguments = action.command, [quoted(action.target)]
    if command in job_pages.ACTIONS:
        return job_pages.act(source, command, action.target, action.fields)
    if command == "revive":
        return _revive(source, action.target)
    if command == "rerun":
        arguments.append(action.fields.get("due", ""))
    elif command in ("redeliver", "discard"):
        arguments.append(action.fields.get("letter", ""))
    elif command == "reschedule":
        schedule = schedule_in(action.fields)
        words.read_schedule(schedule)  # So that an error names its field.
        arguments.append(json.dumps(schedule))
    if command in _ON_A_TASK:
        source = source_for(source, action.target)
    if command in ("pause", "resume") and action.fields.get("of") == "pool":
        job_lists.check_pool(source, action.target.removeprefix("pools/"))
    elif command in (*_ON_A_TASK, "kill", "restart"):
        inspect_exactly(source, action.target, must_be_task=command in _ON_A_TASK)
    return str(ask(source, command, " ".join(arguments))["done"])


def _revive(source: Source, path: str) -> str:
    """If someone else has revived it, `restart` would cut off its run."""
    status = inspect_exactly(source, path, must_be_task=False)["status"]
    if status != "evicted":
        raise TascError(f"{path} is {status}, and no longer evicted")
    return str(ask(source, "restart", quoted(path))["done"])


def schedule_in(fields: Mapping[str, str]) -> dict[str, str | None]:
    """The form has the task's whole own schedule, so an empty field takes that part away."""
    return {key: fields.get(key, "").strip() or None for key in SCHEDULE_KEYS}


# Templates and static files. Whatever a template is given stays text.


def render(name: str, root: str, values: dict[str, Any]) -> str:
    """`root` is the path under which the app is mounted."""

    def url(page: str = "", /, **query: object) -> str:
        given = {key: value for key, value in query.items() if value}
        text = urlencode(given, safe="/", errors="backslashreplace")
        return f"{root}/{page}?{text}".removesuffix("?")

    return _environment().get_template(f"{name}.html").render(values, url=url, view=name)


def compile_templates() -> None:
    """Else each of the first requests would do it, all at once."""
    for name in _environment().list_templates():
        _environment().get_template(name)


@functools.cache
def static_file(name: str) -> bytes:
    return (resources.files(__package__) / "static" / name).read_bytes()


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_as_text,
    )
    environment.globals.update(counted=words.counted, BARS=BARS, BAR_HEIGHT=BAR_HEIGHT)
    environment.globals.update(DECLARED_SCHEDULE=actions.DECLARED_SCHEDULE)
    environment.globals.update(STARTS_AGAIN=actions.STARTS_AGAIN)
    environment.globals.update(BOX_WIDTH=job_pages.BOX_WIDTH, BOX_HEIGHT=job_pages.BOX_HEIGHT)
    environment.filters.update(
        tone=lambda status: _TONE_OF.get(status, "plain"),
        number="{:,}".format,
        seconds=duration,
        summary=error_summary,
        shown=words.shown_status,
    )
    return environment


def _as_text(value: object) -> object:
    """Escaping leaves in what reorders the text around it, and what UTF-8 cannot hold."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value)
    return "" if value is None else value


# Where the bars of a chart go


class Bar(NamedTuple):
    minutes_ago: int
    height: float
    label: str


class Chart(NamedTuple):
    title: str
    headline: str
    peak: str
    bars: list[Bar]


def draw_charts(samples: Sequence[Sample], now: float, backlog: int) -> list[Chart]:
    """Of the last hour, with a bar for each minute."""
    minutes: dict[int, list[Sample]] = defaultdict(list)
    for each in samples:
        ago = int(now // 60) - (each.slot * SLOT_SECONDS - 1) // 60
        if ago < SLOTS * SLOT_SECONDS // 60:
            minutes[max(ago, 0)].append(each)

    def chart(
        title: str, measure: Callable[[Sequence[Sample]], float], show: Callable[[float], str]
    ) -> Chart:
        values = {ago: measure(found) for ago, found in minutes.items()}
        peak = max(values.values(), default=0)
        bars = [
            Bar(ago, round(max(value / peak * BAR_HEIGHT, 1.5), 1), show(value))
            for ago, value in values.items()
            if value > 0
        ]
        return Chart(title, show(measure(samples)), show(peak), bars)

    count = "{:,.0f}".format
    return [
        chart("Runs", lambda found: sum(each.runs + each.failures for each in found), count),
        chart("Failures", lambda found: sum(each.failures for each in found), count),
        chart("Lateness", _mean_lateness, duration),
        chart("Backlog", _backlog, count)._replace(headline=count(backlog)),
    ]


def _mean_lateness(samples: Sequence[Sample]) -> float:
    return sum(each.lateness for each in samples) / (sum(each.timed for each in samples) or 1)


def _backlog(samples: Sequence[Sample]) -> float:
    return max((each.waiting + each.stored_waiting for each in samples), default=0)


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.1f}ms" if seconds < 1 else options.format_duration(round(seconds, 1))
