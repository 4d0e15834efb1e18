"""Whether a runtime is making progress."""

import functools
import operator
import threading
import time
from collections.abc import Callable, Iterator

from tasc.admin.sources import path_of
from tasc.admin.words import Reply
from tasc.engine.engine import Engine
from tasc.tasks.views import status_of

REPLY_TIMEOUT = 2.0


def health(engine: Engine, _: str) -> Reply:
    problems = ["it is stopping"]
    if not engine.is_stopping:
        problems = [*stalls(engine), *_of_tasks(engine), *of_store(engine)]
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
    deadline = time.monotonic() + REPLY_TIMEOUT
    for problem, answer in answers.items():
        if not answer.wait(deadline - time.monotonic()):
            yield problem


def _of_tasks(engine: Engine) -> Iterator[str]:
    for scheduler in list(engine.schedulers.values()):
        tasks = filter(
            None, map(scheduler.table.live.get, list(scheduler.executor.abandoned_by_subject))
        )
        stuck = sorted(path_of(task) for task in tasks if status_of(scheduler.env, task) == "stuck")
        if stuck:
            others = f", and so are {len(stuck) - 1:,} more" if stuck[1:] else ""
            yield f"{stuck[0]} is stuck{others}; `stack` shows where"
        if unreadable := sorted(map(path_of, scheduler.backend.unreadable())):
            others = f", and so are {len(unreadable) - 1:,} more" if unreadable[1:] else ""
            yield f"{unreadable[0]} is unreadable{others}; `inspect` shows why"


def of_store(engine: Engine) -> Iterator[str]:
    if (store := engine.store_state()) is not None and store["problem"]:
        yield f"the store {store['url']} fails: {store['problem']}"
