"""What is called before all else (`setup`), around each call (`around`), and at exit."""

import atexit
import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from supervisors.lowlevel import after_fork, is_coroutine, safe_repr
from tasc.errors import TascError

# What an application has called before all else (`setup`), and around each call (`around`).

Hook = Callable[[Any], contextlib.AbstractContextManager[object]]
"""It is given `tasc.current()`."""

read_trace: Callable[[], Mapping[str, str]] | None = None
"""While tracing is on, it gives the headers of the trace in which a job is being queued."""

_done_setups: list[Callable[[], object]] = []


def carry_traces(reader: Callable[[], Mapping[str, str]] | None) -> None:
    global read_trace
    read_trace = reader


def set_up(setup: Callable[[], object] | None) -> None:
    """Call it, unless it has returned before in this process."""
    if setup is not None and setup not in _done_setups:
        setup()
        _done_setups.append(setup)


def surround(hooks: Sequence[Hook], function: Callable[..., Any], args: Any) -> Any:
    """`function(*args)` inside the hooks, which stay entered until its coroutine has ended."""
    if inspect.iscoroutinefunction(function):
        return _enter_and_await(hooks, function, args)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_entered(hooks))
        value = function(*args)
        return _await_and_leave(stack.pop_all(), value) if is_coroutine(value) else value


async def _enter_and_await(hooks: Sequence[Hook], function: Callable[..., Any], args: Any) -> Any:
    stack = contextlib.ExitStack()
    stack.enter_context(_entered(hooks))
    return await _await_and_leave(stack, _call(function, args))


async def _call(function: Callable[..., Any], args: Any) -> Any:
    return await function(*args)  # Wrong arguments raise here, and so inside the hooks.


async def _await_and_leave(stack: contextlib.ExitStack, value: Any) -> Any:
    with stack:
        while True:  # On 3.13, a Ctrl-C at a loop's condition would skip the hooks' exits.
            if not is_coroutine(value):
                return value
            value = await value


@contextlib.contextmanager
def _entered(hooks: Sequence[Hook]) -> Iterator[None]:
    """The first is outermost. None of them can swallow the call's error."""
    failure = None
    with contextlib.ExitStack() as stack:
        try:
            for hook in tuple(hooks):
                stack.enter_context(_manager_from(hook))
            yield
        except BaseException as error:
            failure = error
            raise
    if failure is not None:
        raise failure


def _manager_from(hook: Hook) -> contextlib.AbstractContextManager[object]:
    current = sys.modules["tasc"].current  # It knows the runtime, and so cannot be imported here.
    if not hasattr(manager := hook(current()), "__enter__"):
        raise TascError(
            f"the around function {safe_repr(hook)} returned no context manager; "
            "make it a plain generator under @contextlib.contextmanager"
        )
    return manager


# Stops, in order, whatever is still running when the interpreter exits.

_stops: dict[Callable[[], object], None] = {}


def call_at_exit(stop: Callable[[], object]) -> None:
    _stops[stop] = None
    # Exit handlers run last in, first out, and running callbacks may need what the others end.
    atexit.unregister(_stop_all)
    atexit.register(_stop_all)


def cancel_at_exit(stop: Callable[[], object]) -> None:
    _stops.pop(stop, None)


def _stop_all() -> None:
    while _stops:
        _stops.popitem()[0]()


after_fork(_stops.clear)
