"""The calls that are made on behalf of a job, and the order in which they wait."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from datetime import UTC, datetime
from heapq import heappop, heappush
from types import CoroutineType
from typing import Any

from tasc.execution.call import Call, Facts
from tasc.jobs.job import Job

_order = itertools.count()


class JobCall(Call):
    __slots__ = ("job", "number", "order")

    def __init__(self, job: Job[Any], number: int, function: Callable[..., Any], args: Any) -> None:
        Call.__init__(self, job._dispatcher.executor, function, args, job._options.longest_call)
        self.job, self.number, self.order = job, number, next(_order)

    def __str__(self) -> str:
        return str(self.job)

    def facts(self) -> Facts:
        job, dispatcher = self.job, self.job._dispatcher
        return Facts(
            datetime.fromtimestamp(job._due or job._steps[1], UTC),
            self.number,
            f"{dispatcher.key_prefix}:{job._id}",
            {"pool": dispatcher.name, "job": job._id},
        )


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
        self.job._dispatcher.note_abandoned(self)
        if timeout is not None:
            self.job._dispatcher.take_outcome(self, timeout)

    def on_late_return(self) -> None:
        self.has_returned = True
        self.job._dispatcher.note_late_return(self)

    def _perform(self) -> Any:
        job = self.job
        if self.question is not None and job._call is self:
            answer = self.question()
            if isinstance(answer, CoroutineType) or answer:
                return answer if isinstance(answer, CoroutineType) else True
        dispatcher = job._dispatcher
        work = dispatcher.begin(self)
        if work is None:
            return None
        function, args, kwargs = work
        if job._has_job_arguments:
            args = [_result_of(each) for each in args]
            kwargs = {name: _result_of(each) for name, each in kwargs.items()}
        if dispatcher.processes is not None:
            return dispatcher.processes.invoke(functools.partial(function, *args, **kwargs))
        return function(*args, **kwargs)


def _result_of(argument: object) -> object:
    return argument._result if isinstance(argument, Job) else argument


class Backlog(list[tuple[int, int, JobCall]]):
    """Higher priority first, and otherwise first in, first out."""

    def append(self, call: Any) -> None:
        heappush(self, (-call.job._options.priority, call.order, call))

    def popleft(self) -> Call:
        return heappop(self)[2]
