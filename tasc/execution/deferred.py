"""Results that are a function's body still waiting to be run: coroutines and generators."""

import inspect
from collections.abc import AsyncGenerator, Generator

from tasc.errors import BadResult

_DEFERRING = ("__await__", "__next__", "__anext__")
_PLAIN = (tuple, type(None), int, str, dict, list)


def may_be_deferred(value: object) -> bool:
    kind = type(value)
    return kind not in _PLAIN and any(hasattr(kind, method) for method in _DEFERRING)


def check_not_generator(function: object) -> object:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ValueError("a generator would never be run; use return, and not yield")
    return function


def check_has_run(result: object) -> None:
    """Raise `BadResult` for a body that nothing will run, which must not pass for a success."""
    unrun = _describe_unrun(result)
    if unrun is not None:
        remedy = "use return and not yield, or await it in an `async def`"
        raise BadResult(f"it returned {unrun}, which nothing will run; {remedy}")


def _describe_unrun(value: object) -> str | None:
    """What to call a deferred result that nothing will run. `None` if it is surely meant."""
    kind = type(value)
    if isinstance(value, Generator | AsyncGenerator):
        name = getattr(value, "__qualname__", kind.__qualname__)
        return None if name.endswith("<genexpr>") else f"the generator {name}"
    is_future = hasattr(kind, "result") or hasattr(kind, "get")
    return (
        f"the awaitable {kind.__qualname__}"
        if hasattr(kind, "__await__") and not is_future
        else None
    )
