"""The supervisors at the top of a runtime's tree."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from supervisors import Child, DynamicSupervisor, Node, Supervisor
from supervisors.lowlevel import ChildExit, children_of, snapshot_of


class Root(Supervisor):
    """However it is stopped, `ActorRegistry.stop_all` included, the runtime winds down first."""

    use_daemon_thread = True

    def __init__(self, children: Sequence[Child], wind_down: Callable[[], None]) -> None:
        super().__init__(children)
        self._wind_down = wind_down

    def on_stop(self) -> None:
        self._wind_down()

    def describe(self, node: Node, limit: int | None) -> Node:
        # A limit is for what users add, and must not hide a whole branch.
        branches = [snapshot_of(ref, limit) for ref in children_of(self.actor_ref).values()]
        return dataclasses.replace(super().describe(node, 0), children=tuple(branches))


class Branch(DynamicSupervisor):
    """Unlike a plain supervisor, it puts back after a restart the children that were added."""

    registered = False

    def __init__(self, records: dict[Hashable, Child]) -> None:
        super().__init__()
        self._records = records

    def initial_children(self) -> Sequence[Child]:
        return list(self._records.values())

    def start_child(self, child: Child) -> Any:
        ref = super().start_child(child)
        if child.restart != "temporary":
            self._records[child.id] = child
        return ref

    def terminate_child(self, id: Hashable) -> None:
        self._records.pop(id, None)
        super().terminate_child(id)

    def eviction_limit(self, child: Child) -> Any:
        # With a shared budget, one crashing child would take the others down with it.
        return child.evict_after or "never"

    def on_child_exit(self, exit: ChildExit) -> None:
        super().on_child_exit(exit)
        if exit.verdict != "restart":
            self._records.pop(exit.child.id, None)
