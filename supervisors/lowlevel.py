"""What a runtime built on `supervisors` needs, and an application does not.

This module is the seam between `supervisors` and `tasc`, which are released together. It is not
covered by the promise of compatibility. All that it imports from `supervisors` it also exports.
"""

# ruff: noqa: F401

from collections.abc import Hashable, Sized
from typing import Any

import pykka

from supervisors.actors.actor import Actor, cell_of
from supervisors.actors.cell import ActorCell
from supervisors.actors.lifetime import (
    Lifetime,
    Reason,
    Waiters,
    Wakeup,
    block,
    creation_lock,
    is_clean,
    release_frames,
    suspend,
    wake_all,
)
from supervisors.actors.loop import (
    NOT_UNDER_GEVENT,
    Awaiter,
    EventLoop,
    cancel_soon,
    is_coroutine,
    is_patched_by_gevent,
)
from supervisors.actors.mailbox import Action
from supervisors.actors.timers import Throttle, Timer, Timers
from supervisors.interrupts import (
    Taker,
    after_fork,
    fork_safe_lock,
    guarded,
    run_or_repair,
    run_shielded,
    shielded_packages,
)
from supervisors.log import (
    Log,
    format_traceback,
    formattable,
    log_queue,
    one_line,
    printable,
    render_for_logging,
    safe_repr,
    signature_of,
    summary,
)
from supervisors.supervision.child import Child
from supervisors.supervision.child_record import record_of
from supervisors.supervision.links import lifetime_of, resolved, tell_past_limit
from supervisors.supervision.refs import (
    ChildRef,
    Described,
    Node,
    SupervisorRef,
    child_ref,
    records_under,
    snapshot,
)
from supervisors.supervision.supervisor import ChildExit


def excuse_next_crash(actor: Actor) -> None:
    """Keep the crash that `actor` is about to have from lengthening its streak."""
    if (record := record_of(cell_of(actor))) is not None:
        record.excused = True


def lasting(ref: pykka.ActorRef[Any]) -> tuple[pykka.ActorRef[Any], Lifetime]:
    """The ref that follows this actor across restarts, and the lifetime that ends when they do."""
    ref = resolved(ref)
    if isinstance(ref, ChildRef):
        return ref, ref.actor_inbox
    lifetime = lifetime_of(ref)
    record = record_of(lifetime) if isinstance(lifetime, ActorCell) else None
    if record is not None:
        return child_ref(record), record
    return ref, lifetime


def backlog_of(ref: pykka.ActorRef[Any]) -> Sized:
    """Its length is how many messages wait for the actor."""
    inbox: Any = ref.actor_inbox
    return inbox.ensure_queue() if isinstance(inbox, ActorCell) else _Backlog(inbox)


class _Backlog:
    __slots__ = ("_inbox",)

    def __init__(self, inbox: Any) -> None:
        self._inbox = inbox

    def __len__(self) -> int:
        return self._inbox.qsize() if hasattr(self._inbox, "qsize") else 0


def children_of(ref: pykka.ActorRef[Any]) -> dict[Hashable, ChildRef]:
    """A supervisor's children, read without waiting for its turn. Other actors have none."""
    if isinstance(ref, ChildRef):
        records = ref.actor_inbox.children or {}
    elif isinstance(ref, SupervisorRef):
        records = records_under(ref.actor_inbox)
    else:
        return {}
    return {id: child_ref(record) for id, record in records.copy().items()}


def child_of(ref: ChildRef) -> Child:
    return ref.actor_inbox.child


def last_crash_of(ref: pykka.ActorRef[Any]) -> Reason | None:
    return ref.actor_inbox.last_crash if isinstance(ref, ChildRef) else None


def snapshot_of(ref: ChildRef | SupervisorRef, limit: int | None) -> Node:
    return snapshot(ref.actor_inbox, limit) if isinstance(ref, ChildRef) else ref.tree(limit)
