"""Moves the jobs of a pool in memory through their lifecycle.

A job's lock guards its status, and no two are held at once. So a method that ends a job returns it,
and its caller passes it to `follow_up` once no lock is held.
"""

from __future__ import annotations

import copy
import dataclasses
import functools
import logging
import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from heapq import heappop, heappush
from typing import Any, cast

from supervisors.lowlevel import run_or_repair, run_shielded, summary
from tasc.errors import BacklogFull, InvalidSetting, NotRunning, error_summary
from tasc.execution.call import running_call
from tasc.execution.env import ExecutionEnv
from tasc.execution.executor import Executor, Gate
from tasc.jobs.attempt import Attempt, JobCall, JobOwner, running_job_id
from tasc.jobs.job import FailedAttempt, Job, record_of
from tasc.jobs.lifecycle import (
    BLOCKED,
    CANCELLABLE,
    CANCELLED,
    DELAYED,
    DOING,
    ENDS,
    ERROR,
    KEPT_ERRORS,
    QUEUED,
    RESCHEDULE,
    RETRYING,
    SUCCESS,
    WAITING,
    JobStatus,
    after_failure,
    leaves_doubt,
)
from tasc.jobs.partitions import Partitions
from tasc.jobs.record import JobRecord, JobTable, Unread
from tasc.jobs.request import with_results
from tasc.jobs.settings import PoolSpec

dispatchers: list[weakref.ref[Dispatcher]] = []
calling_back: dict[int, list[JobRecord]] = {}
"""By thread: the jobs whose callbacks it is running, or will run next."""


class Dispatcher(JobOwner):
    def __init__(self, spec: PoolSpec, env: ExecutionEnv) -> None:
        self._backlog = JobBacklog()
        executor = Executor(env, spec.settings.size, self._backlog)
        super().__init__(spec, executor, key_prefix=f"{spec.name}:{os.urandom(7).hex()}")
        self.timers = env.system.timers
        self.gate = Gate(env.system, *spec.settings.bucket, executor.recheck_backlog)
        if spec.settings.rate is not None:
            self._backlog.gate = self.gate
        self.table = JobTable(env.system)
        self.partitions = Partitions(spec.settings.partition_size)
        self.unread = Unread(env, self.throttle)
        dispatchers.append(weakref.ref(self, dispatchers.remove))

    def set_paused(self, is_paused: bool) -> None:
        self._backlog.gate = self.gate
        self.gate.set_paused(is_paused)

    def check_open(self) -> None:
        self.env.forbid_inherited()
        if self.is_closed:
            raise NotRunning(f"cannot queue a job after the shutdown of pool {self.name!r}")

    # Admitting

    def admit(self, jobs: Sequence[JobRecord], is_plain: bool = False) -> Job[Any] | None:
        """Queue all these jobs, or raise and queue none. Or return the job that holds their key.

        `is_plain` says that it is one job, with no option that bears on its start.
        """
        admit = self._admit_plain if is_plain else self._admit
        return run_or_repair(lambda: self._take_back(jobs), admit, jobs)

    def _admit_plain(self, jobs: Sequence[JobRecord]) -> None:
        job = jobs[0]
        self.table.add(job)
        if self.is_closed:  # Read after adding, so that a shutdown either sees it or is seen.
            self.check_open()
        with job.lock:
            if job.status is QUEUED:
                self._offer(job)

    def _admit(self, jobs: Sequence[JobRecord]) -> Job[Any] | None:
        with self.table.admitting:
            holder = self.table.keys.get(jobs[0].key) if jobs else None
            if holder is not None and self._fold_into(jobs[0], holder):
                return holder
            if self.table.followed and jobs and jobs[0].settings.debounce is not None:
                self._follow_started(jobs[0])
            self._check_room(jobs)
            for job in jobs:
                with job.lock:  # A member that is cancelled just now must not be listed for ever.
                    if job.ended_as is None:
                        self.table.add(job)
            self.check_open()  # After adding, so that a shutdown either sees them or is seen.
            for job in jobs:
                for dependency in list(job.blockers or ()):
                    self._depend(job, dependency)
            for job in jobs:
                self._release(job)
        return None

    def _fold_into(self, job: JobRecord, handle: Job[Any]) -> bool:
        """Make it a repeat of the job that has its key. False if it takes the key over instead."""
        holder = cast(JobRecord, record_of(handle))
        if job.settings.debounce is None:
            return job.settings.key is None or holder.id != running_job_id()
        return run_shielded(self._put_off, holder, job)

    def _follow_started(self, job: JobRecord) -> None:
        """That job may have passed its key to a follower which has since been cancelled."""
        started = self.table.followed.get(job.key)
        if started is not None:
            job.blockers = {started: False}

    def _put_off(self, job: JobRecord, repeat: JobRecord) -> bool:
        """Give the job its repeat's arguments and time. False if it has started."""
        debounce, clock = repeat.settings.debounce, self.env.system.clock
        with job.lock:
            if job.attempts or job.status not in (DELAYED, BLOCKED, WAITING):
                if job.ended_as is None:
                    self.table.followed[job.key] = job
                return False
            job.settings = dataclasses.replace(job.settings, debounce=debounce, delay=None, at=None)
            job.work, job.takes_results, job.call = repeat.work, False, None
            job.due = job.settings.due_from(clock.time())
            if job.timer is not None:
                job.timer.cancel()
            self._delay(job)
            newly_seated = self.partitions.leave(job)
        self.start_seated(newly_seated)
        return True

    def _depend(self, job: JobRecord, dependency: JobRecord) -> None:
        if dependency.add_dependant(job):
            return
        if dependency.ended_as is SUCCESS:
            self.on_dependency_done(job, dependency)
        else:  # This may end the job, which `_take_back` could not mend if it were half done.
            run_shielded(lambda: follow_up(self.on_dependency_done(job, dependency)))

    def _take_back(self, jobs: Sequence[JobRecord]) -> None:
        # After a shutdown or an interrupt in mid-admission. Left alone, they would never end.
        listed = [job for job in jobs if job.id in self.table.unfinished]
        follow_up(self.withdraw_all(listed, "before it was queued"))

    def _check_room(self, jobs: Sequence[JobRecord]) -> None:
        size, limit = self.spec.settings.size, self.spec.settings.max_backlog
        if limit is None:
            return
        now = self.env.system.clock.time()
        startable = [
            job
            for job in jobs
            if job.settings.due_from(now) <= now
            and all(need.ended_as is not None for need in list(job.blockers or ()))
        ]
        ready = len(startable) - self.partitions.count_unseated(startable)
        if self.table.backlog_with(size, ready, len(jobs) - ready) > limit:
            raise BacklogFull(
                f"pool {self.name!r} would pass max_backlog={limit}; "
                "wait for some jobs to end, or raise it"
            )

    def _release(self, job: JobRecord) -> None:
        settings, timers, now = job.settings, self.timers, self.env.system.clock.time()
        with job.lock:
            if job.status is not QUEUED:
                return
            if settings.deadline is not None:
                job.deadline = timers.after(settings.deadline, self._expire, job)
            job.due = settings.due_from(now)
            if job.due <= now:
                self._offer_when_unblocked(job)
            else:
                self._delay(job)

    def _delay(self, job: JobRecord) -> None:
        if job.status is not DELAYED:
            self.table.move(job, DELAYED)
        if job.settings.first_delay:
            job.timer = self.timers.after(job.settings.first_delay, self._wake, job)
        else:
            job.timer = self.timers.at(job.due, self._wake, job, wall=True)

    # Waiting

    def on_dependency_done(self, job: JobRecord, dependency: JobRecord) -> list[JobRecord]:
        """Returns the job if that ends it too."""
        with job.lock:
            if job.unblock(dependency) and dependency.ended_as is not SUCCESS:
                why = f"since {dependency} did not succeed"
                return self.withdraw(job, why, dependency.error)
            if not job.blockers and job.status is BLOCKED:
                self._offer(job)
        return []

    def hurry(self, jobs: Sequence[JobRecord]) -> None:
        """If a job of this pool is about to wait for these, put them first in line.

        Otherwise every job ahead of them might start and wait too, each on a thread of its own.
        """
        waiter = running_call.get(None)
        if waiter is None or waiter.executor is not self.executor:
            return
        for job in jobs:
            with job.lock:
                call = job.call
                if isinstance(call, Attempt) and call.started is None:
                    self._submit(Attempt(job).placed_at(math.inf, call.order))

    def _wake(self, job: JobRecord) -> None:
        with job.lock:
            if job.status in (DELAYED, RETRYING, RESCHEDULE) and not self._was_put_off(job):
                self._offer_when_unblocked(job)

    def _was_put_off(self, job: JobRecord) -> bool:
        """A repeat may have come just as the job's last timer fired."""
        if job.settings.debounce is None or job.status is not DELAYED or job.timer is None:
            return False
        return job.timer.when > self.env.system.clock.monotonic()

    def _offer_when_unblocked(self, job: JobRecord) -> None:
        if job.blockers:
            self.table.move(job, BLOCKED)
        else:
            self._offer(job)

    def _offer(self, job: JobRecord) -> None:
        self.table.move(job, WAITING)
        if job.settings.partition is None or self.partitions.enter(job):
            job.call = call = Attempt(job)
            self.executor.submit(call)

    def start_seated(self, jobs: Iterable[JobRecord]) -> None:
        for job in jobs:
            with job.lock:
                if job.status is WAITING and job.call is None and self.partitions.has_seat(job):
                    self._submit(Attempt(job))

    def _submit(self, call: Attempt) -> None:
        call.job.call = call
        self.executor.submit(call)

    def _back_off(self, job: JobRecord, status: JobStatus, delay: float) -> None:
        self.table.move(job, status)
        if delay == 0 and status is RESCHEDULE and self.timers.driven:
            job.timer = self.timers.next_step(self._wake, job)
        else:
            job.timer = self.timers.after(delay, self._wake, job)

    # Running

    def begin(self, call: Attempt) -> Any:
        job = call.job
        with job.lock:
            if job.call is not call or call.abandoned:
                return None
            if job.group is not None and job.group.is_stopping:
                job.call = None  # Its cancellation is on the way, from the member that failed.
                return None
            self.table.move(job, DOING)
            call.has_begun = True
            work = job.work
        return with_results(work) if job.takes_results else work

    def progress_of(self, call: JobCall) -> Any:
        return call.job.saved_progress()

    def save_progress(self, call: JobCall, value: object) -> None:
        try:
            value = copy.deepcopy(value)  # The job may go on to change it.
        except Exception as error:
            remedy = f"it cannot be copied ({summary(error)}); pass plain data"
            raise InvalidSetting("value", value, remedy) from None
        with call.job.lock:
            if call.job.call is call:
                call.job.progress = value

    def on_outcome(self, call: Attempt, error: BaseException | None) -> None:
        job = call.job
        handle = job.handle  # Its end lets go of that.
        text = (
            "" if error is None else error_summary(error)
        )  # Before the lock: `__str__` may block.
        with job.lock:
            if job.call is not call:  # Only the first word of it counts.
                return
            if call.abandoned and call.has_begun and job.group is not None:
                call.abandoned_at = self.env.system.clock.monotonic()
                job.abandoned += (call,)
            if error is not None:
                self._fail(call, error, text)
            elif call.abandoned:
                self._end(job, CANCELLED)
            elif call.has_begun:
                self._end(job, SUCCESS, call.value)
            elif call.value:  # `reschedule_if` said yes.
                job.call = None
                self._back_off(job, RESCHEDULE, job.settings.first_wait)
            else:
                # An async `reschedule_if` returned false on the event loop. Queue the job again
                # at its old position, to run on a worker.
                self._submit(Attempt(job, asks=False).placed_at(call.priority, call.order))
            status = job.status
        is_alone = job.group is None and job.settings.partition is None
        if status is SUCCESS and is_alone and not (job.dependants or job.callbacks):
            self.remove_finished(job)  # All that `follow_up` would do.
        elif status in ENDS:
            if status is ERROR and job.settings.on_failure is not None:
                self._queue_hook(job.settings.on_failure, handle)
            is_aborted = call.abandoned and error is None  # Then this may be a stopping thread.
            follow_up((job,), calls_back_here=not is_aborted and not self.env.loop.is_current())

    def _queue_hook(self, function: Callable[[Any], Any], failed: Job[Any]) -> None:
        """Even a pool that is full or shut down takes it."""
        settings = dataclasses.replace(self.spec.plain_job, on_failure=None)
        hook = JobRecord(self, (function, (failed,), {}), settings)
        hook.is_hook = True
        self.table.add(hook)
        self._release(hook)

    def on_late_return(self, call: Attempt) -> None:
        if (group := call.job.group) is not None:
            group.undo_when_known()

    def _fail(self, call: Attempt, error: BaseException, text: str) -> None:
        job = call.job
        job.call = None
        if not call.has_begun:  # `reschedule_if` itself failed.
            self.table.move(job, DOING)
        elif not call.abandoned and leaves_doubt(job.settings, error):
            job.is_in_doubt = True
        verdict = after_failure(job.settings, error, job.attempts, is_undo=False)
        if verdict.status is RESCHEDULE:
            job.attempts -= 1
        else:
            job.error, job.error_text = error, text
            now = datetime.fromtimestamp(self.env.system.clock.time(), UTC)
            failure = FailedAttempt(job.attempts, self.env.node, now, error)
            job.errors = (*job.errors, failure)[-KEPT_ERRORS:]
        if verdict.status is ERROR:
            self.unread.add(job, verdict)  # It is logged only if nobody reads it.
            self._end(job, ERROR)
            return
        if verdict.status is RETRYING:
            fields = verdict.fields | {"error": text}
            self.log(verdict.level, verdict.event, job.id, job.name, **fields)
        self._back_off(job, verdict.status, verdict.delay)
        if job.cancel_reason is not None:
            self._end(job, CANCELLED)

    # Ending

    def cancel(self, job: JobRecord, aborts: bool) -> None:
        def end() -> list[JobRecord]:
            if aborts:
                return self.abort(job, "by abort()")
            with job.lock:
                return self.withdraw(job, "by cancel()") if job.status in CANCELLABLE else []

        if job.ended_as is None:
            end_for_caller(self.env, end)

    def abort(self, job: JobRecord, why: str) -> list[JobRecord]:
        with job.lock:
            call, ended = job.call, self.withdraw(job, why)
        if isinstance(call, Attempt):
            self.executor.cancel(call)
            if call.abandoned:  # Perhaps by another thread, which has yet to say so.
                self.on_outcome(call, None)
        return ended

    def withdraw(
        self, job: JobRecord, why: str, cause: BaseException | None = None
    ) -> list[JobRecord]:
        """Cancel the job, and return it. A running one only loses its retries."""
        with job.lock:
            if job.ended_as is not None:
                return []
            job.cancel_reason = why
            if job.status is DOING:
                return []
            if cause is not None:
                job.error = cause
            self._end(job, CANCELLED)
        return [job]

    def withdraw_all(self, jobs: Sequence[JobRecord], why: str) -> list[JobRecord]:
        return [each for job in jobs for each in self.withdraw(job, why)]

    def _expire(self, job: JobRecord) -> None:
        if ended := self.withdraw(job, "at its deadline"):
            self.log(logging.WARNING, "job_missed_deadline", job.id, job.name)
            # It may have any number of dependants, which must not hold up the timer thread.
            self.env.system.workers.submit(functools.partial(follow_up, ended))

    def _end(self, job: JobRecord, status: JobStatus, result: object = None) -> None:
        handle, job.call = job.handle, None
        if job.timer is not None:
            job.timer.cancel()
        if job.deadline is not None:
            job.deadline.cancel()
        if status is SUCCESS and job.error is not None:
            job.error = None
        self.table.move(job, status)
        if job.group is not None:
            job.group.member_ending(job)
        self.table.close_entry(job)
        has_hook = status is ERROR and job.settings.on_failure is not None
        if not has_hook and (job.group is None or job.settings.undo_unknown is None):
            job.work = None
        job.settle(status, result, handle)

    def remove_finished(self, job: JobRecord) -> None:
        """This is what a shutdown waits for."""
        self.table.unfinished.pop(job.id, None)
        if self.idlers:
            self.check_idle()

    def is_idle(self) -> bool:
        return self.table.is_empty()

    def release(self) -> None:
        self.unread.close()
        super().release()


# What follows from the end of jobs: their groups, dependants and callbacks hear of it.
# No job's lock is held here. One end brings about others from a list, and not by recursion.


def follow_up(jobs: Iterable[JobRecord], calls_back_here: bool = False) -> None:
    """Unless told otherwise, it leaves the callbacks to a worker, since one may block."""
    with_callbacks = _tell_groups_and_dependants(jobs)
    if not with_callbacks:
        return
    if calls_back_here:
        _call_back(with_callbacks)
    else:
        _post(with_callbacks)


def end_for_caller(env: ExecutionEnv, end: Callable[[], Iterable[JobRecord]]) -> None:
    """Follow up the jobs that `end()` returns. As with any future, the caller runs callbacks.

    A worker runs them instead if the caller is the event loop, or is interrupted.
    """
    with_callbacks: list[JobRecord] = []
    is_left_to_worker = env.loop.is_current()

    def change() -> None:
        with_callbacks.extend(_tell_groups_and_dependants(end()))
        if is_left_to_worker:  # Read last: the caller may have been interrupted meanwhile.
            _post(with_callbacks)

    def change_and_call_back() -> None:
        run_shielded(change)
        if not is_left_to_worker:
            _call_back(with_callbacks, Exception)

    def leave_to_worker() -> None:
        nonlocal is_left_to_worker
        is_left_to_worker = True
        _post(with_callbacks)

    run_or_repair(leave_to_worker, change_and_call_back)


def _tell_groups_and_dependants(jobs: Iterable[JobRecord]) -> list[JobRecord]:
    """Returns the jobs that have callbacks. Those come last, since one may wait for any job."""
    ended, with_callbacks = [*jobs], []
    for job in ended:  # It grows as one end brings about others.
        if job.group is not None:  # First, so that a group that stops starts no dependant.
            ended += job.group.member_ended(job)
        dependencies, dependants = job.take_links()
        for dependency in dependencies:
            dependency.remove_dependant(job)
        for dependant in dependants:
            ended += dependant.owner.on_dependency_done(dependant, job)
        if job.callbacks:
            with_callbacks.append(job)
        else:
            job.owner.remove_finished(job)
    for job in ended:  # Only now, since a dependant may be next in line.
        if job.settings.partition is not None:
            job.owner.start_seated(job.owner.partitions.leave(job))
    return with_callbacks


def _post(jobs: list[JobRecord]) -> None:
    if jobs:
        jobs[0].owner.env.system.workers.submit(functools.partial(_call_back, jobs))


def _call_back(jobs: list[JobRecord], caught: type[BaseException] = BaseException) -> None:
    thread = threading.get_ident()
    outer = calling_back.get(thread, [])
    try:
        calling_back[thread] = outer + jobs
        for job in jobs:
            job.run_callbacks(caught)
            job.owner.remove_finished(job)
    finally:
        calling_back[thread] = outer
        if not outer:
            del calling_back[thread]


class JobBacklog:
    """The calls that wait for a worker: higher priority first, and otherwise first in, first out.

    It holds one ticket for each call, and whoever takes a ticket may take a call. A cancelled
    job's call stays until a worker reaches it, since removing one would need a lock.
    """

    def __init__(self) -> None:
        self.gate: Gate | None = None
        """Set only once the pool has a rate or has been paused, so that others need not ask it."""
        self._tickets: deque[None] = deque()
        self._plain: deque[JobCall] = deque()
        self._ranked: list[tuple[float, int, int, JobCall]] = []  # A heap: too slow for all.

    def __len__(self) -> int:
        return 0 if self.gate is not None and self.gate.is_shut else len(self._tickets)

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
