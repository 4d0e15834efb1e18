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
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from queue import SimpleQueue
from typing import Any, NoReturn

from supervisors import ActorSystem
from supervisors.lowlevel import format_traceback, guarded, safe_repr, summary
from tasc.errors import RemoteError, TascError
from tasc.execution.call import (
    SENDING_PHASES,
    Call,
    CallInfo,
    may_be_deferred,
    running_call,
    tidied,
)
from tasc.execution.env import ExecutionEnv, set_up
from tasc.execution.executor import Executor
from tasc.execution.isolation import PrivateLoop

SIGNAL = b"signal"
ABANDON = b"abandon"
STOPPING = b"stopping"
EXIT = b"exit"
ANSWER = b"answer "
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)

_loop = PrivateLoop()


def serve(
    pipe: Any, preparations: Mapping[str, Callable[[], object]], setups: bytes, around: bytes
) -> None:
    """The main function of a worker process."""
    multiprocessing.current_process().daemon = False  # So that it may start processes too.
    _leave_stopping_to_the_parent()
    _die_with_parent()
    for prepare in preparations.values():
        prepare()
    _Worker(pipe, setups, around).serve()


def settled(value: Any) -> Any:
    """Inside a call in a worker process: the value, awaited if it is a coroutine."""
    return _loop.settle(running_call.get(), contextvars.copy_context(), value)


def call_each(function: Callable[..., Any], chunk: list[tuple[Any, ...]]) -> list[Any]:
    """For a pool's `map`."""
    results = (function(*args) for args in chunk)
    return [settled(each) if may_be_deferred(each) else each for each in results]


class _Order(Call):
    """A call that the parent has sent."""

    __slots__ = ("_asking", "_info", "_reply", "answers")

    def __init__(self, executor: Executor, packed: bytes, reply: Callable[..., None]) -> None:
        super().__init__(executor, self._unpack, packed, math.inf)
        self._reply, self.place = reply, None
        self.answers: SimpleQueue[bytes] = SimpleQueue()
        self._asking = guarded(threading.Lock())  # The call's own threads may ask at once.

    def end(self) -> None:
        """A thread that outlives it must not ask: the parent would answer for the next call."""
        with self._asking:
            self.function = None

    def _unpack(self) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        function, args, self._info = pickle.loads(self.args)
        return function, args

    def info(self) -> CallInfo:
        info: CallInfo = self._info
        return info

    def address(self, home: object) -> Any:
        info = self.info()
        is_tasks = "task_id" in info.log_fields
        return (home, info.name, info.log_fields["task_id"]) if is_tasks else None

    @contextlib.contextmanager
    def lending_slot(self) -> Iterator[None]:
        yield  # Its slot is its parent's to lend.

    def tell(self, scheduler: object, sending: Any) -> None:
        if self.info().phase not in SENDING_PHASES:
            super().tell(scheduler, sending)
        self._reply("tell", _pack_value((scheduler, sending)))

    def ask_pool(self, request: str, *args: Any) -> Any:
        with self._asking:
            if self.function is None:
                raise TascError("this attempt has ended; wait for its threads before it returns")
            self._reply("ask", request, _pack_value(args))
            kind, *body = pickle.loads(self.answers.get())
        if kind == "error":
            raise unpack_error(*body)
        return unpack_value(*body)

    def logger(self) -> Any:
        import structlog

        return structlog.BoundLogger(None, [self._relay], {})

    def _relay(self, _logger: object, method: str, event: MutableMapping[str, Any]) -> NoReturn:
        import structlog

        error = sys.exception()
        if event.pop("exc_info", method == "exception") and error is not None:
            event["traceback"] = format_traceback(error)
        plain = (str, int, float, bool, type(None))
        fields = {k: v if type(v) in plain else safe_repr(v, 2000) for k, v in event.items()}
        self._reply("log", "error" if method == "exception" else method, fields)
        raise structlog.DropEvent


class _Worker:
    def __init__(self, pipe: Any, setups: bytes, around: bytes) -> None:
        self._pipe, self._failure = pipe, None
        try:
            for setup in pickle.loads(setups):
                set_up(setup)
            own_hooks = pickle.loads(around)
        except Exception as error:  # Each call reports it, which a death here could not.
            self._failure, own_hooks = error, ()
        self._sending = guarded(threading.Lock())  # The call's own threads may log at once.
        self._orders: SimpleQueue[_Order | None] = SimpleQueue()
        self._executor = Executor(ExecutionEnv(ActorSystem.default(), own_hooks=own_hooks), 1)

    def serve(self) -> None:
        threading.Thread(target=self._listen, name="tasc-parent", daemon=True).start()
        self.reply("value", pickle.dumps(None))
        while (call := self._orders.get()) is not None:
            try:
                reply: tuple[object, ...] = ("value", _pack_value(self._perform(call)))
            except BaseException as error:
                reply = ("error", *_pack_error(tidied(error)))
            call.end()
            for stream in filter(None, (sys.stdout, sys.stderr)):
                with contextlib.suppress(OSError, ValueError):  # It is closed, or its reader is.
                    stream.flush()  # A kill would lose what is buffered.
            self.reply(*reply)
        _loop.close()

    def reply(self, *reply: object) -> None:
        with self._sending:
            try:
                self._pipe.send(reply)
            except OSError:
                _die()

    def _perform(self, call: _Order) -> Any:
        if self._failure is not None:
            problem = f"a worker process could not be set up ({summary(self._failure)})"
            raise TascError(f"{problem}; check the runtime's setup and around") from self._failure
        function, args = call.function()
        if call.info() is None:  # The parent only asks whether this can be loaded.
            return None
        self.reply("began")
        context = contextvars.Context()
        context.run(running_call.set, call)
        return _loop.run(call, context, function, args)

    def _listen(self) -> None:
        call = None
        try:
            while (message := self._pipe.recv_bytes()) != EXIT:
                if message == STOPPING:
                    self._executor.env.announce_stop()
                elif call is not None and message.startswith(ANSWER):
                    call.answers.put(message.removeprefix(ANSWER))
                elif message not in (SIGNAL, ABANDON):
                    call = _Order(self._executor, message, self.reply)
                    self._orders.put(call)
                elif call is not None:
                    call.abandoned |= message == ABANDON
                    call.signal()
        except (EOFError, OSError):
            _die()
        self._orders.put(None)


def _leave_stopping_to_the_parent() -> None:
    # A terminal's Ctrl-C and systemd's SIGTERM go to every process, and the parent stops its
    # workers in order. Unlike `SIG_IGN`, a handler is not passed on to programs that a call starts.
    for number in STOP_SIGNALS:
        signal.signal(number, _ignore)
    if hasattr(os, "setsid"):
        os.setsid()
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
        # A fork keeps handlers, and `multiprocessing.Pool` ends its workers with SIGTERM.
        os.register_at_fork(before=_block_sigterm, after_in_parent=_unblock_sigterm)
        os.register_at_fork(after_in_child=_obey_sigterm)


def _block_sigterm() -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _unblock_sigterm() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def _ignore(*_: object) -> None:
    pass


def _obey_sigterm() -> None:
    if signal.getsignal(signal.SIGTERM) is _ignore:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _unblock_sigterm()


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


def answer(call: Call, request: str, args: bytes) -> bytes:
    """In the parent: the message that answers a worker's `ask_pool`."""
    try:
        value = call.ask_pool(request, *unpack_value(args))
        reply: tuple[object, ...] = ("value", _pack_value(value))
    except Exception as error:
        reply = ("error", *_pack_error(error))
    return ANSWER + pickle.dumps(reply)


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
    object.__setattr__(error, "__cause__", remote)  # Its class may be a frozen dataclass.
    return error
