"""One connection to a store's database. One thread uses it at a time.

In a statement, `:name` is a parameter and `{name}` a phrase of the dialect. Any operation may raise
`OSError`, and the connection must then be closed.
"""

import abc
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tasc.errors import StoreError
from tasc.settings.store_url import StoreUrl
from tasc.store import migrations, sql

Rows = list[tuple[Any, ...]]
Values = Mapping[str, object]
Statement = tuple[str, Values]


class TooSlow(OSError):
    """The server gave up on a statement, which was slow or was waiting for a lock."""


class Lock(NamedTuple):
    """What a transaction holds on PostgreSQL. SQLite has only one writer anyway."""

    name: str
    is_shared: bool = False


class Database(abc.ABC):
    def __init__(self, url: StoreUrl) -> None:
        self.url = url
        self.keeps_sessions = not url.lease_only
        """False if a lock or a prepared statement may not outlast its transaction."""

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def read(self, statement: str, values: Values) -> Rows: ...

    @abc.abstractmethod
    def write(self, statements: Sequence[Statement], lock: Lock | None) -> list[Rows]:
        """Run them as one transaction, and return the rows of each."""

    @abc.abstractmethod
    def migrate(self) -> None:
        """Take the missing steps in one transaction, unless a node has opened a session.

        Several processes may do so at once. The caller reads the format to see how it went.
        """

    @abc.abstractmethod
    def take_liveness_lock(self, session: str) -> None:
        """Hold a lock that ends with this process."""

    def has_lost_its_lock(self, session: str) -> bool:
        """Asked where the dialect's `lock_may_be_free` is true."""
        return True

    def forget_lock(self, session: str) -> None:
        return

    def begin_work(self) -> None:
        """Called once, when the tables are up to date."""
        return

    def listen(self, channel: str) -> int | None:
        """A descriptor that turns readable when there may be notices, if the database has them."""
        return None

    def take_notices(self) -> list[str]:
        return []

    def has_table(self, name: str) -> bool:
        return bool(self.read("SELECT {has_table}", {"table": name})[0][0])

    def read_format(self) -> int:
        """It is 0 while there are no tables. Raises `StoreError` for that of a later release."""
        if not self.has_table("tasc_format"):
            return 0
        [(found,)] = self.read(sql.READ_FORMAT, {})
        latest = migrations.latest_format()
        if found not in range(1, latest + 1):
            raise StoreError(
                f"{self.url} has format {found}, and this tasc reads up to format {latest}; "
                "upgrade tasc, or name another store"
            )
        return int(found)
