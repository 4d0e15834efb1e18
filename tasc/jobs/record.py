"""A job as its pool sees it. Its `Dispatcher` moves it along and assigns to it, holding `lock`."""

from __future__ import annotations

import contextlib
import functools
import itertools
from _thread import RLock  # `threading.RLock` is a slower function around it.
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, Protocol

from supervisors.lowlevel import Timer, guarded
from tasc.execution.call import Call
from tasc.execution.executor import Executor
from tasc.jobs.future import JobFuture
from tasc.jobs.lifecycle import WAITING
from tasc.jobs.settings import JobSettings
from tasc.jobs.state import JobState
from tasc.settings import names

_ids = itertools.count(1)


class JobOwner(Protocol):
    """The `Dispatcher` of a job's pool."""

    name: str
    key_prefix: str
    executor: Executor
    processes: Any

    def cancel(self, job: JobRecord, aborts: bool) -> None: ...
    def hurry(self, jobs: list[JobRecord]) -> None: ...
    def mark_read(self, job: JobRecord) -> None: ...
    def begin(self, call: Any) -> Any: ...
    def on_outcome(self, call: Any, error: BaseException | None) -> None: ...
    def on_dependency_done(self, job: JobRecord, dependency: JobRecord) -> list[JobRecord]: ...
    def on_late_return(self, call: Any) -> None: ...
    def remove_finished(self, job: JobRecord) -> None: ...


class GroupHooks(Protocol):
    """The group that a job is a member of."""

    is_stopping: bool

    def forbid_waiting_inside(self) -> None: ...
    def member_ending(self, job: JobRecord) -> None: ...
    def member_ended(self, job: JobRecord) -> list[JobRecord]: ...
    def late_return(self) -> None: ...


@dataclass(slots=True, eq=False, repr=False, init=False, kw_only=True)
class JobRecord(JobFuture):
    owner: JobOwner
    settings: JobSettings
    work: Any
    """The function, its args and its kwargs."""
    takes_results: bool
    """True if a job among its arguments stands for that job's result."""
    handle: Any
    """The caller's `Job`, for as long as the pool may have to hand it out."""
    call: Call | None
    """The attempt that waits or runs. Any other is ignored."""
    timer: Timer | None
    deadline: Timer | None
    group: GroupHooks | None
    abandoned: tuple[Any, ...]
    """Attempts that are kept for its group, which may have to undo them."""
    is_in_doubt: bool
    """True if an attempt failed in a way that may have had its effect."""
    dependants: dict[JobRecord, None] | None
    _code: tuple[object, ...]

    def __init__(
        self, owner: JobOwner, work: Any, settings: JobSettings, new_handle: Callable[..., Any]
    ) -> None:
        JobState.__init__(self)
        self.id, self.lock, self.handle = next(_ids), guarded(RLock()), new_handle(self)
        self.name = names.of_job(work[0])
        self.owner, self.work, self.settings = owner, work, settings
        has_key = settings.key is not None or settings.once is not None
        self._code = _code_of(work[0]) if has_key else ()
        self.takes_results, self.is_in_doubt, self.abandoned = False, False, ()
        self.call = self.timer = self.deadline = self.ended_as = self.result = self.error = None
        self.group = self.dependants = self.callbacks = self._waiters = self._future_waiters = None

    @property
    def first_due(self) -> float:
        first_step: float = self.steps[1]
        return self.due or first_step

    @property
    def key(self) -> Hashable:
        """What it holds among its pool's jobs, if anything. A key belongs to its function."""
        settings = self.settings
        if settings.key is None and settings.once is None:
            return None
        return self.name, self._code, settings.key, settings.once

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        _, args, kwargs = self.work or (None, (), {})
        return args, dict(kwargs)

    def cancel(self, aborts: bool) -> None:
        self.owner.cancel(self, aborts)

    def mark_read(self) -> None:
        self.owner.mark_read(self)

    def depend_on(self, needs: dict[JobRecord, bool], takes_results: bool) -> None:
        self.block_on(needs)
        self.takes_results = takes_results

    def forget_handle(self) -> None:
        """So that dropping the `Job` frees it at once."""
        self.handle = None

    def set_group(self, group: GroupHooks | None) -> None:
        self.group, self.abandoned = group, ()
        if group is None:
            self.forget_work()

    def forget_work(self) -> None:
        self.work = None

    def doubt(self) -> None:
        self.is_in_doubt = True

    def keep_abandoned(self, call: Call) -> None:
        self.abandoned += (call,)

    # Those who wait for its end. These methods take the lock themselves.

    def prepare_wait(self, timeout: float | None, blocking_call: str | None) -> object:
        executor = self.owner.executor
        executor.env.forbid_inherited()
        if (group := self.group) is not None and timeout is None:
            group.forbid_waiting_inside()
        if timeout != 0:
            if blocking_call is not None:
                executor.env.forbid_blocking(blocking_call, "await job")
            self.owner.hurry([self])
        return executor if self.status is WAITING else None

    def add_dependant(self, job: JobRecord) -> bool:
        """False if this job has ended already."""
        with self.lock:
            if self.ended_as is None:
                self.dependants = self.dependants or {}
                self.dependants[job] = None
            return self.ended_as is None

    def remove_dependant(self, job: JobRecord) -> None:
        with self.lock:
            if self.dependants is not None:
                self.dependants.pop(job, None)

    def take_links(self) -> tuple[dict[JobRecord, bool], dict[JobRecord, None]]:
        """Once it has ended: the jobs that it waited for, and those that wait for it."""
        with self.lock:
            dependants, self.dependants = self.dependants, None
            return self.take_blockers(), dependants or {}


def _code_of(function: Any) -> tuple[object, ...]:
    """Tells apart two lambdas of one name, and two functions under one decorator's wrapper."""
    while isinstance(function, functools.partial):
        function = function.func
    layers = [function]
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # It is not bound yet.
            layers.append(cell.cell_contents)
    return tuple(each.__code__ for each in layers if isinstance(each, FunctionType))
