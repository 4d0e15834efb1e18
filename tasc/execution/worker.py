"""The inside of a worker process, and the replies that it sends."""

from __future__ import annotations

import contextlib
import contextvars
import math
import multiprocessing
import os
import pickle
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, MutableMapping
from queue import SimpleQueue
from typing import Any, NoReturn

from supervisors import ActorSystem
from supervisors.lowlevel import safe_repr, summary
from tasc.errors import RemoteError, TascError
from tasc.execution.call import Call, CallInfo, running_call, tidied
from tasc.execution.env import ExecutionEnv
from tasc.execution.executor import Executor
from tasc.execution.loop import PrivateLoop

SIGNAL = b"signal"
FAREWELL = b"farewell"


class _Order(Call):
    """A call that the parent has sent."""

    __slots__ = ("known", "worker")
    known: CallInfo
    worker: _Worker

    def facts(self) -> CallInfo:
        return self.known

    def logger(self) -> Any:
        import structlog

        return structlog.BoundLogger(None, [self._relay], {})

    def _relay(self, _logger: object, method: str, event: MutableMapping[str, Any]) -> NoReturn:
        import structlog

        if event.pop("exc_info", method == "exception") and sys.exception() is not None:
            event["traceback"] = traceback.format_exc()
        plain = (str, int, float, bool, type(None))
        fields = {k: v if type(v) in plain else safe_repr(v, 2000) for k, v in event.items()}
        self.worker.reply("log", "error" if method == "exception" else method, fields)
        raise structlog.DropEvent


class _Worker:
    def __init__(self, pipe: Any) -> None:
        self._pipe = pipe
        self._sending = threading.Lock()  # The call's own threads may log at once.
        self._orders: SimpleQueue[tuple[_Order, bytes] | None] = SimpleQueue()
        self._executor = Executor(ExecutionEnv(ActorSystem.default()), 1)
        self._loop = PrivateLoop()

    def serve(self) -> None:
        threading.Thread(target=self._listen, name="tasc-parent", daemon=True).start()
        self.reply("value", pickle.dumps(None))
        while (item := self._orders.get()) is not None:
            try:
                reply: tuple[object, ...] = ("value", _pack_value(self._perform(*item)))
            except BaseException as error:
                reply = ("error", *_pack_error(tidied(error)))
            for stream in filter(None, (sys.stdout, sys.stderr)):
                with contextlib.suppress(OSError, ValueError):  # It is closed, or its reader is.
                    stream.flush()  # A kill would lose what is buffered.
            self.reply(*reply)
        self._loop.close()

    def reply(self, *reply: object) -> None:
        with self._sending:
            try:
                self._pipe.send(reply)
            except OSError:
                _die()

    def _perform(self, call: _Order, packed: bytes) -> Any:
        function, args, call.known, self._executor.env.node = pickle.loads(packed)
        self.reply("began")
        context = contextvars.Context()
        context.run(running_call.set, call)
        return self._loop.run(call, context, function, args)

    def _listen(self) -> None:
        call = None
        try:
            while (message := self._pipe.recv_bytes()) != FAREWELL:
                if message != SIGNAL:
                    call = _Order(self._executor, bool, (), math.inf)
                    call.worker, call.token = self, None
                    self._orders.put((call, message))
                elif call is not None:
                    call.signal()
        except (EOFError, OSError):
            _die()
        self._orders.put(None)


def serve(pipe: Any, preparations: Iterable[Callable[[], object]]) -> None:
    """The main function of a worker process."""
    multiprocessing.current_process().daemon = False  # So that it may start processes too.
    _leave_the_terminal()
    _die_with_parent()
    for prepare in preparations:
        prepare()
    _Worker(pipe).serve()


def _leave_the_terminal() -> None:
    # Ctrl-C is for the parent, which stops its workers in order. Unlike `SIG_IGN`, a handler is
    # not passed on to the programs that a call starts.
    signal.signal(signal.SIGINT, lambda *_: None)
    if hasattr(os, "setsid"):
        os.setsid()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})


def _die_with_parent() -> None:
    # `_listen` sees the parent's death too, but not while a call holds the GIL.
    if sys.platform == "linux":
        import fcntl

        parent = multiprocessing.parent_process()
        assert parent is not None
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)


def _die() -> NoReturn:
    if hasattr(os, "killpg"):
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


# Values and errors are packed on their own, so that one that will not load fails only its call.


def _pack_value(value: object) -> bytes:
    try:
        return pickle.dumps(value)
    except Exception as error:
        raise TascError(
            f"the result cannot be copied from the worker process ({summary(error)}); "
            "return values that pickle, and keep resources on self"
        ) from error


def unpack_value(packed: bytes) -> Any:
    try:
        return pickle.loads(packed)
    except Exception as error:
        raise TascError(
            f"the result from the worker process cannot be loaded here ({summary(error)}); "
            "return values that pickle, and keep resources on self"
        ) from error


def _pack_error(error: BaseException) -> tuple[bytes, RemoteError]:
    try:
        packed = pickle.dumps(error)
    except Exception:
        packed = b""
    return packed, RemoteError.of(error)


def unpack_error(packed: bytes, remote: RemoteError) -> BaseException:
    """The exception itself if it loads, with the worker's traceback as its cause."""
    try:
        error: BaseException = pickle.loads(packed)
    except Exception:
        return remote
    error.__cause__ = remote
    return error
