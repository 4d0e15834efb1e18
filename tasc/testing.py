"""For a program's tests: a clock that is moved by hand, and a runtime that is set apart."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta

from supervisors import ActorSystem, Clock
from supervisors.lowlevel import guarded, run_or_repair, run_shielded
from tasc import options
from tasc.client import stored_of
from tasc.errors import InvalidSetting, TascError
from tasc.execution.call import Call, CallInfo, Sleep, running_call
from tasc.execution.env import ExecutionEnv, envs
from tasc.execution.executor import Executor
from tasc.options import (
    Duration,
    StandIn,
    StoreUrl,
    read_url,
    replacing_store,
    store_for,
    to_seconds,
)
from tasc.runtime import Runtime, launcher_of, standing_in

__all__ = ["ManualClock", "as_current", "running"]

_TOLERANCE = 5e-7  # Sums of floats miss by less, and no duration is finer than a microsecond.
_LEASE_SECONDS = 3600.0  # So that it outlasts a breakpoint.


class ManualClock(Clock):
    """A `clock` for `Runtime` that stands still until it is advanced.

    `start` is a datetime with a zone, or ISO 8601 text; by default it is the present. A call that
    blocks on anything but this clock is given `patience` real seconds, and then taken to be hung.
    """

    def __init__(self, start: datetime | str | None = None, *, patience: float = 5.0) -> None:
        moment = datetime.now().astimezone().replace(microsecond=0) if start is None else start
        if isinstance(moment, str):
            moment = options.read_one("start", moment, options.iso_time)
        if not isinstance(moment, datetime) or moment.utcoffset() is None:
            raise InvalidSetting("start", start, 'give a zone, as in "2025-01-01T00:00Z"')
        if not isinstance(patience, int | float):
            raise InvalidSetting("patience", patience, "pass a number of seconds")
        self._zone = moment.tzinfo
        self._wall_at_zero = self._wall = moment.timestamp()
        self._elapsed = 0.0
        self._patience = patience
        self._before_each_move: list[Callable[[], object]] = []
        self._systems: weakref.WeakSet[ActorSystem] = weakref.WeakSet()
        self._advancing = guarded(threading.Lock())  # Only one thread may fire timers.

    def monotonic(self) -> float:
        return self._elapsed

    def time(self) -> float:
        return self._wall

    def drives(self, system: ActorSystem) -> bool:
        self._systems.add(system)
        return True

    def now(self) -> datetime:
        """The wall clock, in the zone of `start`."""
        return datetime.fromtimestamp(self._wall, self._zone)

    def advance(self, duration: Duration = "0s") -> None:
        """Settle pending work, run all that falls due in order, and return when all is idle.

        A task with a zero interval runs once.
        """
        seconds = 0.0 if duration == 0 else options.read_one("duration", duration, to_seconds)
        self._check_may_block()
        self._move_shielded(self._advance, seconds)

    async def aadvance(self, duration: Duration = "0s") -> None:
        """Like `advance`, while the event loop goes on. For tests under `async with`."""
        import asyncio

        await asyncio.to_thread(self.advance, duration)

    def jump_wall(self, delta: timedelta) -> None:
        """Move the wall clock alone, either way, and run what that makes due."""
        if not isinstance(delta, timedelta):
            raise InvalidSetting("delta", delta, "pass a timedelta")
        self._check_may_block()
        self._move_shielded(self._jump_wall, delta.total_seconds())

    def sleep(self, seconds: float) -> None:
        """In a callback or a job: block on this clock, deaf to cancellation, as a hung call is."""
        call = running_call.get(None)
        if call is None:
            raise TascError("sleep() is for callbacks and jobs; a test calls advance()")
        call.executor.env.forbid_blocking("sleep()", "await tasc.current().asleep()")
        with Sleep(call, call.executor.env.system, seconds, ends_on_signal=False) as sleep:
            sleep.wait()

    def _move_shielded(self, move: Callable[[float], None], seconds: float) -> None:
        """Timers fire inside `move`, so an interrupt ends it only between two of them."""
        is_interrupted = threading.Event()

        def run() -> None:
            with self._advancing, contextlib.suppress(InterruptedError):
                self._is_interrupted = is_interrupted.is_set
                for prepare in self._before_each_move:
                    prepare()
                self._settle()
                move(seconds)

        run_or_repair(is_interrupted.set, run_shielded, run)

    def _advance(self, seconds: float) -> None:
        end = round(self._elapsed + seconds, 6)
        for system in list(self._systems):
            system.timers.begin_step()
        self._run_until(end)

    def _jump_wall(self, seconds: float) -> None:
        self._wall_at_zero += seconds
        self._wall += seconds
        for system in list(self._systems):
            system.timers.fire_due()
        self._run_until(self._elapsed)

    def _check_may_block(self) -> None:
        for env in list(envs):
            if env.system.clock is self:
                env.forbid_blocking("advance()", "await aadvance()")
                if env.is_inside():
                    remedy = "move the clock from the test"
                    raise TascError(f"a callback would wait for itself; {remedy}")

    def _run_until(self, end: float) -> None:
        while True:
            self._settle()
            times = [system.timers.earliest() for system in list(self._systems)]
            steady = min((steady for steady, _ in times), default=math.inf)
            wall = min((wall for _, wall in times), default=math.inf)
            when = min(steady, wall - self._wall_at_zero)
            if when > end + _TOLERANCE:
                self._move_to(end)
                return
            self._move_to(when)
            if wall - self._wall_at_zero <= self._elapsed + _TOLERANCE:
                self._wall = max(self._wall, wall)
            for system in list(self._systems):
                system.timers.fire_due()

    def _move_to(self, elapsed: float) -> None:
        self._elapsed = max(self._elapsed, elapsed)
        self._wall = max(self._wall, round(self._wall_at_zero + self._elapsed, 6))

    def _settle(self) -> None:
        # The default system too, since that is where a subscriber from `Actor.start` runs.
        pools = [system.workers for system in (*self._systems, ActorSystem.default())]
        seen: dict[object, object] = {}
        since: dict[object, float] = {}
        pause = 0.0
        while not self._is_interrupted():
            turns = [pool.turns for pool in pools]
            busy = [pool.holds() for pool in pools]
            # Work that passed from one pool to another in between shows in `turns`.
            is_idle = not any(busy) and not any(pool.holds() for pool in pools)
            if is_idle and turns == [pool.turns for pool in pools]:
                return
            # Each by itself, or a poll on the default system would hide a hung call for ever.
            for pool, turn, tokens in zip(pools, turns, busy, strict=True):
                if seen.get(pool) != (turn, tokens):
                    seen[pool], since[pool], pause = (turn, tokens), time.monotonic(), 0.0
                elif time.monotonic() - since[pool] > self._patience:
                    for token in tokens:
                        pool.release(token)
            time.sleep(pause)
            pause = min(pause * 1.5 + 2e-5, 0.005)
        raise InterruptedError


@contextlib.contextmanager
def running(
    runtime: Runtime, start: datetime | str | None = None, *, store: str | None = None
) -> Iterator[ManualClock]:
    """Run what the runtime declares on a manual clock, and on a new store if it has one at all.

    That store is a temporary SQLite file, unless `store` is the URL of a database for the test.
    """
    if not isinstance(runtime, Runtime):
        raise InvalidSetting("runtime", runtime, "pass a tasc.Runtime")
    launcher = launcher_of(runtime)
    if launcher.engine is not None and not launcher.engine.has_stopped:
        raise TascError("the runtime is running already; start it only through one running()")
    real = launcher.declarations.named_store
    given = None if store is None else options.read_one("store", store, read_url)
    with contextlib.ExitStack() as stack:
        url, clock = stack.enter_context(_set_apart(real, given, start))
        settings = dataclasses.replace(
            launcher.settings, store=url, lease=_LEASE_SECONDS, control=None, metrics=None
        )
        stack.enter_context(standing_in(runtime, settings, clock))
        runtime.start()
        stack.callback(runtime.stop, 0)  # What waits on this clock would wait for ever.
        if given is not None:  # The test may commit jobs and messages in its own transactions.
            stored = stored_of(runtime.client)
            clock._before_each_move += [stored.jobs.wake_nodes, stored.tasks.wake_nodes]
        clock.advance()
        yield clock


@contextlib.contextmanager
def _set_apart(
    real: StoreUrl | None, given: StoreUrl | None, start: datetime | str | None
) -> Iterator[tuple[StoreUrl | None, ManualClock]]:
    """A clock, and a store that all in this process use in place of the real one."""
    if real is None:
        if given is not None:
            raise InvalidSetting("store", ..., "it stands in for a store, and the runtime has none")
        yield None, ManualClock(start)
        return
    url, clock = store_for(real)
    if isinstance(clock, ManualClock):  # Another runtime of this store is under test already.
        if given not in (None, url):
            raise InvalidSetting("store", ..., "give it to the outermost running() instead")
        yield url, clock
        return
    with tempfile.TemporaryDirectory() as folder:
        url, clock = given or read_url(f"sqlite:///{folder}/tasc.db"), ManualClock(start)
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
    due = due or datetime.now(UTC)
    options.read_one("due", due, options.moment)
    call = _PretendedCall(due, options.read_one("attempt", attempt, options.count(1)))
    token = running_call.set(call)
    try:
        yield
    finally:
        running_call.reset(token)
