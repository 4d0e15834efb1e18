"""The ref of a supervisor, through which its children are managed."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Literal

import pykka

from supervisors.actors.cell import ActorCell
from supervisors.actors.pykka_compat import ProxyCall
from supervisors.actors.ref import Ref
from supervisors.errors import ChildNotFound
from supervisors.supervision.child import Child
from supervisors.supervision.child_record import ChildRecord, Status, record_of
from supervisors.supervision.child_ref import ChildRef
from supervisors.supervision.tree import Node, snapshot


@dataclass(frozen=True, slots=True)
class ChildInfo:
    """One row of `which_children`. `ref` is the incarnation that is running, if any."""

    id: Hashable
    status: Status
    ref: pykka.ActorRef[Any] | None
    type: Literal["worker", "supervisor"]


@dataclass(frozen=True, slots=True)
class ChildCounts:
    """The answer of `count_children`. Only `active` is limited to running children."""

    specs: int
    active: int
    workers: int
    supervisors: int


class SupervisorRef(Ref):
    """A supervisor's ref. `child` and `tree` never wait; the other calls wait for their turn."""

    def start_child(self, child: Child) -> Any:
        """Add a child at the end of the order, and return a ref that follows it."""
        return self._call("start_child", child)

    def terminate_child(self, id: Hashable) -> None:
        """Stop a child as a shutdown would, and do not restart it."""
        self._call("terminate_child", id)

    def restart_child(self, id: Hashable) -> Any:
        """Start a stopped child again."""
        return self._call("restart_child", id)

    def delete_child(self, id: Hashable) -> None:
        """Forget a stopped child."""
        self._call("delete_child", id)

    def which_children(self) -> list[ChildInfo]:
        """The children, in start order."""
        children: list[ChildInfo] = self._call("which_children")
        return children

    def count_children(self) -> ChildCounts:
        children = self.which_children()
        supervisors = sum(child.type == "supervisor" for child in children)
        active = sum(child.status == "running" for child in children)
        return ChildCounts(len(children), active, len(children) - supervisors, supervisors)

    def child(self, id: Hashable) -> Any:
        """A ref that follows the child across restarts. A supervisor's is a `SupervisorRef`."""
        records = records_under(self._cell)
        if (found := records.get(id)) is None:
            raise not_found(id, records)
        return child_ref(found)

    def tree(self, limit: int | None = None) -> Node:
        """A snapshot of this supervisor and all below it, with at most `limit` children each."""
        record, actor = record_of(self._cell), self._cell.actor
        if record is not None:
            return snapshot(record, limit)
        node = Node(
            id=self.actor_class.__name__,
            kind="supervisor",
            status="running" if self.is_alive() else "stopped",
            mailbox=self._cell.qsize(),
        )
        return node if actor is None else actor.describe(node, limit)

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the supervisor has ended, and say whether it has.

        Raises `GaveUp` if it ran out of restarts.
        """
        cell = self._cell
        if not cell.wait(timeout):
            return False
        if cell.exit_cause is not None:
            raise cell.exit_cause
        return True

    def _call(self, method: str, *args: object) -> Any:
        return self.ask(ProxyCall((method,), args, {}))


class _ChildSupervisorRef(ChildRef, SupervisorRef):
    """Follows a child that is itself a supervisor."""


def child_ref(record: ChildRecord) -> ChildRef:
    return _ChildSupervisorRef(record) if record.child.is_supervisor else ChildRef(record)


def records_under(supervisor: ActorCell) -> dict[Hashable, ChildRecord]:
    """A supervisor's records. While it is being restarted, those that it will take over."""
    record = record_of(supervisor)
    if record is not None and record.children:
        return record.children
    return getattr(supervisor.actor, "_child_records", {})


def not_found(id: Hashable, records: dict[Hashable, ChildRecord]) -> ChildNotFound:
    known = ", ".join(map(repr, list(records)[:10])) or "none"
    return ChildNotFound(f"there is no child {id!r}; the children are: {known}", id)
