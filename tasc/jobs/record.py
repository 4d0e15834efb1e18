"""A job as its pool sees it. Its `Dispatcher` moves it along and assigns to it, holding `lock`."""

from __future__ import annotations

import functools
import itertools
from _thread import RLock  # `threading.RLock` is a slower function around it.
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from supervisors.lowlevel import Timer, Waiters, wake_all
from tasc.execution.call import Call
from tasc.execution.executor import Executor
from tasc.jobs.lifecycle import CANCELLED, SUCCESS, WAITING, JobStatus
from tasc.jobs.settings import JobSettings
from tasc.jobs.state import JobState
from tasc.log import log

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
    def remove_finished(self, job: JobRecord) -> None: ...


class GroupHooks(Protocol):
    """The group that a job is a member of."""

    is_stopping: bool

    def forbid_waiting_inside(self) -> None: ...
    def member_ending(self, job: JobRecord) -> None: ...
    def member_ended(self, job: JobRecord) -> list[JobRecord]: ...
    def late_return(self) -> None: ...


@dataclass(slots=True, eq=False, repr=False, init=False, kw_only=True)
class JobRecord(JobState):
    id: int
    name: str
    lock: RLock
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
    ended_as: JobStatus | None
    """How the future was settled. The status may move on, through an undo or a purge."""
    result: Any
    error: BaseException | None
    """What its last attempt raised, or what failed a dependency."""
    group: GroupHooks | None
    abandoned: tuple[Any, ...]
    """Attempts that are kept for its group, which may have to undo them."""
    dependants: dict[JobRecord, None] | None
    callbacks: list[Callable[[], object]] | None
    _waiters: Waiters | None
    _future_waiters: list[Any] | None

    def __init__(
        self, owner: JobOwner, work: Any, settings: JobSettings, new_handle: Callable[..., Any]
    ) -> None:
        JobState.__init__(self)
        self.id, self.lock, self.handle = next(_ids), RLock(), new_handle(self)
        self.name = getattr(work[0], "__qualname__", None) or _name_of(work[0])
        self.owner, self.work, self.settings = owner, work, settings
        self.takes_results, self.abandoned = False, ()
        self.call = self.timer = self.deadline = self.ended_as = self.result = self.error = None
        self.group = self.dependants = self.callbacks = self._waiters = self._future_waiters = None

    def __str__(self) -> str:
        return f"job {self.id} ({self.name})"

    def depend_on(self, needs: dict[JobRecord, bool], takes_results: bool) -> None:
        self.block_on(needs)
        self.takes_results = takes_results

    def forget_handle(self) -> None:
        """So that dropping the `Job` frees it at once."""
        self.handle = None

    def set_group(self, group: GroupHooks | None) -> None:
        self.group, self.abandoned = group, ()

    def keep_abandoned(self, call: Call) -> None:
        self.abandoned += (call,)

    def settle(self, status: JobStatus, result: object, handle: object) -> None:
        """End the future."""
        self.work, self.result, self.ended_as = None, result, status
        for waiter in self._future_waiters or ():
            if status is CANCELLED:
                waiter.add_cancelled(handle)
            else:
                (waiter.add_result if status is SUCCESS else waiter.add_exception)(handle)
        if self._waiters:
            wake_all(self._waiters)

    # Those who wait for its end. These methods take the lock themselves.

    def prepare_wait(self, timeout: float | None) -> Waiters:
        self.owner.executor.env.forbid_inherited()
        if (group := self.group) is not None and timeout is None:
            group.forbid_waiting_inside()
        if timeout != 0:
            self.owner.hurry([self])
        with self.lock:
            if self._waiters is None:
                self._waiters = []
            return self._waiters

    def needed_executor(self) -> Executor | None:
        """The executor in which it waits for a slot now, if any."""
        return self.owner.executor if self.status is WAITING else None

    def future_waiters(self) -> list[Any]:
        with self.lock:
            if self._future_waiters is None:
                self._future_waiters = []
            return self._future_waiters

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

    def add_callback(self, callback: Callable[[], object]) -> None:
        with self.lock:
            if self.ended_as is None:
                self.callbacks = self.callbacks or []
                self.callbacks.append(callback)
                return
        self._call_back(callback, Exception)

    def run_callbacks(self, caught: type[BaseException]) -> None:
        """If one raises what is not `caught`, calling this again runs the rest."""
        while self.callbacks:
            self._call_back(self.callbacks.pop(0), caught)

    def _call_back(self, callback: Callable[[], object], caught: type[BaseException]) -> None:
        try:
            callback()
        except caught as error:
            log.error("job_callback_failed", job=self.id, exc_info=error)


def _name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__qualname__", type(function).__qualname__)
