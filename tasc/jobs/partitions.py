"""Partitions in memory, and the one wait that no partition allows.

A partition has `partition_size` *seats*. A job takes one when it is ready, and keeps it through its
retries until it ends. A ready job with no seat is *parked*, which users see as `waiting`. A job
that gets a seat joins the back of its pool's one line, and so the partitions take turns.
"""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import TYPE_CHECKING, Any, NamedTuple

from supervisors.lowlevel import guarded
from tasc.errors import TascError
from tasc.execution.call import running_call
from tasc.jobs.attempt import Attempt

if TYPE_CHECKING:
    from tasc.jobs.record import JobRecord


@dataclass(slots=True)
class _Partition:
    seated: set[JobRecord] = field(default_factory=set)
    parked: dict[int, JobRecord] = field(default_factory=dict)
    order: list[tuple[int, int]] = field(default_factory=list)
    """A heap of the parked jobs' ids. One that has left stays until it comes up."""

    def fill(self, size: int) -> list[JobRecord]:
        newly_seated = []
        while self.order and len(self.seated) < size:
            _, id = heappop(self.order)
            if id in self.parked:
                newly_seated.append(self.parked.pop(id))
                self.seated.add(newly_seated[-1])
        return newly_seated


class Partitions:
    """Those of one pool that have a job under way. Its lock is taken after a job's."""

    def __init__(self, size: int) -> None:
        self.parked = 0
        self._size = size
        self._by_name: dict[str | None, _Partition] = {}
        self._lock = guarded(threading.Lock())

    def enter(self, job: JobRecord) -> bool:
        """The job is ready. Says whether it has a seat, and otherwise parks it."""
        with self._lock:
            partition = self._by_name.setdefault(job.partition, _Partition())
            if job in partition.seated or len(partition.seated) < self._size:
                partition.seated.add(job)
                return True
            partition.parked[job.id] = job
            self.parked += 1
            heappush(partition.order, (-job.settings.priority, job.id))
            return False

    def leave(self, job: JobRecord) -> list[JobRecord]:
        """Returns the job that gets its seat, if any."""
        with self._lock:
            partition = self._by_name.get(job.partition)
            if partition is None:
                return []
            were_parked = len(partition.parked)
            partition.seated.discard(job)
            partition.parked.pop(job.id, None)
            newly_seated = partition.fill(self._size)
            self.parked -= were_parked - len(partition.parked)
            if not partition.seated:
                del self._by_name[job.partition]
            return newly_seated

    def count_unseated(self, ready: Iterable[JobRecord]) -> int:
        """How many jobs would be parked, if these entered."""
        count = self.parked
        for name, more in Counter(job.partition for job in ready).items():
            if name is not None:
                partition = self._by_name.get(name) or _Partition()
                count += max(len(partition.seated) + more - self._size, 0)
        return count

    def has_seat(self, job: JobRecord) -> bool:
        partition = self._by_name.get(job.partition)
        return partition is not None and job in partition.seated


class Seat(NamedTuple):
    """That of a running job, in memory or stored."""

    owner: Any
    """The `Dispatcher` or `Consumer` of its pool."""
    partition: str


def callers_seat() -> Seat | None:
    call = running_call.get(None)
    if not isinstance(call, Attempt) or call.job.partition is None or call.is_undo:
        return None
    # A task that a job has started inherits its context, and may outlast it.
    return Seat(call.job.owner, call.job.partition) if call in call.executor.running else None


def forbid_waiting_behind_caller(*jobs: Any) -> None:
    """Raise if one of these records may be unable to start until the calling job has ended."""
    seat = callers_seat()
    if seat is None:
        return
    for job in jobs:
        if job.ended_as is None and job.needs(seat):
            raise TascError(
                f"{job} needs the partition {seat.partition!r}, which the job that waits for it "
                "holds; queue the rest of the work with after=, or use another partition"
            )
