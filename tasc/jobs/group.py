"""Jobs that are queued together, and stop or are undone together."""

from collections.abc import Generator
from typing import Any, Self

from supervisors.lowlevel import block, run_shielded, suspend
from tasc.errors import InvalidSetting, TascError
from tasc.jobs.dispatcher import Dispatcher
from tasc.jobs.group_run import NOT_QUEUED, GroupRun
from tasc.jobs.job import Job
from tasc.jobs.lifecycle import SUCCESS, JobStatus
from tasc.jobs.ordering import (
    JobQueue,
    JobRequest,
    check_member,
    enter_block,
    inherited_blocks,
    leave_block,
    make_job,
)
from tasc.jobs.waiting import giving_way

QUEUED_ONCE = "a group is queued once; make another with pool.group()"


class Group(JobQueue):
    """What `pool.group()` returns. Its members are queued when the `with` block ends."""

    def __init__(self, pool: object, dispatcher: Dispatcher, run: GroupRun) -> None:
        self._pool = pool  # A standalone pool shuts down when it is dropped.
        self._dispatcher, self._run = dispatcher, run
        self._was_entered = pool is None

    def __repr__(self) -> str:
        return f"<Group of {len(self._run.members)} jobs: {self.status}>"

    @property
    def id(self) -> Any:
        """As a job's. After the block of a repeat, it is the earlier group's."""
        return self._run.id

    @property
    def status(self) -> JobStatus:
        """`queued`, `doing` or `undoing`, and then how it ended."""
        return self._run.status

    @property
    def jobs(self) -> tuple[Job[Any], ...]:
        return tuple(self._run.handles[member] for member in self._run.members)

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the group has ended, and say whether it has."""
        if not (run := self._run).has_ended():
            self._prepare_wait(timeout)
            if timeout != 0:
                self._dispatcher.env.forbid_blocking("wait()", "await group")
                with giving_way(self._dispatcher.executor):
                    block(run.waiters, run.has_ended, timeout)
        return run.has_ended()

    def result(self, timeout: float | None = None) -> list[Any]:
        """The members' results, in their order. Raises `GroupFailed` or `TimeoutError`."""
        if not self.wait(timeout):
            raise TimeoutError(f"the group is still {self.status}")
        if self.status is not SUCCESS:
            raise self._run.failure()
        return [member.result for member in self._run.members]

    def resume(self) -> None:
        """Try again the undos of a durable group that ended `undo_failed`."""
        raise TascError("the group is in memory, and only a durable one can be resumed")

    async def aresume(self) -> None:
        self.resume()

    def __await__(self) -> Generator[Any, None, list[Any]]:
        if not (run := self._run).has_ended():
            self._prepare_wait(None)
            with giving_way(self._dispatcher.executor):
                yield from suspend(run.waiters, run.has_ended).__await__()
        return self.result()

    def __enter__(self) -> Self:
        if self._was_entered:
            raise TascError(QUEUED_ONCE)
        self._was_entered = True
        self._run.open()
        enter_block(self)
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        try:
            leave_block(self)
            self._run = run_shielded(self._run.close, error is None)
        finally:
            self._pool = None

    async def __aenter__(self) -> Self:
        return self.__enter__()

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.__exit__(kind, error, traceback)

    def _is_open(self) -> bool:
        return self._run.open_on is not None

    def _options_for(self, pool: Any) -> dict[str, Any]:
        """Those that make a member run on this pool."""
        if getattr(pool, "_dispatcher", None) is not self._dispatcher:
            problem = f"a group in memory has only jobs of its own pool, {self._dispatcher.name!r}"
            raise InvalidSetting("pool", pool.name, f"{problem}; queue this one outside the block")
        return {}

    def _queue(self, request: JobRequest) -> Job[Any]:
        check_member(request)
        record = make_job(self._dispatcher, request)
        job: Job[Any] = record.handle
        self._run.add(record)
        return job

    def _prepare_wait(self, timeout: float | None) -> None:
        self._dispatcher.env.forbid_inherited()
        if self._run.open_on is not None or not self._was_entered:
            raise TascError(NOT_QUEUED)
        if timeout != 0:
            self._dispatcher.hurry(self._run.members)


def destination(pool: JobQueue) -> tuple[JobQueue, dict[str, Any]]:
    """Where a decorated function's job goes, and with which options: an open group comes first."""
    for group in inherited_blocks(Group):
        if group._is_open():
            return group, group._options_for(pool)
    return pool, {}
