"""The commands that steer a runtime. Each says in a sentence what it did."""

import contextlib
import time
from collections.abc import Callable, Generator, Iterator
from concurrent import futures
from typing import Any, Literal

import supervisors
from supervisors.lowlevel import Lifetime, child_of, lifetime_of, summary
from tasc.admin import words
from tasc.admin.sources import (
    REPLY_TIMEOUT,
    LiveTarget,
    Mailbox,
    Source,
    StoredTarget,
    Target,
    find,
    find_live,
    find_mailbox,
    find_stored,
    find_task,
    now_of,
    start_task,
    store_of,
    wrong_target,
)
from tasc.admin.words import Reply
from tasc.cluster.post import Question
from tasc.engine.applying import begin_reload
from tasc.engine.engine import Engine, Stored, new_receiver
from tasc.errors import InvalidSetting, StoreError, TascError, UnknownTask
from tasc.subscriptions import ALL
from tasc.tasks.backend import TaskCommand
from tasc.tasks.mail import Sending
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.task import Task
from tasc.tasks.views import loaded_tasks

MAX_LETTERS_AT_ONCE = 10_000
_DONE = {"pause": "paused", "resume": "resumed", "trigger": "triggered", "stop": "stopped"}
_REMEDIES: dict[str | None, str] = {"expired": "`reschedule` it with a later end"}
DECLARED_SCHEDULE = (
    "the config file gives it this schedule again at each start; change it there, and reload"
)
STARTS_AGAIN = "it is declared, so it comes back when a node starts; take it out there to end it"
_TAKEN_BY = {"task": tuple(_DONE), "pool": ("pause", "resume"), "subscriber": ("stop",)}


def steer(command: TaskCommand, source: Source, path: str) -> Reply | Iterator[Reply | None]:
    target = find(source, path)
    if target.kind == "scheduler":
        return _begin(_counting(_DONE[command], target.path, _steer_all(command, source, target)))
    if command not in _TAKEN_BY.get(target.kind, ()):
        raise wrong_target(command, target)
    comes_back = command == "stop" and target.kind == "task" and _is_declared(target)
    target.steer(command)
    return _did(_DONE[command], target.path, f"; {STARTS_AGAIN}" if comes_back else "")


def _is_declared(target: Target) -> bool:
    with contextlib.suppress(UnknownTask):  # So far it may be only the messages to it.
        return target.steering().is_declared
    return False


def _steer_all(command: TaskCommand, source: Source, target: Target) -> Iterator[int]:
    """Says after each step how many more tasks took the command."""
    if isinstance(target, StoredTarget):
        tasks = target.stored.tasks
        yield from tasks.command_all(tasks.keys(target.name), command)
        return
    scheduler = target.scheduler
    assert scheduler is not None
    scheduler.backend.check_store()
    loaded = loaded_tasks(scheduler)
    for task in loaded:
        with contextlib.suppress(UnknownTask):  # It is evicted, or has just ended.
            scheduler.command(task.id, command)
            yield 1
    if loaded:
        scheduler.backend.confirm(loaded[-1], REPLY_TIMEOUT)
    yield from _steer_stored(command, source, scheduler, None, loaded)


def _steer_stored(
    command: TaskCommand, source: Source, scheduler: Scheduler, status: str | None, but: list[Task]
) -> Iterator[int]:
    if not scheduler.is_local and (stored := store_of(source)) is not None:
        spared = {stored.tasks.key_of(scheduler.name, task.id) for task in but}
        keys = stored.tasks.keys(scheduler.name, status)
        yield from stored.tasks.command_all((key for key in keys if key not in spared), command)


def _begin(work: Iterator[Reply | None]) -> Reply | Iterator[Reply | None]:
    """Its reply, or the rest of it if that takes longer than the first sign of life."""
    return next(work) or work


def _counting(verb: str, path: str, steps: Iterator[int]) -> Iterator[Reply | None]:
    count = yield from _with_signs_of_life(steps)
    yield _did(f"{verb} {words.counted(count, 'task')} of", path)


def _with_signs_of_life(steps: Iterator[int]) -> Generator[None, None, int]:
    """A million tasks take longer than a client waits in silence. Returns the sum."""
    count, said_at = 0, time.monotonic()
    for more in steps:
        count += more
        if time.monotonic() > said_at + 1:
            said_at = time.monotonic()
            yield None
    return count


def rerun(source: Source, text: str) -> Reply:
    path, due = words.read_rerun(text)
    target = find_task(source, path)
    if due > now_of(source):
        remedy = "it lies ahead, and a rerun starts at once; give a past time, or use `reschedule`"
        raise InvalidSetting("TIME", words.iso_time(due), remedy)
    target.steer("trigger", due)
    return _did("triggered", target.path, f" for {words.iso_time(due)}")


def reschedule(source: Source, text: str) -> Reply:
    path, changes = words.read_rescheduling(text)
    target = find_task(source, path)
    if target.steering().has_declared_schedule:
        raise TascError(f"{target.path} was not rescheduled, since {DECLARED_SCHEDULE}")
    target.reschedule(changes)
    return _did("rescheduled", target.path)


def schedule(source: Source, text: str) -> Reply:
    name, task_id, args = words.read_scheduling(text)
    is_ready = start_task(source, name, task_id, args, REPLY_TIMEOUT)
    remark = "" if is_ready else "; its init has not returned yet"
    return _did("scheduled", words.task_path(name, task_id), remark)


def tell(source: Source, text: str) -> Reply:
    mailbox, sending = _addressed("tell", source, text)
    if isinstance(home := mailbox.home, Stored):
        home.send_at_once(home.post.new_mail(mailbox.scheduler, sending))
    else:
        home.check(sending.task_id)
        home.send(sending)
    return _did("told", mailbox.path)


def ask(source: Source, text: str) -> Reply:
    mailbox, sending = _addressed("ask", source, text)
    try:
        reply = _await_reply(mailbox, sending)
    except TascError:
        raise
    except Exception as error:  # A timeout, or in memory the handler's own.
        raise TascError(summary(error)) from None
    return {"path": mailbox.path} | words.value_fields("reply", reply)


def _addressed(command: str, source: Source, text: str) -> tuple[Mailbox, Sending]:
    path, message = words.read_telling(command, text)
    mailbox = find_mailbox(source, path)
    if mailbox.task_id is ALL:
        raise TascError(f"{command} is for one task; write {mailbox.path}/ID")
    if isinstance(mailbox.home, Stored):
        mailbox.home.post.check_is_taken(mailbox.scheduler)
        if isinstance(source, Engine) and (scheduler := source.schedulers.get(mailbox.scheduler)):
            scheduler.backend.await_commands(mailbox.task_id)
    return mailbox, Sending(mailbox.task_id, message)


def _await_reply(mailbox: Mailbox, sending: Sending) -> Any:
    if isinstance(home := mailbox.home, Stored):
        send = home.send_at_once
        return Question(home.post, mailbox.scheduler, sending, REPLY_TIMEOUT, send).ask()
    with home.asked(sending.task_id, sending.message, REPLY_TIMEOUT) as answer:
        _wait_briefly_for(answer.is_ready)
    return answer.take()


def settle_letters(command: Literal["redeliver", "discard"], source: Source, text: str) -> Reply:
    path, number = words.read_letter(command, text)
    mailbox, most = find_mailbox(source, path), MAX_LETTERS_AT_ONCE
    if isinstance(home := mailbox.home, Stored):
        count = home.post.settle_among(command, mailbox.scheduler, mailbox.task_id, number, most)
    else:
        letters = [each for each in mailbox.dead_letters(most) if number in (None, each.id)]
        for letter in letters:
            getattr(home, command)(letter)
        count = len(letters)
    if number is not None and not count:
        raise TascError(f"{mailbox.path} has no dead letter {number}; `dead_letters` lists them")
    remark = "; repeat it for any more" if count == most else ""
    return _did(f"{command}ed {words.counted(count, 'dead letter')} of", mailbox.path, remark)


def kill(engine: Engine, path: str) -> Reply:
    target = _below_the_root(engine, path)
    if (task := target.task) is not None:
        # A task that was scheduled a moment ago is still getting its actor.
        _wait_briefly_for(lambda: task.actor is not None or target.task_status != "idle")
        crashes, actor = task.stats.crashes, task.actor
        if actor is None or task.end_reason is not None:
            raise TascError(f"{target.path} is {target.task_status}, and has no actor here to kill")
        actor.cell.kill()
        # The supervisor counts a crash before it evicts, so its turn must have ended too.
        _wait_briefly_for(
            lambda: (
                task.end_reason is not None
                or (task.stats.crashes > crashes and _is_idle(lifetime_of(target.parent)))
            )
        )
        return _did("killed", target.path, "; it is evicted" if task.is_evicted else "")
    lifetime = lifetime_of(target.ref)
    if lifetime.reason is not None:
        raise TascError(f"{target.path} is down already")
    supervisors.kill(target.ref)
    return _did("killed", target.path, _await_successor(target, lifetime))


def restart(source: Source, path: str) -> Reply | Iterator[Reply | None]:
    if isinstance(source, Engine):
        return _restart_live(source, path)
    target, tasks = find_stored(source, path), source.tasks
    if target.kind == "scheduler":
        evicted = tasks.keys(target.name, "evicted")
        return _begin(_counting("revived", target.path, tasks.command_all(evicted, "resume")))
    status = tasks.task(target.key).status if target.kind == "task" else None
    if status != "evicted":
        remedy = "only an evicted task can be restarted without the live node that runs it"
        raise TascError(f"{target.path} is {status or 'no task'}; {_REMEDIES.get(status, remedy)}")
    target.steer("resume")
    return _did("revived", target.path)


def _restart_live(engine: Engine, path: str) -> Reply | Iterator[Reply | None]:
    target, remark = _below_the_root(engine, path), ""
    scheduler = target.scheduler
    if scheduler is not None and (task := target.task) is not None:
        if task.is_evicted:
            with target.committing():
                _revive(engine, scheduler, task)
            return _did("revived", target.path, "; it is detached now")
        with task.lock:
            if task.owner_token is None:
                status = target.task_status
                remedy = _REMEDIES.get(status, "only the node that runs it can restart it")
                raise TascError(f"{target.path} is {status} here; {remedy}")
            task.restart()
    elif not target.ref.is_alive():
        target.parent.restart_child(target.id)
    elif child_of(target.ref).restart != "permanent":
        raise TascError(f"{target.path} is not a permanent child, so it would stay down")
    else:
        lifetime = lifetime_of(target.ref)
        lifetime.signal("shutdown")
        remark = _await_successor(target, lifetime)
        if scheduler is not None:
            return _begin(_after_restart(engine, scheduler, target.path, remark))
    return _did("restarted", target.path, remark)


def _after_restart(
    engine: Engine, scheduler: Scheduler, path: str, remark: str
) -> Iterator[Reply | None]:
    try:
        yield from _with_signs_of_life(_revive_all(engine, scheduler))
    except StoreError as error:
        remark += f"; its evicted tasks stay so, since {error}"
    yield _did("restarted", path, remark)


def _revive_all(engine: Engine, scheduler: Scheduler) -> Iterator[int]:
    """This node joins those that it lists as evicted. The others need no node to go on."""
    listed = {task.id: task for task in loaded_tasks(scheduler) if task.is_evicted}
    listed |= {task.id: task for task in scheduler.backend.elsewhere_among(listed)}
    evicted = [task for task in listed.values() if task.is_evicted]
    for task in evicted:
        _revive(engine, scheduler, task)
        yield 1
    yield from _steer_stored("resume", engine, scheduler, "evicted", evicted)


def offered_for(target: LiveTarget) -> list[str]:
    """Which of `restart` and `kill` a node above the tasks would take."""
    if target.parent is None or target.eviction is not None:
        return []
    may_restart = not target.ref.is_alive() or child_of(target.ref).restart == "permanent"
    may_kill = lifetime_of(target.ref).reason is None
    return ["restart"] * may_restart + ["kill"] * may_kill


def reload(engine: Engine, _: str) -> Iterator[Reply | None]:
    outcome = begin_reload(engine)
    while futures.wait([outcome], 1).not_done:  # It may be waiting for runs to end.
        yield None
    changes = outcome.result()
    yield {"changes": changes, "done": "; ".join(changes) or "the file has no changes"}


def _did(verb: str, path: str, remark: str = "") -> Reply:
    return {"path": path, "done": f"{verb} {path}{remark}"}


def _below_the_root(engine: Engine, path: str) -> LiveTarget:
    target = find_live(engine, path)
    if target.parent is None:
        raise TascError("nothing supervises the root; send the process SIGTERM to stop it")
    if target.eviction is not None:
        raise TascError(
            f"{target.path} is evicted; start it again from code, or restart the process"
        )
    return target


def _await_successor(target: LiveTarget, ended: Lifetime) -> str:
    """Give the supervisor a moment, so that the next command finds it healed. Remarks if not."""

    def is_settled() -> bool:
        lifetime = lifetime_of(target.ref)
        return (lifetime is not ended and _is_idle(lifetime)) or not target.ref.is_alive()

    _wait_briefly_for(is_settled)
    if not target.ref.is_alive():
        return "; it stays down"
    return "; it has not come back yet" if lifetime_of(target.ref) is ended else ""


def _is_idle(actor: Lifetime) -> bool:
    return getattr(actor, "thread", None) is None


def _wait_briefly_for(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + REPLY_TIMEOUT
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)


def _revive(engine: Engine, scheduler: Scheduler, evicted: Task) -> None:
    engine.check_running()
    receiver = new_receiver(scheduler, evicted.id, None, None, True)
    scheduler.joins.revive(evicted, receiver)
    with contextlib.suppress(TimeoutError):
        receiver.ready(REPLY_TIMEOUT)
