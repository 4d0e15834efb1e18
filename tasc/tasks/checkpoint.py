"""Keeping a task's state in memory as it was before a call, in case that call fails.

The call gets the state itself. A checkpoint only notes what each container in the state holds. If
the call fails, the containers are filled again from those notes, or a copy is built from them if
the call is still running. Taking one runs no user code.
"""

import contextlib
import enum
import functools
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from operator import is_
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, Final, NamedTuple

from tasc.values import MAX_BYTES, foreign

SCALARS: Final = frozenset({type(None), bool, int, float, str, bytes})

_ITEM_BYTES = 4
_PAUSE_PER_ITEM = 40e-6  # About a thousand times what it takes to look at one.
_LONGEST_PAUSE = 10.0
_FEW = 16
_NUMBERS = SCALARS - {str, bytes}
# By package and name, so that none has to be imported. Their subclasses count too.
_IMMUTABLE = {
    *(f"builtins.{name}" for name in ("NoneType", "int", "float", "complex", "str", "bytes")),
    *(f"datetime.{name}" for name in ("date", "time", "timedelta", "tzinfo")),
    *("builtins.range", "decimal.Decimal", "enum.Enum", "fractions.Fraction", "uuid.UUID"),
    *("pathlib.PurePath", "time.struct_time", "django.Promise"),
    *("numpy.number", "numpy.bool", "numpy.bool_", "numpy.datetime64"),
}
# Each comes before those that it derives from.
_CONTAINERS = (OrderedDict, defaultdict, dict, list, deque, set, tuple, frozenset)
_FIELD_LISTS = ("__pydantic_fields__", "__attrs_attrs__")

_Notes = dict[int, tuple[Any, Sequence[Any]]]
"""By id: a container, and its parts at the time."""


class _Unset(enum.Enum):
    SLOT = enum.auto()


class _Shape(NamedTuple):
    """How the values of one class are taken apart and put together."""

    base: Any
    """The built-in class that makes them."""
    slots: tuple[Any, ...] = ()
    has_dict: bool = False
    is_record: bool = False


_SHARED = _Shape(None)
"""Of a value that never changes, and so can be in both the state and its copy."""


class Checkpoint:
    __slots__ = ("_notes", "_value")

    def __init__(self, value: object, notes: _Notes) -> None:
        self._value, self._notes = value, notes

    def restored(self, is_in_use: bool) -> Any:
        """The state as it was. `is_in_use` says that an abandoned call may go on changing it."""
        try:
            if is_in_use:
                return _Rebuilder(self._notes).rebuild(self._value)
            self._undo_changes()  # In place, since the program may have references into it.
        except Exception:  # A key's `__hash__` raised, or tuples are nested hundreds deep.
            pass
        return self._value

    def _undo_changes(self) -> None:
        changed = [each for each, parts in self._notes.values() if not _still_has(each, parts)]
        # Records come first. One may be a key, which must be whole before it is hashed.
        changed.sort(key=lambda each: not _noted_shape(each).is_record)
        for each in changed:
            _, parts = self._notes[id(each)]
            _refill(each, list(parts))


class Checkpoints:
    """Takes those of one task, and remembers when there is no need to look."""

    __slots__ = ("_gets_only_parts", "_look_again_at", "_now", "constant")

    def __init__(self, now: Callable[[], float], gets_only_parts: bool) -> None:
        self._now = now
        self._gets_only_parts = gets_only_parts
        """True if calls get the state unpacked, as a plain function gets its args."""
        self._look_again_at = 0.0
        self.constant: object = None
        """The last state that was found to have nothing that a call could change."""

    def take(self, value: Any) -> Checkpoint | None:
        """`None` if the state cannot change, holds a live object, or is too large."""
        if type(value) is tuple and len(value) < _FEW:  # Common, and new at each run.
            for part in value:
                if type(part) not in SCALARS:
                    break
            else:
                self.constant = value
                return None
        if self._look_again_at:
            if self._now() < self._look_again_at:
                return None
            self._look_again_at = 0.0
        notes: _Notes = {}
        if not _note_all(value, notes):
            looked_at = sum(len(parts) for _, parts in notes.values()) + 1
            pause = min(looked_at * _PAUSE_PER_ITEM, _LONGEST_PAUSE)
            self._look_again_at = self._now() + pause
            return None
        for each, _ in notes.values():
            is_out_of_reach = self._gets_only_parts and each is value
            if not is_out_of_reach and not issubclass(type(each), (tuple, frozenset)):
                return Checkpoint(value, notes)
        self.constant = value
        return None


def _note_all(value: object, notes: _Notes) -> bool:
    """Says whether it is plain data, of a size that a store would keep."""
    size = 0
    pending: list[Any] = [value]
    parts: Sequence[Any] | None
    kind: Any
    for each in pending:  # Level by level, since a live object is mostly near the top.
        if id(each) in notes:
            continue
        kind = type(each)
        # As `_parts_of` would, and faster for the commonest.
        if kind is dict and len(each) <= MAX_BYTES:
            values = each.values()
            parts = [*each, *values]
        elif (kind is list or kind is tuple) and len(each) <= MAX_BYTES:
            parts = each[:]
        else:
            shape = _shape_of(kind)
            if shape is _SHARED:
                continue
            parts = None if shape is None else _parts_of(each, shape)
        if parts is None:
            return False
        notes[id(each)] = each, parts
        if len(parts) > _FEW and _NUMBERS.issuperset(map(type, parts)):
            size += _ITEM_BYTES * len(parts)  # As the loop below would, and faster.
            parts = ()
        for part in parts:
            kind = type(part)
            if kind is str or kind is bytes:
                size += len(part) or 1
            else:
                size += _ITEM_BYTES
                if kind not in SCALARS:
                    pending.append(part)
        if size > MAX_BYTES:
            return False
    return True


@functools.lru_cache(1024)
def _shape_of(kind: Any) -> _Shape | None:
    """`None` for a class of live objects: any that is not known to be data."""
    names = {f"{str(each.__module__).partition('.')[0]}.{each.__name__}" for each in kind.__mro__}
    if not names.isdisjoint(_IMMUTABLE) or foreign.is_url_or_secret(kind):
        return _SHARED
    if kind is bytearray:
        return _Shape(bytearray)
    base = next((each for each in (*_CONTAINERS, SimpleNamespace) if each in kind.__mro__), object)
    has_fields = any(hasattr(kind, name) for name in _FIELD_LISTS)
    is_equal_by_fields = has_fields and kind.__eq__ is not object.__eq__
    is_data = base is not object or is_equal_by_fields or hasattr(kind, "__dataclass_fields__")
    if hasattr(kind, "__del__") or not is_data:
        return None
    try:
        base.__new__(kind)
    except TypeError:  # Part of it is written in C, and out of sight.
        return None
    own_classes = [each for each in kind.__mro__ if each not in base.__mro__]
    attributes = [attribute for each in own_classes for attribute in vars(each).values()]
    slots = tuple(each for each in attributes if type(each) is MemberDescriptorType)
    is_record = base not in _CONTAINERS
    if slots and not is_record:
        return None
    return _Shape(base, slots, kind.__dictoffset__ != 0, is_record)


def _parts_of(value: Any, shape: _Shape) -> list[Any] | None:
    """Items, or all keys and then all values. `None` if it is live or too large."""
    base = shape.base
    attributes = object.__getattribute__(value, "__dict__") if shape.has_dict else {}
    if shape.is_record:
        values = attributes.values()
        parts = [*attributes, *values]
        for slot in shape.slots:
            parts.append(_read_slot(slot, value))
        return parts
    if attributes or base.__len__(value) > MAX_BYTES:
        return None
    if base is bytearray:
        return [bytes(value)]
    if issubclass(base, dict):
        pairs = list(base.items(value))
        return [key for key, _ in pairs] + [each for _, each in pairs]
    return list(base.__iter__(value))


def _read_slot(slot: Any, record: object) -> object:
    try:
        return slot.__get__(record)
    except AttributeError:
        return _Unset.SLOT


def _still_has(value: Any, parts: Sequence[Any]) -> bool:
    kind: Any = type(value)
    shape = _shape_of(kind)
    now = None if shape is None else _parts_of(value, shape)
    if kind is bytearray:
        return now == parts
    return now is not None and len(now) == len(parts) and all(map(is_, now, parts))


class _Rebuilder:
    """Makes each noted container once, so that what was shared within the state stays shared."""

    def __init__(self, notes: _Notes) -> None:
        self._notes = notes
        self._copies: dict[int, Any] = {}
        self._unfilled: list[Any] = []

    def rebuild(self, value: object) -> Any:
        copy = self._copy_of(value)
        for each in self._unfilled:  # It grows meanwhile. Recursion would limit the depth.
            self._fill(each)
        return copy

    def _copy_of(self, value: Any) -> Any:
        if id(value) not in self._notes:
            return value
        if id(value) in self._copies:
            return self._copies[id(value)]
        kind: Any = type(value)
        base = _noted_shape(value).base
        if base is tuple or base is frozenset:
            copy = base.__new__(kind, self._copied_parts(value))
            return self._copies.setdefault(id(value), copy)  # A part may have led back to it.
        self._copies[id(value)] = copy = base.__new__(kind)
        if base is defaultdict:
            defaultdict.__init__(copy, value.default_factory)
        elif base is deque:
            deque.__init__(copy, (), value.maxlen)
        if kind.__hash__ in (None, object.__hash__):
            self._unfilled.append(value)
        else:  # It may be a key, which must be whole before it is hashed.
            self._fill(value)
        return copy

    def _fill(self, original: Any) -> None:
        _refill(self._copies[id(original)], self._copied_parts(original))

    def _copied_parts(self, value: object) -> list[Any]:
        _, parts = self._notes[id(value)]
        return [self._copy_of(part) for part in parts]


def _noted_shape(value: Any) -> _Shape:
    kind: Any = type(value)
    shape = _shape_of(kind)
    assert shape is not None
    return shape


def _refill(value: Any, parts: list[Any]) -> None:
    """Make it hold these parts and no others."""
    shape = _noted_shape(value)
    base = shape.base
    if shape.is_record:
        for slot in reversed(shape.slots):
            _write_slot(slot, value, parts.pop())
        if shape.has_dict:
            attributes = object.__getattribute__(value, "__dict__")
            attributes.clear()
            attributes.update(_paired(parts))
    elif issubclass(base, dict):
        items = dict(_paired(parts))  # First, since a key's `__hash__` may raise.
        base.clear(value)
        for key, part in items.items():
            base.__setitem__(value, key, part)
    elif base is deque:
        deque.__init__(value, parts, value.maxlen)
    elif base is bytearray:
        value[:] = parts[0]
    else:
        base.__init__(value, parts)


def _write_slot(slot: Any, record: object, part: object) -> None:
    if part is _Unset.SLOT:
        with contextlib.suppress(AttributeError):
            slot.__delete__(record)
    else:
        slot.__set__(record, part)


def _paired(parts: list[Any]) -> Iterator[tuple[Any, Any]]:
    half = len(parts) // 2
    return zip(parts[:half], parts[half:], strict=True)
