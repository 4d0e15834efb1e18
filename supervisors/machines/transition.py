"""What a state machine does with a result. Nothing here touches an actor or a clock.

A machine has a line of events to handle before its next message. After each event:

1. If the state has changed, the postponed events go to the front of the line, oldest first, and
   the state timeout is cancelled.
2. Inserted events go before even those, in the order of their actions.

A state timeout of 0 comes once the line is empty, and so before the next message.
"""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from supervisors.errors import InvalidSpec
from supervisors.text import safe_repr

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
    _, _, line, postponed, count, timeout = machine
    if is_postponed := any(name == "postpone" for name, _ in read):
        assert event is not None
        postponed, count = (event, postponed), count + 1
    if state != machine.state:
        while postponed is not None:
            line, postponed = (postponed[0], line), postponed[1]
        count, timeout = 0, None
    for inserted in reversed([value for name, value in read if name == "next_event"]):
        line = Event(inserted), line
    timeout = [timeout, *(value for name, value in read if name == "state_timeout")][-1]
    return Transition(Machine(state, data, line, postponed, count, timeout), replies, is_postponed)


def next_event(machine: Machine) -> tuple[Machine, Event | None]:
    """The one to handle before any message, if there is one, and the machine without it."""
    if machine.line is not None:
        return machine._replace(line=machine.line[1]), machine.line[0]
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
    raise _wrong(
        method, "the action", action, _nearest(name, {each: _ACTIONS[each] for each in known})
    )


def _nearest(word: object, forms: dict[str, str]) -> str:
    import difflib

    if isinstance(word, str) and (close := difflib.get_close_matches(word[:100], forms, n=1)):
        return f"did you mean {forms[close[0]]}?"
    return f"use one of {', '.join(forms.values())}" if forms else "write a method for each state"


def _wrong(method: str, what: str, value: object, remedy: str) -> InvalidSpec:
    return InvalidSpec(f"{method}() returned {what} {safe_repr(value)}: {remedy}")
