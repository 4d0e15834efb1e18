"""A durable pool as its runtime sees it: its start, its stop, and what it shows."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from typing import Any

from supervisors.lowlevel import Waiters, log_queue, run_shielded, suspend, wake_all
from tasc.durable.consumer import Consumer
from tasc.durable.job import StoredJob, future_of
from tasc.durable.pool import StoredPool
from tasc.durable.runner import Runner
from tasc.durable.sql import reading
from tasc.durable.watcher import Watcher
from tasc.errors import TascError
from tasc.execution.blocking import forbid_blocking
from tasc.execution.call import running_call
from tasc.execution.env import ExecutionEnv
from tasc.jobs.job import Job
from tasc.jobs.lifecycle import DOING, ERROR, UNDO_FAILED, WAITING, JobStatus
from tasc.jobs.pool import Pool, deadline_after
from tasc.jobs.settings import PoolSpec
from tasc.jobs.views import JobSummary, PoolCounts
from tasc.store import news

REPORT_TIMEOUT = 2.0
"""How long a pool's `stop` waits for the store to take back the attempts that it has cut off."""


class DurablePoolRun:
    def __init__(
        self,
        spec: PoolSpec,
        env: ExecutionEnv,
        watcher: Watcher,
        runner: Runner,
        on_ended: Callable[[], object],
    ) -> None:
        self._watcher, self._store, self._runner = watcher, watcher.store, runner
        self._store.learn(spec)
        self._consumer = Consumer(spec, env, self._store, runner.report)
        self._on_ended = on_ended
        self.spec, self.executor = spec, self._consumer.executor
        self.is_released = False
        self.waiters: Waiters = []
        self.pool: Pool = NodePool(watcher, self)

    def start(self) -> Callable[[], None]:
        return self._runner.add(self._consumer)

    def resize(self, spec: PoolSpec) -> None:
        self.spec = spec
        self._consumer.resize(spec)
        news.announce(self._store.topic)

    @property
    def has_ended(self) -> bool:
        return self._consumer.is_closed and self._consumer.is_idle()

    # Looking

    def state(self) -> tuple[str | None, Mapping[JobStatus, int]]:
        consumer = self._consumer
        status = "down" if self._runner.problem else "paused" if consumer.is_paused else None
        counts = {DOING: len(consumer.held), **consumer.ended.copy()}
        return "closed" if consumer.is_closed else status, counts

    def counts(self) -> PoolCounts:
        rows = self._store.read(reading.COUNTS, pool=self.spec.name)
        counts = dict.fromkeys(JobStatus, 0) | self._consumer.ended.copy()
        counts |= {JobStatus(status): count for status, count, _ in rows}
        age = next((max(age, 0) for status, _, age in rows if status == WAITING), None)
        return PoolCounts(counts, age, self._store.is_paused(self.spec.name))

    def summaries(self, limit: int) -> list[JobSummary]:
        statuses = (None, DOING, ERROR, UNDO_FAILED)
        pages = (self._store.overview(self.spec.name, status, limit) for status in statuses)
        return list({row.id: row.summary() for page in pages for row in page}.values())

    # Stopping

    def begin_stop(self) -> None:
        self._consumer.close()

    def wait_until_idle(self, deadline: float) -> bool:
        while not self._consumer.wait_until_idle(min(deadline - time.monotonic(), 1)):
            if time.monotonic() >= deadline:
                return False
        return True

    def end_stop(self) -> list[Job[Any]]:
        """Give back the attempts that still run, and return their jobs."""
        consumer, jobs = self._consumer, list[Job[Any]]()
        consumer.start_no_more()
        for claim in list(consumer.held.values()):
            is_running = claim.call in self.executor.running
            consumer.cut_off(claim)
            if is_running:
                consumer.log(logging.WARNING, "job_given_back_at_stop", claim.id, claim.name)
                jobs.append(job := StoredJob[Any](self._watcher, claim.id, claim.name, claim.pool))
                future_of(job).on_stored(claim.id, is_committed=True)
        return jobs

    def release_when_idle(self) -> None:
        def release_on_a_worker() -> None:
            self.executor.env.system.workers.submit(self.release)

        self.begin_stop()
        self._consumer.idlers.append(release_on_a_worker)
        if self._consumer.is_idle():
            wake_all(self._consumer.idlers)

    def release(self) -> None:
        self.executor.close()
        if self._consumer.processes is not None:
            self._consumer.processes.close()
        self._consumer.throttle.flush()
        self._on_ended()
        self.is_released = True
        wake_all(self.waiters)


class NodePool(StoredPool):
    """Its end cancels nothing: this node claims no more, and waits for its attempts."""

    def __init__(self, watcher: Watcher, run: DurablePoolRun) -> None:
        super().__init__(lambda: watcher, run.spec.name)
        self._run = run

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        if wait:
            self._check_may_wait("shutdown()", "async with pool, or shutdown(wait=False)")
        super().shutdown()
        if not self._run.executor.env.is_inherited:
            run_shielded(self._run.release_when_idle)
            if wait:
                self._run.wait_until_idle(math.inf)
                run_shielded(self._run.release)

    def stop(self, timeout: float | None = 10) -> list[Job[Any]]:
        deadline, run = deadline_after(timeout), self._run
        self._check_may_wait("stop()", "await asyncio.to_thread(pool.stop)")
        self.shutdown(wait=False)
        if run.executor.env.is_inherited:
            return []
        run.wait_until_idle(deadline)
        given_back = run_shielded(run.end_stop)
        run.wait_until_idle(time.monotonic() + REPORT_TIMEOUT)
        run_shielded(run.release)
        log_queue.flush()
        return given_back

    async def __aexit__(self, *_: object) -> None:
        self._forbid_waiting_for_itself("shutdown()")
        self.shutdown(wait=False)
        if not self._run.executor.env.is_inherited:
            await suspend(self._run.waiters, lambda: self._run.is_released)

    def _check_may_wait(self, name: str, awaitable_form: str) -> None:
        self._forbid_waiting_for_itself(name)
        forbid_blocking(name, awaitable_form)

    def _forbid_waiting_for_itself(self, name: str) -> None:
        if (call := running_call.get(None)) is not None and call.executor is self._run.executor:
            raise TascError(f"{name} in a job would wait for itself; use shutdown(wait=False)")
