"""What a supervisor keeps of one child. It outlasts each of the child's incarnations."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Literal, cast

import pykka

from supervisors.actors.cell import ActorCell
from supervisors.actors.future import is_settled
from supervisors.actors.lifetime import Lifetime, Reason, tell_watcher
from supervisors.actors.mailbox import Action, ChildEnvelope, Limit, Mailbox, refuse
from supervisors.actors.pykka_compat import Envelope
from supervisors.actors.timers import Timer
from supervisors.forks import fork_safe_lock
from supervisors.interrupts import run_shielded
from supervisors.supervision.child import Child

Status = Literal["running", "restarting", "stopped"]

# Held while messages move out of a dead mailbox, since two movers at once would reorder them.
# Also held while a record changes supervisor: a killed one's thread may still be acting on it.
# So a method that is passed a dead `supervisor` can only stop the child, and only until the
# successor takes the record.
_moving = fork_safe_lock()


def record_of(cell: ActorCell) -> ChildRecord | None:
    """`None` if the actor has no supervisor."""
    return cast("ChildRecord | None", cell.parent)


class ChildRecord(Lifetime):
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
        cell = self.mailbox if isinstance(self.mailbox, ActorCell) else None
        if cell is not None and cell.runs_on_this_thread():
            return True
        return (cell is None or cell.closed) and self.supervisor.runs_on_this_thread()

    def awaits_on_this_thread(self) -> bool:
        return isinstance(cell := self.mailbox, ActorCell) and cell.awaits_on_this_thread()

    def waits_for(self, supervisor: ActorCell) -> bool:
        """Is the child down until `supervisor` restarts it, or one of its ancestors?"""
        own = self.supervisor
        if self.mailbox is not None and not self.mailbox.closed:
            return False
        above = record_of(own)
        return own is supervisor or bool(own.closed and above and above.waits_for(supervisor))

    # Crashes and restarts

    def count_start(self) -> None:
        self.restarts += isinstance(self.mailbox, ActorCell)

    def count_crash(self, reason: Reason) -> None:
        self.last_crash = reason
        self.streak += not self.excused

    def note_unclean_stop(self, reason: Reason) -> None:
        self.last_crash = reason

    def excuse_next_crash(self) -> None:
        self.excused = True

    def take_excuse(self) -> bool:
        excused, self.excused = self.excused, False
        return excused

    def reset_failures(self) -> None:
        self.streak = 0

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
            if supervisor.closed or not isinstance(cause := self.pending, BaseException):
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
            cell.queue.extendleft(
                entry for entry in reversed(entries) if type(entry) is ChildEnvelope
            )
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
            if not isinstance(cell, ActorCell) or (
                self.status != "running" and cell.reason is not None
            ):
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
