"""Stored fields that this code's class lacks, kept on the object so that a rollback loses nothing.

They must follow the object through `dataclasses.replace`, copies and a worker's pipe, and never
reach another object. A model copies its whole `__dict__`, so they go there. `replace` passes on
only what the class declares, so a dataclass becomes a subclass that declares one more `InitVar`.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

_ATTRIBUTE = "_tasc_carried"
_COMPARISONS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")


class Carried(NamedTuple):
    fields: dict[str, Any]
    """As they are stored, since their classes may be unknown here too."""
    notes: dict[str, list[str]]
    """Which of them are `hidden`, and which `unset`."""


@dataclasses.dataclass
class _Declaration:
    _tasc_carried: dataclasses.InitVar[Carried | None] = None


def carried_by(instance: object) -> Carried | None:
    if hasattr(type(instance), "__tasc_base__"):
        return getattr(instance, _ATTRIBUTE, None)
    carried: Carried | None = getattr(instance, "__dict__", {}).get(_ATTRIBUTE)
    return carried


def own_class(kind: type) -> type:
    """The user's class, where `kind` may be the subclass that carries."""
    own: type = vars(kind).get("__tasc_base__", kind)
    return own


def carrying(instance: Any, carried: Carried | None) -> Any:
    """`instance` with these fields. A dataclass is copied."""
    kind: Any = type(instance)
    if hasattr(kind, "__dataclass_fields__"):
        instance = _recast(instance, _carrier_of(kind))
        object.__setattr__(instance, _ATTRIBUTE, carried)
    else:
        vars(instance)[_ATTRIBUTE] = carried
    return instance


@functools.cache
def _carrier_of(kind: Any) -> type:
    def plain(value: Any) -> Any:
        return _recast(value, kind) if type(value) is carrier else value

    def init(self: Any, /, *args: Any, **kwargs: Any) -> None:
        object.__setattr__(self, _ATTRIBUTE, kwargs.pop(_ATTRIBUTE, None))
        kind.__init__(self, *args, **kwargs)

    def comparison(name: str) -> Any:
        return lambda self, other: getattr(kind, name)(plain(self), plain(other))

    body = {
        "__slots__": (_ATTRIBUTE,),
        "__module__": kind.__module__,
        "__qualname__": kind.__qualname__,
        "__tasc_base__": kind,
        "__dataclass_fields__": kind.__dataclass_fields__ | _Declaration.__dataclass_fields__,
        "__init__": init,
        "__hash__": kind.__hash__,
        "__reduce_ex__": lambda self, _: (carrying, (plain(self), carried_by(self))),
    }
    for name in _COMPARISONS:  # Those of a dataclass want both sides to be of one class.
        if getattr(kind, name) is not getattr(object, name):
            body[name] = comparison(name)
    try:
        carrier: type = type(kind)(kind.__name__, (kind,), body)
    except Exception as error:  # Its `__init_subclass__` has refused.
        why = f"{kind.__name__} lacks a stored field, and has no subclass to carry it ({error})"
        raise ValueError(f"{why}; put the field back") from None
    return carrier


def _recast(instance: Any, kind: type) -> Any:
    copy: Any = object.__new__(kind)
    if hasattr(instance, "__dict__"):
        vars(copy).update(vars(instance))
    for field in dataclasses.fields(instance):
        if hasattr(instance, field.name):
            object.__setattr__(copy, field.name, getattr(instance, field.name))
    return copy
