"""Users' classes: how each is taken apart, which ones annotations name, and what a name means."""

import ast
import contextlib
import dataclasses
import enum
import functools
import hashlib
import inspect
import itertools
import sys
import typing
import weakref
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any, NamedTuple, get_args, get_origin

_SCRIPTS = ("__main__", "__mp_main__")
_CALLBACKS = ("init", "run", "on_receive", "setup", "terminate", "function")
"""Those of a `TascBehaviour`. The last is what `periodic` was given."""


class Shape(NamedTuple):
    """A class that a store keeps by name."""

    tag: str
    """`dataclass`, `model`, `namedtuple` or `enum`."""
    name: str
    mark: str
    """A digest of where the class is defined, which tells it from others of its name."""
    fields: tuple[str, ...]
    hidden: tuple[str, ...]
    """The fields with `repr=False`."""
    extends: str | None
    """A dataclass's built-in base, such as `list`, which cannot be rebuilt from the fields."""


def tag_of(kind: type) -> str | None:
    if issubclass(kind, enum.Enum):
        return "enum"
    if dataclasses.is_dataclass(kind):
        return "dataclass"
    if issubclass(kind, tuple) and hasattr(kind, "_fields") and hasattr(kind, "_make"):
        return "namedtuple"
    if issubclass(kind, loaded("pydantic.main", "BaseModel")):
        return "model"
    return None


def loaded(module: str, name: str) -> Any:
    """A library's class, for `issubclass`. If the program has not imported it, nothing matches."""
    return getattr(sys.modules.get(module), name, ())


@functools.lru_cache(maxsize=4096)
def shape_of(kind: Any) -> Shape | None:
    tag = tag_of(kind)
    if tag is None:
        return None
    is_shown: dict[str, bool] = {}
    if tag == "dataclass":
        has_repr = kind.__dataclass_params__.repr
        is_shown = {field.name: has_repr and field.repr for field in dataclasses.fields(kind)}
        for name, field in getattr(kind, "__pydantic_fields__", {}).items():
            if name in is_shown and not field.repr:
                is_shown[name] = False
    elif tag == "model":
        is_shown = {name: field.repr for name, field in kind.model_fields.items()}
    elif tag == "namedtuple":
        is_shown = dict.fromkeys(kind._fields, True)
    mark = hashlib.sha256(ascii(path_of(kind)).encode()).hexdigest()[:8]
    hidden = tuple(name for name in is_shown if not is_shown[name])
    extends = _built_in_base(kind) if tag == "dataclass" else None
    return Shape(tag, kind.__name__, mark, tuple(is_shown), hidden, extends)


def _built_in_base(kind: type) -> str | None:
    for base in kind.__mro__[:-1]:
        if isinstance(vars(base).get("__new__"), BuiltinFunctionType):
            return base.__name__
    return None


def path_of(kind: type) -> str:
    """It is the same whether the class's file is run as a script or imported."""
    module = _name_of_script(kind.__module__) if kind.__module__ in _SCRIPTS else kind.__module__
    generic = getattr(kind, "__pydantic_generic_metadata__", {})
    if generic.get("origin") is None:
        return f"{module}.{kind.__qualname__}"
    return f"{path_of(generic['origin'])}[{_paths_in(generic['args'])}]"


def _name_of_script(module: str) -> str:
    script = sys.modules.get(module)
    if (spec := getattr(script, "__spec__", None)) is not None:  # It was run with `python -m`.
        return str(spec.name)
    file = Path(getattr(script, "__file__", None) or "__main__").absolute()
    packages = itertools.takewhile(lambda each: (each / "__init__.py").exists(), file.parents)
    return ".".join([*reversed([each.name for each in packages]), file.stem])


def _paths_in(hints: tuple[Any, ...]) -> str:
    """`Page[billing.Item]` and `Page[users.Item]` have one name, so their parameters count."""
    paths = []
    for hint in hints:
        if get_args(hint):
            paths.append(f"[{_paths_in(get_args(hint))}]")
        elif isinstance(hint, type):
            paths.append(path_of(hint) if tag_of(hint) else hint.__name__)
    return ", ".join(paths)


# Rebuilding. No constructor or validator runs, since it might change a value a second time.


def build_dataclass(kind: Any, stored: Mapping[str, Any]) -> Any:
    instance = object.__new__(kind)
    pydantic_fields = getattr(kind, "__pydantic_fields__", {})
    for field in dataclasses.fields(kind):
        if field.name in stored:
            value = stored[field.name]
        elif field.name in pydantic_fields:
            value = _pydantic_default(kind, field.name, pydantic_fields[field.name], stored)
        elif field.default is not dataclasses.MISSING:
            value = field.default
        elif field.default_factory is not dataclasses.MISSING:
            value = field.default_factory()
        else:
            raise _needs_default(kind, field.name)
        object.__setattr__(instance, field.name, value)
    return instance


def build_named_tuple(kind: Any, stored: Mapping[str, Any]) -> Any:
    values = {**kind._field_defaults, **stored}
    try:
        return tuple.__new__(kind, [values[name] for name in kind._fields])
    except KeyError as error:
        raise _needs_default(kind, error.args[0]) from None


def build_model(
    kind: Any,
    stored: Mapping[str, Any],
    unset: list[str],
    extra: dict[str, Any] | None,
    private: dict[str, Any] | None,
) -> Any:
    values: dict[str, Any] = {}
    for name, field in kind.model_fields.items():
        if name in stored:
            values[name] = stored[name]
        else:
            values[name] = _pydantic_default(kind, name, field, values)
    if extra is None and kind.model_config.get("extra") == "allow":
        extra = {}
    instance = object.__new__(kind)
    object.__setattr__(instance, "__dict__", values)
    object.__setattr__(instance, "__pydantic_fields_set__", {*stored, *(extra or ())} - {*unset})
    if not kind.__pydantic_root_model__:
        object.__setattr__(instance, "__pydantic_extra__", extra)
        object.__setattr__(instance, "__pydantic_private__", None)
    if kind.__private_attributes__:
        object.__setattr__(instance, "__pydantic_private__", _with_defaults(kind, private or {}))
    return instance


def _with_defaults(kind: Any, private: dict[str, Any]) -> dict[str, Any]:
    undefined = loaded("pydantic_core", "PydanticUndefined")
    for name, attribute in kind.__private_attributes__.items():
        if name in private:
            continue
        if attribute.default_factory is not None:
            private[name] = attribute.default_factory()
        elif attribute.default is not undefined:
            private[name] = attribute.get_default()
    return private


def _pydantic_default(kind: type, name: str, field: Any, others: Mapping[str, Any]) -> Any:
    if field.is_required():
        raise _needs_default(kind, name)
    if getattr(field, "default_factory_takes_validated_data", False):
        return field.default_factory(dict(others))
    return field.get_default(call_default_factory=True)


def _needs_default(kind: type, name: str) -> ValueError:
    return ValueError(f"{kind.__name__} has a new field {name}; give it a default")


# The classes that a program's annotations name, so that nobody has to list them.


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
            enums = [type(each) for each in get_args(hint) if isinstance(each, enum.Enum)]
            self._hint(enums, scope)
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


# The classes that one codec knows, and which of them a stored name means.
#
# A value is stored with its class's name and mark. The mark decides. Where no class has it, the
# class is taken to have moved, but only if there is no sign of two classes with that name.

MoreClasses = Callable[[], Iterable[type]]


class UnknownClass(ValueError):
    """No known class is the one that was stored."""


class _Index:
    """It never changes, so threads share it without a lock."""

    def __init__(self, classes: tuple[type, ...]) -> None:
        self.classes = classes
        self.shapes = {kind: shape for kind in classes if (shape := shape_of(kind))}
        self.by_name: dict[str, dict[str, type]] = {}
        """Each name's classes, by mark."""
        self.twins: set[str] = set()
        """The marks that several classes have, as when one function has made them all."""
        for kind, shape in self.shapes.items():
            first = self.by_name.setdefault(shape.name, {}).setdefault(shape.mark, kind)
            # A script that is also imported has each class twice, and either will do.
            if first is not kind and first.__module__ == kind.__module__:
                self.twins.add(shape.mark)


class KnownClasses:
    def __init__(self, listed: Iterable[type], setting: str, more: MoreClasses) -> None:
        self._listed, self._setting, self._more = tuple(listed), setting, more
        self._index = _Index(())
        self._met: dict[str, type] = {}

    def has(self, kind: type) -> bool:
        return kind in self._index.shapes

    def look_again(self) -> None:
        classes = (*classes_in(*self._listed), *self._more())
        if classes != self._index.classes:
            self._index = _Index(classes)

    def all(self) -> list[type]:
        self.look_again()
        return [*self._index.classes]

    def meet(self, kind: type, shape: Shape) -> None:
        """What this process has written, it can read."""
        self._met[shape.mark] = kind

    def notes_on(self, kind: type, shape: Shape) -> dict[str, Any]:
        """What is stored with each value, so that a reader finds its class and hides its fields."""
        index = self._index
        if shape.mark in index.twins:
            raise _twins(kind)
        notes: dict[str, Any] = {"mark": shape.mark}
        namesakes = index.by_name.get(shape.name, ())
        if len(namesakes) > (shape.mark in namesakes):
            notes["shared"] = True
        if shape.hidden:
            notes["hidden"] = list(shape.hidden)
        return notes

    def check_for_id(self, kind: type, shape: Shape) -> None:
        """A key holds only the name, so of the classes that share one, only one may be in keys."""
        namesakes = self._index.by_name.get(shape.name, {})
        if namesakes.keys() - {shape.mark} and self._listed_as(shape.name) != [kind]:
            raise ValueError(
                f"several classes are named {shape.name}, and a key would not tell them apart; "
                f"use plain values, or list only {path_of(kind)} in {self._setting}"
            )

    def by_mark(self, name: str, mark: str) -> type | None:
        index = self._index
        kind = index.by_name.get(name, {}).get(mark)
        if kind is not None and mark in index.twins:
            raise _twins(kind)
        return kind or self._met.get(mark)

    def search(self, tag: str, name: str, notes: Mapping[str, Any]) -> type:
        """The slow way, for a class that is new here, has moved, or was stored with no mark."""
        mark, listed = notes.get("mark"), self._listed_as(name)
        if mark is None and len(listed) == 1:
            return listed[0]
        self.look_again()
        if mark is not None and (kind := self.by_mark(name, mark)) is not None:
            return kind
        index = self._index
        namesakes = list(index.by_name.get(name, {}).values())
        if mark is None and len(namesakes) > 1:
            paths = " or ".join(map(path_of, namesakes))
            raise UnknownClass(f"it holds a {paths}; list only the right one in {self._setting}")
        if not namesakes:
            raise UnknownClass(f"it holds a {name}; add that class to {self._setting}")
        shape = index.shapes[namesakes[0]]
        is_alone = len(namesakes) == 1 and not notes.get("shared") and shape.mark not in index.twins
        if is_alone and shape.tag == tag and not (mark and _is_defined(name, mark)):
            return namesakes[0]
        paths = " or ".join(map(path_of, namesakes))
        if is_alone and shape.tag != tag:
            raise UnknownClass(
                f"it holds the {tag} {name}, and {paths} is a {shape.tag} in another module; "
                "change a class's module and its kind in two releases"
            )
        raise UnknownClass(
            f"it holds a {name} that is not {paths}; "
            f"add that class to {self._setting}, or move it back to the module that it was in"
        )

    def _listed_as(self, name: str) -> list[type]:
        return [kind for kind in dict.fromkeys(self._listed) if kind.__name__ == name]


def _is_defined(name: str, mark: str) -> bool:
    """Whether the class that was stored is still where it was, and so has not moved."""
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Asked in the usual way, a lazy module would load itself.
            kind = object.__getattribute__(module, "__dict__").get(name)
            shape = shape_of(kind) if issubclass(type(kind), type) else None
            if shape is not None and shape.mark == mark:
                return True
    return False


def _twins(kind: type) -> ValueError:
    return ValueError(f"two classes are both {path_of(kind)}; rename one")
