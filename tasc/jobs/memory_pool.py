"""A pool in memory, as its runtime sees it."""

from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

from tasc.execution.env import ExecutionEnv
from tasc.jobs import shutdown
from tasc.jobs.dispatcher import Dispatcher
from tasc.jobs.lifecycle import ENDS, WAITING, JobStatus
from tasc.jobs.pool import Pool
from tasc.jobs.settings import PoolSpec
from tasc.jobs.views import JobSummary, PoolCounts, PoolRun


class RuntimePool(Pool):
    def __init__(self, dispatcher: Dispatcher, closer: shutdown.Closer) -> None:
        self._dispatcher, self._closer = dispatcher, closer


class RunningPool(PoolRun, Protocol):
    @property
    def pool(self) -> Pool: ...


class MemoryPoolRun:
    def __init__(self, spec: PoolSpec, env: ExecutionEnv, on_ended: Callable[[], object]) -> None:
        self._dispatcher = dispatcher = Dispatcher(spec, env)
        self._closer = shutdown.Closer(dispatcher, on_ended)
        self.spec, self.executor = spec, dispatcher.executor
        self.pool: Pool = RuntimePool(dispatcher, self._closer)

    def start(self) -> Callable[[], None]:
        return lambda: None

    def resize(self, spec: PoolSpec) -> None:
        self.spec = spec
        self._dispatcher.resize(spec)

    @property
    def has_ended(self) -> bool:
        return self._dispatcher.is_closed and self._dispatcher.table.is_empty()

    def state(self) -> tuple[str | None, Mapping[JobStatus, int]]:
        paused = "paused" if self._dispatcher.gate.is_paused else None
        return "closed" if self._dispatcher.is_closed else paused, self._dispatcher.table.counts

    def counts(self) -> PoolCounts:
        table, now = self._dispatcher.table, self.executor.env.system.clock.time()
        since = table.oldest_waiting_since() if table.counts[WAITING] else None
        age = None if since is None else max(now - since, 0)
        return PoolCounts(table.counts.copy(), age, self._dispatcher.gate.is_paused)

    def summaries(self, limit: int) -> list[JobSummary]:
        return self._dispatcher.table.summaries(limit)

    def newest(self, status: JobStatus | None, before: float) -> Iterator[JobSummary]:
        return self._dispatcher.table.newest(status, before)

    def ask_running_jobs_to_end(self) -> None:
        shutdown.ask_running_jobs_to_end(self._dispatcher)

    def wait_for_ready_jobs(self, deadline: float) -> bool:
        return shutdown.wait_for_ready_jobs(self._dispatcher, deadline)

    @property
    def has_groups(self) -> bool:
        return bool(self._dispatcher.table.groups)

    def count_ended(self) -> int:
        return sum(self._dispatcher.table.counts[status] for status in ENDS)

    def begin_stop(self) -> None:
        shutdown.begin_stop(self._dispatcher)

    def wait_until_idle(self, deadline: float) -> bool:
        return shutdown.wait_until_empty(self._dispatcher, deadline)

    def end_stop(self) -> object:
        return shutdown.end_stop(self._dispatcher)

    def release(self) -> None:
        self._closer.release()
