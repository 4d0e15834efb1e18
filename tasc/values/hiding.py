"""A copy of a user's value for people to look at, without its secrets.

The copy prints as the value does, and is cut short where nobody would read on.
"""

import dataclasses
import inspect
import itertools
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from supervisors.lowlevel import safe_repr
from tasc.values.classes import shape_of
from tasc.values.showing import MAX_REPR, Record, StandIn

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
