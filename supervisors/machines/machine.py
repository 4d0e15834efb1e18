"""The actor that runs a state machine."""

import dataclasses
import inspect
from collections.abc import Coroutine
from typing import Any, ClassVar

from supervisors.actors.actor import Actor
from supervisors.actors.future import DeferredReply
from supervisors.actors.timers import Timer
from supervisors.errors import InvalidSpec, SupervisorError
from supervisors.machines.transition import (
    Event,
    Machine,
    Timeout,
    Transition,
    next_event,
    transition,
)
from supervisors.signatures import signature_of
from supervisors.supervision.tree import Described, Node


class StateMachine(Actor, Described):
    """An actor with a method `(self, event, data)` for each state, as in OTP's `gen_statem`.

    A state returns `("next_state", state, data)`, `("keep_state", data)` or `("stop", reason)`,
    and after that may add a list of actions. Any of the methods may be `async def`.
    """

    crash_on_call = True

    _states: ClassVar[list[str]] = []
    _is_async: ClassVar[bool] = False
    _machine = Machine()
    _timer: Timer | None = None
    _event: Event | None = None
    _is_reply_deferred = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        methods = dict(inspect.getmembers_static(cls, inspect.isfunction))
        own = [name for name in methods if name[0] != "_" and not hasattr(StateMachine, name)]
        cls._states = [name for name in own if _takes_event_and_data(methods[name])]
        called = (inspect.unwrap(methods[name]) for name in (*cls._states, "init", "on_enter"))
        cls._is_async = any(map(inspect.iscoroutinefunction, called))

    def init(self) -> Any:
        """Return `("ok", state, data)`, perhaps with a list of actions."""
        raise InvalidSpec(f'{type(self).__name__} has no init(): return ("ok", state, data) there')

    def on_enter(self, old: str, new: str, data: Any) -> Any:
        """Called at each change of state, and at the start with the first state as both.

        It may return `("keep_state", data)`, perhaps with a state timeout, or `("stop", reason)`.
        """

    def on_start(self) -> Any:
        """A subclass that overrides it must return `super().on_start()`."""
        return self._run(self._start())

    def on_receive(self, message: Any) -> Any:
        if not self._machine.state:
            raise InvalidSpec("init() has not run: return super().on_start() from on_start")
        if type(message) is not Timeout:
            return self._run(self._handle(Event(message, super().defer_reply())))
        if message is not self._machine.timeout:  # It was cancelled after it had fired.
            return None
        self._machine = self._machine._replace(timeout=None)
        return self._run(self._handle(Event(message.content)))

    def defer_reply(self) -> DeferredReply:
        if self._event is None:  # In a proxy call.
            return super().defer_reply()
        self._is_reply_deferred = True
        caller: DeferredReply = self._event.caller or DeferredReply(None, self._actor_cell)
        return caller

    def describe(self, node: Node, limit: int | None) -> Node:
        state, postponed = self._machine.state, self._machine.postponed_count
        detail = f"state {state}" + f", {postponed:,} postponed" * bool(postponed)
        return dataclasses.replace(node, detail=detail) if state else node

    def _run(self, work: Coroutine[Any, Any, None]) -> Coroutine[Any, Any, None] | None:
        """With no async method, `work` never waits, and so needs no event loop."""
        if self._is_async:
            return work
        try:
            work.send(None)
        except StopIteration:
            return None
        work.close()
        raise InvalidSpec("a plain method of a state machine returned a coroutine: use async def")

    async def _start(self) -> None:
        first = await self._call("init", None)
        if first.stop_reason is not None:
            reason = first.stop_reason
            raise SupervisorError(f"init() stopped: {reason}") if type(reason) is str else reason
        await self._enter(first.machine.state)
        await self._handle(None)

    async def _handle(self, event: Event | None) -> None:
        """It, and then the events that are inserted or no longer postponed."""
        unanswered = [] if event is None else await self._take(event)
        try:
            while True:  # On 3.13, a Ctrl-C at a loop's condition would skip the `finally`.
                if self._actor_cell.leaving is not None:
                    break
                self._machine, event = next_event(self._machine)
                if event is None:
                    break
                unanswered += await self._take(event)
        except Exception as error:
            if event is not None and event.caller is not None:  # It may be an earlier caller's.
                event.caller.set_exception(error)
            raise
        finally:
            for caller in unanswered:  # Last, so that its caller finds the machine settled.
                caller.set(None)

    async def _take(self, event: Event) -> list[DeferredReply]:
        """Returns its caller, if that is owed the reply `None`."""
        old, self._event, self._is_reply_deferred = self._machine.state, event, False
        try:
            step = await self._call(old, event, event.content, self._machine.data)
        finally:
            self._event = None
        for reply in step.replies if event.caller else ():
            event.caller.set(reply)
        is_owed = event.caller and not step.is_postponed and not self._is_reply_deferred
        if step.stop_reason is not None:
            self.exit(step.stop_reason)
        elif step.machine.state != old:
            await self._enter(old)
        return [event.caller] if is_owed else []

    async def _enter(self, old: str) -> None:
        step = await self._call("on_enter", None, old, self._machine.state, self._machine.data)
        if step.stop_reason is not None:
            self.exit(step.stop_reason)

    async def _call(self, method: str, event: Event | None, *args: Any) -> Transition:
        if inspect.iscoroutine(result := getattr(self, method)(*args)):
            result = await result
        step = transition(self._machine, method, event, result, self._states)
        earlier, self._machine = self._machine.timeout, step.machine
        if (timeout := step.machine.timeout) is not earlier:
            self._set_timer(timeout)
        return step

    def _set_timer(self, timeout: Timeout | None) -> None:
        cell = self._actor_cell
        if self._timer is not None:
            self._timer.cancel()
            cell.unwatch(self)
        if timeout is not None and timeout.seconds > 0:
            timer = self._timer = cell.system.timers.after(timeout.seconds, cell.append, timeout)
            cell.watch(self, lambda _reason: timer.cancel())


def _takes_event_and_data(method: Any) -> bool:
    try:
        signature_of(method, follow_wrapped=True).bind("self", "event", "data")
    except TypeError:
        return False
    return True
