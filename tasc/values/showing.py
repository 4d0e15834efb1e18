"""Stored values for people to look at, in a process that may not have their classes."""

from typing import Any

from tasc.values.codec import Codec


class StandIn:
    """It prints as the dataclass or enum that it stands for."""

    def __init__(self, name: str, parts: list[str]) -> None:
        self._text = f"{name}({', '.join(parts)})"

    def __repr__(self) -> str:
        return self._text


class ShowingCodec(Codec):
    def _unpack(self, plain: Any) -> Any:
        match plain:
            case {"dataclass": [name, fields]} if name not in self.types:
                return StandIn(name, [f"{key}={self._unpack(v)!r}" for key, v in fields.items()])
            case {"enum": [name, value]} if name not in self.types:
                return StandIn(name, [repr(self._unpack(value))])
        return super()._unpack(plain)
