"""The threads that actors run on.

The pool keeps one promise: while work is queued, one worker has been *summoned* and has not yet
taken any. That worker needs the GIL, so it steps in the moment the running one blocks, or
hogs the CPU. Nothing has to detect blocking, and the pool is as large as the number of
handlers that are blocked at once. It has no upper bound.
"""

from __future__ import annotations

import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable

from supervisors.log import log

Work = Callable[[], object]

IDLE_SECONDS = 2.0
STAND_BY_SECONDS = 0.0001
# Python 3.12 starts no thread once the main one has ended, and an orderly stop at exit needs a
# worker for each level of the tree.
RESERVE = 5


class _Thread(threading.Thread):
    def __init__(self, workers: Workers, name: str, target: Callable[[], None]) -> None:
        super().__init__(name=name, target=target, daemon=True)
        self.workers = workers


class _Worker:
    __slots__ = ("ident", "wakeup")

    def __init__(self) -> None:
        self.wakeup = threading.Lock()
        self.wakeup.acquire()
        self.ident: int | None = None


class Workers:
    """A pool that grows while its workers block and shrinks when they idle."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start empty. A forked child has none of its parent's threads."""
        self.busy: set[object] = set()
        """A token for each piece of work in progress; a worker's is its thread id.

        Whoever hands work on adds the next token before dropping its own, so an empty set means
        that the system is idle.
        """
        self.turns = 0
        self._queue: deque[Work] = deque()
        self._parked: list[_Worker] = []
        self._everyone: set[_Worker] = set()
        self._summoned = False
        self._summoned_at = 0.0, 0
        self._latest: _Worker | None = None
        self._closed = False
        self._starved = False

    def __len__(self) -> int:
        return len(self._everyone)

    def submit(self, work: Work) -> None:
        """Call `work()` on some worker, soon. It may block."""
        try:
            self._queue.append(work)
            # A summoned worker clears the flag before it reads the queue, so it cannot miss this.
            if not self._summoned:
                self._summon()
        except BaseException:  # A Ctrl-C may have left the flag up, with no bell rung.
            self._summon()
            raise

    def owns_current_thread(self) -> bool:
        """Is the caller a thread that stopping this system would wait for?"""
        return getattr(threading.current_thread(), "workers", None) is self

    def close(self) -> None:
        """Let each worker end as soon as it is idle."""
        self._closed = True
        while (worker := self._unpark()) is not None:
            worker.wakeup.release()

    def _unpark(self) -> _Worker | None:
        try:
            return self._parked.pop()
        except IndexError:
            return None

    def _summon(self) -> None:
        # Others rely on the flag at once, so the system must not look idle until the bell rings.
        token, worker = object(), None
        self.busy.add(token)
        self._summoned = True
        self._summoned_at = time.monotonic(), self.turns
        try:
            worker = self._unpark() or self._hire()
        finally:  # A Ctrl-C while a thread starts must not leave the flag up for ever.
            if worker is None:
                self._summoned = False
                self.busy.discard(token)
            else:
                self.busy.add(worker.ident)
                self.busy.discard(token)
                worker.wakeup.release()

    def _hire(self) -> _Worker | None:
        try:
            while len(self._everyone) < RESERVE - 1 and not self._closed:
                self._parked.append(self._start_thread())
            worker = self._start_thread()
        except RuntimeError as error:
            if not self._starved:
                self._starved = True
                log.warning("worker_not_started", error=str(error), workers=len(self))
            return self._unpark()
        self._starved = False
        return worker

    def _start_thread(self) -> _Worker:
        # The thread waits for its bell. `start` gives up the GIL, and a thread that went straight
        # to work would hire the next before its own first turn, and so on down the whole queue.
        worker = _Worker()
        thread = _Thread(self, "actor-worker", lambda: self._serve(worker))
        thread.start()
        worker.ident = thread.ident
        self._everyone.add(worker)
        return worker

    def _serve(self, worker: _Worker) -> None:
        while self._await_bell(worker):
            self._stand_by()
            self._summoned = False
            self._work(worker)
            self.busy.discard(worker.ident)
            self._parked.append(worker)
            # Read after parking: `close`, or a summons that could start no thread, may have
            # looked for a parked worker just before this one arrived.
            if self._closed and self._retire(worker):
                break
            if self._queue and not self._summoned:
                self._summon()
        self._everyone.discard(worker)

    def _stand_by(self) -> None:
        """Take no work while another worker is finishing turns without blocking.

        A GIL that took a whole switch interval to come was not given up by a blocked worker. To
        step in then would pile workers up in mid-turn, and the unfair GIL would starve one.
        """
        since, turns = self._summoned_at
        while self.turns > turns + 1 and time.monotonic() - since > sys.getswitchinterval():
            if not self._queue:
                return
            since, turns = time.monotonic(), self.turns
            time.sleep(STAND_BY_SECONDS)

    def _work(self, worker: _Worker) -> None:
        pending = self._queue
        while pending:
            try:
                work = pending.popleft()
            except IndexError:
                return
            if pending and not self._summoned:
                self._summon()
            self._latest = worker
            self.turns += 1
            try:
                work()
            except BaseException as error:
                log.error("worker_failed", exc_info=error)
            if self._latest is not worker and self._summoned:
                return  # Another worker took over. Two would only fight for the GIL.

    def _await_bell(self, worker: _Worker) -> bool:
        while not worker.wakeup.acquire(timeout=IDLE_SECONDS):
            if (self._closed or len(self._everyone) > RESERVE) and self._retire(worker):
                return False
        return True

    def _retire(self, worker: _Worker) -> bool:
        try:
            self._parked.remove(worker)
        except ValueError:  # Summoned at this very moment: the bell is about to ring.
            return False
        self._everyone.discard(worker)
        return True


class OwnThread:
    """One daemon thread that does the work it is given, in order."""

    def __init__(self, workers: Workers, name: str) -> None:
        self._busy = workers.busy
        self._closed = False
        self._queue: queue.SimpleQueue[tuple[Work, object] | None] = queue.SimpleQueue()
        _Thread(workers, name, self._serve).start()

    def submit(self, work: Work) -> None:
        token = object()
        self._busy.add(token)
        self._queue.put((work, token))
        if self._closed:  # The work may never run, and the system would look busy for ever.
            self._busy.discard(token)

    def close(self) -> None:
        """End the thread after the work it already has."""
        self._closed = True
        self._queue.put(None)

    def _serve(self) -> None:
        while (item := self._queue.get()) is not None:
            try:
                item[0]()
            finally:
                self._busy.discard(item[1])
                del item
