"""A behaviour's instance: making it where its isolation says, and closing it."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Hashable
from typing import Any, Protocol

from supervisors.lowlevel import Reason, safe_repr
from tasc.errors import BadResult, RemoteError
from tasc.execution.call import running_call
from tasc.execution.processes import Processes
from tasc.execution.thread import ThreadHost
from tasc.tasks.behaviour import TascBehaviour
from tasc.tasks.results import NOTHING, read_init, read_run

_resident = threading.local()


class Host(Protocol):
    is_alive: bool

    def invoke(self, function: Callable[..., Any], *args: Any) -> Any: ...
    def close(self) -> None: ...


class Hosted(TascBehaviour):
    """Stands for an instance that lives on a thread or in a process of its own."""

    def __init__(self, isolation: str) -> None:
        self._host: Host
        if isolation == "process":
            from tasc.execution.process import ProcessHost

            self._host = ProcessHost()
        else:
            self._host = ThreadHost()

    @property
    def is_alive(self) -> bool:
        return self._host.is_alive

    def build(self, factory: Callable[[], Any]) -> Hosted:
        self._host.invoke(_move_in, factory)
        return self

    def setup(self, task_id: Hashable) -> None:
        self._host.invoke(_call_resident, "setup", task_id)

    def init(self, task_id: Hashable, args: Any, state: Any, interval: int | None) -> Any:
        return self._host.invoke(_call_resident, "init", task_id, args, state, interval)

    def run(self, task_id: Hashable, state: Any) -> Any:
        return self._host.invoke(_call_resident, "run", task_id, state)

    def terminate(self, task_id: Hashable, state: Any, reason: Reason) -> None:
        try:
            if self._host.is_alive:
                if isinstance(reason, BaseException) and not isinstance(self._host, ThreadHost):
                    reason = _portable(reason)
                self._host.invoke(_call_resident, "terminate", task_id, state, reason)
        finally:
            self.close()

    def close(self) -> None:
        self._host.close()


class Pooled(TascBehaviour):
    """Stands for instances in shared processes. Each lasts one call, so a kill costs no other."""

    def __init__(self, processes: Processes, factory: Callable[[], Any]) -> None:
        self._processes, self._factory = processes, factory

    def init(self, task_id: Hashable, args: Any, state: Any, interval: int | None) -> Any:
        arguments = args, state, interval
        return self._processes.invoke(_call_new_instance, self._factory, task_id, "init", arguments)

    def run(self, task_id: Hashable, state: Any) -> Any:
        return self._processes.invoke(_call_new_instance, self._factory, task_id, "run", (state,))


def _call_new_instance(
    factory: Callable[[], Any], task_id: Hashable, callback: str, arguments: tuple[Any, ...]
) -> Any:
    from tasc.execution.worker import settled

    instance = checked(settled(factory()))
    settled(instance.setup(task_id))
    state = arguments[0 if callback == "run" else 1]
    try:
        result = settled(getattr(instance, callback)(task_id, *arguments))
        if callback == "run":
            new_state = read_run(result, NOTHING)[1]
        else:
            new_state = read_init(result, NOTHING)[0]
        state = state if new_state is NOTHING else new_state
        return result
    finally:
        reason = sys.exception() or "normal"
        try:
            settled(instance.terminate(task_id, state, reason))
        except Exception:  # The call's own outcome stands, as it does elsewhere.
            running_call.get().logger().exception("terminate_failed")


def checked(instance: object) -> TascBehaviour:
    if not isinstance(instance, TascBehaviour):
        raise BadResult(f"factory returned {safe_repr(instance)}; return a TascBehaviour instance")
    return instance


def overrides(instance: TascBehaviour, callback: str) -> bool:
    return getattr(type(instance), callback) is not getattr(TascBehaviour, callback)


def _move_in(factory: Callable[[], Any]) -> None:
    _resident.instance = checked(factory())


def _call_resident(callback: str, *args: Any) -> Any:
    return getattr(_resident.instance, callback)(*args)


def _portable(error: BaseException) -> BaseException:
    import pickle

    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RemoteError.of(error)
    return error
