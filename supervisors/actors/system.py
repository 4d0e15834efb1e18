"""What actors share: workers, timers, an event loop and a clock.

The workers keep one promise: while work is queued, one of them has been woken and has not yet taken
any. That worker needs the GIL, so it steps in the moment the running one blocks, or hogs the CPU.
Nothing has to detect blocking, and the pool is as large as the number of handlers that are blocked
at once. It has no upper bound.
"""

from __future__ import annotations

import logging
import sys
import threading
import time
import time as real
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar, cast

import pykka

from supervisors.actors.loop import EventLoop
from supervisors.actors.timers import Timers
from supervisors.interrupts import after_fork, is_thread_refused, run_shielded
from supervisors.log import log, log_queue

if TYPE_CHECKING:
    from supervisors.actors.actor import Actor

A = TypeVar("A", bound=pykka.Actor)
Work = Callable[[], object]
_Wakeup = SimpleQueue[None]

IDLE_SECONDS = 2.0
STAND_BY_SECONDS = 0.0001
RESERVE = 5
"""Idle workers that are kept. An orderly stop needs one for each level of the tree."""
# Python 3.12 starts no thread once the main one has ended, so there the reserve is started early.
_STARTS_RESERVE = sys.version_info[:2] == (3, 12)
_WAKING = object()

_systems: weakref.WeakSet[ActorSystem] = weakref.WeakSet()


class Clock:
    """Real time. A subclass that moves time by hand overrides all three methods."""

    if TYPE_CHECKING:

        def monotonic(self) -> float:
            """Seconds on a clock that never jumps."""

        def time(self) -> float:
            """Seconds since the epoch on the wall clock."""

    else:  # Bound directly, since every run reads them.
        monotonic = staticmethod(real.monotonic)
        time = staticmethod(real.time)

    def drives(self, system: ActorSystem) -> bool:
        """Asked once by each system. True says that this clock fires its timers."""
        return False


class ActorSystem:
    """Owns a pool of workers, the timers and the clock. It starts threads when first used."""

    def __init__(self, clock: Clock | None = None) -> None:
        self.clock = clock or Clock()
        self.workers, self.loop = Workers(), EventLoop()
        self.timers = Timers(self.clock.monotonic, self.clock.time)
        self.timers.driven = self.clock.drives(self)
        _systems.add(self)

    @staticmethod
    def default() -> ActorSystem:
        """The system of every actor that was given no other."""
        return _default

    @property
    def abandoned(self) -> int:
        """How many killed actors are still inside a handler."""
        return len(self.workers.abandoned)

    def start(self, actor_class: type[A], /, *args: Any, **kwargs: Any) -> pykka.ActorRef[A]:
        """Like `actor_class.start(*args, **kwargs)`, in this system."""
        actor = construct(actor_class, args, kwargs)
        cast("Actor", actor)._launch(self)
        return actor.actor_ref

    def close(self) -> None:
        """Let the threads end. Stop the system's actors first: its timers fire no more."""
        self.timers.close()
        self.loop.close()
        self.workers.close()


def construct(actor_class: type[A], args: Sequence[Any], kwargs: Mapping[str, Any]) -> A:
    """Call the constructor, which may give its ref away and then raise."""
    try:
        return actor_class(*args, **kwargs)
    except BaseException as error:
        _end_half_built(actor_class, error)
        raise


def _end_half_built(actor_class: type, error: BaseException) -> None:
    """Else its ref would seem alive for ever, and keep any name that it has registered."""
    entry = error.__traceback__
    while entry is not None:
        frame, entry = entry.tb_frame, entry.tb_next
        actor = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else None
        if type(actor) is actor_class:
            if (cell := vars(actor).get("_actor_cell")) is not None:
                cell.kill()
            elif (stopped := vars(actor).get("actor_stopped")) is not None:
                stopped.set()
            return


class _Thread(threading.Thread):
    def __init__(self, workers: Workers, name: str, target: Callable[[], None]) -> None:
        super().__init__(name=name, target=target, daemon=True)
        self.workers = workers


class Workers:
    """A pool that grows while its workers block and shrinks when they idle."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start empty. A forked child has none of its parent's threads."""
        self.turns = 0
        self.abandoned: set[object] = set()
        """The killed actors that are still inside a handler."""
        self._holds: set[object] = set()
        """What `hold` was given, each working thread's id, and `_WAKING` while one is woken."""
        self._queue: deque[Work] = deque()
        self._parked: deque[_Wakeup] = deque()
        """The idle workers, the most recently used first."""
        self._everyone: set[_Wakeup] = set()
        self._woken_at = 0.0, 0
        self._latest: _Wakeup | None = None
        self._closed = self._starved = False

    def __len__(self) -> int:
        return len(self._everyone)

    def submit(self, work: Work) -> None:
        """Call `work()` on some worker, soon. It may block."""
        try:
            self._queue.append(work)
            # A woken worker removes the mark before it reads the queue, so it cannot miss this.
            if _WAKING not in self._holds:
                self._wake_worker()
        except BaseException:  # An interrupt may have left the mark set, with no worker woken.
            self._wake_worker()
            raise

    def owns_current_thread(self) -> bool:
        """Is the caller a thread that stopping this system would wait for?"""
        return getattr(threading.current_thread(), "workers", None) is self

    def close(self) -> None:
        """Let each worker end as soon as it is idle."""
        self._closed = True
        for wakeup in self._parked.copy():
            wakeup.put(None)

    # What a manual clock waits for. Whoever hands work on takes the next hold before releasing
    # its own, so no holds means that the system is idle.

    def hold(self, token: object) -> None:
        """Count as busy until `release(token)`. A worker holds its thread id while it works."""
        self._holds.add(token)

    def release(self, token: object) -> None:
        self._holds.discard(token)

    def holds(self) -> frozenset[object]:
        return frozenset(self._holds)

    def _wake_worker(self) -> None:
        self._holds.add(_WAKING)
        self._woken_at = time.monotonic(), self.turns
        while not self._notify_parked():
            if not self._spawn_worker():
                self._holds.discard(_WAKING)
                self._notify_parked()  # One may have parked meanwhile, trusting the mark.
                return

    def _notify_parked(self) -> bool:
        # The worker takes itself off the list, so an interrupt here cannot lose it.
        try:
            self._parked[0].put(None)
        except IndexError:
            return False
        return True

    def _spawn_worker(self) -> bool:
        try:
            run_shielded(self._start_thread)
        except RuntimeError as error:
            if not is_thread_refused(error):  # A signal handler raised it.
                raise
            if not self._starved and threading.main_thread().is_alive():
                self._starved = True
                # Not queued, since the queue needs a worker too.
                fields = {"error": str(error), "workers": len(self)}
                log.write(logging.WARNING, "worker_not_started", **fields)
            return False
        self._starved = False
        return True

    def _start_thread(self) -> None:
        # The thread waits to be woken. `start` gives up the GIL, and a thread that went straight
        # to work would spawn the next before its own first turn, and so on down the whole queue.
        wakeup = _Wakeup()
        _Thread(self, "actor-worker", lambda: self._serve(wakeup)).start()
        self._everyone.add(wakeup)
        self._parked.append(wakeup)
        if _STARTS_RESERVE and len(self._parked) <= RESERVE and not self._closed:
            self._spawn_worker()

    def _serve(self, wakeup: _Wakeup) -> None:
        ident = threading.get_ident()
        while self._await_wakeup(wakeup):
            self._holds.add(ident)
            self._stand_by()
            self._holds.discard(_WAKING)
            self._work(wakeup)
            if self._closed and not self._queue:
                self._holds.discard(ident)
                break
            self._parked.appendleft(wakeup)
            # Read after parking: `close`, or a waker that could start no thread, may have looked
            # for a parked worker just before this one arrived.
            if self._queue and _WAKING not in self._holds:
                self._wake_worker()
            if self._closed:
                wakeup.put(None)
            self._holds.discard(ident)
        self._everyone.discard(wakeup)

    def _await_wakeup(self, wakeup: _Wakeup) -> bool:
        """False if this worker has idled for long enough to end."""
        while True:
            try:
                wakeup.get(timeout=IDLE_SECONDS)
                break
            except Empty:
                if (self._closed or len(self._parked) > RESERVE) and wakeup in self._parked:
                    self._parked.remove(wakeup)
                    # Read after leaving the list: a waker may have picked this worker just before.
                    return _WAKING in self._holds
        self._parked.remove(wakeup)
        if _STARTS_RESERVE and len(self._parked) < RESERVE and not self._closed:
            self._spawn_worker()
        return True

    def _stand_by(self) -> None:
        """Take no work while another worker is finishing turns without blocking.

        If this worker waited a whole switch interval for the GIL, and others began turns meanwhile,
        then they are busy and not blocked. To join them would gain nothing, and since Python does
        not hand the GIL round in order, one of them could be left in mid-turn for long.
        """
        since, turns = self._woken_at
        while self.turns > turns + 1 and time.monotonic() - since > sys.getswitchinterval():
            if not self._queue:
                return
            since, turns = time.monotonic(), self.turns
            time.sleep(STAND_BY_SECONDS)

    def _work(self, worker: _Wakeup) -> None:
        pending, holds = self._queue, self._holds
        while pending:
            try:
                work = pending.popleft()
            except IndexError:
                return
            if pending and _WAKING not in holds:
                self._wake_worker()
            self._latest = worker
            self.turns += 1
            try:
                work()
            except BaseException as error:
                log.error("worker_failed", exc_info=error)
            if self._latest is not worker and _WAKING in holds:
                return  # Another worker took over. Two would only fight for the GIL.


class OwnThread:
    """One daemon thread that does the work it is given, in order."""

    def __init__(self, workers: Workers, name: str) -> None:
        self._workers = workers
        self._closed = False
        self._queue: SimpleQueue[tuple[Work, object] | None] = SimpleQueue()
        _Thread(workers, name, self._serve).start()

    def submit(self, work: Work) -> None:
        token = object()
        self._workers.hold(token)
        self._queue.put((work, token))
        if self._closed:  # The work may never run, and the system would look busy for ever.
            self._workers.release(token)

    def close(self) -> None:
        """End the thread after the work it already has."""
        self._closed = True
        self._queue.put(None)

    def _serve(self) -> None:
        while (item := self._queue.get()) is not None:
            work, token = item
            try:
                work()
            finally:
                self._workers.release(token)
                del item, work  # An idle thread must keep nothing alive.


Runner = Workers | OwnThread


def _reset_in_forked_child() -> None:
    log_queue.reset()
    for system in _systems:
        system.workers.reset()
        system.timers.reset()
        system.loop.reset()


_default = ActorSystem()
log_queue.submit = _default.workers.submit
after_fork(_reset_in_forked_child)
