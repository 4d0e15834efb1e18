"""The supervisors: one with fixed children, one to which children are added, and their base."""

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn, ParamSpec, cast, get_args, overload

from supervisors.actors.actor import Actor
from supervisors.actors.cell import ActorCell
from supervisors.actors.lifetime import Reason, is_clean, release_frames
from supervisors.actors.mailbox import Action, Future
from supervisors.actors.system import ActorSystem
from supervisors.actors.timers import Throttle
from supervisors.errors import (
    AlreadyPresent,
    AlreadyStarted,
    ChildRestarting,
    ChildRunning,
    GaveUp,
    InvalidSpec,
    SupervisorError,
    TooManyChildren,
)
from supervisors.log import log, log_queue, summary
from supervisors.supervision.child import (
    AutoShutdown,
    Backoff,
    Child,
    Decision,
    EvictAfter,
    RestartIntensity,
    Sibling,
    Strategy,
    check_child,
    decide_restart,
    require_choice,
    require_count,
    restart_group,
    shuts_down,
)
from supervisors.supervision.child_record import (
    ChildRecord,
    await_end,
    begin_child,
    construct_child,
    deadline_of,
    kill_if_midway,
    record_of,
    start_failed,
)
from supervisors.supervision.refs import (
    ChildInfo,
    Described,
    Node,
    SupervisorRef,
    child_ref,
    not_found,
    snapshot_children,
)

P = ParamSpec("P")

# `max_restarts` does not end the retries of a child with `evict_after`, so they must not spin.
_FAILED_START_BACKOFF = Backoff(0.1)


@dataclass(frozen=True, slots=True)
class ChildExit:
    """A child's exit, and what its supervisor is about to do."""

    child: Child
    reason: Reason
    decision: Decision
    streak: int
    delay_seconds: float


class _Superseded(BaseException):
    """Unwinds a supervisor that was killed while it waited. Its successor has its records."""


class BaseSupervisor(Actor, Described):
    """A subclass says which children restart together, and how they are all stopped."""

    _ref_class = SupervisorRef
    _supervises_children = True
    _keeps_stopped_children: ClassVar[bool]
    _strategy: Strategy = "one_for_one"
    _starting: ChildRecord | None = None

    def __init__(self, max_restarts: int, max_seconds: float, auto_shutdown: AutoShutdown) -> None:
        require_choice("auto_shutdown", auto_shutdown, get_args(AutoShutdown))
        self._auto_shutdown = auto_shutdown
        self._intensity = RestartIntensity(max_restarts, max_seconds)
        super().__init__()
        self._child_records: dict[Hashable, ChildRecord] = {}
        self._failed_starts: dict[ChildRecord, int] = {}

    @overload
    @classmethod
    def start(cls: Callable[P, Any], *args: P.args, **kwargs: P.kwargs) -> SupervisorRef: ...
    @overload
    @classmethod
    def start(cls, *args: Any, system: ActorSystem | None, **kwargs: Any) -> SupervisorRef: ...
    @classmethod
    def start(cls: Any, *args: Any, **kwargs: Any) -> SupervisorRef:
        """Start the supervisor and all its children. The arguments are the constructor's.

        Raises `StartFailed`, having stopped the earlier children, if one fails to start.
        """
        system = kwargs.pop("system", None) or ActorSystem.default()
        return cast(SupervisorRef, system.start(cls, *args, **kwargs))

    # Hooks for subclasses. They run in the supervisor's turn.

    def initial_children(self) -> Sequence[Child]:
        """The children that each incarnation of this supervisor begins with."""
        return ()

    def eviction_limit(self, child: Child) -> EvictAfter:
        """The `evict_after` that applies to `child` now."""
        return child.evict_after

    def on_child_exit(self, exit: ChildExit) -> None:
        """Called for each exit that the supervisor did not cause. By default it is logged."""
        if is_clean(exit.reason):
            log.info("child_exited", child=exit.child.id, reason=exit.reason, action=exit.decision)
            log_queue.flush_latest()
        else:
            event = "child_evicted" if exit.decision == "evict" else "child_crashed"
            self._log_crash(event, exit.child, exit.reason, action=exit.decision)

    def on_unclean_stop(self, child: Child, reason: Reason) -> None:
        """Called for a child that was told to stop, and had crashed, crashes or is killed."""
        self._log_crash("child_shutdown_failed", child, reason)

    def on_receive(self, message: Any) -> None:
        """Ignored, since `ActorRegistry.broadcast` reaches supervisors too."""

    def describe(self, node: Node, limit: int | None) -> Node:
        children, counts = snapshot_children(list(self._child_records.values()), limit)
        return dataclasses.replace(node, strategy=self._strategy, children=children, counts=counts)

    # Managing children. `SupervisorRef` calls these in the supervisor's turn.

    def start_child(self, child: Child) -> Any:
        check_child(child, self._auto_shutdown)
        taken = self._child_records.get(child.id)
        if taken is not None and taken.status == "running":
            error = AlreadyStarted(f"child {child.id!r} is already running", child.id)
            error.ref = child_ref(taken)
            raise error
        if taken is not None:
            raise AlreadyPresent(
                f"child {child.id!r} is {taken.status}: restart or delete it, or use another id",
                child.id,
            )
        return child_ref(self._start_unchecked(child))

    def _start_unchecked(self, child: Child) -> ChildRecord:
        """For a subclass that makes its own children, each with a free id."""
        record = self._child_records[child.id] = ChildRecord(child, self._actor_cell)
        if (cause := self._start(record)) is not None:
            self._remove(record, cause)
            raise start_failed(child, cause)
        return record

    def terminate_child(self, id: Hashable) -> None:
        record = self._record(id)
        self._stop_one(record)
        self._check_not_superseded()
        self._leave_stopped(record, "shutdown")
        self._start_waiting(record)

    def which_children(self) -> list[ChildInfo]:
        return [
            ChildInfo(
                id,
                record.status,
                record.current_cell().ref if record.status == "running" else None,
                "supervisor" if record.child.is_supervisor else "worker",
            )
            for id, record in self._child_records.items()
        ]

    def has_child(self, id: Hashable) -> bool:
        return id in self._child_records

    def skip_backoff(self, id: Hashable) -> None:
        """Restart now a child that is waiting out its backoff. Its streak stands."""
        record = self._child_records.get(id)
        if record is not None and record.end_backoff(self._actor_cell):
            self._start_waiting(record)

    # Starting

    def _start_in_system(self, system: ActorSystem) -> None:
        cell = self._actor_cell
        cell.prepare(system, system.workers)
        begun: Future[Any] = Future(cell)
        system.workers.submit(lambda: begun.offer(cell.begin(caller_waits=True), None))
        error = begun.get()
        if isinstance(error, BaseException):
            raise error

    def on_start(self) -> None:
        own_record = record_of(self._actor_cell)
        inherited = (own_record.children if own_record else None) or {}
        # Every record exists before any child starts, so `sibling` can name a later one.
        for child in self.initial_children():
            record = inherited.get(child.id) or ChildRecord(child, self._actor_cell)
            record.hand_over(child, self._actor_cell)
            self._child_records[child.id] = record
        if own_record is not None:
            own_record.replace_children(self._child_records, self._actor_cell)
        try:
            self._check_not_superseded()
            for record in list(self._child_records.values()):
                if (cause := self._start(record)) is not None:
                    self._initial_start_failed(record, cause)
        except _Superseded:
            raise SupervisorError(f"{self._name} was killed while it started") from None

    def _initial_start_failed(self, record: ChildRecord, cause: BaseException) -> None:
        raise start_failed(record.child, cause)

    def _start(self, record: ChildRecord) -> BaseException | None:
        """Construct the child and run its `on_start`. Returns what either raised."""
        own = self._actor_cell
        self._check_not_superseded()
        if isinstance(record.mailbox, ActorCell):
            record.restarts += 1
        deadline = deadline_of(record)
        try:
            cell = construct_child(record, self._resolve, deadline)
        except BaseException as error:
            self._check_not_superseded()
            release_frames(error)
            return error
        self._starting = record
        if not record.mark_running(cell, own):
            cell.kill()
            raise _Superseded
        failure = begin_child(cell, deadline)
        self._starting = None
        self._check_not_superseded()
        if failure is not None:
            record.mark_restarting(self._actor_cell)
            cell.wait()  # A supervisor that was killed as it started may still have children.
            self._check_not_superseded()
        return failure

    def _resolve(self, record: ChildRecord, sibling: Sibling) -> Any:
        if sibling.id in self._child_records or record.restarts == 0:
            named = self._record(sibling.id)
        else:  # It has been removed. The children that name it must still be able to restart.
            named = ChildRecord(Child(sibling.id, Actor), self._actor_cell)
            named.mark_stopped(self._actor_cell, "noproc")
        return child_ref(named).proxy_even_if_stopped() if sibling.is_proxy else child_ref(named)

    def _record(self, id: Hashable) -> ChildRecord:
        if id not in self._child_records:
            raise not_found(id, self._child_records)
        return self._child_records[id]

    def _check_not_superseded(self) -> None:
        if self._actor_cell.closed:
            raise _Superseded

    # Restarting

    def _child_exited(self, cell: ActorCell) -> None:
        record = record_of(cell)
        assert record is not None
        assert cell.reason is not None
        if record.take_exit(cell, self._actor_cell):
            self._decide_about_exit(record, cell.reason, failed_start=False)

    def _decide_about_failed_start(self, record: ChildRecord) -> None:
        if (cause := record.take_failed_start(self._actor_cell)) is not None:
            self._decide_about_exit(record, cause, failed_start=True)

    def _decide_about_exit(self, record: ChildRecord, reason: Reason, failed_start: bool) -> None:
        child, now = record.child, self._actor_cell.system.clock.monotonic()
        crashed = not is_clean(reason)
        if not failed_start:
            self._forgive_if_long_lived(record)
        excused, record.excused = record.excused, False
        if crashed:
            record.last_crash = reason
            record.streak += 0 if excused else 1
        limit = self.eviction_limit(child)
        decision = decide_restart(
            child.restart, limit, crashed, record.streak, self._intensity, now
        )
        backoff, failures = child.backoff, record.streak + excused
        failed_starts = self._failed_starts.pop(record, 0)
        if backoff is None and failed_start and limit is not None:
            # Only failed starts lengthen this pause. The streak also counts ordinary crashes.
            backoff, failures = _FAILED_START_BACKOFF, failed_starts + 1
            self._failed_starts[record] = failures
        delay = backoff.delay(failures) if backoff and decision == "restart" else 0.0
        self.on_child_exit(ChildExit(child, reason, decision, record.streak, delay))
        self._check_not_superseded()
        if decision == "restart":
            self._restart(record, delay if backoff else None)
        elif decision == "give_up":
            self._give_up(record, reason)
        else:
            end = self._remove if decision == "evict" else self._leave_stopped
            end(record, reason)
            self._go_on_without(record)

    def _go_on_without(self, record: ChildRecord) -> None:
        others = (each for each in self._child_records.values() if each.status != "stopped")
        significance = (each.child.significant for each in others)
        if record.child.significant and shuts_down(self._auto_shutdown, significance):
            self._actor_cell.signal("shutdown")
        else:
            self._start_waiting(record)

    def _forgive_if_long_lived(self, record: ChildRecord) -> None:
        if record.streak and not getattr(record.child.actor_class, "reports_health", False):
            age = self._actor_cell.system.clock.monotonic() - record.started_at
            if age >= self._intensity.max_seconds:
                record.streak = 0

    def _restart(self, record: ChildRecord, delay: float | None) -> None:
        self._stop_group_of(record)
        if delay is None:
            self._start_waiting(record)
            return
        timers, cell = self._actor_cell.system.timers, self._actor_cell
        action = Action(BaseSupervisor._backoff_ended, (record, record.restarts))
        if delay == 0 and timers.driven:
            record.mark_restarting(cell, timers.next_step(cell.append, action))
        else:
            record.mark_restarting(cell, timers.after(delay, cell.append, action))

    def _backoff_ended(self, ticket: tuple[ChildRecord, int]) -> None:
        record, restarts = ticket
        if record.restarts == restarts and self._child_records.get(record.child.id) is record:
            self.skip_backoff(record.child.id)

    def _stop_group_of(self, record: ChildRecord) -> None:
        """Stop the siblings that restart along with `record`, and mark them as restarting."""

    def _start_waiting(self, record: ChildRecord) -> None:
        """Start whoever can start, now that `record` no longer holds anyone up."""
        if record.status == "restarting":
            self._start_again(record)

    def _start_again(self, record: ChildRecord) -> bool:
        cause = self._start(record)
        if cause is not None:
            # Decided in a later turn, so that the mailbox is served between attempts.
            record.mark_restarting(self._actor_cell, cause)
            self._actor_cell.append(Action(BaseSupervisor._decide_about_failed_start, record))
        return cause is None

    def _give_up(self, record: ChildRecord, reason: Reason) -> None:
        intensity, cell = self._intensity, record.mailbox
        # A supervisor that gave up exits with plain `shutdown`, which would hide the first cause.
        cause = (isinstance(cell, ActorCell) and cell.exit_cause) or reason
        error = GaveUp(
            f"{self._name} gave up: child {record.child.id!r} ended with {summary(cause)} after "
            f"{intensity.max_restarts} restarts within {intensity.max_seconds:g} s",
            record.child.id,
        )
        error.__cause__ = cause if isinstance(cause, BaseException) else None
        log.error("supervisor_gave_up", supervisor=self._name, child=record.child.id, cause=cause)
        log_queue.flush_latest()
        self._actor_cell.exit_cause = error
        self._actor_cell.signal("shutdown")

    # Stopping

    def _stop_one(self, record: ChildRecord) -> None:
        self._await_stop(record, self._ask_to_stop(record), _limit(record))

    def _ask_to_stop(self, record: ChildRecord) -> ActorCell | None:
        cell = record.release(self._actor_cell)
        if cell is None:
            return None
        self._forgive_if_long_lived(record)
        if record.child.shutdown_seconds == 0:
            cell.kill()
        else:
            cell.signal("shutdown")
        return cell

    def _await_stop(self, record: ChildRecord, cell: ActorCell | None, seconds: float) -> None:
        if cell is None:
            return
        if cell.reason is None:
            await_end(cell, seconds)
        reason = cell.reason
        if reason is not None and not is_clean(reason) and record.child.shutdown_seconds != 0:
            record.last_crash = reason
            self.on_unclean_stop(record.child, reason)

    def _stop_all(self, records: Sequence[ChildRecord]) -> None:
        raise NotImplementedError

    def _stop_children(self) -> None:
        """Called by the cell on every way out, so that no child outlives its supervisor."""
        records = list(self._child_records.values())
        if self._actor_cell.leaving == "killed":
            for record in reversed(records):
                kill_if_midway(record, self._actor_cell, record is self._starting)
        self._stop_all(records)
        if self._actor_cell.parent is None:  # Else its next incarnation may take the records over.
            for record in records:
                record.mark_stopped(self._actor_cell, "shutdown")
        if "_crash_log" in vars(self):
            self._crash_log.flush()
            log_queue.flush_latest()

    def _leave_stopped(self, record: ChildRecord, reason: Reason) -> None:
        if self._keeps_stopped_children and record.child.restart != "temporary":
            record.mark_stopped(self._actor_cell, reason)
        else:
            self._remove(record, reason)

    def _remove(self, record: ChildRecord, reason: Reason) -> None:
        del self._child_records[record.child.id]
        self._failed_starts.pop(record, None)
        record.mark_stopped(self._actor_cell, reason)

    # Logging

    @property
    def _name(self) -> str:
        record = record_of(self._actor_cell)
        return type(self).__name__ if record is None else str(record.child.id)

    @functools.cached_property
    def _crash_log(self) -> Throttle:
        return Throttle(log, self._actor_cell.system.timers, supervisor=self._name)

    def _log_crash(self, event: str, child: Child, reason: Reason, **fields: object) -> None:
        if isinstance(reason, BaseException):
            fields["exc_info"] = reason
        self._crash_log.emit(logging.ERROR, event, child=child.id, reason=reason, **fields)
        log_queue.flush_latest()


class Supervisor(BaseSupervisor):
    """Starts its children in order, restarts them by a strategy, and stops them in reverse."""

    _keeps_stopped_children = True

    def __init__(
        self,
        children: Iterable[Child] = (),
        *,
        strategy: Strategy = "one_for_one",
        max_restarts: int = 3,
        max_seconds: float = 5,
        auto_shutdown: AutoShutdown = "never",
    ) -> None:
        require_choice("strategy", strategy, get_args(Strategy))
        if not isinstance(children, Iterable):
            raise InvalidSpec(f"children is {children!r}: pass a list of Child")
        self._children = list(children)
        super().__init__(max_restarts, max_seconds, auto_shutdown)
        _check_children(self._children, auto_shutdown)
        self._strategy = strategy

    def initial_children(self) -> Sequence[Child]:
        return self._children

    def restart_child(self, id: Hashable) -> Any:
        record = self._stopped_record(id)
        record.mark_restarting(self._actor_cell)
        if (cause := self._start(record)) is not None:
            record.mark_stopped(self._actor_cell, cause)
            raise start_failed(record.child, cause)
        return child_ref(record)

    def delete_child(self, id: Hashable) -> None:
        self._remove(self._stopped_record(id), "shutdown")

    def _stopped_record(self, id: Hashable) -> ChildRecord:
        record = self._record(id)
        if record.status != "stopped":
            error = ChildRunning if record.status == "running" else ChildRestarting
            raise error(f"child {id!r} is {record.status}: call terminate_child first", id)
        return record

    def _stop_group_of(self, record: ChildRecord) -> None:
        group = restart_group(self._strategy, list(self._child_records.values()), record)
        for other in reversed(group):
            self._stop_one(other)
            self._check_not_superseded()
            if other.child.restart == "temporary":
                self._remove(other, "shutdown")
            else:
                other.mark_restarting(self._actor_cell)

    def _start_waiting(self, record: ChildRecord) -> None:
        if self._strategy == "one_for_one":
            super()._start_waiting(record)
            return
        for each in list(self._child_records.values()):
            if each.status != "restarting":
                continue
            if each.pending is not None or not self._start_again(each):
                return  # Those after it may depend on it.

    def _stop_all(self, records: Sequence[ChildRecord]) -> None:
        for record in reversed(records):
            self._stop_one(record)


def _check_children(children: list[Child], auto_shutdown: AutoShutdown) -> None:
    ids: set[Hashable] = set()
    for child in children:
        check_child(child, auto_shutdown)
        if child.id in ids:
            raise InvalidSpec(f"two children have the id {child.id!r}: give each its own")
        ids.add(child.id)
    for child in children:
        for argument in (*child.args, *(child.kwargs or {}).values()):
            if type(argument) is Sibling and argument.id not in ids:
                raise InvalidSpec(
                    f"child {child.id!r}: sibling({argument.id!r}) names no child; "
                    f"the ids are {', '.join(repr(each.id) for each in children)}"
                )


class DynamicSupervisor(BaseSupervisor):
    """Starts empty, restarts each child by itself, and forgets those it does not restart."""

    _keeps_stopped_children = False

    def __init__(
        self,
        *,
        max_restarts: int = 3,
        max_seconds: float = 5,
        max_children: int | None = None,
        auto_shutdown: AutoShutdown = "never",
    ) -> None:
        if max_children is not None:
            require_count("max_children", max_children, 0, ", or None")
        super().__init__(max_restarts, max_seconds, auto_shutdown)
        self._max_children = max_children

    def start_child(self, child: Child) -> Any:
        limit = self._max_children
        if limit is not None and len(self._child_records) >= limit:
            id = getattr(child, "id", None)
            if id not in self._child_records:
                raise TooManyChildren(
                    f"child {id!r} would pass max_children={limit}: terminate one first", id
                )
        return super().start_child(child)

    def restart_child(self, id: Hashable) -> NoReturn:
        raise SupervisorError("a DynamicSupervisor keeps no stopped children: use start_child")

    def delete_child(self, id: Hashable) -> NoReturn:
        raise SupervisorError("a DynamicSupervisor keeps no stopped children: use terminate_child")

    def _initial_start_failed(self, record: ChildRecord, cause: BaseException) -> None:
        self._decide_about_exit(record, cause, failed_start=True)  # The others do not depend on it.

    def _stop_all(self, records: Sequence[ChildRecord]) -> None:
        began = time.monotonic()
        stopping = [(record, self._ask_to_stop(record)) for record in records]
        for record, cell in sorted(stopping, key=lambda pair: _limit(pair[0])):
            self._await_stop(record, cell, began + _limit(record) - time.monotonic())


def _limit(record: ChildRecord) -> float:
    seconds = record.child.shutdown_seconds
    return math.inf if seconds is None else seconds
