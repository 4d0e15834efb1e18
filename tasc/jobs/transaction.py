"""A transaction that a web framework holds open while a job is queued."""

from collections.abc import Callable
from typing import NamedTuple

from tasc.settings.store_url import StoreUrl


class Transaction(NamedTuple):
    connection: object
    """`None` unless it is on the store's own database."""
    on_commit: Callable[[Callable[[], None]], object]


FindTransaction = Callable[[StoreUrl], Transaction | None]


def no_transaction(_: StoreUrl) -> None:
    return None
