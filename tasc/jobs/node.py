"""A pool's place in the supervision tree."""

import dataclasses

from supervisors import Actor, Node
from supervisors.lowlevel import Described
from tasc.jobs.dispatcher import Dispatcher
from tasc.jobs.lifecycle import PURGED


class PoolNode(Actor, Described):
    """Jobs are plain records that outlast it, so its crash or restart costs none."""

    registered = False

    def __init__(self, dispatcher: Dispatcher) -> None:
        super().__init__()
        self._dispatcher = dispatcher

    def describe(self, node: Node, limit: int | None) -> Node:
        dispatcher = self._dispatcher
        counts = dispatcher.table.counts
        facts = [f"size {dispatcher.spec.settings.size}"]
        facts += [f"{n:,} {status}" for status, n in counts.items() if n and status is not PURGED]
        status = "closed" if dispatcher.is_closed else node.status
        return dataclasses.replace(node, kind="pool", status=status, detail=", ".join(facts))
