"""A runtime's part in a cluster, and how it shows in the tree."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from supervisors import Actor, Child, Node
from supervisors.lowlevel import Described
from tasc.cluster.backend import StoreBackend
from tasc.cluster.connection import StoreConnection
from tasc.cluster.store import TaskStore, stored_tasks
from tasc.errors import StoreError
from tasc.execution.env import ExecutionEnv
from tasc.options import RuntimeSettings
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.views import BROKEN
from tasc.values.showing import key_part


class Cluster:
    def __init__(self, settings: RuntimeSettings, env: ExecutionEnv, tasks: TaskStore) -> None:
        assert settings.store is not None
        self._tasks = tasks
        self.connection = StoreConnection(
            settings.store, settings.namespace, env.node, settings.lease, env.system
        )

    def child_spec(self) -> Child:
        return Child("store", StoreNode, (self, itertools.count()), evict_after="never")

    def backend(self, scheduler: Scheduler) -> StoreBackend:
        return StoreBackend(self.connection, self._tasks, scheduler)

    def close(self, deadline: float) -> None:
        self.connection.close(deadline)

    def state(self) -> dict[str, Any]:
        return {"url": str(self.connection.url), "problem": self.connection.problem}

    def nodes(self) -> list[str]:
        return list(self.connection.peers.names.values())

    def schedulers(self) -> list[str]:
        """Those that have stored tasks, be they started here or not."""
        return [] if self.connection.problem else self._tasks.schedulers(with_histories=False)

    def strangers(self, limit: int | None) -> list[Node]:
        """The schedulers that have stored tasks, and are not started here."""
        names = [
            name for name in self.schedulers() if key_part(name) not in self.connection.followers
        ]
        nodes = [_stranger(name, self._tasks.counts(name)) for name in names]
        return sorted(nodes, key=lambda node: node.last_error is None)[:limit]


def _stranger(name: str, counts: dict[str, int]) -> Node:
    wrong = [f"{counts[each]:,} {each}" for each in (*BROKEN, "dormant") if each in counts]
    return Node(
        id=name,
        kind="stored",
        status="not started here",
        detail=stored_tasks(sum(counts.values())),
        last_error=", ".join(wrong) or None,
    )


class StoreNode(Actor, Described):
    """A restart of it gives the node a new session. It lists what no scheduler here follows."""

    registered = False

    def __init__(self, cluster: Cluster, starts: Iterator[int]) -> None:
        super().__init__()
        self._cluster = cluster
        if next(starts) > 0:
            cluster.connection.reconnect("the store's node in the tree was restarted")

    def describe(self, node: Node, limit: int | None) -> Node:
        connection, strangers = self._cluster.connection, []
        problem = connection.problem
        try:
            strangers = self._cluster.strangers(limit)
        except StoreError as error:
            problem = str(error)
        return dataclasses.replace(
            node,
            status="down" if problem else node.status,
            last_error=problem or node.last_error,
            detail=str(connection.url),
            children=tuple(strangers),
        )
