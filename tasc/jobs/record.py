"""A job as its pool sees it. Its `Dispatcher` moves it along, holding `lock`."""

from __future__ import annotations

import functools
import itertools
from _thread import RLock  # `threading.RLock` is a slower function around it.
from collections.abc import Callable
from typing import Any, Protocol

from supervisors.lowlevel import Timer, Waiters, wake_all
from tasc.execution.call import Call
from tasc.execution.executor import Executor
from tasc.jobs.lifecycle import CANCELLED, SUCCESS, JobStatus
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


class JobRecord:
    # Defaults live on the class, so that a job pays only for what it uses.
    handle: Any = None
    """The caller's `Job`, for as long as the pool may have to hand it out."""
    call: Call | None = None
    """The attempt that waits or runs. Any other is ignored."""
    ended_as: JobStatus | None = None
    """How the future was settled. The status may move on, through an undo or a purge."""
    result: Any = None
    error: BaseException | None = None
    """What its last attempt raised, or what failed a dependency."""
    group: GroupHooks | None = None
    abandoned: tuple[Any, ...] = ()
    """Attempts that are kept for its group, which may have to undo them."""
    dependants: dict[JobRecord, None] | None = None
    callbacks: list[Callable[[], object]] | None = None
    _timer: Timer | None = None
    _deadline: Timer | None = None
    _waiters: Waiters | None = None
    _future_waiters: list[Any] | None = None

    def __init__(
        self,
        owner: JobOwner,
        work: tuple[Callable[..., Any], Any, Any],
        settings: JobSettings,
        needs: dict[JobRecord, bool] | None = None,
        takes_results: bool = False,
    ) -> None:
        self.id, self.lock = next(_ids), RLock()
        self.owner, self.settings, self.state = owner, settings, JobState(needs)
        self.name: str = getattr(work[0], "__qualname__", None) or _name_of(work[0])
        self.work: Any = work
        """The function, its args and its kwargs."""
        self.takes_results = takes_results
        """True if a job among its arguments stands for that job's result."""

    def __str__(self) -> str:
        return f"job {self.id} ({self.name})"

    def set_handle(self, handle: object) -> None:
        self.handle = handle

    def set_group(self, group: GroupHooks | None) -> None:
        self.group, self.abandoned = group, ()

    def set_call(self, call: Call | None) -> None:
        self.call = call

    def keep_abandoned(self, call: Call) -> None:
        self.abandoned += (call,)

    def set_timer(self, timer: Timer) -> None:
        self._timer = timer

    def set_deadline(self, timer: Timer) -> None:
        self._deadline = timer

    def set_error(self, error: BaseException) -> None:
        self.error = error

    def finish(self, status: JobStatus, result: object, handle: object) -> None:
        """Settle the future."""
        self.work = self.call = None
        if self._timer is not None:
            self._timer.cancel()
        if self._deadline is not None:
            self._deadline.cancel()
        if status is SUCCESS:
            self.result, self.error = result, None
        self.ended_as = status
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
            return self.state.take_blockers(), dependants or {}

    def add_callback(self, callback: Callable[[], object]) -> None:
        with self.lock:
            if self.ended_as is None:
                self.callbacks = self.callbacks or []
                self.callbacks.append(callback)
                return
        self._call_back(callback, Exception)

    def run_callbacks(self, logged: type[BaseException]) -> None:
        """If one raises what is not `logged`, calling this again runs the rest."""
        while self.callbacks:
            self._call_back(self.callbacks.pop(0), logged)

    def _call_back(self, callback: Callable[[], object], logged: type[BaseException]) -> None:
        try:
            callback()
        except logged as error:
            log.error("job_callback_failed", job=self.id, exc_info=error)


def _name_of(function: object) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    return getattr(function, "__qualname__", type(function).__qualname__)
