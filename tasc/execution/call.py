"""One call of user code."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from contextvars import ContextVar
from datetime import datetime
from typing import Any, NamedTuple, Protocol

from supervisors.lowlevel import cancel_soon, release_frames
from tasc.errors import TascError
from tasc.log import log

running_call: ContextVar[Call] = ContextVar("tasc_call")

_OURS = ("tasc.", "supervisors.actors.loop")
UNFINISHED = TascError("the call did not finish")


def tidied(error: BaseException) -> BaseException:
    """`error` without its frames' locals, and with a traceback that starts in the user's code."""
    release_frames(error)
    entry = error.__traceback__
    while entry is not None and entry.tb_frame.f_globals.get("__name__", "").startswith(_OURS):
        entry = entry.tb_next
    return error.with_traceback(entry)


class CallInfo(NamedTuple):
    """What a call may know of itself. It can be sent to a worker process."""

    due: datetime
    attempt: int
    key: str
    node: str
    log_fields: Mapping[str, object]
    name: str
    phase: str
    """The name of a callback, or `job` or `undo`."""
    trace: Mapping[str, str] | None = None
    """The headers of the trace in which its job was queued."""


class CallOwner(Protocol):
    """The `Executor`, as those see it who run its calls."""

    env: Any
    slots: Any

    def lend_slot(self, call: Call) -> None: ...
    def finish(self, call: Call, value: object, error: BaseException | None) -> None: ...
    def extend_timeout(self, call: Call, seconds: float) -> None: ...


class Call:
    """`function(*args)`, and what became of it, which only its executor writes.

    The executor calls either `on_end`, or `on_abandon` and then, if the function ever returns,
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
    """Where it runs: a thread's id, an asyncio task or a worker process."""

    runs_while_draining = lends_slot = False

    def __init__(
        self, executor: CallOwner, function: Callable[..., Any] | None, args: Any, timeout: float
    ) -> None:
        self.executor = executor
        self.function: Any = function
        self.args = args
        self.timeout = timeout
        self.started: float | None = None
        self.token: object = None
        """What it holds among the workers, so that a manual clock waits for it."""
        self.value: Any = None
        self.error: BaseException | None = UNFINISHED
        self.cancelled = self.abandoned = False
        self._watchers: list[Callable[[], object]] | None = None

    @property
    def subject(self) -> Hashable:
        """The task or job whose abandoned calls this one counts among."""
        return None

    @property
    def is_users_code(self) -> bool:
        """False if its function hands the user's on, to wherever the hooks must be entered."""
        return False

    def info(self) -> CallInfo:
        raise NotImplementedError

    def logger(self) -> Any:
        return log.bind(**self.info().log_fields)

    def runs_in(self, place: object) -> None:
        self.place = place

    def on_awaiting(self, coroutine: object, task: Any) -> None:
        self.place = task
        if self.abandoned:  # Read after the task is set, which `signal` reads last.
            cancel_soon(task)

    def on_awaited(self, value: object, error: BaseException | None) -> None:
        self.executor.finish(self, value, error)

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
        if self.abandoned and hasattr(place := self.place, "get_coro"):
            cancel_soon(place)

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
