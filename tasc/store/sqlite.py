"""A store in a file, shared by the processes of one host.

It uses the rollback journal, since WAL is reported to lose commits in most releases before 3.51.3.
A file that a backup tool has put in WAL mode stays so, if this release is safe.
"""

import contextlib
import functools
import os
import sqlite3
import stat
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from supervisors.lowlevel import after_fork, fork_safe_lock
from tasc.errors import StoreError
from tasc.options import StoreUrl
from tasc.store import migrations
from tasc.store.database import (
    LIVE_NAMESPACES,
    READ_FORMAT,
    Database,
    Lock,
    Refused,
    Rows,
    Statement,
    Values,
    in_sqlite,
)

try:
    import fcntl
except ImportError:
    raise StoreError("a SQLite store needs flock, which Windows lacks; use PostgreSQL") from None

T = TypeVar("T")

_CACHE_KIB = 8192  # A commit of 500 runs with their histories overflows the default.
_PRIVATE_FILE, _PRIVATE_FOLDER = 0o600, 0o700
_lock_files: set[int] = set()
# A child forked inside a transaction would think its locks held for ever, or roll it back.
_no_fork = fork_safe_lock()


class SqliteDatabase(Database):
    def __init__(self, url: StoreUrl, timeout: float, waits_its_turn: bool) -> None:
        super().__init__(url)
        self._timeout, self._waits_its_turn = timeout, waits_its_turn
        assert url.file is not None
        file = url.file.resolve()
        if sqlite3.sqlite_version_info < (3, 38):
            raise StoreError(f"SQLite {sqlite3.sqlite_version} is too old; use 3.38 or later")
        if not file.parent.is_dir() or file.is_dir():
            raise StoreError(f"{url}: {file} cannot be a file; name one in a folder that exists")
        self._file = file
        self._locks = file.with_name(f"{file.name}-locks")
        self._turnstile: int | None = None
        self._resources = contextlib.ExitStack()
        try:
            self._using(self._connect)
            self._prepare()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with _no_fork:
            self._resources.close()

    def forget_lock(self, session: str) -> None:
        self._lock_of(session).unlink(missing_ok=True)

    def _connect(self) -> None:
        # Under `_no_fork`, so no connection here has a lock on it yet for this close to drop.
        with contextlib.suppress(FileExistsError):
            os.close(os.open(self._file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _PRIVATE_FILE))
        self._db = sqlite3.connect(
            self._file, timeout=self._timeout, isolation_level=None, check_same_thread=False
        )
        self._resources.callback(self._db.close)

    def _prepare(self) -> None:
        # So that damaged text spoils one record, and not the reading of all.
        self._db.text_factory = functools.partial(str, encoding="utf-8", errors="replace")
        self._db.create_function("has_lost_its_lock", 1, self.has_lost_its_lock)
        if (self._locks / "turn").exists():  # Else busy nodes would starve these first reads.
            self._turnstile = self._open_lock(self._locks / "turn")
        tables = self.read("SELECT name FROM sqlite_schema WHERE type = 'table'", {})
        if ("tasc_format",) in tables:
            migrations.read_format(self)
        elif tables:
            raise StoreError(f"{self.url} is another program's database; name a new file")
        self._locks.mkdir(_PRIVATE_FOLDER, exist_ok=True)
        self._turnstile = self._turnstile or self._open_lock(self._locks / "turn")
        self._share_like_the_file(self._locks)
        self._share_like_the_file(self._locks / "turn")
        self._choose_journal()
        self.read("PRAGMA synchronous = FULL", {})
        self.read("PRAGMA temp_store = MEMORY", {})  # Else each statement's undo goes to a file.
        self.read(f"PRAGMA cache_size = -{_CACHE_KIB}", {})

    def _choose_journal(self) -> None:
        is_wal = self.read("PRAGMA journal_mode", {}) == [("wal",)]
        if is_wal and is_wal_safe(sqlite3.sqlite_version_info):
            return
        try:
            self.read("PRAGMA journal_mode = TRUNCATE", {})
        except OSError:
            if not is_wal:
                raise
            raise OSError(
                f"another program holds it in WAL mode, in which SQLite {sqlite3.sqlite_version} "
                "can lose commits; stop that program, or use SQLite 3.51.3 or later"
            ) from None

    def read_all(self, statements: Sequence[Statement]) -> list[Rows]:
        return self._using(lambda: [self._execute(*each) for each in statements])

    def write(self, statements: Sequence[Statement], lock: Lock | None) -> list[Rows]:
        return self._using(self._commit, statements)

    def migrate(self) -> None:
        self._using(self._migrate)

    def _execute(self, statement: str, values: Values) -> Rows:
        cursor = self._db.execute(in_sqlite(statement), values)
        if "must_change" in values and cursor.rowcount != values["must_change"]:
            raise Refused("another writer came first")
        return cursor.fetchall()

    def _commit(self, statements: Sequence[Statement]) -> list[Rows]:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            return [self._execute(statement, values) for statement, values in statements]

    def _migrate(self) -> None:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")  # From here on, no node can open a session.
            found_format = 0
            if self._db.execute("SELECT 1 FROM sqlite_schema").fetchall():
                [(found_format,)] = self._db.execute(READ_FORMAT).fetchall()
            if found_format and self._execute(LIVE_NAMESPACES, {}):
                return
            for statement in migrations.for_sqlite(found_format):
                self._execute(statement, {})

    def _using(self, work: Callable[..., T], *args: Any) -> T:
        """`work(*args)`, in this connection's turn. No interrupt can leave the turn taken."""
        try:
            # SQLite's own wait is unfair: one busy node would take nearly every turn.
            if self._turnstile is not None:
                self._take_turn(self._turnstile)
            with _no_fork:
                return work(*args)
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
                raise StoreError(f"{self.url} is not a tasc store; name a new file") from None
            raise OSError(str(error)) from None
        finally:
            if self._turnstile is not None:
                fcntl.flock(self._turnstile, fcntl.LOCK_UN)

    def _take_turn(self, turnstile: int) -> None:
        if self._waits_its_turn:
            fcntl.flock(turnstile, fcntl.LOCK_EX)
            return
        deadline = time.monotonic() + self._timeout
        while time.monotonic() < deadline:  # `flock` has no timeout of its own.
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(turnstile, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            time.sleep(0.0002)
        raise TimeoutError(f"another process has held its lock for {self._timeout:g}s")

    def take_liveness_lock(self, session: str) -> None:
        fcntl.flock(self._open_lock(self._lock_of(session)), fcntl.LOCK_EX)
        self._resources.callback(self._lock_of(session).unlink, missing_ok=True)
        self._share_like_the_file(self._lock_of(session))

    def has_lost_its_lock(self, session: str) -> bool:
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
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, _PRIVATE_FILE)
            _lock_files.add(descriptor)
        self._resources.callback(os.close, descriptor)
        self._resources.callback(_lock_files.discard, descriptor)
        return descriptor

    def _share_like_the_file(self, path: Path) -> None:
        """Whoever can open a lock can hold up the store. SQLite does the same for its journal."""
        file, now = self._file.stat(), path.lstat()
        if stat.S_ISLNK(now.st_mode):
            return
        mode = file.st_mode & 0o666
        if stat.S_ISDIR(now.st_mode):
            may_enter = (mode & 0o444) >> 2
            mode |= may_enter | (now.st_mode & stat.S_ISGID)
        owner = file.st_uid if os.geteuid() == 0 else now.st_uid
        if (owner, file.st_gid) != (now.st_uid, now.st_gid):
            with contextlib.suppress(OSError):  # It may be another user's.
                os.chown(path, owner, file.st_gid, follow_symlinks=False)
        if mode != stat.S_IMODE(now.st_mode):
            with contextlib.suppress(OSError):
                path.chmod(mode)


def is_wal_safe(version: tuple[int, ...]) -> bool:
    mended = {(3, 44): (3, 44, 6), (3, 50): (3, 50, 7)}
    return version >= mended.get((version[0], version[1]), (3, 51, 3))


def _close_inherited_locks() -> None:
    while _lock_files:  # Else a lock would outlive the parent.
        os.close(_lock_files.pop())


after_fork(_close_inherited_locks)
