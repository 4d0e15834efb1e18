"""Running one child: the record that outlasts its incarnations, and the waits for their hooks."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal, cast

import pykka

from supervisors.actors.actor import Actor, adopt_threaded, cell_of
from supervisors.actors.cell import ActorCell
from supervisors.actors.lifetime import Reason, tell_watcher
from supervisors.actors.mailbox import (
    Action,
    ChildEnvelope,
    Future,
    Inbox,
    Limit,
    Mailbox,
    blocked_on,
    is_settled,
    loop_deadlock,
    refuse,
)
from supervisors.actors.pykka_compat import Envelope
from supervisors.actors.system import OwnThread, Runner, construct
from supervisors.actors.timers import Timer
from supervisors.errors import Deadlock, StartFailed
from supervisors.interrupts import fork_safe_lock, guarded, run_shielded
from supervisors.log import summary
from supervisors.supervision.child import Child, Sibling

Status = Literal["running", "restarting", "stopped"]
Resolve = Callable[["ChildRecord", Sibling], object]

POLL_SECONDS = 0.05
"""How often a supervisor that waits for a child's hook looks for a deadlock."""

# Held while messages move out of a dead mailbox, since two movers at once would reorder them.
# Also held while a record changes supervisor: a killed one's thread may still be acting on it.
# So a method that is passed a dead `supervisor` can only stop the child, and only until the
# successor takes the record.
_moving = fork_safe_lock()


def record_of(cell: ActorCell) -> ChildRecord | None:
    """`None` if the actor has no supervisor."""
    return cast("ChildRecord | None", cell.parent)


class ChildRecord(Inbox):
    """The supervisor's record of one child, and the inbox of the ref that follows it.

    While the child is down, its messages wait in the dead incarnation's mailbox. As a `Lifetime`,
    the record ends when the child has stopped and is not about to be restarted. Unlike other
    lifetimes it can begin again. Its watchers must bear being told of one end more than once, even
    at the same time, and may unwatch only when their work is done or under the lock that guards it.
    """

    __slots__ = (
        "actor",
        "child",
        "children",
        "excused",
        "last_crash",
        "limit",
        "mailbox",
        "pending",
        "restarts",
        "started_at",
        "status",
        "streak",
        "supervisor",
    )

    def __init__(self, child: Child, supervisor: ActorCell) -> None:
        self.reason = None
        self._watchers = None
        self.child = child
        self.supervisor = supervisor
        self.status: Status = "restarting"
        self.mailbox: Mailbox | None = None
        self.limit: Limit | None = None
        """That of the last incarnation, which holds while the child is down too."""
        self.actor: pykka.Actor | None = None
        self.pending: Timer | BaseException | None = None
        """What a restart is waiting for: its backoff, or the decision about a failed start."""
        self.children: dict[Hashable, ChildRecord] | None = None
        """A supervisor's records, kept here so that its next incarnation can take them over."""
        self.last_crash: Reason | None = None
        self.excused = False
        """True keeps the next crash from lengthening the streak."""
        self.restarts = self.streak = 0
        self.started_at = 0.0

    def __str__(self) -> str:
        return f"{self.child.actor_class.__name__} (child {self.child.id!r})"

    def current_cell(self) -> ActorCell:
        if not isinstance(self.mailbox, ActorCell):
            raise pykka.ActorDeadError(f"{self} has not started")
        return self.mailbox

    def runs_on_this_thread(self) -> bool:
        # A child that is down can only be brought back by its supervisor's thread.
        mailbox = self.mailbox
        if mailbox is not None and mailbox.runs_on_this_thread():
            return True
        return (mailbox is None or mailbox.closed) and self.supervisor.runs_on_this_thread()

    def awaits_on_this_thread(self) -> bool:
        return self.mailbox is not None and self.mailbox.awaits_on_this_thread()

    def waits_for(self, supervisor: ActorCell) -> bool:
        """Is the child down until `supervisor` restarts it, or one of its ancestors?"""
        own = self.supervisor
        if self.mailbox is not None and not self.mailbox.closed:
            return False
        above = record_of(own)
        return own is supervisor or bool(own.closed and above and above.waits_for(supervisor))

    # Crashes and restarts

    def mark_restarting(
        self, supervisor: ActorCell, pending: Timer | BaseException | None = None
    ) -> None:
        with _moving:
            if not supervisor.closed:
                # Clear the reason, or a watcher added during the start would be told `noproc`.
                self.status, self.reason = "restarting", None
                if pending is not None:
                    self.pending = pending
            elif isinstance(pending, Timer):
                pending.cancel()

    def take_failed_start(self, supervisor: ActorCell) -> BaseException | None:
        """What the last start raised, unless `terminate_child` or a group restart came since."""
        with _moving:
            cause = self.pending
            if supervisor.closed or not isinstance(cause, BaseException):
                return None
            self.pending = None
            return cause

    def replace_children(self, records: dict[Hashable, ChildRecord], supervisor: ActorCell) -> None:
        """Keep a new incarnation's records, and mark as stopped those that it did not take over."""
        with _moving:
            if supervisor.closed:
                return
            previous, self.children = self._children_and_supervisors(), records
        # Even if `supervisor` is killed by now, since its successor inherits only `records`.
        for record, owner in previous.items():
            if record.child.id not in records:
                record.mark_stopped(owner, "shutdown")

    # Messages

    def qsize(self) -> int:
        return 0 if self.mailbox is None else len(self.mailbox.queue)

    def put(self, envelope: Envelope[Any]) -> ChildEnvelope:
        kept = ChildEnvelope(envelope.message, envelope.reply_to)
        self.send(kept)
        return kept

    def send(self, kept: ChildEnvelope) -> None:
        mailbox = self.mailbox or self._ensure_mailbox()
        mailbox.append(kept)
        # The mailbox may have been emptied, for the last time, just before that append.
        if mailbox.closed:
            with _moving:
                is_stranded = mailbox is not self.mailbox or self.status == "stopped"
            if is_stranded:
                run_shielded(self._forward, mailbox)

    def take_unkept(self, cell: ActorCell) -> list[Any]:
        with _moving:
            entries = cell.take_all()
            kept = (entry for entry in reversed(entries) if type(entry) is ChildEnvelope)
            cell.queue.extendleft(kept)
        return [entry for entry in entries if type(entry) is not ChildEnvelope]

    # Incarnations

    def hand_over(self, child: Child, supervisor: ActorCell) -> None:
        """Give the record to a new incarnation of its supervisor, unless that is dead already."""
        with _moving:
            if supervisor.closed:
                return
            self.cancel_restart()
            self.child, self.supervisor = child, supervisor
            self.streak, self.excused = 0, False
            if (reason := self.reason) is None:
                self.status = "restarting"
                return
            untold = list(self._watchers or ())
        # The child had stopped, but the killed supervisor's thread may not have told these yet.
        # Tell them before the restart, or they would pass for watchers of the new incarnation.
        self._tell_watchers(untold, reason)
        self.mark_restarting(supervisor)

    def mark_running(self, cell: ActorCell, supervisor: ActorCell) -> bool:
        """Give a new incarnation the messages that waited. False if `supervisor` is dead."""
        with _moving:
            if supervisor.closed:
                return False
            self.actor, self.started_at = cell.actor, supervisor.system.clock.monotonic()
            previous, self.limit = self.mailbox, cell.limit
            if previous is not None:
                self._move(previous, cell)
            self.mailbox, self.reason, self.status = cell, None, "running"
        return True

    def release(self, supervisor: ActorCell) -> ActorCell | None:
        """Expect the child's exit. Returns the incarnation that `supervisor` must see end."""
        with _moving:
            if self.supervisor is not supervisor:
                return None
            self.cancel_restart()
            cell = self.mailbox
            if not isinstance(cell, ActorCell):
                return None
            if self.status != "running" and cell.reason is not None:
                return None
            self.status = "restarting"
            return cell

    def take_exit(self, cell: ActorCell, supervisor: ActorCell) -> bool:
        """Must `supervisor` decide about this exit? Not if it caused the exit itself."""
        with _moving:
            if supervisor.closed or self.mailbox is not cell or self.status != "running":
                return False
            self.status = "restarting"
            return True

    def end_backoff(self, supervisor: ActorCell) -> bool:
        """Cancel the backoff, if there is one. A dead `supervisor` must spare its successor's."""
        with _moving:
            if supervisor.closed or not isinstance(self.pending, Timer):
                return False
            self.cancel_restart()
            return True

    def report_exit(self, cell: ActorCell) -> None:
        if not self.supervisor.closed:
            self.supervisor.append(Action(self.supervisor.actor_class._child_exited, cell))  # type: ignore[attr-defined]

    def mark_stopped(self, supervisor: ActorCell, reason: Reason) -> None:
        """Record that no incarnation will follow, unless `restart_child` asks for one."""
        with _moving:
            if self.supervisor is not supervisor:
                return
            self.cancel_restart()
            self.status, self.actor = "stopped", None
            children = self._children_and_supervisors()
        if self.mailbox is not None and self.mailbox.queue:
            self._forward(self.mailbox)
        for record, owner in children.items():
            record.mark_stopped(owner, "shutdown")
        with _moving:
            if self.supervisor is not supervisor:  # Its successor has taken the record since.
                return
            self.reason = reason  # Before the copy, or a `watch` between the two is never told.
            watching = list(self._watchers or ())
        self._tell_watchers(watching, reason)

    def cancel_restart(self) -> None:
        pending, self.pending = self.pending, None
        if isinstance(pending, Timer):
            pending.cancel()

    def _tell_watchers(self, keys: list[object], reason: Reason) -> None:
        # Remove a watcher only once it has returned. A killed supervisor's thread may stall inside
        # one, and `hand_over` must then find it and do its work before the child is revived.
        for key in keys:
            assert self._watchers is not None
            if (watcher := self._watchers.get(key)) is not None:
                tell_watcher(watcher, reason)
                self.unwatch(key)

    def _children_and_supervisors(self) -> dict[ChildRecord, ActorCell]:
        """Call it under the lock: later, a child's supervisor could be a successor that runs it."""
        records = list(self.children.values()) if self.children else ()
        return {record: record.supervisor for record in records}

    def _ensure_mailbox(self) -> Mailbox:
        """Before the first start, messages wait in a mailbox that has no actor."""
        with _moving:
            if self.mailbox is None:
                self.mailbox = Mailbox(closed=True)
            return self.mailbox

    def _forward(self, dead: Mailbox) -> None:
        with _moving:
            current = self.mailbox
            assert current is not None
            if current is not dead:
                self._move(dead, current)
            # Read after the move: `mark_stopped` may have found the mailbox empty just before.
            if self.status == "stopped":
                for entry in current.take_all():
                    refuse(entry, self)

    def _move(self, source: Mailbox, target: Mailbox) -> None:
        for entry in source.take_all():
            if type(entry) is ChildEnvelope and not is_settled(entry.reply_to):
                target.append(entry)
            else:
                refuse(entry, self)


# Making one incarnation of a child, and waiting for its `on_start`.


def deadline_of(record: ChildRecord) -> float:
    """For a start that begins now, on the system's clock."""
    seconds = record.child.start_seconds
    return math.inf if seconds is None else record.supervisor.system.clock.monotonic() + seconds


def construct_child(record: ChildRecord, resolve: Resolve, deadline: float) -> ActorCell:
    """A new incarnation that is ready to `begin`. Raises whatever its constructor does."""
    if deadline == math.inf:
        return _construct(record, resolve)
    wait = _Wait(record, deadline)

    def construct_or_discard() -> None:
        try:
            cell = _construct(record, resolve)
        except BaseException as error:
            wait.end(error)
        else:
            if not wait.end(cell):
                cell.kill()

    wait.run_on(record.supervisor.system.workers, construct_or_discard)
    outcome = wait.outcome()
    if isinstance(outcome, BaseException):
        raise outcome
    assert isinstance(outcome, ActorCell)
    return outcome


def _construct(record: ChildRecord, resolve: Resolve) -> ActorCell:
    child, system = record.child, record.supervisor.system
    args = [resolve(record, arg) if type(arg) is Sibling else arg for arg in child.args]
    pairs = child.kwargs.items() if child.kwargs else ()
    kwargs = {key: resolve(record, arg) if type(arg) is Sibling else arg for key, arg in pairs}
    actor: Any = construct(child.actor_class, args, kwargs)
    pooled = isinstance(actor, Actor)
    cell = cell_of(actor) if pooled else adopt_threaded(actor, system)
    runner = system.workers if pooled else OwnThread(system.workers, type(actor).__name__)
    cell.prepare(system, runner, record)
    return cell


def begin_child(cell: ActorCell, deadline: float) -> BaseException | None:
    """Run `on_start`, and return what it raised. If it can, it runs on this thread."""
    is_run_here = deadline == math.inf and type(cell.runner) is not OwnThread
    begun = cell.begin() if is_run_here else None
    if is_run_here and not isinstance(begun, Future):
        return begun
    record = record_of(cell)
    assert record is not None
    assert cell.runner is not None
    wait = _Wait(record, deadline)

    def follow(begun: BaseException | Future[Any] | None) -> None:
        if isinstance(begun, Future):
            begun.when_ready(lambda: wait.end(begun.get()))
        else:
            wait.end(begun)

    def end_unless_it_raised(reason: object) -> None:
        if not isinstance(cell.reason, BaseException):
            wait.end(None)

    cell.watch(wait, end_unless_it_raised)
    if is_run_here:
        follow(begun)
    else:
        wait.run_on(cell.runner, lambda: follow(cell.begin()))
    error = wait.outcome(functools.partial(check_starting, cell))
    cell.unwatch(wait)
    if wait.has_timed_out:
        cell.kill()
    assert isinstance(error, BaseException | None)
    return error


class _Wait:
    """A supervisor's wait for a part of a child's start that runs elsewhere."""

    def __init__(self, record: ChildRecord, deadline: float) -> None:
        self._record, self._deadline = record, deadline
        self._system, self._thread = record.supervisor.system, threading.get_ident()
        self._outcome: object = None
        self._over, self.has_timed_out = threading.Event(), False
        self._waiting: list[ActorCell] = []
        above: ChildRecord | None = record
        while above is not None and above.supervisor.runs_on_this_thread():
            self._waiting.append(above.supervisor)
            above = record_of(above.supervisor)
        # The work, a kill and the deadline race to end the wait. After that, work that is late
        # must not take the role of the supervisors' thread.
        self._lock = guarded(threading.Lock())

    def run_on(self, runner: Runner, work: Callable[[], object]) -> None:
        """Deadlock detection treats its thread as that of the waiting supervisors."""

        def run() -> None:
            self._lend_to(threading.get_ident())
            try:
                work()
            finally:
                self._lend_to(self._thread)

        runner.submit(run)

    def end(self, outcome: object, is_timeout: bool = False) -> bool:
        """False if it had ended already."""
        with self._lock:
            if self._over.is_set():
                return False
            self._outcome, self.has_timed_out = outcome, is_timeout
            for supervisor in self._waiting:
                supervisor.thread = self._thread
            self._system.workers.hold(self._thread)
            self._over.set()
            return True

    def outcome(self, now_and_then: Callable[[], object] = lambda: None) -> object:
        with contextlib.ExitStack() as stack:
            if self._deadline < math.inf:
                timer = self._system.timers.at(self._deadline, _Wait._time_out, self)
                stack.callback(timer.cancel)
            with self._lock:
                if not self._over.is_set():  # So that a manual clock can move on to the deadline.
                    self._system.workers.release(self._thread)
            while True:  # On 3.13, a Ctrl-C at a loop's condition would leave the timer set.
                if self._over.wait(POLL_SECONDS):
                    return self._outcome
                now_and_then()

    def _lend_to(self, thread: int) -> None:
        with self._lock:
            if not self._over.is_set():
                for supervisor in self._waiting:
                    supervisor.thread = thread

    def _time_out(self) -> None:
        seconds = self._record.child.start_seconds
        self.end(TimeoutError(f"it did not start within start_seconds={seconds:g}"), True)


def start_failed(child: Child, cause: BaseException) -> StartFailed:
    error = StartFailed(f"child {child.id!r} failed to start: {summary(cause)}", child.id)
    error.__cause__ = cause
    return error


# Waiting for a child to stop, and killing one that takes too long.


def await_end(cell: ActorCell, seconds: float) -> None:
    """Return once `cell` has ended. It is killed after `seconds` of real time."""
    deadline = time.monotonic() + seconds
    while not cell.wait(min(deadline - time.monotonic(), POLL_SECONDS)):
        if time.monotonic() >= deadline:
            cell.kill()
            cell.wait()  # Only a supervisor takes any time: its children go first.
        else:
            check_stopping(cell)


def kill_if_midway(record: ChildRecord, supervisor: ActorCell, starting: bool) -> None:
    """Kill a child that a killed supervisor was starting or stopping: it may be what hung."""
    # Read before `record.supervisor`, or the cell could be one that the successor has started.
    cell = record.mailbox
    midway = starting or record.status != "running"
    if isinstance(cell, ActorCell) and midway and record.supervisor is supervisor:
        cell.kill()


# Waits that can never end, as a supervisor finds them while it waits for a child's hook.
#
# A wait for a reply that only the waiter itself could give is refused at once, in `Future`. The
# rest is found here, by polling. Only direct waits are seen, and none through a third actor.


def check_starting(cell: ActorCell) -> None:
    _fail_call_that_blocks_its_loop(cell)
    reply = _awaited_by(cell)
    if reply is not None and _needs_a_waiting_supervisor(reply, cell):
        problem = f"{cell} waits in on_start for {reply.asked}, which can answer only afterwards"
        reply.offer(None, Deadlock(f"{problem}. Use tell(), or start that one earlier"))


def check_stopping(cell: ActorCell) -> None:
    _fail_call_that_blocks_its_loop(cell)
    reply = _awaited_by(cell)
    if reply is None or not isinstance(reply.asked, ChildRecord):
        return
    asked = reply.asked
    if any(asked.waits_for(each) for each in _waiting_for(cell)):
        reply.offer(None, pykka.ActorDeadError(f"{asked} is down until {cell} has stopped"))


def _awaited_by(cell: ActorCell) -> Future[Any] | None:
    return blocked_on.get(cell.awaiting or cell.thread)


def _waiting_for(cell: ActorCell) -> Iterator[ActorCell]:
    """Its supervisor, and each one above that is starting or stopping the one below."""
    record = record_of(cell)
    while record is not None:
        supervisor = record.supervisor
        yield supervisor
        record = record_of(supervisor)
        if record is not None and record.status == "running":
            is_starting_it = record.supervisor.thread == supervisor.thread
            if not is_starting_it:
                return


def _needs_a_waiting_supervisor(reply: Future[Any], cell: ActorCell) -> bool:
    asked = reply.asked
    return any(
        _is_inbox_of(each, asked) or (isinstance(asked, ChildRecord) and asked.waits_for(each))
        for each in _waiting_for(cell)
    )


def _fail_call_that_blocks_its_loop(cell: ActorCell) -> None:
    """Its hook needs the loop, on which a coroutine blocks for one of its supervisors."""
    step = cell.awaiting
    reply = None if step is None else blocked_on.get(step.loop.thread)
    if reply is not None and any(_is_inbox_of(each, reply.asked) for each in _waiting_for(cell)):
        reply.offer(None, loop_deadlock(reply.asked))


def _is_inbox_of(cell: ActorCell, asked: object) -> bool:
    """A ref that follows a child puts its questions into the child's record."""
    return asked is not None and (asked is cell or asked is cell.parent)
