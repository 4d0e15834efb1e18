"""The transactions that a web framework holds open while a job is queued."""

from collections.abc import Callable
from typing import NamedTuple

from tasc.settings.store_url import StoreUrl


class Parcel(NamedTuple):
    """Jobs that are to reach the store together, once a transaction elsewhere has committed."""

    id: str
    """That of its first job."""
    body: str
    deliver: Callable[[], None]
    """Stores them from this process. It is harmless if a node has been quicker."""
    leave: Callable[[], None]
    """In place of `deliver`, where it is a node that stores them."""


class Transactions:
    """Without a framework, none is ever open. All but `call_inside` are about the caller's."""

    def depth(self) -> int:
        """How many are open, nested ones included."""
        return 0

    def connection_to(self, store: StoreUrl) -> object:
        """The one that holds them all, if it leads to the store's own database."""
        return None

    def on_commit(self, callback: Callable[[], None]) -> None:
        """Call it after the commit of `connection_to`, if that can be seen."""

    def post(self, parcel: Parcel) -> None:
        """Make it part of them."""
        raise NotImplementedError

    async def call_inside(self, function: Callable[[], bool]) -> bool:
        """Call it on the thread that holds a coroutine's transactions."""
        return function()


NO_TRANSACTIONS = Transactions()
