"""A frozen snapshot of a supervision tree."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from supervisors.supervision.child_record import ChildRecord
from supervisors.text import one_line, safe_repr, summary

DRAWN_CHILDREN = 20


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
        return "\n".join(prefix + text for prefix, text in self._lines("", ""))

    @property
    def name(self) -> str:
        """The id as one line of plain text."""
        return one_line(self.id) if isinstance(self.id, str) else safe_repr(self.id)

    def walk(self) -> Iterator[Node]:
        """This node and all below it, parents first."""
        yield self
        for child in self.children:
            yield from child.walk()

    def _lines(self, first: str, rest: str) -> Iterator[tuple[str, str]]:
        facts = [self.name, self.status, self.strategy, self.detail]
        facts += [self.restarts and f"restarts={self.restarts}"]  # type: ignore[list-item]
        facts += [self.mailbox and f"mailbox={self.mailbox}", self.last_error]  # type: ignore[list-item]
        yield first, "  ".join(fact for fact in facts if fact)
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
            yield rest + "└── ", f"… {hidden:,} more ({counts} in all)"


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
