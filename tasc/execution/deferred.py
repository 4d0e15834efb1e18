"""Results that are a function's body still waiting to be run: coroutines and generators."""

from collections.abc import AsyncGenerator, Generator

_DEFERRING = ("__await__", "__next__", "__anext__")
_PLAIN = (tuple, type(None), int, str, dict, list)


def may_be_deferred(value: object) -> bool:
    kind = type(value)
    return kind not in _PLAIN and any(hasattr(kind, method) for method in _DEFERRING)


def describe_unrun(value: object) -> str | None:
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
