"""The calls that are made on behalf of a job, and the order in which they wait."""

import functools
import itertools
import math
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from datetime import UTC, datetime
from heapq import heappop, heappush
from typing import Any, Self

from tasc.execution.call import Call, CallInfo
from tasc.execution.deferred import is_coroutine
from tasc.execution.executor import MAX_ABANDONED
from tasc.jobs.job import Job
from tasc.jobs.record import JobRecord

_order = itertools.count()


class JobCall(Call):
    __slots__ = ("job", "number", "order", "priority")
    lends_slot = True

    def __init__(
        self, job: JobRecord, number: int, function: Callable[..., Any], args: Any
    ) -> None:
        Call.__init__(self, job.owner.executor, function, args, job.settings.timeout or math.inf)
        self.job, self.number, self.order = job, number, next(_order)
        self.priority: float = job.settings.priority

    def placed_at(self, priority: float, order: int) -> Self:
        self.priority, self.order = priority, order
        return self

    def __str__(self) -> str:
        return str(self.job)

    @property
    def subject(self) -> Hashable:
        return self.job.id

    def info(self) -> CallInfo:
        job, owner = self.job, self.job.owner
        return CallInfo(
            datetime.fromtimestamp(job.due or job.steps[1], UTC),
            self.number,
            f"{owner.key_prefix}:{job.id}",
            owner.executor.env.node,
            {"pool": owner.name, "job": job.id},
        )

    def invoke(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """On this call's worker: call the user's function where the pool runs them."""
        owner = self.job.owner
        if owner.executor.abandoned and (refusal := owner.executor.refusal(self._hung_before())):
            raise refusal
        if owner.processes is None:
            return function(*args, **kwargs)
        return owner.processes.invoke(self, functools.partial(function, *args, **kwargs))

    def _hung_before(self) -> int:
        executor = self.job.owner.executor
        if len(executor.abandoned) < MAX_ABANDONED:
            return executor.abandoned_by_subject.get(self.subject, 0)
        # A new job has abandoned nothing, so in a crowded pool its function stands for it.
        hung = (call for call in list(executor.abandoned) if isinstance(call, type(self)))
        return sum(call.job.name == self.job.name for call in hung)


class Attempt(JobCall):
    """One try of a job. Until it `has_begun`, it is only asking `reschedule_if`."""

    __slots__ = ("abandoned_at", "has_begun", "has_returned", "question")
    abandoned_at: float

    def __init__(self, job: JobRecord, asks: bool = True) -> None:
        JobCall.__init__(self, job, job.attempts + 1, self._perform, ())
        self.question = job.settings.reschedule_if if asks else None
        self.has_begun = self.has_returned = False

    def on_end(self) -> None:
        self.job.owner.on_outcome(self, self.error)

    def on_abandon(self, timeout: BaseException | None) -> None:
        self.job.owner.on_outcome(self, timeout)

    def on_late_return(self) -> None:
        self.has_returned = True
        if (group := self.job.group) is not None:
            group.late_return()

    def _perform(self) -> Any:
        job = self.job
        if self.question is not None and job.call is self:
            answer = self.question()
            if is_coroutine(answer):
                return _truth_of(answer)
            if answer:
                return True
        work = job.owner.begin(self)
        if work is None:
            return None
        function, args, kwargs = work
        if job.takes_results:
            args = [_result_of(each) for each in args]
            kwargs = {name: _result_of(each) for name, each in kwargs.items()}
        return self.invoke(function, args, kwargs)


async def _truth_of(answer: Awaitable[object]) -> bool:
    return bool(await answer)  # Inside the call, since `bool` may raise.


def _result_of(argument: object) -> object:
    return argument.result() if isinstance(argument, Job) else argument


class JobBacklog:
    """Higher priority first, and otherwise first in, first out.

    It holds one ticket for each call, and whoever takes a ticket may take a call. A cancelled
    job's call stays until a worker reaches it, since removing one would need a lock.
    """

    def __init__(self) -> None:
        self._tickets: deque[None] = deque()
        self._plain: deque[JobCall] = deque()
        self._ranked: list[tuple[float, int, int, JobCall]] = []  # A heap: too slow for all.

    def __len__(self) -> int:
        return len(self._tickets)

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

    def popleft(self) -> Call:
        self._tickets.popleft()
        plain, ranked = self._plain, self._ranked
        while True:
            try:
                if ranked and (not plain or ranked[0] < (0, plain[0].order)):
                    return heappop(ranked)[-1]
                return plain.popleft()
            except IndexError:  # Another worker took that one, so this one's is in the other line.
                continue
