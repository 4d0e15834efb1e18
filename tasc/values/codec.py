"""Users' values as plain JSON, and back again with the same types.

`None`, booleans, most numbers and text, and lists stand for themselves. All else is an object
with one key, its tag. The body of a user's class is its name, its fields or value, and notes, which
release 0.2 did not write. Reading imports nothing and calls no constructor of the user's.
"""

import base64
import dataclasses
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec

from tasc.values import MAX_BYTES
from tasc.values.classes import (
    KnownClasses,
    MoreClasses,
    Shape,
    UnknownClass,
    build_dataclass,
    build_model,
    build_named_tuple,
    is_named_in,
    loaded,
    shape_of,
)
from tasc.values.foreign import (
    as_base,
    read_pydantic,
    with_standard_zone,
    write_pydantic,
)

MAX_DEPTH = 100
_ITEM_BYTES = 4
_BYTES_OF: dict[type, int] = {float: 8, date: 10, timedelta: 12, time: 16, datetime: 32, UUID: 36}
"""What a value counts for towards `MAX_BYTES`, if that is not `_ITEM_BYTES`."""
_PATH_TAGS: dict[type, str] = {
    type(Path()): "Path",
    PurePosixPath: "PurePosixPath",
    PureWindowsPath: "PureWindowsPath",
}
_FACTORIES: dict[str, Any] = {"list": list, "int": int, "set": set, "dict": dict}
"""Those with which a `defaultdict` comes back as one."""
_NESTED = frozenset({list, dict})
CLASS_TAGS = frozenset({"dataclass", "model", "namedtuple", "enum"})
_encode = msgspec.json.Encoder().encode

Searches = dict[tuple[str, str, str | None], type | UnknownClass]
"""What one reading has searched for, so that a long list does not search for each item."""


def to_text(plain: object) -> str:
    """A packed value, a record or rows of them, as a store keeps it."""
    return _encode(plain).decode()


class Codec:
    """Each method raises `ValueError` with the cause and the remedy."""

    def __init__(
        self,
        types: Iterable[type] = (),
        setting: str = "the scheduler's types",
        more: MoreClasses = tuple,
        *,
        carries: bool = False,
        takes_any: bool = False,
    ) -> None:
        """It knows `types`, the classes of their fields, and what `more` gives when it is asked.

        It asks whenever it meets a class or a name that it does not know. With `carries`, a stored
        field that its class lacks is no error, and `pack` writes it back. `takes_any` is for a
        process that runs nothing, and so cannot tell which classes the readers know: it writes all.
        """
        types = tuple(types)
        self.types = {each.__name__: each for each in types}
        self.known, self.setting = KnownClasses(types, setting, more), setting
        self._carries, self._takes_any = carries, takes_any
        self._has_carried = False

    def pack(self, value: object, takes_any: bool = False) -> Any:
        """`takes_any` is for a value that would be lost if it were refused, such as a result."""
        if value is None or (type(value) is int and value.bit_length() < 63):
            return value
        return _Packer(self, takes_any or self._takes_any, self._carries).pack(value, 0)

    def pack_args(self, args: object) -> Any:
        """Without carried fields, which belong to the task that they were read from."""
        return _Packer(self, self._takes_any).pack(args, 0)

    def pack_state(self, value: object, read_before: Callable[[], Any]) -> Any:
        """A state is its task's even if it is built anew, so it keeps what the last one carried."""
        plain = self.pack(value)
        if not self._has_carried or type(plain) is not dict or carried_by(value) is not None:
            return plain
        [(tag, body)] = plain.items()
        before = read_before() if tag in ("dataclass", "model") else None
        if type(before) is not dict or tag not in before:
            return plain
        name, stored, notes = parts_of(before[tag])
        if self.class_of(tag, name, notes, {}) is not own_class(type(value)):
            return plain
        _, fields, _ = body
        return {tag: _with_carried(body, _lacking(fields, stored, notes))}

    def identify(self, value: object) -> Any:
        """Like `pack`, but ids that are equal give one result: 1, 1.0 and True, for example."""
        return _IdPacker(self, self._takes_any).pack(value, 0)

    def unpack(self, plain: Any) -> Any:
        if type(plain) is not dict and type(plain) is not list:
            return plain
        try:
            return self._unpack(plain, {})
        except ValueError:
            raise
        except Exception as error:  # Damaged data can fail in any way.
            raise ValueError(f"it is damaged ({type(error).__name__}: {error})") from None

    def class_of(
        self, tag: str, name: str, notes: dict[str, Any], searches: Searches
    ) -> type | UnknownClass:
        mark = notes.get("mark")
        if mark is not None and (kind := self.known.by_mark(name, mark)) is not None:
            return kind
        if (tag, name, mark) not in searches:
            try:
                searches[tag, name, mark] = self.known.search(tag, name, notes)
            except UnknownClass as error:
                searches[tag, name, mark] = error
        return searches[tag, name, mark]

    def _unpack(self, plain: Any, searches: Searches) -> Any:
        if type(plain) is list:
            return [
                self._unpack(each, searches) if type(each) in _NESTED else each for each in plain
            ]
        if type(plain) is not dict:
            return plain
        [(tag, body)] = plain.items()
        if tag == "dict":
            return {
                key: self._unpack(each, searches) if type(each) in _NESTED else each
                for key, each in body.items()
            }
        if tag in CLASS_TAGS:
            return self._unpack_instance(tag, body, searches)
        return self._read(tag, self._unpack(body, searches))

    def _read(self, tag: str, body: Any) -> Any:
        return _READERS[tag](body)

    def _unpack_instance(self, tag: str, body: list[Any], searches: Searches) -> Any:
        name, content, notes = parts_of(body)
        kind = self.class_of(tag, name, notes, searches)
        if isinstance(kind, UnknownClass):
            return self._unpack_unknown(tag, body, searches, kind)
        if tag == "enum":
            return kind(self._unpack(content, searches))
        shape = shape_of(kind)
        assert shape is not None
        carried = _lacking(shape.fields, content, notes)
        if carried is not None and (not self._carries or shape.tag == "namedtuple"):
            raise ValueError(f"{name} no longer has the field {min(carried.fields)}; put it back")
        own = {key: self._unpack(content[key], searches) for key in shape.fields if key in content}
        if shape.tag == "namedtuple":
            return build_named_tuple(kind, own)
        if shape.tag == "model":
            extra, private = self._unpack([notes.get("extra"), notes.get("private")], searches)
            instance = build_model(kind, own, notes.get("unset", []), extra, private)
        else:
            instance = build_dataclass(kind, own)
        if carried is None:
            return instance
        self._has_carried = True
        return carrying(instance, carried)

    def _unpack_unknown(
        self, tag: str, body: list[Any], searches: Searches, error: UnknownClass
    ) -> Any:
        _, content, notes = parts_of(body)
        if tag == "namedtuple":
            return tuple(self._unpack(list(content.values()), searches))
        if notes.get("plain"):
            return self._unpack(content, searches)
        raise ValueError(str(error))


def parts_of(body: list[Any]) -> tuple[str, Any, dict[str, Any]]:
    """The class's name, the fields or the enum's value, and the notes."""
    return body[0], body[1], body[2] if len(body) > 2 else {}


class _Packer:
    __slots__ = ("_carries", "_codec", "_has_looked", "_holders", "_size", "_takes_any")

    def __init__(self, codec: Codec, takes_any: bool, carries: bool = False) -> None:
        self._codec, self._takes_any, self._size = codec, takes_any, 0
        self._carries, self._has_looked = carries, False
        self._holders: list[type] = []
        """The classes whose fields are being packed, the outermost first."""

    def pack(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is str:
            return self._pack_text(value)
        self._spend(len(value) if kind is bytes else _BYTES_OF.get(kind, _ITEM_BYTES))
        if kind is Decimal:
            self._spend(len(str(value)))
        if value is None or kind is bool or (kind is float and math.isfinite(value)):
            return value
        if kind is int:
            self._spend(value.bit_length() // 8)
            return value if value.bit_length() < 63 else {"int": hex(value)}
        if (write := _WRITERS.get(kind)) is not None:
            return {kind.__name__: write(value)}
        if depth >= MAX_DEPTH:
            raise ValueError(f"it holds itself, or is over {MAX_DEPTH} levels deep; flatten it")
        return self._pack_container(value, kind, depth + 1)

    def _pack_container(self, value: Any, kind: type, depth: int) -> Any:
        if kind is dict:
            value = value.copy()  # So that the keys fit the values, though a thread changes it.
            if {*map(type, value)} <= {str} and (keys := "".join(value)).isascii():
                self._spend(len(keys))
                items = self._pack_items(value.values(), depth)
                return {"dict": value if items is None else dict(zip(value, items, strict=True))}
            pairs = [[self.pack(key, depth), self.pack(each, depth)] for key, each in value.items()]
            return {"pairs": pairs}
        if kind is list or kind is tuple or kind is set:
            value = list(value)
            items = self._pack_items(value, depth) or value
            return items if kind is list else {kind.__name__: items}
        return self._pack_other(value, kind, depth)

    def _pack_other(self, value: Any, kind: type, depth: int) -> Any:
        if kind is frozenset:
            return {"frozenset": self._pack_members(value, depth)}
        if kind is Counter:
            return {"Counter": self._pack_container(dict(value), dict, depth)}
        if kind is defaultdict and value.default_factory in _FACTORIES.values():
            items = self._pack_container(dict(value), dict, depth)
            return {"defaultdict": [value.default_factory.__name__, items]}
        if kind in _PATH_TAGS:
            return {_PATH_TAGS[kind]: self._pack_text(value.as_posix())}
        if (shape := shape_of(kind)) is not None:
            return self._pack_instance(value, own_class(kind), shape, depth)
        if (base := as_base(value)) is not None:
            self._refuse_if_declared(kind, type(base))
            return self.pack(base, depth - 1)
        if (body := write_pydantic(value)) is not None:
            return {"pydantic": self.pack(body, depth - 1)}
        raise ValueError(self._refusal_of(kind))

    def _refusal_of(self, kind: type) -> str:
        place = f", which a {self._holders[-1].__name__} holds" if self._holders else ""
        is_a_row = issubclass(kind, loaded("django.db.models.base", "Model"))
        remedy = "pass its pk" if is_a_row else "use plain values"
        return f"a store cannot keep a value of type {kind.__name__}{place}; {remedy}"

    def _refuse_if_declared(self, kind: type, base: type) -> None:
        for holder in reversed(self._holders):
            if is_named_in(holder, kind):
                raise ValueError(
                    f"{holder.__name__} declares a {kind.__name__}, which a store would give "
                    f"back as a {base.__name__}; declare it as that"
                )

    def _pack_members(self, members: frozenset[Any], depth: int) -> list[Any]:
        return [self.pack(each, depth) for each in members]

    def _pack_instance(self, value: Any, kind: type, shape: Shape, depth: int) -> Any:
        if hasattr(kind, "_sa_class_manager"):
            raise ValueError(f"a {shape.name} belongs to a session of SQLAlchemy; pass its id")
        if shape.extends is not None:
            raise ValueError(
                f"{shape.name} extends {shape.extends}, and a store keeps only its fields; "
                "hold that part in a field instead"
            )
        if not self._is_known(kind) and shape.tag != "namedtuple":
            base = as_base(value) if shape.tag == "enum" else None
            if base is not None:
                return self._pack_unknown_member(value, base, shape, depth)
            if not self._takes_any:
                raise ValueError(
                    f"a store cannot keep a value of type {shape.name}; "
                    f"add it to {self._codec.setting}, or name it in an annotation"
                )
            self._codec.known.meet(kind, shape)
        return {shape.tag: self._body_of(value, kind, shape, depth)}

    def _is_known(self, kind: type) -> bool:
        known = self._codec.known
        if not known.has(kind) and not self._has_looked:
            self._has_looked = True
            known.look_again()
        return known.has(kind)

    def _pack_unknown_member(self, member: Any, base: Any, shape: Shape, depth: int) -> Any:
        """Of an enum that is also text or a number. A reader may know it, though this does not."""
        plain = self.pack(base, depth - 1)
        if not self._takes_any or member.value != base:
            return plain
        notes = self._codec.known.notes_on(type(member), shape)
        return {"enum": [shape.name, plain, notes | {"plain": True}]}

    def _body_of(self, value: Any, kind: type, shape: Shape, depth: int) -> list[Any]:
        notes = self._codec.known.notes_on(kind, shape)
        if shape.tag == "enum":
            return [shape.name, self.pack(value.value, depth), notes]
        self._holders.append(kind)
        if shape.tag == "namedtuple":
            fields = self._pack_fields(zip(shape.fields, value, strict=True), depth)
        elif shape.tag == "model":
            fields = self._pack_fields(_fields_of_model(value, shape), depth)
            notes |= self._notes_on_model(value, shape, depth)
        else:
            pairs = ((name, getattr(value, name, None)) for name in shape.fields)
            fields = self._pack_fields(pairs, depth)
        self._holders.pop()
        carried = carried_by(value) if self._carries else None
        return _with_carried([shape.name, fields, notes], carried)

    def _notes_on_model(self, model: Any, shape: Shape, depth: int) -> dict[str, Any]:
        notes: dict[str, Any] = {}
        if unset := [name for name in shape.fields if name not in model.model_fields_set]:
            notes["unset"] = unset
        for key, values in _beside_fields(model).items():
            notes[key] = self.pack(values, depth)
        return notes

    def _pack_items(self, items: Collection[Any], depth: int) -> list[Any] | None:
        """`None` if all stand for themselves. The commonest that do are spared a call each."""
        size, packed = 0, None
        for index, each in enumerate(items):
            kind = type(each)
            if kind is str and each.isascii():
                size += len(each) or 1
            elif kind is int and (bits := each.bit_length()) < 63:
                size += _ITEM_BYTES + bits // 8
            elif kind is float and each - each == 0:
                size += _BYTES_OF[float]
            elif each is None or kind is bool:
                size += _ITEM_BYTES
            else:
                packed = packed or list(items)
                packed[index] = self.pack(each, depth)
        self._spend(size)
        return packed

    def _pack_fields(self, fields: Iterable[tuple[str, Any]], depth: int) -> dict[str, Any]:
        return {self._pack_text(name): self.pack(each, depth) for name, each in fields}

    def _pack_text(self, text: str) -> Any:
        try:
            self._spend(len(text.encode()) or 1)
        except UnicodeEncodeError:  # Lone surrogates, as in a file name that is not UTF-8.
            self._spend(len(text))
            return {"text": _to_base64(text.encode(errors="surrogatepass"))}
        return text

    def _spend(self, size: int) -> None:
        self._size += size
        if self._size > MAX_BYTES:
            raise ValueError(
                f"it takes at least {self._size:,} bytes, and a store keeps at most 1 MiB; "
                "keep the bulk elsewhere"
            )


def _fields_of_model(model: Any, shape: Shape) -> list[tuple[str, Any]]:
    values = vars(model)
    for name in shape.fields:
        if name not in values:
            raise ValueError(f"this {shape.name} has no value for its field {name}; give it one")
    return [(name, values[name]) for name in shape.fields]


def _beside_fields(model: Any) -> dict[str, dict[str, Any]]:
    parts = {"extra": model.__pydantic_extra__, "private": model.__pydantic_private__}
    return {key: values for key, values in parts.items() if values}


class _IdPacker(_Packer):
    """Values that are equal give one result."""

    __slots__ = ()

    def pack(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind is Counter or kind is defaultdict:
            return self.pack(dict(value), depth)  # It equals that.
        plain = super().pack(value, depth)
        if kind is datetime:
            is_aware = value.utcoffset() is not None
            moment = value.astimezone(UTC) if is_aware else value.replace(tzinfo=None, fold=0)
            return super().pack(moment, depth)
        if kind is time:
            clock = datetime.combine(date.min, value, None) - datetime.min
            offset = value.utcoffset()
            return {"time": [str(clock - (offset or timedelta())), offset is not None]}
        if kind in (bool, int, float, Decimal):
            try:
                above, below = value.as_integer_ratio()
            except (ValueError, OverflowError):
                raise ValueError("a stored id cannot be infinite or NaN; use text") from None
            return super().pack(above, depth) if below == 1 else {"ratio": f"{above:x}/{below:x}"}
        return plain

    def _pack_items(self, items: Collection[Any], depth: int) -> list[Any]:
        return [self.pack(each, depth) for each in items]

    def _pack_members(self, members: frozenset[Any], depth: int) -> list[Any]:
        return sorted(super()._pack_members(members, depth), key=to_text)

    def _pack_instance(self, value: Any, kind: type, shape: Shape, depth: int) -> Any:
        if shape.tag == "namedtuple" or issubclass(kind, str | int | float | Decimal | datetime):
            return self.pack(as_base(value), depth - 1)  # It equals that.
        return super()._pack_instance(value, kind, shape, depth)

    def _pack_unknown_member(self, member: Any, base: Any, shape: Shape, depth: int) -> Any:
        return self.pack(base, depth - 1)

    def _body_of(self, value: Any, kind: type, shape: Shape, depth: int) -> list[Any]:
        self._codec.known.check_for_id(kind, shape)
        if shape.tag == "enum":
            return [shape.name, self.pack(value.value, depth)]
        if shape.tag == "model":
            pairs = _fields_of_model(value, shape)
            for values in _beside_fields(value).values():
                pairs += sorted(values.items())
            generic_name = shape.name.partition("[")[0]  # A `Page[int]` can equal a `Page`.
            return [generic_name, self._pack_fields(pairs, depth)]
        compared = [field.name for field in dataclasses.fields(value) if field.compare]
        pairs = [(name, getattr(value, name, None)) for name in compared]
        return [shape.name, self._pack_fields(pairs, depth)]


# The types that have a tag of their own.


def _to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _write_moment(moment: datetime | time) -> list[Any]:
    moment = with_standard_zone(moment)
    return [moment.isoformat(), getattr(moment.tzinfo, "key", None), moment.fold]


def _read_moment(kind: type[datetime] | type[time], body: list[Any]) -> datetime | time:
    text, zone, fold = body
    moment = kind.fromisoformat(text).replace(fold=fold)
    return moment if zone is None else moment.replace(tzinfo=ZoneInfo(zone))


# A type whose values can equal those of another also needs a case in `_IdPacker`.
_WRITERS: dict[type, Callable[[Any], Any]] = {
    float: repr,
    bytes: _to_base64,
    datetime: _write_moment,
    time: _write_moment,
    date: date.isoformat,
    timedelta: lambda span: [span.days, span.seconds, span.microseconds],
    Decimal: str,
    UUID: str,
}
_READERS: dict[str, Callable[[Any], Any]] = {
    "int": lambda digits: int(digits, 16),
    "float": float,
    "text": lambda body: base64.b64decode(body).decode(errors="surrogatepass"),
    "bytes": base64.b64decode,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "pairs": dict,
    "Counter": Counter,
    "defaultdict": lambda body: defaultdict(_FACTORIES[body[0]], body[1]),
    "datetime": partial(_read_moment, datetime),
    "time": partial(_read_moment, time),
    "date": date.fromisoformat,
    "timedelta": lambda body: timedelta(*body),
    "Decimal": Decimal,
    "UUID": UUID,
    "Path": Path,
    "PurePosixPath": PurePosixPath,
    "PureWindowsPath": PureWindowsPath,
    "pydantic": read_pydantic,
}


# Stored fields that this code's class lacks, kept on the object so that a rollback loses nothing.
#
# They must follow the object through `dataclasses.replace`, copies and a worker's pipe, and never
# reach another object. A model copies its whole `__dict__`, so they go there. `replace` passes on
# only what the class declares, so a dataclass becomes a subclass that declares one more `InitVar`.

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


def _lacking(
    fields: Collection[str], stored: dict[str, Any], notes: dict[str, Any]
) -> Carried | None:
    lacking = {name: each for name, each in stored.items() if name not in fields}
    if not lacking:
        return None
    # With no notes, nothing says that a field may be shown.
    hidden, unset = notes.get("hidden", () if notes else lacking), notes.get("unset", ())
    about = {"hidden": hidden, "unset": unset}
    return Carried(lacking, {key: [n for n in about[key] if n in lacking] for key in about})


def _with_carried(body: list[Any], carried: Carried | None) -> list[Any]:
    if carried is None:
        return body
    name, fields, notes = body
    added = {key: [*notes.get(key, ()), *names] for key, names in carried.notes.items() if names}
    return [name, fields | carried.fields, notes | added]
