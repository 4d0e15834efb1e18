"""Users' values as text: as parts of a store's keys, as JSON for scripts, and for people."""

import collections
import dataclasses
import functools
import hashlib
import inspect
import itertools
import json
import re
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import msgspec

from supervisors.lowlevel import safe_repr
from tasc.values.classes import MoreClasses, UnknownClass, shape_of
from tasc.values.codec import Codec, Searches, parts_of

MAX_REPR = 10_000
_MAX_PART = 400  # PostgreSQL limits the size of an index entry.


def key_part(plain: Any) -> str:
    """Short ASCII with no tab, whatever the name or id holds. It is part of the store's format."""
    text = json.dumps(plain, separators=(",", ":"))
    return text if len(text) <= _MAX_PART else "#" + hashlib.sha256(text.encode()).hexdigest()


def shown_part(part: str) -> Any:
    try:
        plain = json.loads(part)
    except ValueError:
        return part
    return plain if type(plain) in (str, int) else part


class Record:
    """An object's fields, which print as a dataclass does, and are a JSON object or array."""

    def __init__(self, name: str, fields: dict[Any, Any], is_tuple: bool) -> None:
        self._name, self._fields = name, fields
        self.as_json = list(fields.values()) if is_tuple else fields

    def __repr__(self) -> str:
        parts = (f"{name}={value!r}" for name, value in self._fields.items())
        return f"{self._name}({', '.join(parts)})"


def to_json(fields: Mapping[str, object]) -> str:
    """One line of ASCII, which no terminal obeys."""
    return json.dumps({name: plain(value) for name, value in fields.items()})


def plain(value: object) -> Any:
    """`value` in JSON's own types. What JSON has no form for becomes its `repr`."""
    try:
        return msgspec.json.decode(msgspec.json.encode(value, enc_hook=_encodable))
    except Exception:  # An odd key, a cycle, or a field that raises.
        return _repr(value)


def _encodable(value: object) -> object:
    return value.as_json if type(value) is Record else _repr(value)


def _repr(value: object) -> str:
    return safe_repr(value, MAX_REPR)


class StandIn:
    """It prints as the object that it stands for, and holds no field that has `repr=False`."""

    def __init__(
        self,
        name: str,
        values: Collection[Any] = (),
        fields: dict[str, Any] | None = None,
        is_vetted: bool = True,
    ) -> None:
        self.name, self.values, self.fields = name, values, fields or {}
        self.is_vetted = is_vetted
        """False if it was stored with no note of which fields those are."""

    def __repr__(self) -> str:
        parts = [*map(repr, self.values), *(f"{key}={v!r}" for key, v in self.fields.items())]
        return f"{self.name}({', '.join(parts)})"


class ShowingCodec(Codec):
    """Reads values for people to look at, in a process that may not have their classes."""

    def __init__(
        self,
        types: Iterable[type] = (),
        setting: str = "the scheduler's types",
        more: MoreClasses = tuple,
        *,
        takes_any: bool = False,
    ) -> None:
        super().__init__(types, setting, more, carries=True, takes_any=takes_any)

    def _unpack_unknown(
        self, tag: str, body: list[Any], searches: Searches, error: UnknownClass
    ) -> Any:
        name, content, notes = parts_of(body)
        if tag == "namedtuple":  # With its names, since one may be that of a secret.
            items = self._unpack(list(content.values()), searches)
            return _named_tuple(name, tuple(content))._make(items)
        if notes.get("plain"):
            return super()._unpack_unknown(tag, body, searches, error)
        if tag == "enum":
            return StandIn(name, [self._unpack(content, searches)])
        shown = {key: each for key, each in content.items() if key not in notes.get("hidden", ())}
        return StandIn(name, (), self._unpack({"dict": shown}, searches), bool(notes))

    def _read(self, tag: str, body: Any) -> Any:
        try:
            return super()._read(tag, body)
        except ValueError:
            if tag != "pydantic":
                raise
        name, content = body  # This process has not imported pydantic.
        return StandIn(name, ["**********" if name.startswith("Secret") else content])


@functools.lru_cache(maxsize=256)
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)


# A copy of a user's value for people to look at, without its secrets.
#
# The copy prints as the value does, and is cut short where nobody would read on.

MAX_ITEMS, MAX_VISITS, MAX_DEPTH = 1000, 20_000, 30

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SECRET = re.compile(
    r"""
    (password|passwd|passphrase|secret|credential|cookie)s?\b
    | token\b(?!\ (count|limit|type|usage)\b)
    | (access|api|auth|refresh)\ ?tokens\b
    | (access|api|auth|encryption|master|private|secret|session|signing|ssh)\ ?keys?\b
    | \b(authorization|authorisation|bearer|cvc|cvv|jwt|otp|pwd)\b
    | \b(auth|pass)$
    """,
    re.VERBOSE,
)


class _Text:
    def __init__(self, text: str) -> None:
        self._text = text

    def __repr__(self) -> str:
        return self._text


HIDDEN, _CUT = _Text("<hidden>"), _Text("…")


def is_secret(name: object) -> bool:
    """Whether it is named like one, as `api_key` and `X-Auth-Token` are, and `key` is not."""
    if isinstance(name, bytes):
        name = name.decode("latin-1")
    if not isinstance(name, str):
        return False
    return _SECRET.search(" ".join(_WORD.findall(name[:200])).lower()) is not None


def without_secrets(value: object) -> Any:
    """It raises what the value raises, as when a thread changes it meanwhile."""
    return _Copier().copy(value, 0)


def hide_positional(args: Sequence[Any], signature: inspect.Signature, is_sure: bool) -> list[Any]:
    """Unless it `is_sure`, a wrapper may add arguments, so that any of these may be the secret."""
    names: list[str] = []
    for each in signature.parameters.values():
        if each.kind is each.VAR_POSITIONAL:
            names += [each.name] * max(len(args), 1)
        elif each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD):
            names.append(each.name)
    secret = {index for index, name in enumerate(names) if is_secret(name)}
    if secret and not is_sure:
        return [HIDDEN] * len(args)
    return [HIDDEN if index in secret else each for index, each in enumerate(args)]


class _Copier:
    def __init__(self) -> None:
        self._visits = 0

    def copy(self, value: Any, depth: int) -> Any:
        self._visits += 1
        kind = type(value)
        if value is None or kind in (str, int, float, bool):
            return value
        if depth > MAX_DEPTH or self._visits > MAX_VISITS:
            return _CUT
        if (fields := _shown_fields(value)) is not None:
            if not _has_usual_repr(kind):  # Its author has chosen what it shows.
                return _Text(safe_repr(value, MAX_REPR))
            name = value.name if kind is StandIn else kind.__name__
            copies = self._entries(fields.items(), depth)
            return Record(name, copies, is_tuple=issubclass(kind, tuple))
        if issubclass(kind, Mapping):
            return self._entries(value.items(), depth)
        for base in (list, tuple, set, frozenset, deque):
            if issubclass(kind, base):
                return base(self._items(value, depth))
        return value

    def _entries(self, entries: Iterable[tuple[Any, Any]], depth: int) -> dict[Any, Any]:
        first = list(itertools.islice(entries, MAX_ITEMS + 1))
        copies = {}
        for key, each in first[:MAX_ITEMS]:
            shown = HIDDEN if is_secret(key) else self.copy(each, depth + 1)
            copies[self.copy(key, depth + 1)] = shown
        return copies | {_CUT: _CUT} if len(first) > MAX_ITEMS else copies

    def _items(self, items: Iterable[Any], depth: int) -> list[Any]:
        first = list(itertools.islice(items, MAX_ITEMS + 1))
        copies = [self.copy(each, depth + 1) for each in first[:MAX_ITEMS]]
        return [*copies, _CUT] if len(first) > MAX_ITEMS else copies


def _shown_fields(value: Any) -> dict[str, Any] | None:
    """Those without `repr=False`, if it is an object with fields."""
    kind: Any = type(value)
    if kind is StandIn and not value.values:
        return dict(value.fields) if value.is_vetted else dict.fromkeys(value.fields, HIDDEN)
    if kind is SimpleNamespace:
        return dict(vars(value))
    shape = shape_of(kind)
    if shape is not None and shape.tag != "enum":
        names = [name for name in shape.fields if name not in shape.hidden]
    elif hasattr(kind, "__attrs_attrs__"):
        names = [each.name for each in kind.__attrs_attrs__ if each.repr is True]
    elif hasattr(kind, "__struct_fields__"):  # Of msgspec.
        names = kind.__struct_fields__
    else:
        return None
    extra = getattr(value, "__pydantic_extra__", None) if shape and shape.tag == "model" else None
    return {name: getattr(value, name, None) for name in names} | (extra or {})


def _has_usual_repr(kind: Any) -> bool:
    """Whether it is one that a library wrote, which lists the fields."""
    method = kind.__repr__
    if dataclasses.is_dataclass(kind):
        return hasattr(method, "__wrapped__")
    if not inspect.isfunction(method) or method.__code__.co_filename.startswith("<attrs"):
        return True
    return method.__module__ in ("collections", "pydantic.main", StandIn.__module__)
