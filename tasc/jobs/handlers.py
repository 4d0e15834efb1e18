"""The functions that a durable pool may run, and the names by which a store knows them."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, MethodType
from typing import Any

from supervisors.lowlevel import safe_repr, signature_of
from tasc.errors import suggest
from tasc.settings import names, options


class Handlers:
    """Each method raises `ValueError` with the remedy."""

    def __init__(self, by_name: Mapping[str, Callable[..., Any]] | None) -> None:
        """With `None`, as in a client, nothing is known of them and any name passes."""
        self.by_name = by_name

    def name_of(self, handler: object) -> str:
        if isinstance(handler, str):
            if self.by_name is not None:
                self.find(handler)
            return options.plain_name(handler)
        if self.by_name is None:
            return _own_name(handler, "pass the name that its pool's handlers give it")
        own: str = getattr(options.function(handler), "__qualname__", "")
        if self.by_name.get(own := names.noted(handler, "tasc_handler") or own) == handler:
            return own
        for name, each in self.by_name.items():
            if each == handler:
                return name
        remedy = "add it to the pool's handlers, or put @rt.job on it"
        raise ValueError(f"a durable pool runs only listed functions; {remedy}")

    def find(self, name: str) -> Callable[..., Any]:
        known = self.by_name or {}
        if name not in known:
            remedy = suggest(name, known, "handlers")
            raise ValueError(f"the pool has no handler {safe_repr(name)}; {remedy}")
        return known[name]


def check_fit(handler: Callable[..., Any], count: int, keywords: Iterable[str]) -> None:
    """Raise `ValueError` if it surely cannot be called with so many arguments and these."""
    if (problem := misfit(handler, count, keywords)) is not None:
        raise ValueError(f"the arguments do not fit the handler ({problem})")


def misfit(handler: Callable[..., Any], count: int, keywords: Iterable[str]) -> str | None:
    try:
        return _misfit(handler, count, *keywords)
    except TypeError:  # It cannot be hashed.
        return _misfit.__wrapped__(handler, count, *keywords)


@functools.lru_cache(1024)
def _misfit(handler: Callable[..., Any], count: int, /, *keywords: str) -> str | None:
    if (signature := sure_signature_of(handler)) is None:
        return None
    try:
        signature.bind(*range(count), **dict.fromkeys(keywords))
    except TypeError as error:
        return str(error)
    return None


def sure_signature_of(handler: Callable[..., Any]) -> inspect.Signature | None:
    """A wrapper that shows the signature of what it wraps has none: it may supply arguments."""
    inner: Any = handler
    while isinstance(inner, functools.partial) or type(inner) is MethodType:
        inner = inner.__func__ if type(inner) is MethodType else inner.func
    try:
        shows_its_own = type(inner) is FunctionType and not hasattr(inner, "__signature__")
        return signature_of(handler) if shows_its_own or not hasattr(inner, "__wrapped__") else None
    except Exception:  # It is written in C, and does not say.
        return None


def read_handlers(value: object) -> Handlers:
    if isinstance(value, Mapping):
        pairs = list(value.items())
    elif isinstance(value, list | tuple):
        remedy = 'list it in a dict, as in handlers={"name": function}'
        pairs = [(_own_name(each, remedy), each) for each in value]
    else:
        raise ValueError("pass a list of functions, or a dict of them by name")
    by_name: dict[str, Any] = {}
    for name, handler in pairs:
        if by_name.setdefault(options.plain_name(name), options.function(handler)) != handler:
            raise ValueError(f"two of them are named {name!r}; give their names in a dict")
    return Handlers(by_name)


def _own_name(handler: object, remedy: str) -> str:
    options.function(handler)
    name: str = names.noted(handler, "tasc_handler") or getattr(handler, "__qualname__", "<lambda>")
    # A method's name would stand for the methods of all instances.
    is_bound = isinstance(handler, MethodType) and not isinstance(handler.__self__, type)
    if name.endswith("<lambda>") or is_bound:
        raise ValueError(f"{safe_repr(handler)} has no name of its own; {remedy}")
    return name
