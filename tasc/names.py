"""The names of users' functions and classes, and what a decorator notes on them."""

import functools
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import Any, Literal

from tasc.errors import InvalidSetting

Note = Literal[
    "tasc_scheduler",
    "tasc_handler",
    "tasc_options",
    "tasc_queuer",
    "tasc_definition",
    "tasc_on_end",
]

_SCRIPTS = ("__main__", "__mp_main__")  # The latter is the script in a worker process.
_MAX_WRAPPERS = 20


def note(subject: object, note: Note, value: object) -> None:
    setattr(subject, note, value)


def noted(subject: object, note: Note) -> Any:
    """`None` if there is none. A subclass does not inherit its base's."""
    return getattr(subject, "__dict__", {}).get(note)


def of_scheduler(key: object) -> Any:
    return noted(key, "tasc_scheduler") or getattr(key, "__name__", key)


def of_job(function: object) -> str:
    """What its jobs are known by: the decorator's `name`, or else its dotted path."""
    while isinstance(function, functools.partial):
        function = function.func
    name: str | None = noted(function, "tasc_handler")
    return name or dotted_path(function if hasattr(function, "__qualname__") else type(function))


def dotted_path(subject: Any) -> str:
    """Of a function or a class. It is the same whether its file was run or imported."""
    module = getattr(subject, "__module__", None)
    if module in _SCRIPTS:
        module = _name_of_script(module)
    return f"{module}.{subject.__qualname__}" if module else str(subject.__qualname__)


@functools.cache
def _name_of_script(module: str) -> str:
    script = sys.modules[module]
    if script.__spec__ is not None:  # It was run with `python -m`.
        return script.__spec__.name
    file = Path(getattr(script, "__file__", ""))
    if not file.is_file():
        return "__main__"
    words = [file.stem]
    for folder in file.absolute().parents:
        if not (folder / "__init__.py").exists():
            break
        words.append(folder.name)
    return ".".join(reversed(words))


# A decorator sees only what is below it. What is above shows later, in the name that `def` binds.


class _Definition:
    """Where a decorated function's `def` stands."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = self._outermost = function
        self._inner = inspect.unwrap(function)
        self._frame = _defining_frame(self._inner)
        """It is let go once the name has been found bound."""

    def outermost(self) -> Callable[..., Any]:
        frame = self._frame
        if frame is None:
            return self._outermost
        bound = frame.f_locals.get(self._inner.__code__.co_name)
        if isinstance(bound, staticmethod):
            bound = bound.__func__
        if _wraps(bound, self.function, _MAX_WRAPPERS):
            self._adopt(bound)
        elif self._hides_a_wrapper(bound):
            remedy = "tasc cannot call it through the decorator above its own; put that one below"
            raise InvalidSetting("function", self.function, remedy)
        return self._outermost

    def _adopt(self, wrapper: Any) -> None:
        # One that was made without `functools.wraps` has none of the notes.
        for name, value in vars(self.function).items():
            if name.startswith("tasc_") and hasattr(wrapper, "__dict__"):
                vars(wrapper).setdefault(name, value)
        self._outermost, self._frame = wrapper, None

    def _hides_a_wrapper(self, bound: object) -> bool:
        """An object may want other arguments, and a loop keeps only its last wrapper."""
        if not callable(bound):
            return False
        other = noted(bound, "tasc_definition")
        if other is None:
            return any(each is self.function for each in getattr(bound, "__dict__", {}).values())
        is_same_def = getattr(other._inner, "__code__", None) is self._inner.__code__
        return is_same_def and other.function is not bound


def note_definition(function: Callable[..., Any]) -> None:
    """From a decorator, while the scope of the `def` is still running."""
    note(function, "tasc_definition", _Definition(function))


def outermost(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function under all its decorators, those above tasc's too. Raises `InvalidSetting`."""
    definition: _Definition | None = noted(function, "tasc_definition")
    if definition is None or definition.function is not function:  # `wraps` copies notes.
        return function
    return definition.outermost()


def innermost(function: Any) -> Any:
    """The function that tasc's decorator was given, if this is what was put above it."""
    definition: _Definition | None = noted(function, "tasc_definition")
    if definition is not None and definition.outermost() is function:
        return definition.function
    return function


def _defining_frame(function: object) -> FrameType | None:
    if not inspect.isfunction(function) or function.__code__.co_name == "<lambda>":
        return None
    scope = function.__code__.co_qualname.rpartition(".")[0].removesuffix(".<locals>")
    frame = inspect.currentframe()
    while frame is not None:
        is_in_its_module = frame.f_globals is function.__globals__
        if is_in_its_module and frame.f_code.co_qualname == (scope or "<module>"):
            return frame
        frame = frame.f_back
    return None


def _wraps(outer: object, function: object, depth: int) -> bool:
    if outer is function:
        return True
    if not callable(outer) or depth == 0:
        return False
    if isinstance(outer, functools.partial):
        inside = [outer.func, *outer.args]
    elif hasattr(outer, "__wrapped__"):
        inside = [outer.__wrapped__]
    elif inspect.isfunction(outer):
        inside = [each for each in _closure_of(outer) if each is not outer]
    else:
        inside = []
    return any(_wraps(each, function, depth - 1) for each in inside)


def _closure_of(function: Callable[..., Any]) -> list[object]:
    try:
        return [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # A name in it is not bound yet, so it is no finished wrapper.
        return []
