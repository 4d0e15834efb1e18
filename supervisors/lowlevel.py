"""What a runtime built on `supervisors` needs, and an application does not.

This module is the seam between `supervisors` and `tasc`, which are released together. It is not
covered by the promise of compatibility.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import pykka

from supervisors.actor import Actor
from supervisors.base import ChildExit
from supervisors.cell import Cell
from supervisors.child import Child
from supervisors.life import Life, Reason, fork_safe_lock, is_clean, release_frames
from supervisors.log import Log, Throttle, one_line, printable, safe_repr, summary
from supervisors.ref import ChildRef, Ref
from supervisors.signals import life_of
from supervisors.supervisor_ref import SupervisorRef, following
from supervisors.timers import Timer, Timers
from supervisors.tree import Described, Node, picture
from supervisors.waiting import Waiters, block, suspend, wake_all
from supervisors.workers import OwnThread, Workers

__all__ = [
    "Cell",
    "ChildExit",
    "Described",
    "Life",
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
    "life_of",
    "one_line",
    "picture_of",
    "printable",
    "release_frames",
    "safe_repr",
    "summary",
    "suspend",
    "wake_all",
]


def cell_of(actor: Actor) -> Cell:
    """The cell that runs `actor`, for `dispatch` and `signal`."""
    return actor._actor_cell


def excuse_next_crash(actor: Actor) -> None:
    """Keep the crash that `actor` is about to have from lengthening its streak."""
    seat = actor._actor_cell.seat
    if seat is not None:
        seat.excused = True


def lasting(ref: pykka.ActorRef[Any]) -> tuple[pykka.ActorRef[Any], Life]:
    """The ref that follows this actor across restarts, and the life that ends when they do."""
    if isinstance(ref, ChildRef):
        return ref, ref._seat
    if isinstance(ref, Ref) and (seat := ref._cell.seat) is not None:
        return following(seat), seat
    return ref, life_of(ref)


def backlog_gauge(ref: pykka.ActorRef[Any]) -> Callable[[], int]:
    """A function that says how many messages wait for the actor."""
    if isinstance(ref, Ref) and not isinstance(ref, ChildRef):
        return ref._cell._make_queue().__len__
    return getattr(ref.actor_inbox, "qsize", int)


def children_of(ref: pykka.ActorRef[Any]) -> dict[Hashable, ChildRef]:
    """A supervisor's children, read without waiting for its turn. Other actors have none."""
    seats = ref._seat.children if isinstance(ref, ChildRef) else None
    if seats is None and isinstance(ref, SupervisorRef) and not isinstance(ref, ChildRef):
        seats = getattr(ref._cell.actor, "_seats", None)
    return {id: following(seat) for id, seat in (seats or {}).copy().items()}


def child_of(ref: ChildRef) -> Child:
    return ref._seat.child


def last_crash_of(ref: pykka.ActorRef[Any]) -> Reason | None:
    return ref._seat.last_crash if isinstance(ref, ChildRef) else None


def picture_of(ref: ChildRef | SupervisorRef, limit: int | None) -> Node:
    return picture(ref._seat, limit) if isinstance(ref, ChildRef) else ref.tree(limit)
