"""Users' values as plain JSON, and back again with the same types.

`None`, booleans, most numbers and text, and lists stand for themselves. All else is an object
with one key, its tag. Reading imports nothing and calls no constructor of the user's.
"""

import base64
import dataclasses
import enum
import math
from collections.abc import Callable, Collection, Iterable
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec

MAX_BYTES = 2**20
MAX_DEPTH = 100
_ITEM_BYTES = 4
_BYTES_OF: dict[type, int] = {float: 8, date: 10, timedelta: 12, datetime: 32, UUID: 36}
"""What a value counts for towards `MAX_BYTES`, if that is not `_ITEM_BYTES`."""
_encode = msgspec.json.Encoder().encode


def to_text(plain: object) -> str:
    """A packed value, a record or rows of them, as a store keeps it."""
    return _encode(plain).decode()


class Codec:
    """Each method raises `ValueError` with the cause and the remedy."""

    def __init__(
        self,
        types: Iterable[type] = (),
        setting: str = "the scheduler's types",
        on_dropped: Callable[[str], object] | None = None,
    ) -> None:
        """With `on_dropped`, a stored field that its class lacks is left out, and named to it."""
        self._setting, self._on_dropped = setting, on_dropped
        self.types = {each.__name__: each for each in types}

    def pack(self, value: object) -> Any:
        if value is None or (type(value) is int and value.bit_length() < 63):
            return value
        return _Packer(self.types, self._setting).pack(value, 0)

    def identify(self, value: object) -> Any:
        """Like `pack`, but ids that are equal give one result: 1, 1.0 and True, for example."""
        return _IdPacker(self.types, self._setting).pack(value, 0)

    def unpack(self, plain: Any) -> Any:
        if type(plain) is not dict and type(plain) is not list:
            return plain
        try:
            return self._unpack(plain)
        except ValueError:
            raise
        except Exception as error:  # Damaged data can fail in any way.
            raise ValueError(f"it is damaged ({type(error).__name__}: {error})") from None

    def _unpack(self, plain: Any) -> Any:
        if type(plain) is list:
            return [self._unpack(each) for each in plain]
        if type(plain) is not dict:
            return plain
        [(tag, body)] = plain.items()
        if tag == "dict":
            return {key: self._unpack(each) for key, each in body.items()}
        if tag == "enum":
            return self._type_named(body[0])(self._unpack(body[1]))
        if tag == "dataclass":
            return self._rebuild(self._type_named(body[0]), body[1])
        return _READERS[tag](self._unpack(body))

    def _type_named(self, name: str) -> Any:
        if name not in self.types:
            raise ValueError(f"it holds a {name}; add that class to {self._setting}")
        return self.types[name]

    def _rebuild(self, kind: Any, stored: dict[str, Any]) -> Any:
        instance, fields = object.__new__(kind), dataclasses.fields(kind)
        for lost in sorted(stored.keys() - {field.name for field in fields}):
            if self._on_dropped is None:
                raise ValueError(f"{kind.__name__} no longer has the field {lost}; put it back")
            self._on_dropped(f"{kind.__name__}.{lost}")
        for field in fields:
            if field.name in stored:
                value = self._unpack(stored[field.name])
            elif field.default is not dataclasses.MISSING:
                value = field.default
            elif field.default_factory is not dataclasses.MISSING:
                value = field.default_factory()
            else:
                raise ValueError(f"{kind.__name__} has a new field {field.name}; give it a default")
            object.__setattr__(instance, field.name, value)
        return instance


class _Packer:
    __slots__ = ("_setting", "_size", "_types")

    def __init__(self, types: dict[str, type], setting: str) -> None:
        self._types, self._setting, self._size = types, setting, 0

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
            items = self._pack_items(value := list(value), depth) or value
            return items if kind is list else {kind.__name__: items}
        if self._types.get(kind.__name__) is not kind:
            may_be_listed = dataclasses.is_dataclass(kind) or issubclass(kind, enum.Enum)
            remedy = f"add it to {self._setting}" if may_be_listed else "use plain values"
            raise ValueError(f"a store cannot keep a value of type {kind.__name__}; {remedy}")
        if isinstance(value, enum.Enum):
            return {"enum": [kind.__name__, self.pack(value.value, depth)]}
        fields = ((name, getattr(value, name, None)) for name in self._field_names(kind))
        return {"dataclass": [kind.__name__, self._pack_fields(fields, depth)]}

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

    def _field_names(self, kind: Any) -> list[str]:
        return [field.name for field in dataclasses.fields(kind)]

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


class _IdPacker(_Packer):
    __slots__ = ()

    def pack(self, value: Any, depth: int) -> Any:
        plain = super().pack(value, depth)
        if isinstance(value, str):
            return super().pack(str.__str__(value), depth)
        if isinstance(value, datetime):
            moment = value.astimezone(UTC) if value.tzinfo else value.replace(fold=0)
            return super().pack(moment, depth)
        if isinstance(value, int | float | Decimal):
            try:
                above, below = value.as_integer_ratio()
            except (ValueError, OverflowError):
                raise ValueError("a stored id cannot be infinite or NaN; use text") from None
            return super().pack(above, depth) if below == 1 else {"ratio": f"{above:x}/{below:x}"}
        return plain

    def _pack_items(self, items: Collection[Any], depth: int) -> list[Any]:
        return [self.pack(each, depth) for each in items]

    def _field_names(self, kind: Any) -> list[str]:
        return [field.name for field in dataclasses.fields(kind) if field.compare]


def _to_base64(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _write_datetime(moment: datetime) -> list[Any]:
    zone = moment.tzinfo
    if not (zone is None or type(zone) is timezone or (type(zone) is ZoneInfo and zone.key)):
        kind = type(zone).__name__
        raise ValueError(f"a store cannot keep a zone of type {kind}; use zoneinfo.ZoneInfo")
    return [moment.isoformat(), getattr(zone, "key", None), moment.fold]


def _read_datetime(body: list[Any]) -> datetime:
    moment = datetime.fromisoformat(body[0]).replace(fold=body[2])
    return moment if body[1] is None else moment.replace(tzinfo=ZoneInfo(body[1]))


_WRITERS: dict[type, Callable[[Any], Any]] = {
    float: repr,
    bytes: _to_base64,
    datetime: _write_datetime,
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
    "pairs": dict,
    "datetime": _read_datetime,
    "date": date.fromisoformat,
    "timedelta": lambda body: timedelta(*body),
    "Decimal": Decimal,
    "UUID": UUID,
}
