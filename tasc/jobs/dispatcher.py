"""Moves a pool's jobs through their lifecycle.

A job's lock guards its status, and no two are held at once. What follows from an end (dependants,
the group, callbacks) is done by `follow_up` with no lock held, from a list and not by recursion.
"""

from __future__ import annotations

import functools
import itertools
import logging
import os
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from supervisors.lowlevel import Throttle, Waiters, summary, wake_all
from tasc.errors import BacklogFull, NotRunning
from tasc.execution.call import log
from tasc.execution.env import ExecutionEnv
from tasc.execution.executor import Executor
from tasc.jobs import lifecycle as to
from tasc.jobs.attempt import Attempt, Backlog
from tasc.jobs.job import Job
from tasc.jobs.lifecycle import CANCELLABLE, DOING, ENDS, QUEUED, SUCCESS, WAITING, JobStatus
from tasc.jobs.settings import PoolSpec
from tasc.jobs.table import JobTable
from tasc.jobs.unread import Unread

if TYPE_CHECKING:
    from tasc.jobs.processes import Processes

AnyJob = Job[Any]
Needs = Sequence[tuple[AnyJob, bool]]
"""A job's dependencies, each with whether it must succeed."""

dispatchers: list[weakref.ref[Dispatcher]] = []
_end_order = itertools.count(1)


class Dispatcher:
    def __init__(self, spec: PoolSpec, env: ExecutionEnv) -> None:
        self.spec, self.name, self.env = spec, spec.name, env
        self.timers, self.wall_time = env.system.timers, env.system.clock.time
        self.key_prefix = f"{spec.name}:{os.urandom(7).hex()}"
        self.executor = Executor(env, spec.settings.size, Backlog())
        self.table = JobTable(self.timers)
        self.throttle = Throttle(log, self.timers, pool=spec.name)
        self.unread = Unread(env, self.throttle)
        self.processes: Processes | None = None
        if spec.settings.isolation == "process":
            from tasc.jobs import processes

            self.processes = processes.Processes()
        self.is_closed = False
        self.idlers: Waiters = []
        dispatchers.append(weakref.ref(self, dispatchers.remove))

    # Admitting

    def check_open(self) -> None:
        self.env.forbid_inherited()
        if self.is_closed:
            raise NotRunning(f"cannot queue a job after the shutdown of pool {self.name!r}")

    def admit_plain(self, job: AnyJob) -> None:
        """`admit`, for a job with no option that bears on its start."""
        try:
            self.table.unfinished[job._id] = job
            if self.is_closed:  # Read after adding, so that a shutdown either sees it or is seen.
                self.check_open()
            with job._condition:
                if job._status is QUEUED:
                    self._offer(job)
        except BaseException:
            self._take_back([job])
            raise

    def admit_unless_known(self, job: AnyJob, needs: Needs) -> AnyJob:
        """Queue the job and return it, or else return the one that holds its key."""
        with self.table.admitting:
            holder = self.table.keys.get(job._options.key)
            if holder is None:
                self.admit([(job, needs)])
            return holder or job

    def admit(self, jobs: Sequence[tuple[AnyJob, Needs]]) -> None:
        """Queue all these jobs, or raise and queue none."""
        ended = []
        try:
            with self.table.admitting:
                self._check_room(jobs)
                for job, _ in jobs:
                    self.table.open_entry(job)
                self.check_open()  # After adding, so that a shutdown either sees them or is seen.
                for job, needs in jobs:
                    job._blockers = len(needs)
                    for dependency, must_succeed in needs:
                        ended += self._depend(job, dependency, must_succeed)
                for job, _ in jobs:
                    self._release(job)
        except BaseException:
            self._take_back(job for job, _ in jobs if job._id in self.table.unfinished)
            raise
        finally:
            follow_up(ended)

    def _take_back(self, jobs: Iterable[AnyJob]) -> None:
        # After a shutdown or a Ctrl-C in mid-admission. Left as they are, they would never end.
        follow_up([each for job in jobs for each in self.withdraw(job, "before it was queued")])

    def _check_room(self, jobs: Sequence[tuple[AnyJob, Needs]]) -> None:
        size, limit = self.spec.settings.size, self.spec.settings.max_backlog
        if limit is None:
            return
        now = self.wall_time()
        ready = sum(
            job._options.due_from(now) <= now and all(need.done() for need, _ in needs)
            for job, needs in jobs
        )
        if self.table.backlog_with(size, ready, len(jobs) - ready) > limit:
            raise BacklogFull(
                f"pool {self.name!r} would pass max_backlog={limit}; "
                "wait for some jobs to end, or raise it"
            )

    def _depend(self, job: AnyJob, dependency: AnyJob, must_succeed: bool) -> list[AnyJob]:
        with dependency._condition:
            if not dependency.done():
                dependency._dependants = dependency._dependants or []
                dependency._dependants.append((job, must_succeed))
                return []
        return self.on_dependency_done(job, dependency, must_succeed)

    def _release(self, job: AnyJob) -> None:
        options = job._options
        with job._condition:
            if job._status is not QUEUED:
                return
            if options.deadline is not None:
                job._deadline_timer = self.timers.after(options.deadline, self._expire, job)
            now = self.wall_time()
            job._due = options.due_from(now)
            if job._due <= now:
                self._offer_when_unblocked(job)
                return
            job._move(to.DELAYED)
            if options.delay:
                job._timer = self.timers.after(options.delay, self._wake, job)
            else:
                job._timer = self.timers.at(job._due, self._wake, job, wall=True)

    # Waiting

    def on_dependency_done(
        self, job: AnyJob, dependency: AnyJob, must_succeed: bool
    ) -> list[AnyJob]:
        """A dependency has ended. Returns the job if that ends it too."""
        if must_succeed and not dependency._has_succeeded():
            why = f"since {dependency} did not succeed"
            return self.withdraw(job, why, dependency._root_error())
        with job._condition:
            job._blockers -= 1
            if job._blockers == 0 and job._status is to.BLOCKED:
                self._offer(job)
        return []

    def _wake(self, job: AnyJob) -> None:
        with job._condition:
            if job._status in CANCELLABLE:
                self._offer_when_unblocked(job)

    def _offer_when_unblocked(self, job: AnyJob) -> None:
        if job._blockers:
            job._move(to.BLOCKED)
        else:
            self._offer(job)

    def _offer(self, job: AnyJob) -> None:
        job._move(WAITING)
        job._call = call = Attempt(job)
        self.executor.submit(call)

    def _back_off(self, job: AnyJob, status: JobStatus, failures: int) -> None:
        job._move(status)
        delay = job._options.retry_backoff().delay(failures)
        if delay == 0 and status is to.RESCHEDULE and self.timers.driven:
            job._timer = self.timers.next_step(self._wake, job)
        else:
            job._timer = self.timers.after(delay, self._wake, job)

    # Running

    def begin(self, call: Attempt) -> Any:
        """On the call's worker: its function and arguments, unless it was cancelled meanwhile."""
        job = call.job
        with job._condition:
            if job._call is not call or call.abandoned:
                return None
            if job._group is not None and job._group._is_stopping:
                job._call = None  # Its cancellation is on the way, from the member that failed.
                return None
            self._spend_attempt(call)
            return job._work

    def _spend_attempt(self, call: Attempt) -> None:
        job = call.job
        job._move(DOING)
        job._attempts += 1
        call.has_begun = True

    def take_outcome(self, call: Attempt, error: BaseException | None) -> None:
        """The call has ended or was abandoned. Only the first word of it counts."""
        job = call.job
        with job._condition:
            if job._call is not call:
                return
            job._call = None
            if call.abandoned and call.has_begun and job._group is not None:
                call.abandoned_at = self.env.system.clock.monotonic()
                job._abandoned += (call,)
            if error is not None:
                self._fail(call, error)
            elif call.abandoned:
                self._end(job, to.CANCELLED)
            elif call.has_begun:
                job._result = call.value
                self._end(job, SUCCESS)
            else:
                self._take_answer(call)
            status = job._status
        if error is not None and status is not to.ERROR:
            fields = {"attempt": call.number, "error": summary(error)}
            self.log(logging.WARNING, "job_attempt_failed", job, **fields)
        if status is SUCCESS and job._group is None and not (job._dependants or job._callbacks):
            _strike_off(job)  # All that `follow_up` would do.
        elif status in ENDS:
            follow_up((job,))

    def _take_answer(self, call: Attempt) -> None:
        job = call.job
        if call.value:
            self._back_off(job, to.RESCHEDULE, 1)
        else:  # A coroutine said no, on the loop. The job needs a worker again, in its old place.
            job._call = again = Attempt(job)
            again.question, again.order = None, call.order
            self.executor.submit(again)

    def _fail(self, call: Attempt, error: BaseException) -> None:
        job = call.job
        if not call.has_begun:  # `reschedule_if` itself failed.
            self._spend_attempt(call)
        if not job._options.allows_retry(error, job._attempts):
            job._exception = error
            self.unread.add(job, error)
            self._end(job, to.ERROR)
            return
        job._cause = error
        self._back_off(job, to.RETRYING, job._attempts)
        if job._cancel_reason is not None:
            self._end(job, to.CANCELLED)

    # Ending

    def cancel(self, job: AnyJob) -> bool:
        with job._condition:
            if job._status not in CANCELLABLE:
                return job.cancelled()
            self.withdraw(job, "by cancel()")
        follow_up((job,))
        return True

    def abort(self, job: AnyJob, why: str) -> bool:
        with job._condition:
            call, ended = job._call, self.withdraw(job, why)
        follow_up(ended)
        if call is not None:
            self.executor.cancel(call)
            if call.abandoned:  # Perhaps by another thread, which has yet to say so.
                self.take_outcome(call, None)
        return job.cancelled()

    def withdraw(self, job: AnyJob, why: str, cause: BaseException | None = None) -> list[AnyJob]:
        """Cancel the job, and return it for `follow_up`. A running one only loses its retries."""
        with job._condition:
            if job.done():
                return []
            job._cancel_reason = why
            if job._status is DOING:
                return []
            if cause is not None:
                job._cause = cause
            self._end(job, to.CANCELLED)
        return [job]

    def _expire(self, job: AnyJob) -> None:
        if self.withdraw(job, "at its deadline"):
            # The rest is for a worker, since log handlers and callbacks may block.
            self.env.system.workers.submit(functools.partial(self._report_expiry, job))

    def _report_expiry(self, job: AnyJob) -> None:
        self.log(logging.WARNING, "job_missed_deadline", job)
        follow_up((job,))

    def _end(self, job: AnyJob, status: JobStatus) -> None:
        job._move(status)
        job._work = job._call = None
        if job._timer is not None:
            job._timer.cancel()
        if job._deadline_timer is not None:
            job._deadline_timer.cancel()
        if job._cause is not None and status is SUCCESS:
            job._cause = None
        if job._group is not None:
            job._end_order = next(_end_order)
            if status is not SUCCESS:
                job._group._bar_starts()
        self.table.close_entry(job)
        job._resolve(status is to.CANCELLED)

    def check_idle(self) -> None:
        if self.idlers and self.table.is_empty():
            wake_all(self.idlers)

    def log(self, level: int, event: str, job: AnyJob, **fields: object) -> None:
        self.throttle.emit(level, event, job=job._id, function=job._name, **fields)


def follow_up(jobs: Iterable[AnyJob]) -> None:
    """Tell the groups, the dependants and the callbacks of jobs that have just ended."""
    ended, with_callbacks = [*jobs], []
    for job in ended:  # It grows as one end brings about others.
        if job._group is not None:  # First, so that a group that stops starts no dependant.
            ended += job._group._hear_of(job)
        if job._dependants is not None:
            dependants, job._dependants = job._dependants, None
            for dependant, must_succeed in dependants:
                ended += dependant._dispatcher.on_dependency_done(dependant, job, must_succeed)
        if job._callbacks is None:
            _strike_off(job)
        else:
            job._dispatcher.table.calling_back[job._id] = threading.get_ident()
            with_callbacks.append(job)
    for job in with_callbacks:  # Last, since a callback may wait for any job above.
        callbacks, job._callbacks = job._callbacks, None
        for callback in callbacks or ():
            job._call_back(callback, BaseException)  # Nothing may keep the job on the ledger.
        del job._dispatcher.table.calling_back[job._id]
        _strike_off(job)


def _strike_off(job: AnyJob) -> None:
    """This is what a shutdown waits for."""
    dispatcher = job._dispatcher
    dispatcher.table.unfinished.pop(job._id, None)
    if dispatcher.idlers:
        dispatcher.check_idle()
