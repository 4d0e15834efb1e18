"""The ref of whichever actor has a name."""

import threading
from collections.abc import Callable, Hashable
from typing import Any

import pykka

from supervisors.actors import pykka_compat
from supervisors.actors.future import failed_ask


class NamedRef(pykka_compat.RefBase):
    """It looks the name up at each use."""

    def __init__(
        self, name: Hashable, whereis: Callable[[Hashable], pykka.ActorRef[Any] | None]
    ) -> None:
        self._name, self._whereis = name, whereis
        self.key = name, whereis

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NamedRef) and other.key == self.key

    def __hash__(self) -> int:
        return hash(self._name)

    def __str__(self) -> str:
        return f"the actor named {self._name!r}"

    def holder(self) -> pykka.ActorRef[Any]:
        if (ref := self._whereis(self._name)) is None:
            raise pykka.ActorDeadError(f"no actor has the name {self._name!r}")
        return ref

    @property
    def actor_class(self) -> type[Any]:  # type: ignore[override]
        return self.holder().actor_class

    @property
    def actor_urn(self) -> str:  # type: ignore[override]
        return self.holder().actor_urn

    @property
    def actor_inbox(self) -> Any:  # type: ignore[override]
        return self.holder().actor_inbox

    @property
    def actor_stopped(self) -> threading.Event:  # type: ignore[override]
        return self.holder().actor_stopped

    def is_alive(self) -> bool:
        return self._whereis(self._name) is not None

    def tell(self, message: Any) -> None:
        self.holder().tell(message)

    def ask(self, message: Any, *, block: bool = True, timeout: float | None = None) -> Any:
        try:
            holder = self.holder()
        except pykka.ActorDeadError as error:
            return failed_ask(error, block)
        return holder.ask(message, block=block, timeout=timeout)

    def _actor(self) -> pykka.Actor | None:
        return pykka_compat.actor_behind(self.holder())
