"""What a runtime built on `supervisors` needs, and an application does not.

This module is the seam between `supervisors` and `tasc`, which are released together. It is not
covered by the promise of compatibility.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import pykka

from supervisors.actors.actor import Actor
from supervisors.actors.cell import ActorCell
from supervisors.actors.lifetime import Lifetime, Reason, fork_safe_lock, is_clean, release_frames
from supervisors.actors.ref import ChildRef, Ref
from supervisors.actors.timers import Timer, Timers
from supervisors.actors.waiting import Waiters, block, suspend, wake_all
from supervisors.actors.workers import OwnThread, Workers
from supervisors.log import Log, Throttle, one_line, printable, safe_repr, summary
from supervisors.supervision.base import ChildExit
from supervisors.supervision.child import Child
from supervisors.supervision.signals import lifetime_of
from supervisors.supervision.supervisor_ref import SupervisorRef, child_ref
from supervisors.supervision.tree import Described, Node, snapshot

__all__ = [
    "ActorCell",
    "ChildExit",
    "Described",
    "Lifetime",
    "Log",
    "OwnThread",
    "Reason",
    "Throttle",
    "Timer",
    "Timers",
    "Waiters",
    "Workers",
    "backlog_gauge",
    "block",
    "cell_of",
    "child_of",
    "children_of",
    "excuse_next_crash",
    "fork_safe_lock",
    "is_clean",
    "last_crash_of",
    "lasting",
    "lifetime_of",
    "one_line",
    "printable",
    "release_frames",
    "safe_repr",
    "snapshot_of",
    "summary",
    "suspend",
    "wake_all",
]


def cell_of(actor: Actor) -> ActorCell:
    """The cell that runs `actor`, for `dispatch` and `signal`."""
    return actor._actor_cell


def excuse_next_crash(actor: Actor) -> None:
    """Keep the crash that `actor` is about to have from lengthening its streak."""
    record = actor._actor_cell.record
    if record is not None:
        record.excused = True


def lasting(ref: pykka.ActorRef[Any]) -> tuple[pykka.ActorRef[Any], Lifetime]:
    """The ref that follows this actor across restarts, and the life that ends when they do."""
    if isinstance(ref, ChildRef):
        return ref, ref._record
    if isinstance(ref, Ref) and (record := ref._cell.record) is not None:
        return child_ref(record), record
    return ref, lifetime_of(ref)


def backlog_gauge(ref: pykka.ActorRef[Any]) -> Callable[[], int]:
    """A function that says how many messages wait for the actor."""
    if isinstance(ref, Ref) and not isinstance(ref, ChildRef):
        return ref._cell._make_queue().__len__
    return getattr(ref.actor_inbox, "qsize", int)


def children_of(ref: pykka.ActorRef[Any]) -> dict[Hashable, ChildRef]:
    """A supervisor's children, read without waiting for its turn. Other actors have none."""
    records = ref._record.children if isinstance(ref, ChildRef) else None
    if records is None and isinstance(ref, SupervisorRef) and not isinstance(ref, ChildRef):
        records = getattr(ref._cell.actor, "_child_records", None)
    return {id: child_ref(record) for id, record in (records or {}).copy().items()}


def child_of(ref: ChildRef) -> Child:
    return ref._record.child


def last_crash_of(ref: pykka.ActorRef[Any]) -> Reason | None:
    return ref._record.last_crash if isinstance(ref, ChildRef) else None


def snapshot_of(ref: ChildRef | SupervisorRef, limit: int | None) -> Node:
    return snapshot(ref._record, limit) if isinstance(ref, ChildRef) else ref.tree(limit)
