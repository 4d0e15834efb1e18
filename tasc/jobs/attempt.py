"""One try of a job, be it in memory or stored, and the owner that hears how it went."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable
from datetime import UTC, datetime
from typing import Any, Protocol, Self

from supervisors.lowlevel import Throttle, Waiters, is_coroutine, wake_all
from tasc.errors import Stuck, TascError
from tasc.execution.call import Call, CallInfo, running_call
from tasc.execution.env import surround
from tasc.execution.executor import MAX_ABANDONED, Executor
from tasc.jobs.settings import JobSettings, PoolSpec
from tasc.log import log

_order = itertools.count()

attempt_watchers: list[Callable[["Attempt", BaseException | None], object]] = []
"""They hear of each attempt's end. With none, as without Prometheus, a job pays nothing."""


class Runnable(Protocol):
    """A `JobRecord`, or a stored job that this node has claimed."""

    id: Any
    name: str
    settings: JobSettings
    attempts: int
    call: Call | None

    @property
    def owner(self) -> "JobOwner": ...
    @property
    def first_due(self) -> float: ...
    @property
    def is_hook(self) -> bool: ...


class JobCall(Call):
    """A call of a job's function, or of its undo."""

    __slots__ = ("is_undo", "job", "number", "order", "priority")
    lends_slot = True

    def __init__(
        self, job: Runnable, number: int, function: Callable[..., Any], args: Any, is_undo: bool
    ) -> None:
        Call.__init__(self, job.owner.executor, function, args, job.settings.timeout or math.inf)
        self.job: Any = job
        self.number, self.order, self.is_undo = number, next(_order), is_undo
        self.priority: float = job.settings.priority

    def placed_at(self, priority: float, order: int) -> Self:
        self.priority, self.order = priority, order
        return self

    def __str__(self) -> str:
        return f"{'the undo of ' * self.is_undo}job {self.job.id} ({self.job.name})"

    @property
    def subject(self) -> Hashable:
        return self.job.id, self.is_undo

    def info(self) -> CallInfo:
        job, owner = self.job, self.job.owner
        return CallInfo(
            datetime.fromtimestamp(job.first_due, UTC),
            self.number,
            f"{owner.key_prefix}:{job.id}{':undo' * self.is_undo}",
            owner.env.node,
            {"pool": owner.name, "job": job.id},
            job.name,
            "undo" if self.is_undo else "job",
            getattr(job.settings, "trace", None),
        )

    def ask_pool(self, request: str, *args: Any) -> Any:
        if self.is_undo and request != "progress_of":
            raise TascError("an undo can read its job's progress, but cannot save any or finish()")
        return getattr(self.job.owner, request)(self, *args)

    def invoke(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """On this call's worker: call the user's function where the pool runs them."""
        owner = self.job.owner
        if owner.executor.abandoned:
            refusal = owner.executor.refusal(self._hung_before())
            if refusal is not None:
                return owner.refuse(self, refusal)
        if owner.processes is not None and not self.job.is_hook:  # A `Job` cannot be copied.
            return owner.processes.invoke(functools.partial(function, *args, **kwargs))
        if around := owner.env.around:
            return surround(around, functools.partial(function, *args, **kwargs), ())
        return function(*args, **kwargs)

    def _hung_before(self) -> int:
        executor = self.job.owner.executor
        if len(executor.abandoned) < MAX_ABANDONED:
            return int(executor.abandoned_by_subject.get(self.subject, 0))
        # A new job has abandoned nothing, so in a crowded pool its function stands for it.
        hung = (call for call in list(executor.abandoned) if call.is_undo == self.is_undo)
        return sum(call.job.name == self.job.name for call in hung)


class Attempt(JobCall):
    """One try of a job. Until it `has_begun`, it is only asking `reschedule_if`."""

    __slots__ = ("abandoned_at", "has_begun", "has_returned", "question")
    abandoned_at: float

    def __init__(self, job: Runnable, asks: bool = True, is_undo: bool = False) -> None:
        JobCall.__init__(self, job, job.attempts + 1, self._perform, (), is_undo)
        self.question = job.settings.reschedule_if if asks else None
        self.has_begun = self.has_returned = False

    def on_end(self) -> None:
        if attempt_watchers:
            self._tell_watchers(self.error)
        self.job.owner.on_outcome(self, self.error)

    def on_abandon(self, timeout: BaseException | None) -> None:
        self._tell_watchers(timeout)
        self.job.owner.on_outcome(self, timeout)

    def on_late_return(self) -> None:
        self.has_returned = True
        self.job.owner.on_late_return(self)

    def _tell_watchers(self, error: BaseException | None) -> None:
        if self.has_begun and not self.is_undo:
            for watcher in attempt_watchers:
                watcher(self, error)

    def _perform(self) -> Any:
        job = self.job
        if self.question is not None and job.call is self:
            answer = self.question()
            if is_coroutine(answer):
                return _truth_of(answer)
            if answer:
                return True
        work = job.owner.begin(self)
        return None if work is None else self.invoke(*work)


class JobOwner(ABC):
    """What runs one pool's jobs in this process: a `Dispatcher`, or for a store a `Consumer`."""

    def __init__(self, spec: PoolSpec, executor: Executor, key_prefix: str) -> None:
        self.spec, self.name, self.key_prefix = spec, spec.name, key_prefix
        self.executor, self.env = executor, executor.env
        self.processes = spec.settings.new_processes()
        self.throttle = Throttle(log, self.env.system.timers, pool=spec.name)
        self.is_closed = False
        self.idlers: Waiters = []

    @abstractmethod
    def begin(self, call: Attempt) -> Any:
        """On the call's worker: its function and arguments, unless it was cancelled meanwhile."""

    @abstractmethod
    def on_outcome(self, call: Attempt, error: BaseException | None) -> None:
        """The call has ended, or was abandoned."""

    @abstractmethod
    def on_late_return(self, call: Attempt) -> None: ...
    @abstractmethod
    def is_idle(self) -> bool: ...

    # What a job asks through `tasc.current()`

    @abstractmethod
    def progress_of(self, call: JobCall) -> Any: ...
    @abstractmethod
    def save_progress(self, call: JobCall, value: object) -> None: ...

    def prepare_finish(self, call: JobCall, result: object) -> object:
        raise TascError(
            f"finish() needs a durable pool on PostgreSQL, and pool {self.name!r} is not one; "
            "return the result instead, and make a repeat harmless with tasc.current().key. "
            "In a test, give running() a PostgreSQL store"
        )

    def refuse(self, call: Any, refusal: Stuck) -> object:
        """In place of a call that abandoned ones keep from starting."""
        raise refusal

    def check_idle(self) -> None:
        if self.idlers and self.is_idle():
            wake_all(self.idlers)

    def log(self, level: int, event: str, id: object, name: str, **fields: object) -> None:
        self.throttle.emit(level, event, job=id, function=name, **fields)

    def release(self) -> None:
        """End what an idle pool still holds."""
        self.executor.close()
        if self.processes is not None:
            self.processes.close()
        self.throttle.flush()


def running_job_id() -> Any:
    """That of the job which the caller is part of, if any."""
    call = running_call.get(None)
    return None if call is None else call.info().log_fields.get("job")


async def _truth_of(answer: Awaitable[object]) -> bool:
    return bool(await answer)  # Inside the call, since `bool` may raise.
