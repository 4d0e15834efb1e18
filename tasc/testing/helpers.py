"""An application's runtime, or one call of it, set apart for a test."""

import contextlib
import dataclasses
import math
import tempfile
from collections.abc import Iterator
from datetime import UTC, datetime

from supervisors import ActorSystem
from tasc.errors import InvalidSetting, TascError
from tasc.execution.call import Call, CallInfo, running_call
from tasc.execution.env import ExecutionEnv
from tasc.execution.executor import Executor
from tasc.runtime import Runtime, launcher_of, standing_in
from tasc.settings import options
from tasc.settings.runtime import StandIn, replacing_store, store_for
from tasc.settings.store_url import StoreUrl, read_url
from tasc.testing.clock import ManualClock

_LEASE_SECONDS = 3600.0  # So that it outlasts a breakpoint.


@contextlib.contextmanager
def running(runtime: Runtime, start: datetime | str | None = None) -> Iterator[ManualClock]:
    """Run what the runtime declares on a manual clock, and on a new store if it has one at all."""
    if not isinstance(runtime, Runtime):
        raise InvalidSetting("runtime", runtime, "pass a tasc.Runtime")
    launcher = launcher_of(runtime)
    if launcher.engine is not None and not launcher.engine.has_stopped:
        raise TascError("the runtime is running already; start it only through one running()")
    with contextlib.ExitStack() as stack:
        store, clock = stack.enter_context(_set_apart(launcher.declarations.named_store, start))
        settings = dataclasses.replace(
            launcher.settings, store=store, lease=_LEASE_SECONDS, control=None, metrics=None
        )
        stack.enter_context(standing_in(runtime, settings, clock))
        runtime.start()
        stack.callback(runtime.stop, 0)  # What waits on this clock would wait for ever.
        clock.advance()
        yield clock


@contextlib.contextmanager
def _set_apart(
    real: StoreUrl | None, start: datetime | str | None
) -> Iterator[tuple[StoreUrl | None, ManualClock]]:
    """A clock, and a store that all in this process use in place of the real one."""
    if real is None:
        yield None, ManualClock(start)
        return
    url, clock = store_for(real)
    if isinstance(clock, ManualClock):  # Another runtime of this store is under test already.
        yield url, clock
        return
    with tempfile.TemporaryDirectory() as folder:
        url, clock = read_url(f"sqlite:///{folder}/tasc.db"), ManualClock(start)
        with replacing_store(real, StandIn(url, clock)):
            yield url, clock


class _PretendedCall(Call):
    __slots__ = ("_info",)

    def __init__(self, due: datetime, attempt: int) -> None:
        env = ExecutionEnv(ActorSystem.default())
        super().__init__(Executor(env, 1), None, (), math.inf)
        self._info = CallInfo(due, attempt, f"test:{due.isoformat()}", env.node, {}, "test", "run")

    def info(self) -> CallInfo:
        return self._info


@contextlib.contextmanager
def as_current(due: datetime | str | None = None, attempt: int = 1) -> Iterator[None]:
    """Let a test call a function that uses `tasc.current()`. `due` is the present by default."""
    if isinstance(due, str):
        due = options.read_one("due", due, options.iso_time)
    options.read_one("due", due := due or datetime.now(UTC), options.moment)
    call = _PretendedCall(due, options.read_one("attempt", attempt, options.count(1)))
    token = running_call.set(call)
    try:
        yield
    finally:
        running_call.reset(token)
