"""Moves a pool's jobs through their lifecycle.

A job's lock guards its status, and no two are held at once. What follows from an end (dependants,
the group, callbacks) is done by `follow_up` with no lock held, from a list and not by recursion.
"""

from __future__ import annotations

import logging
import os
from collections import Counter, deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from supervisors.lowlevel import Throttle, Waiters, summary, wake_all
from tasc.errors import BacklogFull, NotRunning
from tasc.execution.call import UNFINISHED, log
from tasc.execution.executor import MOST_ABANDONED, Executor
from tasc.execution.site import Site
from tasc.jobs import lifecycle as to
from tasc.jobs.attempt import Attempt, Backlog
from tasc.jobs.job import Job
from tasc.jobs.ledger import Ledger
from tasc.jobs.lifecycle import CANCELLABLE, DOING, QUEUED, SUCCESS, WAITING, JobStatus
from tasc.jobs.settings import PoolPlan
from tasc.jobs.unread import Unread

if TYPE_CHECKING:
    from tasc.jobs.processes import Processes

AnyJob = Job[Any]
Needs = Sequence[tuple[AnyJob, bool]]
"""A job's dependencies, each with whether it must succeed."""


class Dispatcher:
    def __init__(self, plan: PoolPlan, site: Site) -> None:
        self.plan, self.name, self.site = plan, plan.name, site
        self.timers, self.wall_time = site.system.timers, site.system.clock.time
        self.key_prefix = f"{plan.name}:{os.urandom(7).hex()}"
        self.executor = Executor(site, plan.settings.size, Backlog())
        self.ledger = Ledger(self.timers)
        self.throttle = Throttle(log, self.timers, pool=plan.name)
        self.unread = Unread(site.system, self.throttle)
        self.processes: Processes | None = None
        if plan.settings.isolation == "process":
            from tasc.jobs import processes

            self.processes = processes.Processes()
        self.is_closed = False
        self.idlers: Waiters = []
        self._abandoned_by_name: Counter[str] = Counter()

    # Admitting

    def admit_plain(self, job: AnyJob) -> None:
        """`admit`, for a job with no option that bears on its start."""
        self.ledger.unfinished[job._id] = job
        if self.is_closed:  # Read after adding, so that a shutdown either sees it or is seen.
            raise self._refusal([job])
        with job._condition:
            if job._status is QUEUED:
                self._offer(job)

    def admit(self, jobs: Sequence[tuple[AnyJob, Needs]]) -> None:
        """Queue all these jobs, or raise and queue none."""
        ledger, ended = self.ledger, []
        with ledger.admitting:
            self._check_room(jobs)
            ledger.unfinished.update((job._id, job) for job, _ in jobs if not job.done())
            if self.is_closed:
                raise self._refusal([job for job, _ in jobs])
            for job, needs in jobs:
                job._blockers = len(needs)
                for dependency, must_succeed in needs:
                    ended += self._depend(job, dependency, must_succeed)
            for job, _ in jobs:
                self._release(job)
        follow_up(ended)

    def _check_room(self, jobs: Sequence[tuple[AnyJob, Needs]]) -> None:
        size, limit = self.plan.settings.size, self.plan.settings.max_backlog
        if limit is None or self.is_closed:
            return
        ready = sum(
            not (job._options.delay or job._options.at) and all(need.done() for need, _ in needs)
            for job, needs in jobs
        )
        if self.ledger.backlog_with(size, ready, len(jobs) - ready) > limit:
            raise BacklogFull(
                f"pool {self.name!r} would pass max_backlog={limit}; "
                "wait for some jobs to end, or raise it"
            )

    def _refusal(self, jobs: Iterable[AnyJob]) -> NotRunning:
        for job in jobs:
            self.ledger.unfinished.pop(job._id, None)
        self.check_idle()
        return NotRunning(f"cannot queue a job after the shutdown of pool {self.name!r}")

    def _depend(self, job: AnyJob, dependency: AnyJob, must_succeed: bool) -> list[AnyJob]:
        with dependency._condition:
            if not dependency.done():
                dependency._dependants = dependency._dependants or []
                dependency._dependants.append((job, must_succeed))
                return []
        return self.hear_of(job, dependency, must_succeed)

    def _release(self, job: AnyJob) -> None:
        options = job._options
        with job._condition:
            if job._status is not QUEUED:
                return
            if options.key is not None:
                self.ledger.keys[options.key] = job
            if options.deadline is not None:
                job._deadline_timer = self.timers.after(options.deadline, self._expire, job)
            now = self.wall_time()
            job._due = now + (options.delay or 0) if options.at is None else options.at
            if job._due <= now:
                self._offer_when_unblocked(job)
                return
            job._move(to.DELAYED)
            if options.delay:
                job._timer = self.timers.after(options.delay, self._wake, job)
            else:
                job._timer = self.timers.at(job._due, self._wake, job, wall=True)

    # Waiting

    def hear_of(self, job: AnyJob, dependency: AnyJob, must_succeed: bool) -> list[AnyJob]:
        """A dependency has ended. Returns the job if that ends it too."""
        if must_succeed and not dependency._has_succeeded():
            cause = dependency._exception or dependency._cause
            return self.withdraw(job, f"since {dependency} did not succeed", cause)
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
            self._spend_attempt(call)
            work = job._work
        if self.executor.abandoned and (refusal := self._refusal_for(job)) is not None:
            raise refusal
        return work

    def _spend_attempt(self, call: Attempt) -> None:
        job = call.job
        job._move(DOING)
        job._state, call.has_begun = "RUNNING", True
        job._attempts += 1

    def _refusal_for(self, job: AnyJob) -> BaseException | None:
        # In a full pool its function stands for the job, since each new job has abandoned nothing.
        if len(self.executor.abandoned) >= MOST_ABANDONED:
            return self.executor.refusal(self._abandoned_by_name[job._name])
        return self.executor.refusal(sum(not call.has_returned for call in job._abandoned))

    def take_outcome(self, call: Attempt, error: BaseException | None) -> None:
        job = call.job
        with job._condition:
            if job._call is not call:
                return
            job._call = None
            if error is None and call.has_begun:
                job._result = call.value
                self._end(job, SUCCESS)
            elif error is None or error is UNFINISHED:
                self._take_answer(call)
            else:
                self._fail(call, error)
            if not job.done():
                return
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
        job._state, job._cause = "PENDING", error
        self._back_off(job, to.RETRYING, job._attempts)
        self._warn("job_attempt_failed", job, attempt=job._attempts, error=summary(error))
        if job._doom is not None:
            self._end(job, to.CANCELLED)

    def note_abandoned(self, call: Attempt) -> None:
        job = call.job
        with self.ledger.admitting:
            self._abandoned_by_name[job._name] += 1
        with job._condition:
            call.abandoned_at = self.site.system.clock.monotonic()
            kept = (each for each in job._abandoned if job._options.undo or not each.has_returned)
            job._abandoned = (*kept, call)

    def note_late_return(self, call: Attempt) -> None:
        job = call.job
        with self.ledger.admitting:
            self._abandoned_by_name -= Counter([job._name])
        if job._group is not None:
            job._group._reconsider()

    # Ending

    def cancel(self, job: AnyJob, why: str, abort: bool = False) -> bool:
        ended = self.withdraw(job, why)
        if abort and not ended and (call := job._call) is not None:
            self.executor.cancel(call)  # First, so that its group finds the call abandoned.
            with job._condition:
                if not job.done() and (call.abandoned or job._status in CANCELLABLE):
                    job._doom, ended = why, [job]
                    self._end(job, to.CANCELLED)
        follow_up(ended)
        return job.cancelled()

    def withdraw(self, job: AnyJob, why: str, cause: BaseException | None = None) -> list[AnyJob]:
        """Cancel the job, and return it for `follow_up`. A running one only loses its retries."""
        with job._condition:
            if job.done() or (job._status is DOING and why == "by cancel()"):
                return []
            job._doom = why
            if job._status is DOING:
                return []
            job._cause = cause or job._cause
            self._end(job, to.CANCELLED)
        return [job]

    def _expire(self, job: AnyJob) -> None:
        def expire() -> None:  # On a worker, since the job's callbacks may block.
            if ended := self.withdraw(job, "at its deadline"):
                self._warn("job_missed_deadline", job)
                follow_up(ended)

        self.site.system.workers.submit(expire)

    def _end(self, job: AnyJob, status: JobStatus) -> None:
        job._move(status)
        job._work = job._call = None
        if job._timer is not None:
            job._timer.cancel()
            job._timer = None
        if job._deadline_timer is not None:
            job._deadline_timer.cancel()
        if status is SUCCESS and job._cause is not None:
            job._cause = None
        self.ledger.close_entry(job)
        job._resolve(status is to.CANCELLED)

    def check_idle(self) -> None:
        if self.idlers and self.ledger.is_empty():
            wake_all(self.idlers)

    def _warn(self, event: str, job: AnyJob, **fields: object) -> None:
        self.throttle.emit(logging.WARNING, event, job=job._id, function=job._name, **fields)


def follow_up(ended: Iterable[AnyJob]) -> None:
    """Tell the group, the dependants and the callbacks of jobs that have just ended."""
    pending = deque(ended)
    while pending:
        job = pending.popleft()
        if job._group is not None:  # First, so that a group that stops starts no dependant.
            pending += job._group._hear_of(job)
        if job._dependants is not None:
            dependants, job._dependants = job._dependants, None
            for dependant, must_succeed in dependants:
                pending += dependant._dispatcher.hear_of(dependant, job, must_succeed)
        if job._callbacks is not None:
            callbacks, job._callbacks = job._callbacks, None
            for callback in callbacks:
                job._call_back(callback)
        dispatcher = job._dispatcher
        dispatcher.ledger.unfinished.pop(job._id, None)  # Last: `shutdown` waits for all the above.
        if dispatcher.idlers:
            dispatcher.check_idle()
