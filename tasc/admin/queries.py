"""The commands that look at tasks and the tree, and change nothing."""

import contextlib
import dataclasses
import functools
import heapq
import itertools
import math
import operator
import sys
import threading
import time
import traceback
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime
from types import CoroutineType, FrameType
from typing import Any, NamedTuple, cast

from supervisors import Node
from supervisors.lowlevel import format_traceback, last_crash_of, lifetime_of, summary
from tasc.admin import census, job_lists, sources, words
from tasc.admin.sources import LiveTarget, Source, find, find_live, now_of, path_of, store_of
from tasc.admin.words import Reply, iso_time, task_path
from tasc.engine.engine import Engine, Sample, Stored
from tasc.errors import StoreError, TascError, TaskEnded, TaskEvicted, error_summary, shortened
from tasc.execution.call import Call, fairly
from tasc.execution.executor import MAX_ABANDONED
from tasc.jobs.lifecycle import ERROR, UNDO_FAILED
from tasc.options import format_duration
from tasc.schedules import CronTimes, Own, Terms, changed, checked
from tasc.subscriptions import ALL, Emitted, Event, Lagged, Subscription, TaskFailed
from tasc.tasks.stats import SLOT_SECONDS, SLOTS
from tasc.tasks.views import (
    measure,
    status_of,
)

CHILDREN_IN_OVERVIEW, CHILDREN_IN_DETAIL = 20, 100
MAX_FAILED_JOBS, MAX_CRASHES, MAX_CALLS = 50, 10, 20
MAX_LETTERS, SHOWN_TIMES = 100, 5
TAIL_BUFFER = 1000
PROBE_TIMEOUT = 2.0
_OUR_MODULES = ("tasc.", "supervisors.", "threading", "asyncio.")


def tree(source: Source, path: str) -> Reply:
    limit = CHILDREN_IN_DETAIL if path else CHILDREN_IN_OVERVIEW
    target = find(source, path)
    root = target.snapshot(limit)
    if isinstance(source, Engine) and target.path == "schedulers":
        root = _with_the_troubled(source, root, limit)
    elif isinstance(source, Engine) and target.path == words.ROOT:
        branches = (
            _with_the_troubled(source, each, limit) if each.id == "schedulers" else each
            for each in root.children
        )
        root = dataclasses.replace(root, children=tuple(branches))
    return {"tree": words.node_row(root)} | words.caveat(sources.store_problem(source))


def _with_the_troubled(engine: Engine, schedulers: Node, limit: int) -> Node:
    """A supervisor shows its first children, and knows nothing of their tasks."""
    shown = {child.id for child in schedulers.children}
    more = [
        each.snapshot(limit)
        for each in sources.above_tasks(engine)
        if each.scheduler and each.id not in shown and census.is_troubled(each.scheduler)
    ]
    return dataclasses.replace(schedulers, children=(*schedulers.children, *more))


def inspect(source: Source, text: str) -> Reply:
    path = text.removesuffix(" --full")
    target = find(source, path.rstrip())
    if target.kind == "task":
        return _task_facts(source, target, in_full=path != text)
    if not isinstance(target, LiveTarget):
        raise TascError(f"in a store it is for one task, and {target.path} is a {target.kind}")
    facts = words.node_row(target.snapshot(0))
    del facts["name"], facts["children"]
    if target.scheduler is not None:
        settings = target.scheduler.settings
        values = {each.name: getattr(settings, each.name) for each in dataclasses.fields(settings)}
        facts["settings"] = {key: _setting(v) for key, v in values.items() if v is not None}
    return {"path": target.path, **facts}


def _task_facts(source: Source, target: sources.Target, in_full: bool) -> Reply:
    facts, steering = target.task_facts(in_full), target.steering()
    facts["pending_triggers"] = [iso_time(due) for due in steering.triggers[:SHOWN_TIMES]]
    facts["declared"] = steering.is_declared
    facts["declared_schedule"] = steering.has_declared_schedule
    if facts["last_error"] is None and not sources.store_problem(source):
        for _, run in target.history(1, True):  # It may have failed on another node.
            facts["last_error"] = error_summary(run.error)
    return facts


def _setting(value: object) -> object:
    """As it would be written in a config file."""
    if isinstance(value, float):
        return "never" if value == math.inf else format_duration(value)
    if type(value) is tuple:
        return [each.__name__ for each in value]
    return value if isinstance(value, int) else str(value)


def runs(source: Source, text: str) -> Reply:
    path, failed, limit = words.read_runs(text)
    if path:
        targets = [sources.find_with_history(source, path)]
    else:
        targets = sources.all_schedulers(source) + sources.schedulers_elsewhere(source)
    found = []
    for target in targets:
        if target.kind not in ("task", "scheduler"):
            raise sources.wrong_target("runs", target)
        for name, run in target.history(limit, failed):
            found.append((run.started or run.due, name, run))
    newest = heapq.nlargest(limit, found, key=operator.itemgetter(0))
    return {
        "runs": [words.run_row(name, run) for _, name, run in reversed(newest)],
        "failed": failed,
    }


def dead_letters(source: Source, path: str, limit: int = MAX_LETTERS) -> Reply:
    mailboxes = (
        [sources.find_mailbox(source, path)] if path else sources.all_mailboxes(source).values()
    )
    found = itertools.chain.from_iterable(each.dead_letters(limit + 1) for each in mailboxes)
    letters = list(itertools.islice(found, limit + 1))
    rows = [words.letter_row(letter) for letter in letters[:limit]]
    reply = {"dead_letters": rows, "has_more": len(letters) > limit}
    return reply | words.caveat(sources.store_problem(source))


def metrics(engine: Engine, text: str) -> Reply:
    rows = []
    for name in sources.scheduler_names(engine, text):
        measured = measure(engine.scheduler(name))
        row = {"scheduler": name, **dataclasses.asdict(measured)}
        for key, timing in {"lateness": measured.lateness, "run_time": measured.run_time}.items():
            row[key] = {"mean": timing.mean, "longest": timing.longest}
        rows.append(row)
    return {"metrics": rows}


def activity(source: Source) -> list[Sample]:
    """Of the last hour, up to this moment. With a store, of all its nodes."""
    if (stored := store_of(source)) is not None:
        samples = [Sample(*row) for row in stored.tasks.activity()]
    else:
        samples = list(cast(Engine, source).sampler.samples)
    if isinstance(source, Engine):
        samples.append(source.sampler.since_the_last())
    last = now_of(source) / SLOT_SECONDS + 1
    return [each for each in samples if last - SLOTS < each.slot <= last]


def backlog(source: Source, samples: Sequence[Sample]) -> int:
    """What is due now and has not started. Of other nodes' memory, only the samples know."""
    in_memory = source.sampler.since_the_last().waiting if isinstance(source, Engine) else 0
    if (stored := store_of(source)) is None:
        return in_memory
    if len(stored.tasks.nodes()) > isinstance(source, Engine):
        recent = (each for each in samples if each.slot >= now_of(source) / SLOT_SECONDS - 2)
        in_memory = max([in_memory, *(each.waiting for each in recent)])
    return in_memory + stored.jobs.count_waiting()


# Nodes


def nodes(source: Source, _: str) -> Reply:
    return {"nodes": node_rows(source)} | words.caveat(sources.store_problem(source))


def node_rows(source: Source) -> list[Reply]:
    owns, stands_by = defaultdict[str, Counter[str]](Counter), Counter[str]()
    for scheduler, (owner, *others), count in _holdings(source):
        owns[owner][scheduler] += count
        stands_by.update(dict.fromkeys(others, count))
    rows, abilities = [], _abilities(source)
    names = source.nodes() if isinstance(source, Engine) else source.tasks.nodes()
    for name in dict.fromkeys(names):
        row = {"name": name, "owns": owns[name].total(), "stands_by": stands_by[name]}
        is_this = isinstance(source, Engine) and name == source.env.node
        row |= {"is_this": is_this, "schedulers": dict(owns[name])}
        rows.append(row | {"can_run": abilities[name]})
    return rows


def _abilities(source: Source) -> dict[str, Reply]:
    """By node: its schedulers, and its pools, each durable one with its functions."""
    stored = sources.working_store(source)
    declared = [] if stored is None else list(stored.tasks.declared())
    if isinstance(source, Engine):
        declared += [(source.env.node, "scheduler", name) for name in source.schedulers.copy()]
        declared += [(source.env.node, "pool", name) for name in sources.memory_pools(source)]
    abilities = defaultdict[str, Reply](lambda: {"schedulers": [], "pools": {}})
    for node, kind, name in dict.fromkeys(declared):
        if kind == "scheduler":
            abilities[node]["schedulers"].append(name)
        elif kind == "pool":
            abilities[node]["pools"].setdefault(name, [])
        else:
            pool, _, function = name.rpartition("\t")
            abilities[node]["pools"].setdefault(pool, []).append(function)
    for pools in (each["pools"] for each in abilities.values()):
        pools.update({pool: _without_bare_names(names) for pool, names in pools.items()})
    return abilities


def _without_bare_names(names: list[str]) -> list[str]:
    """A node also declares the shorter names by which a client may queue a function."""
    ends = {name[dot + 1 :] for name in names for dot, char in enumerate(name) if char == "."}
    return [name for name in names if name not in ends]


def _holdings(source: Source) -> Iterator[tuple[str, Sequence[str], int]]:
    """A scheduler, a priority list, and how many tasks have both."""
    if (stored := sources.working_store(source)) is not None:
        yield from stored.tasks.holdings()
    for scheduler in list(source.schedulers.values()) if isinstance(source, Engine) else ():
        if scheduler.is_local or stored is None:
            tasks = fairly(list(scheduler.table.live.values()))
            lists = Counter(map(scheduler.backend.priority_list, tasks))
            yield from ((scheduler.name, nodes, count) for nodes, count in lists.items() if nodes)


# Due times


def preview_schedule(source: Source, task: Reply, changes: Own | None = None) -> Reply:
    """When a task would run next, by its schedule or with changes that a person is typing.

    `task` is the reply to `inspect`. Raises `InvalidSetting` if the changes do not fit.
    """
    base, own = sources.find_task(source, task["path"]).schedules()
    wanted = own if changes is None else checked(changed(own, changes))
    terms, first = base.with_own(wanted), None
    if wanted == own and task["next_due"] is not None:
        first = datetime.fromisoformat(task["next_due"]).timestamp()
        if task["interval"] is not None:  # The task may have chosen its own.
            terms = terms._replace(interval=task["interval"] / 1000)
    times = itertools.takewhile(terms.end.__ge__, _due_times(terms, first, now_of(source)))
    shown = [iso_time(each) for each in itertools.islice(times, SHOWN_TIMES)]
    return {"words": terms.in_words(), "times": shown, "own": _as_typed(own or {})}


def _due_times(terms: Terms, first: float | None, now: float) -> Iterator[float]:
    if first is None and terms.interval is not None:
        first = terms.start if terms.start >= now else now + terms.interval
    if first is not None:
        yield first
    if terms.cron is not None:
        after = max(now, terms.start - 0.001, -math.inf if first is None else first)
        yield from CronTimes(terms.cron, terms.zone).times_after(after)
    elif first is not None and terms.interval:
        yield from itertools.count(max(first, now) + terms.interval, terms.interval)


def _as_typed(own: Own) -> dict[str, str | None]:
    formats: dict[str, Any] = {"start": iso_time, "end": iso_time, "interval": format_duration}
    return {name: formats[name](value) if name in formats else value for name, value in own.items()}


# Crashes


class _Crash(NamedTuple):
    at: float | None
    path: str
    error: object


def crashes(engine: Engine, path: str) -> Reply:
    within = _within(engine, find_live(engine, path))
    if sources.store_problem(engine):
        within = [each for each in within if not (each.pool and each.pool.spec.settings.durable)]
    found = [crash for target in within for crash in _crashes_of(target)]
    # Repeats are folded, or one task that keeps crashing would crowd out the rest.
    repeats: dict[tuple[str, str], list[_Crash]] = {}
    for crash in sorted(found, key=lambda crash: crash.at or 0.0):
        key = crash.path, summary(crash.error)
        repeats[key] = repeats.pop(key, [])  # Now it is the last.
        repeats[key].append(crash)
    rows = [_crash_row(alike[-1], len(alike)) for alike in list(repeats.values())[-MAX_CRASHES:]]
    return {"total": len(repeats), "crashes": rows}


def _within(engine: Engine, target: LiveTarget) -> list[LiveTarget]:
    return [target] if target.task else list(filter(target.contains, sources.above_tasks(engine)))


def _crashes_of(target: LiveTarget) -> Iterator[_Crash]:
    if (scheduler := target.scheduler) is not None:
        seen = set()
        for failure in list(scheduler.stats.failures):
            if target.task is None or failure.task_id == target.task.id:
                path = task_path(scheduler.name, failure.task_id)
                seen.add(path)
                yield _Crash(failure.at, path, failure.error)
        # A failure that is too old for that list, or happened on another node.
        for task in [target.task] if target.task else list(scheduler.table.evicted.values()):
            if task.stats.last_error is not None and path_of(task) not in seen:
                yield _Crash(None, path_of(task), task.stats.last_error)
    if target.pool is not None:
        with contextlib.suppress(StoreError):  # The node may not have noticed the outage yet.
            for job in target.pool.summaries(MAX_FAILED_JOBS):
                if job.status in (ERROR, UNDO_FAILED):
                    yield _Crash(job.at, f"{target.path} job {job.id}", job.error)
    reason = target.eviction if target.ref is None else last_crash_of(target.ref)
    if reason is not None:
        yield _Crash(None, target.path, reason)


def _crash_row(crash: _Crash, times: int) -> Reply:
    error = crash.error
    return {
        "path": crash.path,
        "at": iso_time(crash.at),
        "times": times,
        "error": error_summary(error),
        "traceback": shortened(format_traceback(error)) if isinstance(error, BaseException) else "",
    }


# Where calls are at this moment


def stack(engine: Engine, path: str) -> Reply:
    target = find_live(engine, path)
    now = engine.env.system.clock.monotonic()
    paths = {call: each.path for each in _within(engine, target) for call in _calls(each)}
    oldest = sorted(paths, key=lambda call: call.started or 0.0)[:MAX_CALLS]
    rows = [
        {
            "path": paths[call],
            "call": str(call),
            "abandoned": call.abandoned,
            "seconds": round(now - (call.started or 0.0), 3),
            "stack": _stack_of(call.place),
        }
        for call in oldest
    ]
    if target.ref is not None and (thread := getattr(lifetime_of(target.ref), "thread", None)):
        row = {"path": target.path, "call": "a handler", "abandoned": False, "seconds": None}
        rows.append(row | {"stack": _stack_of(thread)})
    return {"path": target.path, "calls": rows, "total": max(len(paths), len(rows))}


def _calls(target: LiveTarget) -> list[Call]:
    owner = target.scheduler if target.pool is None else target.pool
    if owner is None:
        return []
    calls: list[Any] = [*owner.executor.abandoned.copy(), *owner.executor.running.copy()]
    # By id, since an abandoned call may belong to an earlier life of the task.
    return [call for call in calls if target.task is None or call.task.id == target.task.id]


def _stack_of(place: object) -> str:
    """`place` is an asyncio task, a coroutine, the id of a thread, or words for somewhere else."""
    if hasattr(place, "get_coro"):
        place = place.get_coro()
    if isinstance(place, CoroutineType):
        frames = list(_awaiting(place))
        if frames and place.cr_running:  # It blocks the loop, and only that stack shows where.
            first = frames[0]
            stacks = map(_frames_of, sys._current_frames().values())
            frames = next((each[each.index(first) :] for each in stacks if first in each), frames)
    elif isinstance(place, int):
        frames = _frames_of(sys._current_frames().get(place))
    else:
        return "" if place is None else f"  It runs in {place}, whose stack is out of sight.\n"
    while frames and frames[0].f_globals.get("__name__", "").startswith(_OUR_MODULES):
        del frames[0]
    return "".join(traceback.StackSummary.extract((f, f.f_lineno) for f in frames[-100:]).format())


def _frames_of(top: FrameType | None) -> list[FrameType]:
    return [] if top is None else [frame for frame, _ in traceback.walk_stack(top)][::-1]


def _awaiting(awaited: Any) -> Iterator[FrameType]:
    while (frame := getattr(awaited, "cr_frame", None)) is not None:
        yield frame
        awaited = awaited.cr_await


# Messages and events as they come


def tail(engine: Engine, text: str) -> Iterator[Reply | None]:
    path, left = words.read_count(text)
    path, events = listen(engine, path)
    with events:
        yield None
        yield from _follow(events, path, left)


def _follow(events: Subscription[Event], path: str, left: float) -> Iterator[Reply | None]:
    """A function of its own: on 3.13, a Ctrl-C at the condition would skip a `with`."""
    while left > 0:
        try:
            yield event_row(events.get(0.25), path)
            left -= 1
        except TimeoutError:
            yield None
        except (TaskEnded, TaskEvicted):
            return


def listen(engine: Engine, path: str, replay: bool = False) -> tuple[str, Subscription[Event]]:
    """The path as it is shown, and the subscription, which the caller must close."""
    target = find_live(engine, path)
    if target.scheduler is None:
        raise sources.wrong_target("tail", target)
    task_id = ALL if target.task is None else target.id
    delivery = {"events": True, "buffer": TAIL_BUFFER, "replay": replay}
    return target.path, engine.subscribe(target.scheduler.name, task_id, None, delivery)


def event_row(event: Event, tailed: str) -> Reply:
    if isinstance(event, Lagged):
        return {"event": "lagged", "path": tailed, "missed": event.missed}
    path = task_path(event.scheduler, event.task_id)
    match event:
        case Emitted(seq=seq, message=message):
            return {"event": "emitted", "path": path, "seq": seq} | words.value_fields(
                "message", message
            )
        case TaskFailed(phase=phase, reason=reason, evicted=evicted):
            kind = "evicted" if evicted else "init_failed" if phase == "init" else "crashed"
            return {"event": kind, "path": path, "error": summary(reason)}
    return {"event": "stopped", "path": path}


# Whether a runtime makes progress, or a cluster can


def health(source: Source, _: str) -> Reply:
    return _health_of_node(source) if isinstance(source, Engine) else _health_of_cluster(source)


def problems_in(stored: Stored) -> list[str]:
    """What keeps tasks, messages and jobs from running, whichever node is asked."""
    return [*stored.tasks.problems(), *stored.post.problems(), *job_lists.problems(stored.jobs)]


def _health_of_cluster(stored: Stored) -> Reply:
    problems = problems_in(stored)
    remarks = [
        f"the scheduler {name!r} has {words.counted(count, 'dead letter')}; see `dead_letters`"
        for name, count in stored.post.count("dead").items()
    ]
    return {
        "ok": not problems,
        "healthy": not problems,
        "problems": problems,
        "remarks": remarks,
        "nodes": stored.tasks.nodes(),
        "store": {"url": str(stored.tasks.url), "problem": None},
    }


def _health_of_node(engine: Engine) -> Reply:
    problems = ["it is stopping"]
    if not engine.is_stopping:
        problems = [*stalls(engine), *_task_problems(engine), *_pool_problems(engine)]
    return {
        "ok": not problems,
        "healthy": not problems,
        "problems": problems,
        "node": engine.env.node,
        "schedulers": len(engine.schedulers),
        "tasks": sum(len(each.table.live) for each in list(engine.schedulers.values())),
        "store": engine.store_state(),
    }


def stalls(engine: Engine) -> Iterator[str]:
    system = engine.env.system
    probes: dict[str, Callable[[Callable[[], object]], object]] = {
        "no worker takes work": system.workers.submit,
        "the event loop is blocked": engine.env.loop.ping,
    }
    if not system.timers.driven:
        probes["the timers do not fire"] = functools.partial(system.timers.after, 0, operator.call)
    answers = {problem: threading.Event() for problem in probes}
    for problem, probe in probes.items():
        probe(answers[problem].set)
    deadline = time.monotonic() + PROBE_TIMEOUT
    for problem, answer in answers.items():
        if not answer.wait(deadline - time.monotonic()):
            yield problem


def _task_problems(engine: Engine) -> Iterator[str]:
    store_problem = sources.store_problem(engine)
    for scheduler in list(engine.schedulers.values()):
        abandoned = map(scheduler.table.live.get, list(scheduler.executor.abandoned_by_subject))
        stuck = [task for task in abandoned if task and status_of(task) == "stuck"]
        unreadable = []
        try:
            unreadable = [] if store_problem else scheduler.backend.unreadable()
        except StoreError as error:
            store_problem = str(error)
        for tasks, status, remedy in (
            (stuck, "stuck", "`stack` shows where"),
            (unreadable, "unreadable", "`inspect` shows why"),
        ):
            if paths := sorted(map(path_of, tasks)):
                others = f", and so are {len(paths) - 1:,} more" if len(paths) > 1 else ""
                yield f"{paths[0]} is {status}{others}; {remedy}"
    if store_problem:
        yield store_problem


def _pool_problems(engine: Engine) -> Iterator[str]:
    for name, pool in engine.pools.copy().items():
        if (count := len(pool.executor.abandoned)) >= MAX_ABANDONED:
            problem = f"has {count} abandoned calls, and starts no more jobs of their functions"
            yield f"pool {name} {problem}; `stack` shows where"
