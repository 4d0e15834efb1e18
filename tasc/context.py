"""What `tasc.current()` shows of the call that is running."""

from __future__ import annotations

import math
from collections.abc import Hashable
from datetime import datetime
from typing import TYPE_CHECKING, Any, cast

from tasc.errors import TascError
from tasc.execution.call import Call, Sleep, running_call
from tasc.execution.env import twin
from tasc.options import Duration
from tasc.tasks.mail import read_sending

if TYPE_CHECKING:
    from tasc.client import SchedulerName
    from tasc.runtime import Runtime


class Current:
    """The callback or job that is running here."""

    __slots__ = ("_call", "_env")

    def __init__(self, call: Call) -> None:
        self._call = call
        self._env = call.executor.env

    @property
    def cancelled(self) -> bool:
        """True once the call should end. Long work can poll it."""
        return self._call.cancelled

    @property
    def stopping(self) -> bool:
        """True from the moment that the node begins to stop. Long work can save its progress."""
        return self._env.is_stopping

    @property
    def name(self) -> str:
        """The name of the task's scheduler, or of the job's function."""
        return self._call.info().name

    @property
    def task_id(self) -> Any:
        """The task's id, or `None` in a job."""
        return self._call.info().log_fields.get("task_id")

    @property
    def job_id(self) -> Any:
        """The job's id, or `None` in a task."""
        return self._call.info().log_fields.get("job")

    @property
    def due(self) -> datetime:
        """When this run was due, in its scheduler's zone. The same for every try."""
        return self._call.info().due

    @property
    def attempt(self) -> int:
        """Which try this is, from 1."""
        return self._call.info().attempt

    @property
    def key(self) -> str:
        """The idempotency key: a name for this run, job or message, the same on every try."""
        return self._call.info().key

    @property
    def node(self) -> str:
        """The name of the node that makes this call."""
        return self._call.info().node

    @property
    def log(self) -> Any:
        """A structlog logger that is bound to this task or job."""
        return self._call.logger()

    @property
    def runtime(self) -> Runtime:
        """The runtime that made this call, for reaching its pools and schedulers."""
        if self._env.runtime is None:
            raise TascError("a worker process or a standalone pool has no runtime to reach")
        return cast("Runtime", self._env.runtime)

    def tell(
        self,
        scheduler: SchedulerName,
        task_id: Hashable,
        message: Any,
        *,
        delay: Duration | None = None,
        once: Hashable = None,
    ) -> None:
        """Send a task a message if, and only if, this callback's result is committed."""
        self._call.tell(scheduler, read_sending(task_id, message, delay, once))

    @property
    def progress(self) -> Any:
        """What this job last saved, in this attempt or an earlier one. At first it is `None`."""
        return self._call.ask_pool("progress_of")

    def save_progress(self, value: object) -> None:
        """Store a value with this job, unless this attempt is no longer the job's."""
        self._call.ask_pool("save_progress", value)

    asave_progress = twin(save_progress)

    def finish(self, result: object = None, *, connection: object) -> None:
        """Have this job succeed if, and only if, the transaction on `connection` commits.

        It raises if this attempt is no longer the job's, so that the transaction rolls back.
        """
        from tasc.durable import in_attempt  # Here, so that only those who use it load it.

        in_attempt.finish(self._call, result, connection)

    async def afinish(self, result: object = None, *, connection: object) -> None:
        """Like `finish`, for an async connection."""
        from tasc.durable import in_attempt

        await in_attempt.afinish(self._call, result, connection)

    def wait(self, seconds: float | None = None) -> bool:
        """Sleep on the runtime's clock. Ends early, and returns true, when cancelled."""
        self._env.forbid_blocking("wait()", "await tasc.current().asleep()")
        with self._sleep(seconds) as sleep:
            sleep.wait()
        return self.cancelled

    async def asleep(self, seconds: float | None = None) -> bool:
        """Like `wait`, for a coroutine."""
        with self._sleep(seconds) as sleep:
            await sleep.await_end()
        return self.cancelled

    def _sleep(self, seconds: float | None) -> Sleep:
        seconds = math.inf if seconds is None else seconds
        return Sleep(self._call, self._env.system, seconds, ends_on_signal=True)


def current() -> Current:
    """The callback or job that is running here. Raises `TascError` anywhere else."""
    call = running_call.get(None)
    if call is None:
        raise TascError(
            "tasc.current() works only inside a callback or a job; "
            "for a thread of your own, call it first and pass the result"
        )
    return Current(call)
