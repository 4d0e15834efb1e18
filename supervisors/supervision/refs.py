"""Reaching a supervisor's children, across their restarts, and a snapshot of its tree."""

from __future__ import annotations

import heapq
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import pykka

from supervisors.actors import pykka_compat
from supervisors.actors.actor import Ref
from supervisors.actors.cell import ActorCell
from supervisors.actors.mailbox import ChildEnvelope, failed_ask
from supervisors.actors.pykka_compat import ProxyCall, Stop
from supervisors.errors import ChildNotFound
from supervisors.log import one_line, safe_repr, summary
from supervisors.supervision.child import Child
from supervisors.supervision.child_record import ChildRecord, Status, record_of

DRAWN_CHILDREN = 20


class ChildRef(Ref):
    """Follows a child across restarts. Its inbox is the record, which holds messages meanwhile."""

    def __init__(self, record: ChildRecord) -> None:
        self._record = record

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ChildRef) and other.actor_inbox is self._record

    def __hash__(self) -> int:
        return hash(self._record)

    def __str__(self) -> str:
        return str(self._record)

    @property
    def _cell(self) -> ActorCell:  # type: ignore[override]
        return self._record.current_cell()

    @property
    def actor_class(self) -> type[Any]:  # type: ignore[override]
        return self._record.child.actor_class

    @property
    def actor_inbox(self) -> ChildRecord:  # type: ignore[override]
        return self._record

    def is_alive(self) -> bool:
        return self._record.status != "stopped"

    def tell(self, message: Any) -> None:
        record = self._record
        if record.status == "stopped":
            raise pykka.ActorDeadError(f"{self} not found")
        if record.limit is None:
            record.send(ChildEnvelope(message))
        else:
            record.limit.admit(record, message, record.send, ChildEnvelope(message))

    def proxy_even_if_stopped(self) -> Any:
        """pykka makes no proxy of a dead actor, but a child that names one must still restart."""
        proxy = _SeeminglyAlive(self._record).proxy()
        proxy.actor_ref = self
        return proxy

    def ask(self, message: Any, *, block: bool = True, timeout: float | None = None) -> Any:
        if type(message) is not Stop:
            return super().ask(message, block=block, timeout=timeout)
        # A stop is for this incarnation alone. Kept for the next, it would stop that one too.
        try:
            incarnation = Ref(self._cell)
        except pykka.ActorDeadError as error:
            return failed_ask(error, block)
        return incarnation.ask(message, block=block, timeout=timeout)

    def _actor(self) -> pykka.Actor | None:
        # A proxy only reads names from it, so a blank instance serves before the first start.
        return self._record.actor or object.__new__(self.actor_class)


class _SeeminglyAlive(ChildRef):
    def is_alive(self) -> bool:
        return True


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
        """How many children it has, of each kind."""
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


class NamedRef(pykka_compat.RefBase):
    """The ref of whichever actor has a name. It looks the name up at each use."""

    def __init__(
        self, name: Hashable, whereis: Callable[[Hashable], pykka.ActorRef[Any] | None]
    ) -> None:
        self._name, self._whereis = name, whereis
        self.key = name, whereis

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NamedRef) and other.key == self.key

    def __hash__(self) -> int:
        return hash(self._name)

    def __str__(self) -> str:
        return f"the actor named {self._name!r}"

    def holder(self) -> pykka.ActorRef[Any]:
        if (ref := self._whereis(self._name)) is None:
            raise pykka.ActorDeadError(f"no actor has the name {self._name!r}")
        return ref

    @property
    def actor_class(self) -> type[Any]:  # type: ignore[override]
        return self.holder().actor_class

    @property
    def actor_urn(self) -> str:  # type: ignore[override]
        return self.holder().actor_urn

    @property
    def actor_inbox(self) -> Any:  # type: ignore[override]
        return self.holder().actor_inbox

    @property
    def actor_stopped(self) -> threading.Event:  # type: ignore[override]
        return self.holder().actor_stopped

    def is_alive(self) -> bool:
        return self._whereis(self._name) is not None

    def tell(self, message: Any) -> None:
        self.holder().tell(message)

    def ask(self, message: Any, *, block: bool = True, timeout: float | None = None) -> Any:
        try:
            holder = self.holder()
        except pykka.ActorDeadError as error:
            return failed_ask(error, block)
        return holder.ask(message, block=block, timeout=timeout)

    def _actor(self) -> pykka.Actor | None:
        return pykka_compat.actor_behind(self.holder())


# A frozen snapshot of a supervision tree.


@dataclass(frozen=True, slots=True, kw_only=True)
class Node:
    """One actor and all below it. `str()` draws it, and `node[id]` finds a child."""

    id: Hashable
    kind: str
    status: str
    strategy: str | None = None
    restarts: int = 0
    mailbox: int = 0
    last_error: str | None = None
    detail: str = ""
    children: tuple[Node, ...] = ()
    counts: tuple[tuple[str, int], ...] = ()
    """How many children have each status, those that a limit left out included."""

    def __getitem__(self, id: Hashable) -> Node:
        for child in self.children:
            if child.id == id:
                return child
        raise KeyError(id)

    def __iter__(self) -> Iterator[Node]:
        return iter(self.children)

    def __str__(self) -> str:
        return "\n".join(self._lines("", ""))

    @property
    def name(self) -> str:
        """The id as one line of plain text."""
        return one_line(self.id) if isinstance(self.id, str) else safe_repr(self.id)

    def walk(self) -> Iterator[Node]:
        """This node and all below it, parents first."""
        yield self
        for child in self.children:
            yield from child.walk()

    def _lines(self, first: str, rest: str) -> Iterator[str]:
        restarts = f"restarts={self.restarts}" if self.restarts else None
        mailbox = f"mailbox={self.mailbox}" if self.mailbox else None
        facts = [self.name, self.status, self.strategy, self.detail]
        facts += [restarts, mailbox, self.last_error]
        yield first + "  ".join(fact for fact in facts if fact)
        shown = self.children
        if len(shown) > DRAWN_CHILDREN:
            shown = tuple(heapq.nsmallest(DRAWN_CHILDREN, shown, key=lambda n: not n.last_error))
        hidden = sum(count for _, count in self.counts) - len(shown)
        for index, child in enumerate(shown, 1):
            last = index == len(shown) and hidden <= 0
            branch, trunk = ("└── ", "    ") if last else ("├── ", "│   ")
            yield from child._lines(rest + branch, rest + trunk)
        if hidden > 0:
            counts = ", ".join(f"{count:,} {status}" for status, count in self.counts)
            yield f"{rest}└── … {hidden:,} more ({counts} in all)"


class Described:
    """A base for actors that add to their own node. `describe` may run on any thread."""

    def describe(self, node: Node, limit: int | None) -> Node:
        """`node` with this actor's details, and at most `limit` children."""
        return node


def snapshot(record: ChildRecord, limit: int | None) -> Node:
    actor = record.actor
    node = Node(
        id=record.child.id,
        kind="supervisor" if record.child.is_supervisor else "worker",
        status=record.status,
        restarts=record.restarts,
        mailbox=record.qsize(),
        last_error=None if record.last_crash is None else summary(record.last_crash),
    )
    return actor.describe(node, limit) if isinstance(actor, Described) else node


def snapshot_children(
    records: Sequence[ChildRecord], limit: int | None
) -> tuple[tuple[Node, ...], tuple[tuple[str, int], ...]]:
    """Nodes for the records, the troubled ones first if not all fit, and counts of them all."""
    counts = tuple(Counter(record.status for record in records).items())
    if limit is not None and len(records) > limit:
        records = heapq.nsmallest(limit, records, key=lambda record: record.last_crash is None)
    return tuple(snapshot(record, limit) for record in records), counts
