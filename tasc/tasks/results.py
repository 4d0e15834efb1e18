"""Reading the tagged tuples that callbacks return."""

from typing import Any, Final

from supervisors.lowlevel import safe_repr
from tasc.errors import BadResult
from tasc.settings.durations import milliseconds_to_seconds

NOTHING: Final[Any] = object()
"""Stands where a result has no message or no state, since `None` is a value like any other."""

_INIT_FORMS = '("ok", state), ("reschedule", state, interval) or "nochange"'
_CONTINUE = "continue"
_RUN_FORMS = (
    '("continue", state), ("continue", message, state), ("reschedule", state, interval), '
    '("reschedule", message, state, interval), "stop" or ("stop", message)'
)


def read_init(result: object, present: float | None) -> tuple[Any, float | None]:
    """The new state, and the new interval in seconds if there is one.

    `present` is the task's interval, or `NOTHING` in a worker process, which does not know it.
    """
    if type(result) is str and result == "nochange":
        return NOTHING, None
    if isinstance(result, tuple) and result and isinstance(result[0], str):
        match result:
            case ("ok", state):
                return state, None
            case ("reschedule", state, interval):
                return state, _seconds("init", interval, present)
            case ("nochange",):
                return NOTHING, None
    raise BadResult(f"init returned {safe_repr(result)}; return {_INIT_FORMS}")


def read_run(result: object, present: float | None) -> tuple[Any, Any, float | None]:
    """The message, the new state (`NOTHING` to stop), and the new interval if there is one."""
    if type(result) is tuple and len(result) == 3 and result[0] is _CONTINUE:
        return result[1], result[2], None  # As below, and faster for the commonest result.
    if isinstance(result, tuple) and result and isinstance(result[0], str):
        match result:
            case ("continue", message, state):
                return message, state, None
            case ("continue", state):
                return NOTHING, state, None
            case ("reschedule", message, state, interval):
                return message, state, _seconds("run", interval, present)
            case ("reschedule", state, interval):
                return NOTHING, state, _seconds("run", interval, present)
            case ("stop", message):
                return message, NOTHING, None
            case ("stop",):
                return NOTHING, NOTHING, None
    elif type(result) is str and result == "stop":
        return NOTHING, NOTHING, None
    raise BadResult(f"run returned {safe_repr(result)}; return {_RUN_FORMS}")


def _seconds(callback: str, interval: object, present: float | None) -> float:
    if type(interval) is int and present is NOTHING:
        return 0.0  # The worker needs only the state. Its parent reads the result again.
    # What `init` was given is known to be milliseconds, however much it looks like seconds.
    if type(interval) is int and present is not None and interval == round(present * 1000):
        return interval / 1000
    try:
        return milliseconds_to_seconds(interval)
    except ValueError as error:
        problem = f"{callback} returned the interval {safe_repr(interval)}: {error}"
        raise BadResult(problem) from None
