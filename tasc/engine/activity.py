"""What a node has done in each 10 seconds of the last hour. With a store, it is kept there."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from supervisors import ActorSystem
from tasc.errors import StoreError
from tasc.jobs.lifecycle import ERROR, SUCCESS, UNDO_FAILED, WAITING
from tasc.jobs.views import PoolRun
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.views import measure

if TYPE_CHECKING:
    from tasc.engine.stored import Stored

SLOT_SECONDS, SLOTS = 10, 360


class Sample(NamedTuple):
    slot: int
    """The wall time at its end, in steps of `SLOT_SECONDS`."""
    runs: int
    """Runs and jobs that returned."""
    failures: int
    timed: int
    lateness: float
    """In seconds, the sum over the `timed` runs."""
    waiting: int
    """Runs and jobs in memory that were due, and had not started."""
    stored_waiting: int


class Sampler:
    def __init__(
        self,
        system: ActorSystem,
        schedulers: Mapping[str, Scheduler],
        pools: Mapping[str, PoolRun],
        stored: Callable[[], "Stored"] | None,
    ) -> None:
        self._system, self._schedulers, self._pools = system, schedulers, pools
        self._stored, self._is_closed = stored, False
        self._totals: dict[object, tuple[float, ...]] = {}
        """Of each scheduler and pool, at the last sample."""
        self.samples: deque[Sample] = deque(maxlen=SLOTS)

    def start(self) -> None:
        timers, now = self._system.timers, self._system.clock.time()
        if not timers.driven:  # A manual clock may pass years in one step.
            delay = (round(now / SLOT_SECONDS) + 1) * SLOT_SECONDS - now
            timers.after(delay, self._system.workers.submit, self._take_and_go_on)

    def close(self) -> None:
        self._is_closed = True

    def take(self) -> None:
        totals: dict[object, tuple[float, ...]] = {}
        waiting, pools = 0, list(self._pools.values())
        for scheduler in list(self._schedulers.values()):
            metrics = measure(scheduler)
            late, waiting = metrics.lateness, waiting + metrics.message_queue_len
            totals[scheduler] = metrics.runs, metrics.crashes, late.count, late.total
        for pool in pools:
            count = pool.state()[1].get
            waiting += count(WAITING, 0)
            totals[pool] = count(SUCCESS, 0), count(ERROR, 0) + count(UNDO_FAILED, 0), 0, 0
        runs, failures, timed, lateness = (
            now - then
            for now, then in zip(_sums(totals, totals), _sums(self._totals, totals), strict=True)
        )
        self._totals, slot = totals, round(self._system.clock.time() / SLOT_SECONDS)
        sample = Sample(slot, int(runs), int(failures), int(timed), lateness, waiting, 0)
        if self._stored is None:
            self.samples.append(sample)
            return
        stored = self._stored()
        with contextlib.suppress(StoreError):  # The node's own connection reports an outage.
            if any(pool.spec.settings.durable for pool in pools):
                sample = sample._replace(stored_waiting=stored.jobs.count_waiting())
            stored.tasks.add_activity(sample)

    def _take_and_go_on(self) -> None:
        if not self._is_closed:
            try:
                self.take()
            finally:
                self.start()


def _sums(totals: Mapping[object, tuple[float, ...]], parts: Iterable[object]) -> list[float]:
    counted = [totals[part] for part in parts if part in totals]
    return [sum(each[column] for each in counted) for column in range(4)]
