"""The calls that are made on behalf of a job, and the order in which they wait."""

from __future__ import annotations

import functools
import itertools
import math
from collections import deque
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime
from heapq import heappop, heappush
from types import CoroutineType
from typing import Any

from tasc.execution.call import Call, CallInfo
from tasc.execution.executor import MAX_ABANDONED
from tasc.jobs.job import Job

_order = itertools.count()


class JobCall(Call):
    __slots__ = ("job", "number", "order")

    def __init__(self, job: Job[Any], number: int, function: Callable[..., Any], args: Any) -> None:
        timeout = job._options.timeout or math.inf
        Call.__init__(self, job._dispatcher.executor, function, args, timeout)
        self.job, self.number, self.order = job, number, next(_order)

    def __str__(self) -> str:
        return str(self.job)

    def facts(self) -> CallInfo:
        job, dispatcher = self.job, self.job._dispatcher
        return CallInfo(
            datetime.fromtimestamp(job._due or job._steps[1], UTC),
            self.number,
            f"{dispatcher.key_prefix}:{job._id}",
            {"pool": dispatcher.name, "job": job._id},
        )

    def invoke(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """On this call's worker: call the user's function where the pool runs them."""
        if self.executor.abandoned and (refusal := self.executor.refusal(self._hung_before())):
            raise refusal
        processes = self.job._dispatcher.processes
        if processes is None:
            return function(*args, **kwargs)
        return processes.invoke(self, functools.partial(function, *args, **kwargs))

    def _hung_before(self) -> int:
        abandoned, job = self.executor.abandoned, self.job
        is_crowded = len(abandoned) >= MAX_ABANDONED
        if self.number == 1 and not is_crowded:
            return 0
        hung = [call.job for call in list(abandoned) if isinstance(call, type(self))]
        # A new job has abandoned nothing, so in a crowded pool its function stands for it.
        return sum(each._name == job._name if is_crowded else each is job for each in hung)


class Attempt(JobCall):
    """One try of a job. Until it `has_begun`, it is only asking `reschedule_if`."""

    __slots__ = ("abandoned_at", "has_begun", "has_returned", "question")
    abandoned_at: float

    def __init__(self, job: Job[Any]) -> None:
        JobCall.__init__(self, job, job._attempts + 1, self._perform, ())
        self.question = job._options.reschedule_if
        self.has_begun = self.has_returned = False

    def on_end(self) -> None:
        self.job._dispatcher.take_outcome(self, self.error)

    def on_abandon(self, timeout: BaseException | None) -> None:
        self.job._dispatcher.take_outcome(self, timeout)

    def on_late_return(self) -> None:
        self.has_returned = True
        if (group := self.job._group) is not None:
            group._reconsider()

    def _perform(self) -> Any:
        job = self.job
        if self.question is not None and job._call is self:
            answer = self.question()
            if isinstance(answer, CoroutineType):
                return _truth_of(answer)
            if answer:
                return True
        work = job._dispatcher.begin(self)
        if work is None:
            return None
        function, args, kwargs = work
        if job._has_job_arguments:
            args = [_result_of(each) for each in args]
            kwargs = {name: _result_of(each) for name, each in kwargs.items()}
        return self.invoke(function, args, kwargs)


async def _truth_of(answer: Awaitable[object]) -> bool:
    return bool(await answer)  # Inside the call, since `bool` may raise.


def _result_of(argument: object) -> object:
    return argument._result if isinstance(argument, Job) else argument


class Backlog(deque[Any]):
    """Higher priority first, and otherwise first in, first out.

    As a deque it holds one ticket for each call, and whoever takes a ticket may take a call. A
    cancelled job's call stays until a worker reaches it, since removing one would need a lock.
    """

    def __init__(self) -> None:
        self._plain: deque[JobCall] = deque()
        self._ranked: list[tuple[int, int, JobCall]] = []  # A heap, which is too slow for all.

    def append(self, call: Any) -> None:
        options = call.job._options
        try:
            # A call that has asked `reschedule_if` may come back, and takes its old place.
            if options.priority or options.reschedule_if is not None:
                heappush(self._ranked, (-options.priority, call.order, call))
            else:
                self._plain.append(call)
        finally:  # One ticket lost to a Ctrl-C would strand the last call for ever after.
            _give_ticket(self, None)

    def popleft(self) -> Call:
        _take_ticket(self)
        plain, ranked = self._plain, self._ranked
        while True:
            try:
                if ranked and (not plain or ranked[0] < (0, plain[0].order)):
                    return heappop(ranked)[2]
                return plain.popleft()
            except IndexError:  # Another worker took that one, so this one's is in the other line.
                continue


_give_ticket, _take_ticket = deque.append, deque.popleft
