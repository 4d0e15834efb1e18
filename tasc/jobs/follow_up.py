"""What follows from the end of jobs: their groups, dependants and callbacks hear of it.

No job's lock is held here. One end brings about others from a list, and not by recursion.
"""

import functools
import threading
from collections.abc import Callable, Iterable

from supervisors.lowlevel import run_or_repair, run_shielded
from tasc.execution.env import ExecutionEnv
from tasc.jobs.record import JobRecord

calling_back: dict[int, list[JobRecord]] = {}
"""By thread: the jobs whose callbacks it is running, or will run next."""


def follow_up(jobs: Iterable[JobRecord], calls_back_here: bool = False) -> None:
    """Unless told otherwise, it leaves the callbacks to a worker, since one may block."""
    if with_callbacks := _tell_groups_and_dependants(jobs):
        (_call_back if calls_back_here else _post)(with_callbacks)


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
    return with_callbacks


def _post(jobs: list[JobRecord]) -> None:
    if jobs:
        jobs[0].owner.executor.env.system.workers.submit(functools.partial(_call_back, jobs))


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
