"""The functions that a durable pool may run, and the names by which a store knows them."""

import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType, MethodType
from typing import Any, Self

from supervisors.lowlevel import safe_repr, signature_of
from tasc.errors import suggest
from tasc.execution.deferred import check_not_generator
from tasc.settings import names, options

_WHOLE_NAME = "."
"""The module of a `name=` with no dot, if it must not meet the keys of a namesake."""


class Handlers:
    """Each method raises `ValueError` with the remedy."""

    def __init__(self, by_name: Mapping[str, Callable[..., Any]] | None) -> None:
        """With `None`, as in a client, nothing is known of them and any name passes."""
        self._are_known = by_name is not None
        self._parts: list[dict[str, Callable[..., Any]]] = [{}]
        self._by_last_word: list[dict[str, set[str]]] = [{}]
        self._look_for: Callable[[str], object] | None = None
        for name, function in (by_name or {}).items():
            self.add(name, function)

    def add(self, name: str, function: Callable[..., Any]) -> None:
        self._parts[0][name] = function
        for text in name, names.of_job(function), getattr(function, "__name__", name):
            self._by_last_word[0].setdefault(_last_word(text), set()).add(name)

    def joined(self, other: Self, look_for: Callable[[str], object] | None) -> "Handlers":
        """A view of both, which follows what is added to them.

        `look_for` may add the handler of a stored job that finds none.
        """
        both = Handlers({})
        both._parts = self._parts + other._parts
        both._by_last_word = self._by_last_word + other._by_last_word
        both._look_for = look_for
        return both

    def name_of(self, handler: object) -> str:
        """The name under which a job of this function, or of this text, is stored."""
        if isinstance(handler, str):
            return self._resolve(handler) if self._are_known else options.plain_name(handler)
        if not self._are_known:
            return _own_name(handler, "pass the name that its pool's handlers give it")
        own = names.of_job(options.function(handler))
        if _stands_for(handler, self.get(own)):
            return own
        for name in self._named_like(own):
            if _stands_for(handler, self.get(name)):
                return name
        remedy = "add it to the pool's handlers, or put @rt.job on it"
        raise ValueError(f"a durable pool runs only listed functions; {remedy}")

    def find(self, text: str) -> Callable[..., Any]:
        """The function that a stored job means."""
        function = self.get(text)
        if function is None:
            if self._look_for is not None and not self._matches(text):
                self._look_for(text)
            function = self.get(self._resolve(text))
        return names.outermost(function)

    def get(self, name: str) -> Any:
        """The function of exactly this name, or `None`."""
        for part in self._parts:
            if name in part:
                return part[name]
        return None

    def functions(self) -> list[Callable[..., Any]]:
        return [function for part in self._parts for function in list(part.values())]

    def all_names(self) -> list[str]:
        return [name for part in self._parts for name in list(part)]

    def owner_of_keys(self, name: str) -> tuple[str, str]:
        """The last word of a stored name, and its module. Without one, it may be any module's."""
        module, _, word = name.rpartition(".")
        if not module and sum(_last_word(each) == word for each in self._named_like(name)) > 1:
            return word, _WHOLE_NAME
        return word, module

    def _resolve(self, text: str) -> str:
        match self._matches(text):
            case [name]:
                return name
            case []:
                raise ValueError(f"the pool has no handler {safe_repr(text)}; {self._remedy(text)}")
            case several:
                choices = " or ".join(map(repr, several))
                raise ValueError(f"{safe_repr(text)} may be {choices}; write the whole name")

    def _matches(self, text: str) -> list[str]:
        if self.get(text) is not None:
            return [text]
        return [name for name in self._named_like(text) if _answers_to(text, name, self.get(name))]

    def _named_like(self, text: str) -> list[str]:
        word = _last_word(text)
        return sorted({name for index in self._by_last_word for name in [*index.get(word, ())]})

    def _remedy(self, text: str) -> str:
        namesakes = self._named_like(text)
        if namesakes and "." in text:
            return f"if it has moved to {namesakes[0]}, give that name={safe_repr(text)}"
        known = self.all_names()
        return suggest(text, known if "." in text else map(_last_word, known), "handlers")


def _last_word(name: str) -> str:
    return name.rpartition(".")[2]


def _stands_for(given: object, handler: Callable[..., Any] | None) -> bool:
    return handler is not None and given in (handler, names.outermost(handler))


def _answers_to(text: str, name: str, function: Callable[..., Any]) -> bool:
    """By its bare name, or by any dotted path that leads to it, such as that of an old import."""
    bare = getattr(function, "__qualname__", None)
    if bare is None or not f".{text}".endswith(f".{bare}"):
        return False
    if text == bare:
        return name.endswith(f".{bare}")
    if text == names.dotted_path(function) or _is_its_path_as_a_script(text, function):
        return True
    module = sys.modules.get(text.removesuffix(f".{bare}"))  # Stored text imports nothing.
    return _stands_for(getattr(module, "__dict__", {}).get(bare), function)


def _is_its_path_as_a_script(text: str, function: Callable[..., Any]) -> bool:
    """A script in a folder without `__init__.py` cannot know that others import it from above."""
    path = names.dotted_path(function)
    if not path.endswith(f".{text}"):
        return False
    folder = sys.modules.get(path.removesuffix(f".{text}"))
    if folder is None or getattr(folder, "__file__", None) is not None:
        return False
    top = text.partition(".")[0]
    return top not in sys.modules and importlib.util.find_spec(top) is None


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
        check_not_generator(handler)
    return Handlers(by_name)


def _own_name(handler: object, remedy: str) -> str:
    check_not_generator(options.function(handler))
    name = names.of_job(handler)
    # The name of a method or a partial would stand for those with other arguments too.
    is_bound = isinstance(handler, MethodType) and not isinstance(handler.__self__, type)
    if name.endswith("<lambda>") or is_bound or not hasattr(handler, "__qualname__"):
        raise ValueError(f"{safe_repr(handler)} has no name of its own; {remedy}")
    return name
