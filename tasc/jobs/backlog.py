"""The order in which the calls of a pool in memory wait."""

from collections import deque
from heapq import heappop, heappush
from typing import Any

from tasc.execution.gate import Gate
from tasc.jobs.attempt import JobCall


class JobBacklog:
    """Higher priority first, and otherwise first in, first out.

    It holds one ticket for each call, and whoever takes a ticket may take a call. A cancelled
    job's call stays until a worker reaches it, since removing one would need a lock.
    """

    def __init__(self) -> None:
        self.gate: Gate | None = None
        self._tickets: deque[None] = deque()
        self._plain: deque[JobCall] = deque()
        self._ranked: list[tuple[float, int, int, JobCall]] = []  # A heap: too slow for all.

    def __len__(self) -> int:
        return 0 if self.gate is not None and self.gate.is_shut else len(self._tickets)

    def put_behind(self, gate: Gate) -> None:
        self.gate = gate

    def append(self, call: Any) -> None:
        # A call that has asked `reschedule_if` may come back, and takes its old place.
        is_ranked = call.priority or call.job.settings.reschedule_if is not None
        entry = (-call.priority, call.order, id(call), call) if is_ranked else None
        try:
            if entry is None:
                self._plain.append(call)
            else:
                heappush(self._ranked, entry)
        finally:  # One ticket lost to an interrupt would strand the last call for ever after.
            self._tickets.append(None)

    def popleft(self) -> JobCall:
        self._tickets.popleft()
        plain, ranked, gate = self._plain, self._ranked, self.gate
        if gate is not None and not gate.admit():
            self._tickets.append(None)
            raise IndexError
        while True:
            try:
                if ranked and (not plain or ranked[0] < (0, plain[0].order)):
                    call = heappop(ranked)[-1]
                else:
                    call = plain.popleft()
            except IndexError:  # Another worker took that one, so this one's is in the other line.
                continue
            if gate is not None and call.job.call is not call and not call.is_undo:
                gate.refund()  # Its job was cancelled.
            return call
