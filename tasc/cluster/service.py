"""A runtime's part in a cluster, and how it shows in the tree."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

from supervisors import Actor, Child, Node
from supervisors.lowlevel import Described
from tasc.cluster.backend import StoreBackend
from tasc.cluster.connection import StoreConnection
from tasc.cluster.store import TaskStore
from tasc.execution.env import ExecutionEnv
from tasc.options import RuntimeSettings
from tasc.tasks.scheduler import Scheduler
from tasc.values.showing import shown_part


class Cluster:
    def __init__(self, settings: RuntimeSettings, env: ExecutionEnv, tasks: TaskStore) -> None:
        assert settings.store is not None
        self._tasks = tasks
        self.connection = StoreConnection(
            settings.store, settings.namespace, env.node, settings.lease, env.system
        )

    def child_spec(self) -> Child:
        return Child("store", StoreNode, (self.connection, itertools.count()), evict_after="never")

    def backend(self, scheduler: Scheduler) -> StoreBackend:
        return StoreBackend(self.connection, self._tasks, scheduler)

    def close(self, deadline: float) -> None:
        self.connection.close(deadline)

    def state(self) -> dict[str, Any]:
        return {"url": str(self.connection.url), "problem": self.connection.problem}

    def nodes(self) -> list[str]:
        return list(self.connection.replica.mirror.nodes.values())

    def schedulers(self) -> list[str]:
        """Those that have stored tasks, be they started here or not."""
        stored = self.connection.replica.mirror.schedulers.copy()
        return [str(shown_part(name)) for name, tasks in stored.items() if tasks]


class StoreNode(Actor, Described):
    """A restart of it gives the node a new session. It lists what no scheduler here follows."""

    registered = False

    def __init__(self, connection: StoreConnection, starts: Iterator[int]) -> None:
        super().__init__()
        self._connection = connection
        if next(starts) > 0:
            connection.reconnect("the store's node in the tree was restarted")

    def describe(self, node: Node, limit: int | None) -> Node:
        replica, problem = self._connection.replica, self._connection.problem
        strangers = [
            Node(
                id=shown_part(name),
                kind="stored",
                status="not started here",
                detail=f"{len(stored_tasks):,} stored task{'s' * (len(stored_tasks) > 1)}",
            )
            for name, stored_tasks in replica.mirror.schedulers.copy().items()
            if stored_tasks and name not in replica.followers
        ]
        return dataclasses.replace(
            node,
            status="down" if problem else node.status,
            last_error=problem or node.last_error,
            detail=str(self._connection.url),
            children=tuple(strangers[:limit]),
        )
