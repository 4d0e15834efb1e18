"""Stored values for people to look at, in a process that may not have their classes."""

import collections
import functools
from collections.abc import Collection, Iterable
from typing import Any

from tasc.values.codec import Codec, Searches, parts_of
from tasc.values.known import MoreClasses, UnknownClass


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
