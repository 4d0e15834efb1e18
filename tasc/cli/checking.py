"""What `tasc check` says of a config file, and `tasc next` of a cron line."""

import itertools
import math
import re
import time
from collections.abc import Iterator
from datetime import datetime

from supervisors.lowlevel import one_line
from tasc.cli import logs
from tasc.cli.targets import open_runtime
from tasc.config.declared import Config, DeclaredScheduler
from tasc.engine.engine import NO_STORE_IN_WORDS
from tasc.runtime import launcher_of
from tasc.schedules.cron import Cron, read_line
from tasc.schedules.own import read_own
from tasc.schedules.zones import read_zone
from tasc.settings import options
from tasc.settings.durations import format_duration
from tasc.subscriptions.subscription import ALL

NO_TASK = 'it has no task, so nothing will run; add tasks = [{ id = "a" }]'
NOT_LISTED = "is no task of this file; check its spelling, or schedule it from code"


_VARIABLE = re.compile(r"\$\{\w+[^}]{0,100}\}")


def check(target: str) -> None:
    logs.send_to_stderr()
    print("\n".join(describe(target, launcher_of(open_runtime(target)).check(), time.time())))


def print_next_times(cron: str, timezone: str, after: str | None, count: int) -> None:
    zone = options.read_one("--timezone", timezone, read_zone)
    line = options.read_one("cron", cron, read_line)
    start = datetime.now(zone) if after is None else options.read_one("--after", after, _read_time)
    start = start if start.tzinfo else start.replace(tzinfo=zone)
    for due in itertools.islice(Cron(line, zone).times_after(start.timestamp()), count):
        print(datetime.fromtimestamp(due, zone).isoformat())


def _read_time(text: str) -> datetime:
    moment = options.iso_time(text)
    if not 1970 <= moment.year < 9000:
        raise ValueError("use a year from 1970 to 8999")
    return moment


def describe(path: str, config: Config, now: float) -> Iterator[str]:
    lines = [
        f"{path} is valid."
        + ("" if config.schedulers or config.pools else " It declares no scheduler.")
    ]
    lines += [f"store: {config.runtime.store or NO_STORE_IN_WORDS}"]
    for scheduler in config.schedulers.values():
        lines += ["", *_describe_scheduler(scheduler, now)]
    for subscriber in config.subscribers.values():
        child, sources = subscriber.child, config.sources_of(subscriber)
        paths = [name if id is ALL else f"{name}/{id}" for name, id in sources]
        lines += ["", f"subscriber {child.id} ({child.actor_class.__name__})"]
        lines += [f"  hears    {', '.join(paths)}"]
        lines += [
            f"  warning  {source} {NOT_LISTED}"
            for source, (name, id) in zip(paths, sources, strict=True)
            if id is not ALL and id not in config.schedulers[name].tasks
        ]
        lines += _variables_in([child.args, child.kwargs])
    for pool in (each.spec for each in config.pools.values()):
        workers = "processes" if pool.settings.isolation == "process" else "workers"
        lines += ["", f"pool {pool.name}", f"  size     {pool.settings.size} {workers}"]
        if (handlers := pool.settings.handlers) is not None:
            lines += [f"  durable  runs {', '.join(handlers.all_names()) or 'nothing'}"]
        if pool.settings.rate is not None:
            lines += [f"  rate     {pool.settings.rate}"]
    return (one_line(line, 1000) for line in lines)


def _describe_scheduler(scheduler: DeclaredScheduler, now: float) -> Iterator[str]:
    spec, settings = scheduler.spec, scheduler.spec.settings
    yield f"scheduler {spec.name} ({spec.behaviour.__name__})"
    jitter = f", up to {format_duration(settings.jitter)} later" if settings.jitter else ""
    yield f"  runs     {settings.terms.in_words()}{jitter}"
    times = ["at the start"] if settings.immediate or settings.interval == 0 else []
    if settings.cron is not None:
        dues = itertools.islice(Cron(settings.cron, settings.timezone).times_after(now), 3)
        times += [datetime.fromtimestamp(due, settings.timezone).isoformat() for due in dues]
    elif settings.interval:
        times += [f"after {format_duration(settings.interval * count)}" for count in (1, 2, 3)]
    yield f"  next     {', '.join(times[:3])}"
    timeout = "never" if settings.timeout == math.inf else format_duration(settings.timeout)
    yield f"  timeout  {timeout}"
    ids = [str(id) for id in itertools.islice(scheduler.tasks, 10)]
    if (more := len(scheduler.tasks) - len(ids)) > 0:
        ids.append(f"and {more:,} more")
    if ids or scheduler.is_decorated:
        yield f"  tasks    {', '.join(ids) or 'those that the program schedules'}"
    else:
        yield f"  warning  {NO_TASK}"
    for id, own in itertools.islice(scheduler.schedules.items(), 10):
        yield f"           {id} runs {settings.terms.with_own(read_own(own)).in_words()}"
    yield from _variables_in(list(scheduler.tasks.values()))


def _variables_in(args: object) -> Iterator[str]:
    for variable in itertools.islice(dict.fromkeys(_VARIABLE.findall(repr(args))), 10):
        yield f"  warning  args pass {variable} on as written; read os.environ in your code"
