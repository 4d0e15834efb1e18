"""A subscription as its owner sees it, and its options."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, Literal, Self, TypedDict

from tasc.errors import TaskEnded
from tasc.settings.options import count, flag, option, or_never
from tasc.subscriptions.events import Message


class _All:
    def __repr__(self) -> str:
        return "tasc.ALL"


ALL: Hashable = _All()
"""Stands for every task of a scheduler, present and future."""

DEFAULT_BUFFER = 10_000


def _buffer_size(value: object) -> object:
    return None if value is None else or_never(count(1), None)(value)


@dataclass(frozen=True, slots=True, kw_only=True)
class Delivery:
    events: bool = option(flag, False)
    buffer: int | Literal["default"] | None = option(_buffer_size, "default")
    replay: bool = option(flag, False)

    @property
    def limit(self) -> int | None:
        """How many unread messages are kept, or `None` for all."""
        return DEFAULT_BUFFER if self.buffer == "default" else self.buffer

    @property
    def accepts_losses(self) -> bool:
        """A subscriber that chose a limit, and asked for no events, is not told of a gap."""
        return isinstance(self.buffer, int) and not self.events


class DeliveryOptions(TypedDict, total=False):
    """The keywords of `Delivery`, but for `events`, which decides the type of the messages."""

    buffer: int | Literal["never"] | None
    replay: bool


class Subscription(Generic[Message]):
    """What `schedule` and `subscribe` return. It stays open until closed, referenced or not."""

    __slots__ = ("dropped",)
    dropped: int
    """How many messages were lost because the subscriber was too far behind."""

    def ready(self, timeout: float | None = None) -> bool:
        """Wait for `init`, and return true. Raises `InitFailed`, `TaskEnded` or `TimeoutError`."""
        raise NotImplementedError

    async def aready(self, timeout: float | None = None) -> bool:
        """Like `ready`, while the event loop goes on."""
        raise NotImplementedError

    def get(self, timeout: float | None = None) -> Message:
        """The next message. Raises `TimeoutError`, or after the last one `TaskEnded`.

        If the task ended badly, that is `InitFailed` or `TaskEvicted` instead.
        At a gap it raises `BacklogFull` once, unless `events` or a numeric `buffer` was given.
        """
        raise NotImplementedError

    async def aget(self, timeout: float | None = None) -> Message:
        """Like `get`, while the event loop goes on."""
        raise NotImplementedError

    def close(self) -> None:
        """Leave, and drop unread messages. A task ends when its last subscriber leaves."""
        raise NotImplementedError

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Message:
        try:
            return self.get()
        except TaskEnded:
            raise StopIteration from None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Message:
        try:
            return await self.aget()
        except TaskEnded:
            raise StopAsyncIteration from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
