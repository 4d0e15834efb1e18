"""A child's place under its supervisor. It outlasts each incarnation that sits in it."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Literal

import pykka

from supervisors.actors.cell import ActorCell
from supervisors.actors.future import is_settled
from supervisors.actors.lifetime import Lifetime, Reason, fork_safe_lock
from supervisors.actors.mailbox import Action, ChildEnvelope, Mailbox, refuse
from supervisors.actors.pykka_compat import Envelope

if TYPE_CHECKING:
    from supervisors.actors.timers import Timer
    from supervisors.supervision.child import Child

Status = Literal["running", "restarting", "stopped"]

# Held while messages move out of a dead mailbox. Two movers at once would reorder them.
# Also held while a seat changes hands, which the thread of a killed supervisor could race.
_moving = fork_safe_lock()


class ChildRecord(Lifetime):
    """The supervisor's record of one child, and the inbox of the ref that follows it.

    While the child is down, its messages wait in the dead incarnation's mailbox. As a `Lifetime`, the
    seat ends when the child has stopped and is not about to be restarted.
    """

    __slots__ = (
        "actor",
        "child",
        "children",
        "excused",
        "last_crash",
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
        self.actor: pykka.Actor | None = None
        self.pending: Timer | Reason | None = None
        """What a restart is waiting for: its backoff, or the verdict on a failed start."""
        self.children: dict[Hashable, ChildRecord] | None = None
        """A supervisor's seats, kept here so that its next incarnation can take them over."""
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

    def waits_for(self, supervisor: ActorCell) -> bool:
        """Is the child down until `supervisor` restarts it, or one of its ancestors?"""
        own = self.supervisor
        if self.mailbox is not None and not self.mailbox.closed:
            return False
        return own is supervisor or bool(
            own.closed and own.record and own.record.waits_for(supervisor)
        )

    def qsize(self) -> int:
        return 0 if self.mailbox is None else len(self.mailbox.queue)

    def put(self, envelope: Envelope[Any]) -> ChildEnvelope:
        kept = ChildEnvelope(envelope.message, envelope.reply_to)
        self.send(kept)
        return kept

    def send(self, kept: ChildEnvelope) -> None:
        mailbox = self.mailbox or self._waiting_room()
        mailbox.append(kept)
        # The mailbox may have been emptied, for the last time, just before that append.
        if mailbox.closed:
            with _moving:
                self._forward(mailbox)

    def sift(self, cell: ActorCell) -> list[Any]:
        """Take from a dead incarnation's mailbox all that was meant for it alone."""
        with _moving:
            entries = cell.take_all()
            cell.queue.extendleft(
                entry for entry in reversed(entries) if type(entry) is ChildEnvelope
            )
        return [entry for entry in entries if type(entry) is not ChildEnvelope]

    def hand_over(self, child: Child, supervisor: ActorCell) -> None:
        """Give the seat to a new incarnation of its supervisor."""
        with _moving:
            self.cancel_restart()
            self.child, self.supervisor = child, supervisor
            self.status, self.reason = "restarting", None
            self.streak, self.excused = 0, False

    def occupy(self, cell: ActorCell, supervisor: ActorCell) -> bool:
        """Seat a new incarnation, with the messages that waited, unless `supervisor` is dead."""
        with _moving:
            if supervisor.closed:
                return False
            self.actor, self.started_at = cell.actor, supervisor.system.clock.monotonic()
            previous = self.mailbox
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
        """Is this an exit for `supervisor` to judge? One that it caused is not."""
        with _moving:
            if supervisor.closed or self.mailbox is not cell or self.status != "running":
                return False
            self.status = "restarting"
            return True

    def end_backoff(self, supervisor: ActorCell) -> bool:
        """Cancel the backoff, if there is one. A dead `supervisor` must spare its successor's."""
        with _moving:
            if supervisor.closed or not isinstance(self.pending, list):
                return False
            self.cancel_restart()
            return True

    def report_exit(self, cell: ActorCell) -> None:
        if not self.supervisor.closed:
            self.supervisor.append(Action(self.supervisor.actor_class._child_exited, cell))  # type: ignore[attr-defined]

    def vacate(self, reason: Reason) -> None:
        """Record that no incarnation will follow, unless `restart_child` asks for one."""
        self.cancel_restart()
        self.status, self.actor = "stopped", None
        if self.mailbox is not None and self.mailbox.queue:
            with _moving:
                self._forward(self.mailbox)
        if self.children:
            for record in list(self.children.values()):
                record.vacate("shutdown")
        self._announce(reason)

    def cancel_restart(self) -> None:
        pending, self.pending = self.pending, None
        if isinstance(pending, list):
            pending.cancel()

    def _waiting_room(self) -> Mailbox:
        with _moving:
            if self.mailbox is None:
                room = Mailbox()
                room.closed = True
                self.mailbox = room
            return self.mailbox

    def _forward(self, dead: Mailbox) -> None:
        current = self.mailbox
        assert current is not None
        if current is not dead:
            self._move(dead, current)
        # Read after the move: `vacate` may have found the mailbox empty just before it.
        if self.status == "stopped":
            for entry in current.take_all():
                refuse(entry, self)

    def _move(self, source: Mailbox, target: Mailbox) -> None:
        for entry in source.take_all():
            if type(entry) is ChildEnvelope and not is_settled(entry.reply_to):
                target.append(entry)
            else:
                refuse(entry, self)
