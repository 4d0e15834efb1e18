"""A store in a file, shared by the processes of one host.

It uses the rollback journal: WAL is reported to lose commits in most releases before 3.51.3, and
holds locks while idle, which a forked child would inherit.
"""

import contextlib
import functools
import os
import sqlite3
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from tasc.errors import StoreError
from tasc.settings.store_url import StoreUrl
from tasc.store import sql
from tasc.store.base import Rows, Store

try:
    import fcntl
except ImportError:
    raise StoreError("a SQLite store needs flock, which Windows lacks; use PostgreSQL") from None

_DIALECT = {
    "each_write": "json_each(body)",
    "row_id": "rowid",
    "among": "IN (SELECT * FROM (",
    "now": "(julianday('now') - 2440587.5) * 86400",
    "lock_may_be_free": "TRUE",
}
_lock_files: set[int] = set()
# A child forked inside a transaction would think its locks held for ever, or roll it back.
_no_fork = threading.RLock()


def _after_fork() -> None:
    while _lock_files:  # Else a lock would outlive the parent.
        os.close(_lock_files.pop())
    _no_fork._at_fork_reinit()  # type: ignore[attr-defined]


os.register_at_fork(
    before=_no_fork.acquire, after_in_parent=_no_fork.release, after_in_child=_after_fork
)


class SqliteStore(Store):
    def __init__(self, url: StoreUrl, namespace: str, patience: float) -> None:
        super().__init__(url, namespace)
        assert url.file is not None
        file = url.file.resolve()
        if sqlite3.sqlite_version_info < (3, 38):
            raise StoreError(f"SQLite {sqlite3.sqlite_version} is too old; use 3.38 or later")
        if not file.parent.is_dir() or file.is_dir():
            raise StoreError(f"{url}: {file} cannot be a file; name one in a folder that exists")
        self._locks = file.with_name(f"{file.name}-locks")
        self._turnstile: int | None = None
        self._resources = contextlib.ExitStack()
        try:
            with self._using():
                self._db = sqlite3.connect(file, timeout=patience, isolation_level=None)
                self._resources.callback(self._db.close)
            self._prepare()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with _no_fork:
            self._resources.close()

    def expire(self, session: str) -> None:
        super().expire(session)
        self._lock_of(session).unlink(missing_ok=True)

    def _prepare(self) -> None:
        # So that damaged text spoils one record, and not the reading of all.
        self._db.text_factory = functools.partial(str, encoding="utf-8", errors="replace")
        if (self._locks / "turn").exists():  # Else busy nodes would starve these first reads.
            self._turnstile = self._open_lock(self._locks / "turn")
        tables = self._read("SELECT name FROM sqlite_schema WHERE type = 'table'", {})
        if ("tasc_format",) in tables:
            self._check_format()
        elif tables:
            raise StoreError(f"{self._url} is another program's database; name a new file")
        self._locks.mkdir(exist_ok=True)
        self._turnstile = self._turnstile or self._open_lock(self._locks / "turn")
        self._read("PRAGMA journal_mode = TRUNCATE", {})
        self._read("PRAGMA synchronous = FULL", {})
        if not tables:
            self._write(sql.CREATE, {})

    def _read(self, statement: str, values: Mapping[str, object]) -> Rows:
        with self._using():
            return self._db.execute(_in_dialect(statement), values).fetchall()

    def _write(self, statements: Sequence[str], values: Mapping[str, object]) -> list[Rows]:
        with self._using(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            return [self._db.execute(_in_dialect(each), values).fetchall() for each in statements]

    @contextlib.contextmanager
    def _using(self) -> Iterator[None]:
        # SQLite's own wait is unfair: one busy node would take nearly every turn.
        if self._turnstile is not None:
            fcntl.flock(self._turnstile, fcntl.LOCK_EX)
        try:
            with _no_fork:
                yield
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
                raise StoreError(f"{self._url} is not a tasc store; name a new file") from None
            raise OSError(str(error)) from None
        finally:
            if self._turnstile is not None:
                fcntl.flock(self._turnstile, fcntl.LOCK_UN)

    def _take_liveness_lock(self, session: str) -> None:
        fcntl.flock(self._open_lock(self._lock_of(session)), fcntl.LOCK_EX)
        self._resources.callback(self._lock_of(session).unlink, missing_ok=True)

    def _has_lost_its_lock(self, session: str) -> bool:
        try:
            with self._lock_of(session).open("rb", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except FileNotFoundError:
            pass
        return True

    def _lock_of(self, session: str) -> Path:
        return self._locks / session.encode().hex()  # Stored text must not be able to name a path.

    def _open_lock(self, path: Path) -> int:
        with _no_fork:
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)
            _lock_files.add(descriptor)
        self._resources.callback(os.close, descriptor)
        self._resources.callback(_lock_files.discard, descriptor)
        return descriptor


@functools.cache
def _in_dialect(statement: str) -> str:
    return statement.format_map(_DIALECT)
