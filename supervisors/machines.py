"""State machines, in the manner of OTP's `gen_statem`.

`transition` decides what a state's result means, and touches no actor or clock. `StateMachine` is
the actor that acts on it. A machine has a line of events to handle before its next message. After
each event:

1. If the state has changed, the postponed events go to the front of the line, oldest first, and
   the state timeout is cancelled.
2. Inserted events go before even those, in the order of their actions.

A state timeout of 0 comes once the line is empty, and so before the next message.
"""

import dataclasses
import inspect
import math
from collections.abc import Collection, Coroutine, Sequence
from typing import Any, ClassVar, NamedTuple

from supervisors.actors.actor import Actor
from supervisors.actors.mailbox import DeferredReply
from supervisors.actors.timers import Timer
from supervisors.errors import InvalidSpec, SupervisorError
from supervisors.log import safe_repr, signature_of
from supervisors.supervision.refs import Described, Node

_FORMS = {
    "ok": '("ok", state, data[, actions])',
    "next_state": '("next_state", state, data[, actions])',
    "keep_state": '("keep_state", data[, actions])',
    "stop": '("stop", reason[, actions])',
}
_ACTIONS = {
    "postpone": '"postpone"',
    "reply": '("reply", value)',
    "next_event": '("next_event", event)',
    "state_timeout": '("state_timeout", seconds, event)',
}
_ALLOWED = {
    "init": (("ok", "stop"), ("next_event", "state_timeout")),
    "on_enter": (("keep_state", "stop"), ("state_timeout",)),
}
_ALLOWED_IN_A_STATE = ("next_state", "keep_state", "stop"), tuple(_ACTIONS)


class Event(NamedTuple):
    content: Any
    caller: Any = None
    """Whoever waits for its reply."""


Events = tuple[Event, "Events"] | None
"""The first and the rest, so that a transition copies none of them."""


class Timeout(NamedTuple):
    """Each is told from an equal one by its identity."""

    seconds: float
    content: Any


class Machine(NamedTuple):
    state: str = ""
    data: Any = None
    line: Events = None
    postponed: Events = None
    """The newest first."""
    postponed_count: int = 0
    timeout: Timeout | None = None


class Transition(NamedTuple):
    machine: Machine
    replies: Sequence[Any] = ()
    is_postponed: bool = False
    stop_reason: Any = None


def transition(
    machine: Machine, method: str, event: Event | None, result: object, states: Collection[str]
) -> Transition:
    """`method` has returned `result`. Raises `InvalidSpec` for one that is not understood."""
    tags, known_actions = _ALLOWED.get(method, _ALLOWED_IN_A_STATE)
    if method == "on_enter" and result is None:
        return Transition(machine)
    tag, values, actions = _read_result(method, result, tags)
    read = [_read_action(method, action, known_actions) for action in actions]
    replies = [value for name, value in read if name == "reply"]
    if tag == "stop":
        if not isinstance(values[0], str | BaseException):
            raise _wrong(method, "the reason", values[0], 'use "normal", text or an exception')
        return Transition(machine, replies, stop_reason=values[0])
    state, data = (machine.state, *values) if tag == "keep_state" else values
    if not isinstance(state, str) or state not in states:
        remedy = _nearest(state, {each: repr(each) for each in states})
        rule = "a state is a method (self, event, data) with a name that Actor does not have"
        raise _wrong(method, "the state", state, f"{remedy} ({rule})")
    line, postponed = machine.line, machine.postponed
    count, timeout = machine.postponed_count, machine.timeout
    is_postponed = any(name == "postpone" for name, _ in read)
    if is_postponed:
        assert event is not None
        postponed, count = (event, postponed), count + 1
    if state != machine.state:
        while postponed is not None:
            newest, postponed = postponed
            line = newest, line
        count, timeout = 0, None
    for name, value in reversed(read):
        if name == "next_event":
            line = Event(value), line
    for name, value in read:
        if name == "state_timeout":
            timeout = value
    return Transition(Machine(state, data, line, postponed, count, timeout), replies, is_postponed)


def next_event(machine: Machine) -> tuple[Machine, Event | None]:
    """The one to handle before any message, if there is one, and the machine without it."""
    if machine.line is not None:
        first, rest = machine.line
        return machine._replace(line=rest), first
    if machine.timeout is not None and machine.timeout.seconds == 0:
        return machine._replace(timeout=None), Event(machine.timeout.content)
    return machine, None


def _read_result(
    method: str, result: object, tags: Sequence[str]
) -> tuple[str, Sequence[Any], Sequence[Any]]:
    tag = result[0] if isinstance(result, tuple) and result else result
    if isinstance(result, tuple) and isinstance(tag, str) and tag in tags:
        size = 2 if tag in ("ok", "next_state") else 1
        values, rest = result[1 : size + 1], result[size + 1 :]
        if len(values) == size and len(rest) <= 1:
            if rest and not isinstance(rest[0], list):
                raise _wrong(method, "the actions", rest[0], "put them in a list")
            return tag, values, rest[0] if rest else ()
    raise _wrong(method, "the result", result, _nearest(tag, {each: _FORMS[each] for each in tags}))


def _read_action(method: str, action: object, known: Sequence[str]) -> tuple[str, Any]:
    name = action[0] if isinstance(action, tuple) and action else action
    match action if isinstance(name, str) and name in known else None:
        case "postpone":
            return "postpone", None
        case ("reply" | "next_event" as name, value):
            return name, value
        case ("state_timeout", None, _):
            return "state_timeout", None
        case ("state_timeout", seconds, content):
            if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
                raise _wrong(method, "the timeout", seconds, "use seconds, or None to cancel it")
            return "state_timeout", Timeout(seconds, content)
    remedy = _nearest(name, {each: _ACTIONS[each] for each in known})
    raise _wrong(method, "the action", action, remedy)


def _nearest(word: object, forms: dict[str, str]) -> str:
    import difflib

    if isinstance(word, str) and (close := difflib.get_close_matches(word[:100], forms, n=1)):
        return f"did you mean {forms[close[0]]}?"
    return f"use one of {', '.join(forms.values())}" if forms else "write a method for each state"


def _wrong(method: str, what: str, value: object, remedy: str) -> InvalidSpec:
    return InvalidSpec(f"{method}() returned {what} {safe_repr(value)}: {remedy}")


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
        detail = f"state {state}, {postponed:,} postponed" if postponed else f"state {state}"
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
        old = self._machine.state
        self._event, self._is_reply_deferred = event, False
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
        result = getattr(self, method)(*args)
        if inspect.iscoroutine(result):
            result = await result
        step = transition(self._machine, method, event, result, self._states)
        earlier, self._machine = self._machine.timeout, step.machine
        if step.machine.timeout is not earlier:
            self._set_timer(step.machine.timeout)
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
