"""A spawned worker process, as its parent sees it. A call in one can be killed."""

from __future__ import annotations

import contextlib
import functools
import math
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from multiprocessing.context import SpawnProcess
from typing import Any, NoReturn

from supervisors.lowlevel import after_fork, guarded, summary
from tasc.errors import TascError, WorkerDied
from tasc.execution import worker
from tasc.execution.call import Call, running_call
from tasc.execution.isolation import NO_PROCESSES_UNDER_GEVENT, has_gevent_sockets

BOOT_SECONDS = 60.0
EXIT_SECONDS = 1.0
CLEANUP_SECONDS = 3.0
"""For how long a call that was cancelled may clean up, before its process is killed."""
CLEANUP_SECONDS_AT_STOP = 0.3  # A stop waits half a second for such calls.
POLL_SECONDS = 0.1
EXEC_FAILED = 255  # The exit status of a child in which Python could not be started.
MAX_RESPAWNS = 5

preparations: dict[str, Callable[[], object]] = {}
"""By purpose, what each new worker calls first. A spawned process inherits nothing."""

death_watchers: dict[str, Callable[[Call, WorkerDied], object]] = {}
"""By purpose, what hears of each call whose worker died, and so could not report it."""

_pipes: weakref.WeakSet[Any] = weakref.WeakSet()


class ProcessHost:
    """Makes calls in a process of its own, one at a time. The process starts with the first."""

    def __init__(self) -> None:
        self._process: Any = None
        self._pipe: Any = None
        self._hooks: tuple[bytes, bytes]
        """The setups and `around`, packed apart, since loading the second may need the first."""
        # A signal must not land in the middle of an order.
        self._sending = guarded(threading.Lock())
        self._kill_at = math.inf
        self.is_alive = True
        self.calls = 0

    def __str__(self) -> str:
        return f"process {self._process.pid}"

    def invoke(self, function: Callable[..., Any], *args: Any) -> Any:
        """From inside a call: make it in the process, and wait. Abandoning the call ends it."""
        call = running_call.get()
        env = call.executor.env
        order = _pack((function, args, call.info()))
        pass_on_signal = functools.partial(self._pass_on_signal, call)
        is_new = self._process is None
        if is_new:
            call.executor.extend_timeout(call, max(call.timeout, BOOT_SECONDS))
            self._hooks = _pack([env.prepare_worker, env.setup]), _pack(env.own_hooks)
            self._spawn()
        self.calls += 1
        call.place = self
        call.watch(pass_on_signal)
        env.stop_watchers.add(self._pass_on_stop)
        try:
            if is_new:
                self._await_boot()
            if call.abandoned:  # It has nothing to clean up yet.
                self.kill()
            if env.is_stopping:  # Read after adding, so that a stop in between is not missed.
                self._pass_on_stop()
            self._send(order)
            if call.cancelled:  # A signal that came before the order found nothing to cancel.
                pass_on_signal()
            return self._receive(call)
        except WorkerDied as death:
            for watcher in death_watchers.values():
                watcher(call, death)
            raise
        finally:
            call.unwatch(pass_on_signal)
            env.stop_watchers.discard(self._pass_on_stop)
            if call.abandoned and not self._pipe.closed:  # It returned before its time was up.
                self.kill()

    def _pass_on_signal(self, call: Call) -> None:
        if not call.abandoned:
            self._send(worker.SIGNAL)
        elif call.executor.has_timed_out(call):
            self.kill()
        else:
            env = call.executor.env
            seconds = CLEANUP_SECONDS_AT_STOP if env.is_stopping else CLEANUP_SECONDS
            self.is_alive = False
            self._kill_at = min(self._kill_at, time.monotonic() + seconds)
            # A process that hangs may have a full pipe, which must not hold up the caller.
            env.system.workers.submit(functools.partial(self._send, worker.ABANDON))

    def _pass_on_stop(self) -> None:
        self._send(worker.STOPPING)

    def check_loadable(self, thing: object, setup: object) -> None:
        """Raise what a worker would raise on receiving `thing`. The host is spent afterwards."""
        order = _pack((id, (thing,), None))
        self._hooks = _pack([setup]), _pack(())
        self._spawn()
        try:
            self._await_boot(BOOT_SECONDS)
            self._send(order)
            self._receive(None, BOOT_SECONDS)
        finally:
            self.close()

    def has_died(self) -> bool:
        return self._process is not None and not self._process.is_alive()

    def kill(self) -> None:
        """Kill the process, and all that it has started."""
        self.is_alive = False
        self._kill_group()

    def close(self) -> None:
        """End an idle process, and wait for it."""
        self.is_alive = False
        self._reap()

    def _kill_group(self) -> None:
        if hasattr(os, "killpg"):
            with contextlib.suppress(OSError):  # It has no group yet, or is gone.
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()

    def _reap(self) -> None:
        if self._pipe is not None and not self._pipe.closed:
            self._send(worker.EXIT)
            self._process.join(EXIT_SECONDS)
            if self._process.exitcode != 0:  # It will not end, or a crash left processes behind.
                self._kill_group()
                self._process.join()
            with self._sending:
                self._pipe.close()

    def _spawn(self) -> None:
        if has_gevent_sockets():
            raise TascError(NO_PROCESSES_UNDER_GEVENT)
        try:
            self._start_process()
        except OSError as error:
            self.is_alive = False
            remedy = "raise `ulimit -n` or `ulimit -u`, or use fewer processes at once"
            problem = f"no worker process could be started ({error.strerror})"
            raise TascError(f"{problem}; {remedy}") from error

    def _start_process(self) -> None:
        ours, theirs = multiprocessing.Pipe()
        process = Process(
            target=worker.serve, args=(theirs, preparations, *self._hooks), name="tasc", daemon=True
        )
        with contextlib.ExitStack() as unless_started:
            unless_started.enter_context(ours)
            with theirs, _blocking_stop_signals():
                process.start()
            unless_started.pop_all()
        # multiprocessing would reap it from any thread, losing its exit status, and would end it
        # at exit: before the runtimes have stopped, and even at the exit of a forked child.
        multiprocessing.process._children.discard(process)  # type: ignore[attr-defined]
        _pipes.add(ours)
        self._process, self._pipe = process, ours

    def _await_boot(self, patience: float = math.inf) -> None:
        deadline, respawns = time.monotonic() + patience, 0
        while self._next_reply(deadline) is None:
            self._reap()
            # CPython's `exec` can fail if another thread changes `os.environ` at that moment.
            if self._process.exitcode != EXEC_FAILED or respawns == MAX_RESPAWNS:
                self._report_death()
            respawns += 1
            self._spawn()
            if not self.is_alive:  # Read after spawning: a kill may have hit the old process.
                self.kill()

    def _send(self, message: bytes) -> None:
        # A dead process is reported by `_receive`, which knows its exit status.
        with self._sending, contextlib.suppress(OSError):
            self._pipe.send_bytes(message)

    def _receive(self, call: Call | None, patience: float = math.inf) -> Any:
        deadline, told = time.monotonic() + patience, list[bytes]()
        while True:
            kind, *body = self._next_reply(deadline) or self._report_death()
            if kind == "value":
                for packed in told:  # Only now, since this may raise.
                    assert call is not None
                    call.tell(*worker.unpack_value(packed))
                return worker.unpack_value(*body)
            if kind == "tell":
                told += body
            if kind == "error":
                raise worker.unpack_error(*body)
            if kind == "log" and call is not None:
                method, fields = body
                getattr(call.logger(), method)(**fields)
            elif kind == "ask" and call is not None:
                self._send(worker.answer(call, *body))
            elif kind == "began" and call is not None:  # The timeout leaves out booting.
                call.executor.extend_timeout(call, call.timeout)

    def _next_reply(self, deadline: float) -> tuple[Any, ...] | None:
        with contextlib.suppress(EOFError, OSError):
            # Polled, since a process that the worker forked can hold the pipe open.
            while time.monotonic() < deadline:
                if time.monotonic() >= self._kill_at:
                    self.kill()
                if self._pipe.poll(POLL_SECONDS):
                    reply: tuple[Any, ...] = self._pipe.recv()
                    return reply
                if self.has_died() and not self._pipe.poll():
                    break
        return None

    def _report_death(self) -> NoReturn:
        self.close()
        raise WorkerDied(f"the worker process {_how_it_ended(self._process.exitcode)}")


def _pack(order: object) -> bytes:
    try:
        return pickle.dumps(order)
    except Exception as error:
        raise TascError(
            f"this cannot be copied to a worker process ({summary(error)}); use functions and "
            "classes from the top level of a module, and values that pickle"
        ) from error


def _how_it_ended(status: int | None) -> str:
    if status is not None and status < 0:
        with contextlib.suppress(ValueError):
            return f"was killed by {signal.Signals(-status).name} (exit status {status})"
    return f"exited with status {status}"


@contextlib.contextmanager
def _blocking_stop_signals() -> Iterator[None]:
    """A process that is started in here boots with them blocked, until it has set its handlers."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    from multiprocessing import resource_tracker

    resource_tracker.ensure_running()  # First, since starting it unblocks the signals.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, worker.STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _close_inherited_pipes() -> None:
    # Held open by a forked child, they would keep the workers from seeing their parent's death.
    for pipe in list(_pipes):
        pipe.close()


after_fork(_close_inherited_pipes)


# multiprocessing's spawned process, less the faults that some releases of Python give it.
if sys.platform == "win32":
    Process = SpawnProcess
else:
    from multiprocessing import popen_spawn_posix, resource_tracker

    class _Popen(popen_spawn_posix.Popen):
        def _launch(self, process: Any) -> None:
            try:
                super()._launch(process)  # type: ignore[misc]
            except BrokenPipeError:
                # The child died before it read its start-up data. Python 3.14.8, for one, raises
                # for that, and its caller could then neither reap the child nor learn its status.
                if not hasattr(self, "sentinel"):  # There is no child.
                    raise

    class Process(SpawnProcess):
        """Its `start` succeeds even if the child has died at once."""

        _Popen = staticmethod(_Popen)

    def _disown_resource_tracker() -> None:
        # At its exit, a fork on 3.12 would wait for its parent's tracker, and print a traceback.
        resource_tracker._resource_tracker._pid = None  # type: ignore[attr-defined]

    after_fork(_disown_resource_tracker)
