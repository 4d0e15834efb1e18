"""The classes that a program's annotations name, so that nobody has to list them."""

import ast
import contextlib
import enum
import functools
import inspect
import sys
import typing
import weakref
from collections import ChainMap
from typing import Any, NamedTuple, get_args, get_origin

from tasc.values.shapes import tag_of

_CALLBACKS = ("init", "run", "setup", "terminate", "function")
"""Those of a `TascBehaviour`. The last is what `periodic` was given."""


def classes_in(*subjects: object) -> list[type]:
    """The dataclasses, enums, named tuples and models that these may take or give.

    A subject is a function or other callable, a behaviour, or such a class, which counts itself.
    The classes of their fields count too. It never raises, and is quick when it is asked again.
    """
    return list(dict.fromkeys(kind for each in subjects for kind in _search_of(each).storable))


def is_named_in(subject: object, kind: type) -> bool:
    """Whether the annotations name this class, be it storable or not."""
    return kind in _search_of(subject).classes


class _Scope(NamedTuple):
    """Where the names of an annotation that is text are looked up."""

    module: dict[str, Any]
    local: dict[str, Any]


class _Search:
    def __init__(self, subject: object) -> None:
        self.classes: set[type] = set()
        self.storable: list[type] = []
        self._visited: dict[object, object] = {}
        self._missing: list[tuple[dict[str, Any], str]] = []
        self._subject(subject)
        self._visited.clear()  # Or the subject would be kept alive.

    def is_stale(self) -> bool:
        """Whether a name that was missing has been defined since."""
        return any(name in namespace for namespace, name in self._missing)

    def _is_new(self, thing: object) -> bool:
        is_new = id(thing) not in self._visited
        self._visited[id(thing)] = thing
        return is_new

    def _subject(self, subject: Any) -> None:
        if isinstance(subject, type) and tag_of(subject):
            self._class(subject)
        elif not callable(subject) or not self._is_new(subject):
            return
        elif isinstance(subject, type):
            self._parameters_of(subject)
            for name in _CALLBACKS:
                self._subject(getattr(subject, name, None))
        elif isinstance(subject, functools.partial):
            self._subject(subject.func)
        elif inspect.ismethod(subject):
            self._subject(subject.__func__)
        else:
            self._function(subject)

    def _function(self, function: Any) -> None:
        wrapped = inspect.getattr_static(function, "__wrapped__", None)
        self._subject(wrapped)
        if not inspect.isfunction(function):
            self._subject(inspect.getattr_static(type(function), "__call__", None))
            return
        # `functools.wraps` copies annotations, whose names mean nothing in the wrapper's module.
        copied = _annotations_of(wrapped)
        scope = _Scope(function.__globals__, _closure_of(function) | _type_parameters(function))
        for name, hint in _annotations_of(function).items():
            if name not in copied or copied[name] is not hint:
                self._hint(hint, scope)

    def _class(self, kind: Any) -> None:
        if kind in self.classes:
            return
        self.classes.add(kind)
        tag = tag_of(kind)
        if tag is not None:
            self.storable.append(kind)
        elif not (issubclass(kind, dict) and hasattr(kind, "__total__")):  # A TypedDict.
            return
        self._parameters_of(kind)
        for base in kind.__mro__:
            if not base.__module__.startswith("pydantic."):
                for hint in _annotations_of(base).values():
                    self._hint(hint, _scope_of(base))
        if tag == "enum":
            for member in kind:
                self._class(type(member.value))
        elif tag == "model":  # It has resolved its fields, with generics and local names.
            self._hint(kind.__pydantic_generic_metadata__["origin"], _scope_of(kind))
            self._hint([field.annotation for field in kind.model_fields.values()], _scope_of(kind))

    def _parameters_of(self, kind: type) -> None:
        for base in kind.__mro__:
            for generic in vars(base).get("__orig_bases__", ()):
                self._hint(get_args(generic), _scope_of(base))

    def _hint(self, hint: Any, scope: _Scope) -> None:
        origin = get_origin(hint)
        if isinstance(hint, str):
            self._text(hint, scope)
        elif isinstance(hint, typing.ForwardRef):
            module = sys.modules.get(hint.__forward_module__ or "")
            self._text(hint.__forward_arg__, _Scope(vars(module), {}) if module else scope)
        elif isinstance(hint, list | tuple):
            for each in hint:
                self._hint(each, scope)
        elif origin is typing.Literal:
            self._hint(
                [type(each) for each in get_args(hint) if isinstance(each, enum.Enum)], scope
            )
        elif origin is typing.Annotated:
            self._hint(get_args(hint)[0], scope)
        elif origin is not None:
            if origin is not typing.ClassVar:
                self._hint([origin, *get_args(hint)], scope)
        elif isinstance(hint, type):
            self._class(hint)
        elif self._is_new(hint):
            self._alias(hint)

    def _alias(self, hint: Any) -> None:
        """A `type` statement, a `NewType` or a `TypeVar`. Some are evaluated only now."""
        if type(hint).__module__ not in ("typing", "typing_extensions"):
            return
        scope = _scope_of(hint)
        for part in ("__value__", "__supertype__", "__bound__", "__constraints__"):
            try:
                meaning = getattr(hint, part, None)
            except Exception as error:
                self._note_missing(error, scope)
            else:
                self._hint(meaning, scope)

    def _text(self, text: str, scope: _Scope) -> None:
        key = text, id(scope.module), *map(id, scope.local.values())
        if key not in self._visited:  # An alias may name itself.
            self._visited[key] = scope
            with contextlib.suppress(SyntaxError, ValueError):
                self._expression(ast.parse(text.strip(), mode="eval").body, scope)

    def _expression(self, node: ast.expr, scope: _Scope) -> None:
        """Where the whole has no value, as with a name under `TYPE_CHECKING`, its parts may."""
        try:
            code = compile(ast.Expression(node), "<annotation>", "eval")
            hint = eval(code, {}, ChainMap(scope.local, scope.module))
        except Exception as error:
            self._note_missing(error, scope)
            if not isinstance(node, ast.Attribute | ast.Call):
                for part in ast.iter_child_nodes(node):
                    if isinstance(part, ast.expr):
                        self._expression(part, scope)
        else:
            self._hint(hint, scope)

    def _note_missing(self, error: Exception, scope: _Scope) -> None:
        if isinstance(error, NameError) and error.name:
            self._missing.append((scope.module, error.name))
        elif isinstance(error, AttributeError) and error.name and inspect.ismodule(error.obj):
            self._missing.append((vars(error.obj), error.name))  # It is still being imported.


_searches: weakref.WeakKeyDictionary[Any, _Search] = weakref.WeakKeyDictionary()


def _search_of(subject: object) -> _Search:
    try:
        search = _searches.get(subject)
    except TypeError:  # It has no hash, or no weak references.
        return _Search(subject)
    if search is None or search.is_stale():
        search = _searches[subject] = _Search(subject)
    return search


def _annotations_of(owner: Any) -> dict[str, Any]:
    try:
        if sys.version_info >= (3, 14):
            import annotationlib

            return annotationlib.get_annotations(owner, format=annotationlib.Format.FORWARDREF)
        return inspect.get_annotations(owner)
    except Exception:  # It can have none, or one that is evaluated late has raised.
        return {}


def _scope_of(owner: Any) -> _Scope:
    module = sys.modules.get(getattr(owner, "__module__", None) or "")
    local = _type_parameters(owner)
    if isinstance(owner, type):
        local |= {name: each for name, each in vars(owner).items() if isinstance(each, type)}
        local[owner.__name__] = owner
    return _Scope(vars(module) if module else {}, local)


def _type_parameters(owner: object) -> dict[str, Any]:
    parameters = getattr(owner, "__type_params__", ())
    return {each.__name__: each for each in parameters} if type(parameters) is tuple else {}


def _closure_of(function: Any) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            values[name] = cell.cell_contents
    return values
