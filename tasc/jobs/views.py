"""What the tree, the REPL and Prometheus show of a pool, and what a runtime needs of one."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from supervisors import Actor, Node
from supervisors.lowlevel import Described
from tasc.execution.executor import Executor
from tasc.jobs.lifecycle import PURGED, JobStatus
from tasc.jobs.settings import PoolSpec


class JobSummary(NamedTuple):
    """A job without its arguments or its result."""

    id: Any
    name: str
    status: JobStatus
    attempts: int
    at: float
    error: str | None


class PoolCounts(NamedTuple):
    by_status: Mapping[JobStatus, int]
    """For an end, how many have ever reached it in this process."""
    oldest_waiting: float | None
    """For how many seconds it has waited."""
    is_paused: bool


class PoolRun(Protocol):
    """A pool in a runtime's tree. Deadlines are on `time.monotonic()`."""

    spec: PoolSpec
    executor: Executor

    @property
    def has_ended(self) -> bool: ...
    def state(self) -> tuple[str | None, Mapping[JobStatus, int]]:
        """Its status if that is not plain, and such counts as need no store."""

    def start(self) -> Callable[[], None]:
        """Begin to run jobs. Returns a function that waits for that, and raises if it cannot."""

    def resize(self, spec: PoolSpec) -> None:
        """`spec` differs from its own in nothing but the size."""

    def counts(self) -> PoolCounts: ...
    def summaries(self, limit: int) -> list[JobSummary]: ...
    def begin_stop(self) -> None: ...
    def wait_until_idle(self, deadline: float) -> bool: ...
    def end_stop(self) -> object:
        """Cut off what still runs."""

    def release(self) -> None: ...


class PoolNode(Actor, Described):
    """Jobs are plain records that outlast it, so its crash or restart costs none."""

    registered = False

    def __init__(self, run: PoolRun) -> None:
        super().__init__()
        self._run = run

    def describe(self, node: Node, limit: int | None) -> Node:
        settings, (status, counts) = self._run.spec.settings, self._run.state()
        facts = [*["durable"] * settings.durable, f"size {settings.size}"]
        facts += [f"{n:,} {each}" for each, n in counts.items() if n and each is not PURGED]
        detail = ", ".join(facts)
        return dataclasses.replace(node, kind="pool", status=status or node.status, detail=detail)
