"""One call of user code, and what `tasc.current()` shows of it."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from supervisors.lowlevel import Log, release_frames
from tasc.errors import TascError
from tasc.execution.sleep import Sleep

if TYPE_CHECKING:
    from tasc.execution.executor import Executor
    from tasc.runtime import Runtime

log = Log("tasc")
running_call: ContextVar[Call] = ContextVar("tasc_call")

UNFINISHED = TascError("the call did not finish")


def tidied(error: BaseException) -> BaseException:
    """`error` without its frames' locals, and with a traceback that starts in the user's code."""
    release_frames(error)
    entry = error.__traceback__
    while entry is not None and entry.tb_frame.f_globals.get("__name__", "").startswith("tasc."):
        entry = entry.tb_next
    return error.with_traceback(entry)


class CallInfo(NamedTuple):
    """What a call may know of itself. It can be sent to a worker process."""

    due: datetime
    attempt: int
    key: str
    log_fields: Mapping[str, object]


class Call:
    """`function(*args)`, and what became of it.

    Its executor calls either `on_end`, or `on_abandon` and then, if the function ever returns,
    `on_late_return`. None of them may raise.
    """

    __slots__ = (
        "_watchers",
        "abandoned",
        "args",
        "arrivals",
        "cancelled",
        "deadline",
        "error",
        "executor",
        "function",
        "place",
        "started",
        "timeout",
        "token",
        "value",
    )
    arrivals: int
    deadline: float
    place: Any
    """Where it runs: a thread's id, a coroutine or a worker process."""
    started: float
    token: object
    """Stands for this call among the system's busy ones."""

    runs_while_draining = False

    def __init__(
        self, executor: Executor, function: Callable[..., Any], args: Any, timeout: float
    ) -> None:
        self.executor = executor
        self.function = function
        self.args = args
        self.timeout = timeout
        self.value: Any = None
        self.error: BaseException | None = UNFINISHED
        self.cancelled = self.abandoned = False
        self._watchers: list[Callable[[], object]] | None = None

    def facts(self) -> CallInfo:
        raise NotImplementedError

    def logger(self) -> Any:
        return log.bind(**self.facts().log_fields)

    def on_end(self) -> None:
        """`value` or `error` is the outcome. `UNFINISHED` says that it was never started."""

    def on_abandon(self, timeout: BaseException | None) -> None:
        """It timed out or was cancelled, and may still be running."""

    def on_late_return(self) -> None:
        """It has returned after all, with `value` or `error`."""

    def signal(self) -> None:
        """Turn `cancelled` true, which asks the function to end."""
        self.cancelled = True
        for watcher in tuple(self._watchers or ()):
            watcher()

    def watch(self, watcher: Callable[[], object]) -> None:
        """Call `watcher()` at each signal, and now if there has been one."""
        if self._watchers is None:
            self._watchers = []
        self._watchers.append(watcher)
        if self.cancelled:  # Read after adding, so that a signal in between is not missed.
            watcher()

    def unwatch(self, watcher: Callable[[], object]) -> None:
        if self._watchers is not None:
            self._watchers.remove(watcher)


class Current:
    """The callback or job that is running here."""

    __slots__ = ("_call",)

    def __init__(self, call: Call) -> None:
        self._call = call

    @property
    def cancelled(self) -> bool:
        """True once the call should end. Long work can poll it."""
        return self._call.cancelled

    @property
    def due(self) -> datetime:
        """When this run was due, in its scheduler's zone. The same for every try."""
        return self._call.facts().due

    @property
    def attempt(self) -> int:
        """Which try this is, from 1."""
        return self._call.facts().attempt

    @property
    def key(self) -> str:
        """Names this run on every try and every node, so that a repeat can be made harmless."""
        return self._call.facts().key

    @property
    def node(self) -> str:
        return self._call.executor.env.node

    @property
    def log(self) -> Any:
        """A structlog logger that is bound to this task or job."""
        return self._call.logger()

    @property
    def runtime(self) -> Runtime:
        """The runtime that made this call, for reaching its pools and schedulers."""
        runtime = self._call.executor.env.runtime
        if runtime is None:
            raise TascError("a worker process or a standalone pool has no runtime to reach")
        return runtime

    def wait(self, seconds: float | None = None) -> bool:
        """Sleep on the runtime's clock. Ends early, and returns true, when cancelled."""
        self._call.executor.env.loop.forbid_blocking("wait()", "await tasc.current().asleep()")
        with self._nap(seconds) as nap:
            nap.take()
        return self.cancelled

    async def asleep(self, seconds: float | None = None) -> bool:
        """Like `wait`, for a coroutine."""
        with self._nap(seconds) as nap:
            await nap.atake()
        return self.cancelled

    def _nap(self, seconds: float | None) -> Sleep:
        return Sleep(self._call, math.inf if seconds is None else seconds, ends_on_signal=True)


def current() -> Current:
    """The callback or job that is running here. Raises `TascError` anywhere else."""
    call = running_call.get(None)
    if call is None:
        raise TascError(
            "tasc.current() works only inside a callback or a job; "
            "for a thread of your own, call it first and pass the result"
        )
    return Current(call)
