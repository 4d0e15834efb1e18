"""What static and dynamic supervisors share: starting, judging and stopping children."""

from __future__ import annotations

import dataclasses
import functools
import logging
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from supervisors import starting, stopping
from supervisors.actor import Actor, cell_of
from supervisors.cell import Cell
from supervisors.child import Child, Sibling, check_child
from supervisors.errors import AlreadyPresent, AlreadyStarted, GaveUp, SupervisorError
from supervisors.life import Reason, is_clean, is_interrupt, release_frames
from supervisors.log import Throttle, log, summary
from supervisors.mailbox import Action
from supervisors.policy import Backoff, Budget, EvictAfter, Strategy, Verdict, judge
from supervisors.seat import Seat
from supervisors.starting import start_failed
from supervisors.supervisor_ref import ChildInfo, SupervisorRef, following, not_found
from supervisors.system import ActorSystem
from supervisors.tree import Described, Node, picture_children

# No budget ends the retries of a child with `evict_after`, so they must not spin.
_FAILED_START_BACKOFF = Backoff(0.1)


@dataclass(frozen=True, slots=True)
class ChildExit:
    """A child's exit, and what its supervisor is about to do."""

    child: Child
    reason: Reason
    verdict: Verdict
    streak: int
    delay_seconds: float


class _Superseded(BaseException):
    """Unwinds a supervisor that was killed while it waited. Its seats are no longer its own."""


class BaseSupervisor(Actor, Described):
    """A subclass says which children restart together, and how they are all stopped."""

    _ref_class = SupervisorRef
    _keeps_stopped_children: ClassVar[bool]
    _strategy: Strategy = "one_for_one"
    _starting: Seat | None = None

    def __init__(self, max_restarts: int, max_seconds: float) -> None:
        self._budget = Budget(max_restarts, max_seconds)
        super().__init__()
        self._seats: dict[Hashable, Seat] = {}
        self._failed_starts: dict[Seat, int] = {}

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
            log.info("child_exited", child=exit.child.id, reason=exit.reason, action=exit.verdict)
        else:
            event = "child_evicted" if exit.verdict == "evict" else "child_crashed"
            self._log_crash(event, exit.child, exit.reason, action=exit.verdict)

    def on_unclean_stop(self, child: Child, reason: Reason) -> None:
        """Called for a child that was told to stop, and had crashed, crashes or is killed."""
        self._log_crash("child_shutdown_failed", child, reason)

    def on_receive(self, message: Any) -> None:
        """Ignored, since `ActorRegistry.broadcast` reaches supervisors too."""

    def describe(self, node: Node, limit: int | None) -> Node:
        children, counts = picture_children(list(self._seats.values()), limit)
        return dataclasses.replace(node, strategy=self._strategy, children=children, counts=counts)

    # Managing children. `SupervisorRef` calls these in the supervisor's turn.

    def start_child(self, child: Child) -> Any:
        check_child(child)
        taken = self._seats.get(child.id)
        if taken is not None and taken.status == "running":
            error = AlreadyStarted(f"child {child.id!r} is already running", child.id)
            error.ref = following(taken)
            raise error
        if taken is not None:
            raise AlreadyPresent(
                f"child {child.id!r} is {taken.status}: restart or delete it, or use another id",
                child.id,
            )
        return following(self._start_unchecked(child))

    def _start_unchecked(self, child: Child) -> Seat:
        """For a subclass that makes its own children, each with a free id."""
        seat = self._seats[child.id] = Seat(child, self._actor_cell)
        if (cause := self._start(seat)) is not None:
            self._remove(seat, cause)
            raise start_failed(child, cause)
        return seat

    def terminate_child(self, id: Hashable) -> None:
        seat = self._seat(id)
        self._stop_one(seat)
        self._check_not_superseded()
        self._leave_stopped(seat, "shutdown")
        self._start_waiting(seat)

    def which_children(self) -> list[ChildInfo]:
        return [
            ChildInfo(
                id,
                seat.status,
                seat.current_cell().ref if seat.status == "running" else None,
                "supervisor" if seat.child.is_supervisor else "worker",
            )
            for id, seat in self._seats.items()
        ]

    def has_child(self, id: Hashable) -> bool:
        return id in self._seats

    def skip_backoff(self, id: Hashable) -> None:
        """Restart now a child that is waiting out its backoff. Its streak stands."""
        seat = self._seats.get(id)
        if seat is not None and seat.end_backoff(self._actor_cell):
            self._start_waiting(seat)

    # Starting

    def _launch(self, system: ActorSystem) -> None:
        cell = cell_of(self)
        cell.prepare(system, system.workers)
        begun = self._create_future()
        system.workers.submit(lambda: begun.set(cell.begin(caller_waits=True)))
        if (error := begun.get()) is not None:
            raise error

    def on_start(self) -> None:
        own_seat = self._actor_cell.seat
        inherited = dict(own_seat.children or {}) if own_seat else {}
        # Every seat exists before any child starts, so `sibling` can name a later one.
        for child in self.initial_children():
            seat = inherited.pop(child.id, None) or Seat(child, self._actor_cell)
            seat.hand_over(child, self._actor_cell)
            self._seats[child.id] = seat
        if own_seat is not None:
            own_seat.children = self._seats
        for seat in inherited.values():
            seat.vacate("shutdown")
        try:
            for seat in list(self._seats.values()):
                if (cause := self._start(seat)) is not None:
                    self._initial_start_failed(seat, cause)
        except _Superseded:
            raise SupervisorError(f"{self._name} was killed while it started") from None

    def _initial_start_failed(self, seat: Seat, cause: BaseException) -> None:
        raise start_failed(seat.child, cause)

    def _start(self, seat: Seat) -> BaseException | None:
        """Construct the child and run its `on_start`. Returns what either raised."""
        own = self._actor_cell
        self._check_not_superseded()
        seat.restarts += isinstance(seat.mailbox, Cell)
        try:
            cell = starting.construct(seat, self._resolve)
        except BaseException as error:
            if is_interrupt(error):
                raise
            self._check_not_superseded()
            release_frames(error)
            return error
        self._starting = seat
        if not seat.occupy(cell, own):
            cell.kill()
            raise _Superseded
        failure = starting.begin(cell)
        if failure is not None and is_interrupt(failure):
            raise failure
        self._starting = None
        self._check_not_superseded()
        if failure is not None:
            seat.status = "restarting"
            cell.wait()  # A supervisor that was killed as it started may still have children.
            self._check_not_superseded()
        return failure

    def _resolve(self, seat: Seat, sibling: Sibling) -> Any:
        if sibling.id in self._seats or seat.restarts == 0:
            return following(self._seat(sibling.id))
        # It has been removed since. That must not fail every restart of those who named it.
        gone = Seat(Child(sibling.id, Actor), self._actor_cell)
        gone.vacate("noproc")
        return following(gone)

    def _seat(self, id: Hashable) -> Seat:
        if id not in self._seats:
            raise not_found(id, self._seats)
        return self._seats[id]

    def _check_not_superseded(self) -> None:
        if self._actor_cell.closed:
            raise _Superseded

    # Restarting

    def _child_exited(self, cell: Cell) -> None:
        seat = cell.seat
        assert seat is not None
        assert cell.reason is not None
        if seat.take_exit(cell, self._actor_cell):
            self._judge(seat, cell.reason, failed_start=False)

    def _judge_failed_start(self, seat: Seat) -> None:
        cause = seat.pending
        # `terminate_child` or a group restart may have come first.
        if isinstance(cause, BaseException):
            seat.pending = None
            self._judge(seat, cause, failed_start=True)

    def _judge(self, seat: Seat, reason: Reason, failed_start: bool) -> None:
        child, now = seat.child, self._actor_cell.system.clock.monotonic()
        crashed, excused, seat.excused = not is_clean(reason), seat.excused, False
        if not failed_start:
            self._forgive_if_long_lived(seat)
        if crashed:
            seat.last_crash = reason
            seat.streak += not excused
        limit = self.eviction_limit(child)
        verdict = judge(child.restart, limit, crashed, seat.streak, self._budget, now)
        backoff, failures = child.backoff, seat.streak + excused
        failed_starts = self._failed_starts.pop(seat, 0)
        if backoff is None and failed_start and limit is not None:
            # Not the streak: crashes that were restarted at once must not lengthen this pause.
            backoff, failures = _FAILED_START_BACKOFF, failed_starts + 1
            self._failed_starts[seat] = failures
        delay = backoff.delay(failures) if backoff and verdict == "restart" else 0.0
        self.on_child_exit(ChildExit(child, reason, verdict, seat.streak, delay))
        self._check_not_superseded()
        if verdict == "restart":
            self._restart(seat, delay if backoff else None)
        elif verdict == "give_up":
            self._give_up(seat, reason)
        else:
            (self._remove if verdict == "evict" else self._leave_stopped)(seat, reason)
            self._start_waiting(seat)

    def _forgive_if_long_lived(self, seat: Seat) -> None:
        if seat.streak and not getattr(seat.child.actor_class, "reports_health", False):
            age = self._actor_cell.system.clock.monotonic() - seat.started_at
            if age >= self._budget.max_seconds:
                seat.streak = 0

    def _restart(self, seat: Seat, delay: float | None) -> None:
        self._stop_group_of(seat)
        if delay is None:
            self._start_waiting(seat)
            return
        timers, cell = self._actor_cell.system.timers, self._actor_cell
        action = Action(BaseSupervisor._backoff_ended, (seat, seat.restarts))
        if delay == 0 and timers.driven:
            seat.pending = timers.next_step(cell.append, action)
        else:
            seat.pending = timers.after(delay, cell.append, action)

    def _backoff_ended(self, ticket: tuple[Seat, int]) -> None:
        seat, restarts = ticket
        if seat.restarts == restarts and self._seats.get(seat.child.id) is seat:
            self.skip_backoff(seat.child.id)

    def _stop_group_of(self, seat: Seat) -> None:
        """Stop the siblings that restart along with `seat`, and mark them as restarting."""

    def _start_waiting(self, seat: Seat) -> None:
        """Start whoever can start, now that `seat` no longer holds anyone up."""
        if seat.status == "restarting":
            self._start_again(seat)

    def _start_again(self, seat: Seat) -> bool:
        cause = self._start(seat)
        if cause is not None:
            # Judged in a later turn, so that the mailbox is served between attempts.
            seat.pending = cause
            self._actor_cell.append(Action(BaseSupervisor._judge_failed_start, seat))
        return cause is None

    def _give_up(self, seat: Seat, reason: Reason) -> None:
        budget, cause = self._budget, self._cause_of(seat, reason)
        error = GaveUp(
            f"{self._name} gave up: child {seat.child.id!r} ended with {summary(cause)} after "
            f"{budget.max_restarts} restarts within {budget.max_seconds:g} s",
            seat.child.id,
        )
        error.__cause__ = cause if isinstance(cause, BaseException) else None
        self.actor_ref._gave_up = error  # type: ignore[attr-defined]
        log.error(
            "supervisor_gave_up", supervisor=self._name, child=seat.child.id, cause=summary(cause)
        )
        self._actor_cell.signal("shutdown")

    @staticmethod
    def _cause_of(seat: Seat, reason: Reason) -> Reason:
        # A supervisor that gave up exits with plain `shutdown`, which would hide the first cause.
        cell = seat.mailbox
        return (isinstance(cell, Cell) and getattr(cell.ref, "_gave_up", None)) or reason

    # Stopping

    def _stop_one(self, seat: Seat) -> None:
        self._await_stop(seat, self._ask_to_stop(seat), seat.child.shutdown_seconds)

    def _ask_to_stop(self, seat: Seat) -> Cell | None:
        cell = seat.release(self._actor_cell)
        if cell is None:
            return None
        self._forgive_if_long_lived(seat)
        if seat.child.shutdown_seconds == 0:
            cell.kill()
        else:
            cell.signal("shutdown")
        return cell

    def _await_stop(self, seat: Seat, cell: Cell | None, seconds: float | None) -> None:
        if cell is None:
            return
        stopping.await_end(cell, seconds, self._actor_cell)
        reason = cell.reason
        if reason is not None and not is_clean(reason) and seat.child.shutdown_seconds != 0:
            seat.last_crash = reason
            self.on_unclean_stop(seat.child, reason)

    def _stop_all(self, seats: Sequence[Seat]) -> None:
        raise NotImplementedError

    def _stop_children(self) -> None:
        """Called by the cell on every way out, so that no child outlives its supervisor."""
        seats = list(self._seats.values())
        if self._actor_cell.leaving == "killed":
            for seat in reversed(seats):
                stopping.kill_if_midway(seat, self._actor_cell, seat is self._starting)
        self._stop_all(seats)
        if self._actor_cell.seat is None:  # Else the next incarnation may take the seats over.
            for seat in seats:
                seat.vacate("shutdown")
        if "_crash_log" in vars(self):
            self._crash_log.flush()

    def _leave_stopped(self, seat: Seat, reason: Reason) -> None:
        if self._keeps_stopped_children and seat.child.restart != "temporary":
            seat.vacate(reason)
        else:
            self._remove(seat, reason)

    def _remove(self, seat: Seat, reason: Reason) -> None:
        del self._seats[seat.child.id]
        self._failed_starts.pop(seat, None)
        seat.vacate(reason)

    # Logging

    @property
    def _name(self) -> str:
        seat = self._actor_cell.seat
        return type(self).__name__ if seat is None else str(seat.child.id)

    @functools.cached_property
    def _crash_log(self) -> Throttle:
        return Throttle(log, self._actor_cell.system.timers, supervisor=self._name)

    def _log_crash(self, event: str, child: Child, reason: Reason, **fields: object) -> None:
        if isinstance(reason, BaseException):
            fields["exc_info"] = reason
        self._crash_log.emit(logging.ERROR, event, child=child.id, reason=summary(reason), **fields)
