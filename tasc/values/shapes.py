"""The kinds of class that a store keeps by name: what fields each has, and how one is rebuilt."""

import dataclasses
import enum
import functools
import hashlib
import itertools
import sys
from collections.abc import Mapping
from pathlib import Path
from types import BuiltinFunctionType
from typing import Any, NamedTuple, get_args

_SCRIPTS = ("__main__", "__mp_main__")


class Shape(NamedTuple):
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
