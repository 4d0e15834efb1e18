"""Making one incarnation of a child, and waiting for its `on_start`."""

import contextlib
import functools
import math
import threading
from collections.abc import Callable
from typing import Any

from supervisors.actors import constructing, threaded
from supervisors.actors.actor import Actor, cell_of
from supervisors.actors.cell import ActorCell
from supervisors.actors.future import Future
from supervisors.actors.mailbox import Runner
from supervisors.actors.workers import OwnThread
from supervisors.errors import StartFailed
from supervisors.locks import guarded
from supervisors.supervision import deadlocks
from supervisors.supervision.child import Child, Sibling
from supervisors.supervision.child_record import ChildRecord, record_of
from supervisors.text import summary

Resolve = Callable[[ChildRecord, Sibling], object]


def deadline_of(record: ChildRecord) -> float:
    """For a start that begins now, on the system's clock."""
    seconds = record.child.start_seconds
    return math.inf if seconds is None else record.supervisor.system.clock.monotonic() + seconds


def construct(record: ChildRecord, resolve: Resolve, deadline: float) -> ActorCell:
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
    if isinstance(outcome := wait.outcome(), BaseException):
        raise outcome
    assert isinstance(outcome, ActorCell)
    return outcome


def _construct(record: ChildRecord, resolve: Resolve) -> ActorCell:
    child, system = record.child, record.supervisor.system
    args = [resolve(record, arg) if type(arg) is Sibling else arg for arg in child.args]
    pairs = child.kwargs.items() if child.kwargs else ()
    kwargs = {key: resolve(record, arg) if type(arg) is Sibling else arg for key, arg in pairs}
    actor: Any = constructing.construct(child.actor_class, args, kwargs)
    pooled = isinstance(actor, Actor)
    cell = cell_of(actor) if pooled else threaded.adopt(actor, system)
    runner = system.workers if pooled else OwnThread(system.workers, type(actor).__name__)
    cell.prepare(system, runner, record)
    return cell


def begin(cell: ActorCell, deadline: float) -> BaseException | None:
    """Run `on_start`, and return what it raised. If it can, it runs on this thread."""
    is_run_here = deadline == math.inf and type(cell.runner) is not OwnThread
    if is_run_here and not isinstance(begun := cell.begin(), Future):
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
    error = wait.outcome(functools.partial(deadlocks.check_starting, cell))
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
                supervisor.lend_to(self._thread)
            self._system.workers.hold(self._thread)
            self._over.set()
            return True

    def outcome(self, now_and_then: Callable[[], object] = lambda: None) -> object:
        with contextlib.ExitStack() as stack:
            if self._deadline < math.inf:
                stack.callback(self._system.timers.at(self._deadline, _Wait._time_out, self).cancel)
            with self._lock:
                if not self._over.is_set():  # So that a manual clock can move on to the deadline.
                    self._system.workers.release(self._thread)
            while True:  # On 3.13, a Ctrl-C at a loop's condition would leave the timer set.
                if self._over.wait(deadlocks.POLL_SECONDS):
                    return self._outcome
                now_and_then()

    def _lend_to(self, thread: int) -> None:
        with self._lock:
            for supervisor in () if self._over.is_set() else self._waiting:
                supervisor.lend_to(thread)

    def _time_out(self) -> None:
        seconds = self._record.child.start_seconds
        self.end(TimeoutError(f"it did not start within start_seconds={seconds:g}"), True)


def start_failed(child: Child, cause: BaseException) -> StartFailed:
    error = StartFailed(f"child {child.id!r} failed to start: {summary(cause)}", child.id)
    error.__cause__ = cause
    return error
