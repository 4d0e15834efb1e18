"""A runtime's part in a cluster, and how it shows in the tree."""

from __future__ import annotations

import dataclasses
from collections import Counter
from typing import Any

from supervisors import Actor, Node
from supervisors.lowlevel import Described
from tasc.cluster.home import SharedHome
from tasc.cluster.link import Link
from tasc.cluster.records import shown_part
from tasc.execution.site import Site
from tasc.runtime_settings import RuntimeSettings
from tasc.tasks.scheduler import Scheduler


class Cluster:
    def __init__(self, settings: RuntimeSettings, site: Site) -> None:
        """Raises `StoreError`."""
        assert settings.store is not None
        self.link = Link(settings.store, settings.namespace, site.node, settings.lease, site.system)
        self.has_a_node = False
        self.link.start()

    def home(self, scheduler: Scheduler) -> SharedHome:
        return SharedHome(self.link, scheduler)

    def close(self, deadline: float) -> None:
        self.link.close(deadline)

    def state(self) -> dict[str, Any]:
        return {"url": str(self.link.url), "problem": self.link.problem}

    def nodes(self) -> list[dict[str, Any]]:
        mirror, this = self.link.replica.mirror, self.link.replica.session
        owns, stands_by = Counter[str](), Counter[str]()
        for scheduler in list(mirror.schedulers):
            for dossier in mirror.of(scheduler):
                members = mirror.members(dossier)
                owns.update(members[:1])
                stands_by.update(members[1:])
        return [
            {"name": name, "owns": owns[id], "stands_by": stands_by[id], "is_this": id == this}
            for id, name in mirror.nodes.copy().items()
        ]


class StoreNode(Actor, Described):
    """A restart of it gives the node a new session. It lists what no scheduler here follows."""

    registered = False

    def __init__(self, cluster: Cluster) -> None:
        super().__init__()
        self._link = cluster.link
        if cluster.has_a_node:
            self._link.reconnect("the store's node in the tree was restarted")
        cluster.has_a_node = True

    def describe(self, node: Node, limit: int | None) -> Node:
        replica, problem = self._link.replica, self._link.problem
        strangers = [
            Node(
                id=shown_part(name),
                kind="stored",
                status="not started here",
                detail=f"{len(dossiers):,} stored task{'s' * (len(dossiers) > 1)}",
            )
            for name, dossiers in replica.mirror.schedulers.copy().items()
            if dossiers and name not in replica.followers
        ]
        return dataclasses.replace(
            node,
            status="down" if problem else node.status,
            last_error=problem or node.last_error,
            detail=str(self._link.url),
            children=tuple(strangers[:limit]),
        )
