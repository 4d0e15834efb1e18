"""The commands that steer a runtime. Each says in a sentence what it did."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

import supervisors
from supervisors.lowlevel import Lifetime, child_of, lifetime_of, safe_repr
from tasc.admin.paths import Target, path_of, resolve
from tasc.admin.queries import Reply
from tasc.admin.words import counted, read_id, read_json, spell, split_word, unquoted
from tasc.errors import TascError, UnknownJob, UnknownTask
from tasc.subscriptions.subscription import Subscription
from tasc.tasks.backend import Command
from tasc.tasks.task import LONG_AGO, Task

if TYPE_CHECKING:
    from tasc.engine.engine import Engine

REPLY_TIMEOUT = 3.0
_DONE = {"pause": "paused", "resume": "resumed", "trigger": "triggered", "stop": "stopped"}


def steer(command: Command) -> Callable[[Engine, str], Reply]:
    return functools.partial(_steer, command)


def _steer(command: Command, engine: Engine, path: str) -> Reply:
    target = resolve(engine, path)
    scheduler = target.scheduler
    if scheduler is None:
        if command != "stop" or not target.path.startswith("subscribers/"):
            raise TascError(f"{command} is for a task or a scheduler, and {target.path} is neither")
        target.parent.terminate_child(target.id)
    elif target.task is not None:
        scheduler.command(target.id, command)
    else:
        count = 0
        for task in scheduler.listed():
            with contextlib.suppress(UnknownTask):  # It is evicted, or has just ended.
                scheduler.command(task.id, command)
                count += 1
        return _did(f"{_DONE[command]} {counted(count, 'task')} of", target)
    return _did(_DONE[command], target)


def kill(engine: Engine, path: str) -> Reply:
    target = _below_the_root(engine, path)
    if (task := target.task) is not None:
        crashes, actor = task.crashes, task.actor
        if actor is None or task.ending is not None:
            raise TascError(f"{target.path} is {task.status}, and has no actor here to kill")
        supervisors.kill(actor.actor_ref)
        _wait_briefly_for(lambda: task.ending is not None or _is_judged(task, crashes))
        return _did("killed", target, "; it is evicted" * (task.status == "evicted"))
    lifetime = lifetime_of(target.ref)
    if lifetime.reason is not None:
        raise TascError(f"{target.path} is down already")
    supervisors.kill(target.ref)
    return _did("killed", target, _await_successor(target, lifetime))


def restart(engine: Engine, path: str) -> Reply:
    target, remark = _below_the_root(engine, path), ""
    if target.task is not None:
        if target.task.status == "evicted":
            _revive(engine, target.task)
            return _did("revived", target, "; it is detached now")
        _renew(target.task)
    elif not target.ref.is_alive():
        target.parent.restart_child(target.id)
    elif child_of(target.ref).restart != "permanent":
        raise TascError(f"{target.path} is not a permanent child, so it would stay down")
    else:
        (lifetime := lifetime_of(target.ref)).signal("shutdown")
        remark = _await_successor(target, lifetime)
        for task in target.scheduler.listed() if target.scheduler else ():
            if task.status == "evicted":
                _revive(engine, task)
    return _did("restarted", target, remark)


def schedule(engine: Engine, text: str) -> Reply:
    name, rest = split_word(text)
    id_text, args_text = split_word(rest)
    if not id_text:
        raise TascError("it needs an id; write schedule SCHEDULER ID [JSON-ARGS]")
    name, task_id = unquoted(name), read_id(id_text)
    args = read_json(args_text) if args_text else ()
    target = Target(f"{name}/{spell(task_id)}")
    with engine.runtime.schedule(name, task_id, args, detached=True) as subscription:
        try:
            subscription.ready(REPLY_TIMEOUT)
        except TimeoutError:
            return _did("scheduled", target, "; its init has not returned yet")
    return _did("scheduled", target)


def cancel(engine: Engine, text: str) -> Reply:
    job_id = read_id(text.rpartition("/")[2])
    for pool in list(engine.pools.values()) if type(job_id) is int else ():
        with contextlib.suppress(UnknownJob):
            job = pool.job(job_id)  # type: ignore[arg-type]
            if not job.abort():
                raise TascError(f"{job} has already ended: {job.status}")
            return {"job": job.id, "done": f"cancelled {job}"}
    raise TascError(f"there is no unfinished job {safe_repr(text)}; `jobs` lists their ids")


def _did(verb: str, target: Target, remark: str = "") -> Reply:
    return {"path": target.path, "done": f"{verb} {target.path}{remark}"}


def _below_the_root(engine: Engine, path: str) -> Target:
    target = resolve(engine, path)
    if target.parent is None:
        raise TascError("nothing supervises the root; send the process SIGTERM to stop it")
    return target


def _await_successor(target: Target, ended: Lifetime) -> str:
    """Give the supervisor a moment, so that the next command finds it healed. Remarks if not."""

    def is_settled() -> bool:
        lifetime = lifetime_of(target.ref)
        has_started = lifetime is not ended and getattr(lifetime, "thread", None) is None
        return has_started or not target.ref.is_alive()

    _wait_briefly_for(is_settled)
    if not target.ref.is_alive():
        return "; it stays down"
    return "; it has not come back yet" if lifetime_of(target.ref) is ended else ""


def _is_judged(task: Task, earlier_crashes: int) -> bool:
    # The supervisor counts a crash before it evicts, so its turn must have ended too.
    supervisor = task.scheduler.supervisor
    return task.crashes > earlier_crashes and (supervisor is None or supervisor.cell.thread is None)


def _wait_briefly_for(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + REPLY_TIMEOUT
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)


def _renew(task: Task) -> None:
    with task.lock:
        if task.owner_token is None:
            remedy = "only the node that runs it can restart it"
            raise TascError(f"{path_of(task)} is {task.status} here; {remedy}")
        task.not_before = LONG_AGO
        task.scheduler.granted(task)


def _revive(engine: Engine, evicted: Task) -> None:
    scheduler = evicted.scheduler
    engine.check_running()

    def schedule_with_its_state(task: Task) -> Subscription[object]:
        if task.due is None:
            task.state, task.interval = evicted.state, evicted.interval
        return engine.runtime.schedule(scheduler.name, task.id, evicted.args, detached=True)

    subscription = scheduler.with_task(evicted.id, schedule_with_its_state)
    with contextlib.suppress(TimeoutError):
        subscription.ready(REPLY_TIMEOUT)
