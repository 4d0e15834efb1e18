"""The commands that answer and exit. Those that ask a node or a store say if all went well."""

import functools
import itertools
import math
import re
import time
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

import typer

from supervisors.lowlevel import one_line
from tasc import options
from tasc.admin.commands import AdminRequest, Replies, answer, replies_of
from tasc.admin.job_lists import Which, read_status, stored_page
from tasc.cli.serving import log_to_stderr, open_runtime, open_working_store
from tasc.config.declarations import Config, DeclaredScheduler
from tasc.console.control import Transport, over_socket
from tasc.console.render import Screen
from tasc.engine.engine import NO_STORE_IN_WORDS, Stored
from tasc.jobs.lifecycle import JobStatus
from tasc.jobs.request import JobFilter
from tasc.options import format_duration
from tasc.runtime import launcher_of
from tasc.schedules import CronTimes, read_line, read_own, read_zone
from tasc.subscriptions import ALL

HEALTH_TIMEOUT = 5.0
NO_TASK = 'it has no task, so nothing will run; add tasks = [{ id = "a" }]'
NOT_LISTED = "is no task of this file; check its spelling, or schedule it from code"
_VARIABLE = re.compile(r"\$\{\w+[^}]{0,100}\}")


def transport(control: Path | None, store: str | None = None, namespace: str = "tasc") -> Transport:
    if store is None:
        return over_socket(control)
    if control is not None:
        raise typer.BadParameter("give --control or --store, and not both")
    return functools.partial(answer, open_working_store(store, namespace))


def converse(ask: Transport, as_json: bool) -> bool:
    from tasc.console import repl

    list(ask(AdminRequest("help")))  # So that a wrong path is refused before the first prompt.
    return repl.converse(Screen(ask, as_json))


def show(ask: Transport, command: str, argument: str, as_json: bool, watch: bool = False) -> bool:
    screen = Screen(ask, as_json)
    return (screen.watch if watch else screen.perform)(AdminRequest(command, argument))


def show_health(control: Path | None, store: str | None, namespace: str, as_json: bool) -> bool:
    def ask(request: AdminRequest) -> Replies:  # With --json, finding nobody to ask is JSON too.
        if store is None:
            return over_socket(control, HEALTH_TIMEOUT)(request)
        return transport(control, store, namespace)(request)

    return show(ask, "health", "", as_json)


def list_jobs(
    stored: Stored,
    pool: str | None,
    status: str | None,
    limit: int,
    before: str | None,
    wanted: JobFilter,
    json: bool,
) -> bool:
    chosen = None if status is None else read_status("--status", status, list(JobStatus))
    pool = pool and options.read_one("--pool", pool, options.plain_name)
    read = functools.partial(stored_page, stored.jobs, Which(pool, chosen, wanted), limit, before)
    return show(lambda _: replies_of("jobs", read), "jobs", "", json)


def on_job(stored: Stored, action: str, id: str, as_json: bool) -> bool:
    command = "job" if action == "show" else action
    return show(functools.partial(answer, stored), command, id, as_json)


# `tasc next`


def print_next_times(cron: str, timezone: str, after: str | None, count: int) -> None:
    zone = options.read_one("--timezone", timezone, read_zone)
    line = options.read_one("cron", cron, read_line)
    start = datetime.now(zone) if after is None else options.read_one("--after", after, _read_time)
    start = start if start.tzinfo else start.replace(tzinfo=zone)
    for due in itertools.islice(CronTimes(line, zone).times_after(start.timestamp()), count):
        print(datetime.fromtimestamp(due, zone).isoformat())


def _read_time(text: str) -> datetime:
    moment = options.iso_time(text)
    if not 1970 <= moment.year < 9000:
        raise ValueError("use a year from 1970 to 8999")
    return moment


# `tasc check`


def check(target: str) -> None:
    log_to_stderr()
    config = launcher_of(open_runtime(target)).check()
    for line in _describe(target, config, time.time()):
        print(one_line(line, 1000))


def _describe(path: str, config: Config, now: float) -> Iterator[str]:
    remark = "" if config.schedulers or config.pools else " It declares no scheduler."
    yield f"{path} is valid.{remark}"
    yield f"store: {config.runtime.store or NO_STORE_IN_WORDS}"
    for scheduler in config.schedulers.values():
        yield from ("", *_describe_scheduler(scheduler, now))
    for subscriber in config.subscribers.values():
        child, sources = subscriber.child, config.sources_of(subscriber)
        paths = [name if id is ALL else f"{name}/{id}" for name, id in sources]
        yield from ("", f"subscriber {child.id} ({child.actor_class.__name__})")
        yield f"  hears    {', '.join(paths)}"
        for name, id in sources:
            if id is not ALL and id not in config.schedulers[name].tasks:
                yield f"  warning  {name}/{id} {NOT_LISTED}"
        yield from _variables_in([child.args, child.kwargs])
    for pool in (each.spec for each in config.pools.values()):
        workers = "processes" if pool.settings.isolation == "process" else "workers"
        yield from ("", f"pool {pool.name}", f"  size     {pool.settings.size} {workers}")
        if (handlers := pool.settings.handlers) is not None:
            yield f"  durable  runs {', '.join(handlers.all_names()) or 'nothing'}"
        if pool.settings.rate is not None:
            yield f"  rate     {pool.settings.rate}"


def _describe_scheduler(scheduler: DeclaredScheduler, now: float) -> Iterator[str]:
    spec, settings = scheduler.spec, scheduler.spec.settings
    yield f"scheduler {spec.name} ({spec.behaviour.__name__})"
    jitter = f", up to {format_duration(settings.jitter)} later" if settings.jitter else ""
    when = settings.terms.in_words() if settings.has_timer else "when a message comes"
    yield f"  runs     {when}{jitter}"
    times = ["at the start"] if settings.immediate or settings.interval == 0 else []
    if settings.cron is not None:
        dues = itertools.islice(CronTimes(settings.cron, settings.timezone).times_after(now), 3)
        times += [datetime.fromtimestamp(due, settings.timezone).isoformat() for due in dues]
    elif settings.interval:
        times += [f"after {format_duration(settings.interval * count)}" for count in (1, 2, 3)]
    if times:
        yield f"  next     {', '.join(times[:3])}"
    timeout = "never" if settings.timeout == math.inf else format_duration(settings.timeout)
    yield f"  timeout  {timeout}"
    ids = [str(id) for id in itertools.islice(scheduler.tasks, 10)]
    if (more := len(scheduler.tasks) - len(ids)) > 0:
        ids.append(f"and {more:,} more")
    if ids:
        yield f"  tasks    {', '.join(ids)}"
    elif not settings.has_timer:
        yield "  tasks    those that are sent a message"
    elif scheduler.is_decorated:
        yield "  tasks    those that the program schedules"
    else:
        yield f"  warning  {NO_TASK}"
    for id, own in itertools.islice(scheduler.schedules.items(), 10):
        yield f"           {id} runs {settings.terms.with_own(read_own(own)).in_words()}"
    yield from _variables_in(list(scheduler.tasks.values()))


def _variables_in(args: object) -> Iterator[str]:
    for variable in itertools.islice(dict.fromkeys(_VARIABLE.findall(repr(args))), 10):
        yield f"  warning  args pass {variable} on as written; read os.environ in your code"
