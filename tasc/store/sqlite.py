"""A store in a file, shared by the processes of one host.

It is in WAL mode. Most releases of SQLite before 3.51.3 can lose commits in that mode, if one
connection writes while another checkpoints. So a connection does either only in its *turn*, which
is a `flock` on a file beside the store. It opens and closes in its turn too. A read needs none.
"""

import contextlib
import functools
import os
import sqlite3
import stat
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from supervisors.lowlevel import Taker, after_fork, fork_safe_lock, guarded, is_patched_by_gevent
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
    refusal_of_text,
)

try:
    import fcntl
    import resource
except ImportError:
    raise StoreError("a SQLite store needs flock, which Windows lacks; use PostgreSQL") from None

T = TypeVar("T")

_CACHE_KIB = 8192  # A commit of 500 runs with their histories overflows the default.
_WAL_BYTES = 4 * 2**20
"""A WAL of this size is checkpointed, and then written again from its start."""
_CLOSE_SECONDS = 0.2
"""How long a connection waits for its turn to close."""
_POLL_SECONDS = 0.001
_PRIVATE_FILE, _PRIVATE_FOLDER = 0o600, 0o700
_SETTINGS = f"""
    PRAGMA synchronous = FULL;
    PRAGMA fullfsync = ON;  -- On macOS a plain fsync does not reach the disk.
    PRAGMA wal_autocheckpoint = 0;
    PRAGMA journal_size_limit = {_WAL_BYTES - 1};
    PRAGMA secure_delete = FAST;  -- Else a purge needs as much room in the WAL as it frees.
    PRAGMA temp_store = MEMORY;  -- Else each statement's undo goes to a file.
    PRAGMA cache_size = -{_CACHE_KIB};"""

_lock_files: set[int] = set()
_lines: "weakref.WeakValueDictionary[Path, _Line]" = weakref.WeakValueDictionary()
_connected: set["SqliteDatabase"] = set()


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
        self._wal, self._shm = Path(f"{file}-wal"), Path(f"{file}-shm")
        self._locks = Path(f"{file}-locks")
        self._turn = self._locks / "turn"
        """Its text is the inodes of the WAL and of the file that the WAL belongs to."""
        self._turnstile: int | None = None
        self._wal_inode: int | None = None
        """It is known while the connection is open in WAL mode."""
        self._failed_checkpoint = 0
        self._room_measured_at = -1.0
        self._in_use = guarded(threading.RLock())
        self._resources = contextlib.ExitStack()
        with _no_fork:  # Also so that no connection here has a lock yet for this close to drop.
            with contextlib.suppress(FileExistsError):
                os.close(os.open(file, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _PRIVATE_FILE))
            self._line = _lines.setdefault(file, _Line())
        self._inode = _inode_of(file)
        try:
            self._prepare()
        except BaseException:
            self.close()
            raise

    # Opening and closing

    def _prepare(self) -> None:
        is_first = not self._turn.exists()
        if is_first:  # Make nothing beside a file that will be refused.
            self._refuse_if_unfit()
            self._locks.mkdir(_PRIVATE_FOLDER, exist_ok=True)
        self._turnstile = self._open_lock(self._turn)
        self._share_like_the_file(self._locks)
        self._share_like_the_file(self._turn)
        if is_first:  # It connected without a turn, and so could not do this then.
            self._in_turn(self._remove_stale_wal)
        else:
            self._refuse_if_unfit()

    def _refuse_if_unfit(self) -> None:
        tables = self.read("SELECT name FROM sqlite_schema WHERE type = 'table'", {})
        if ("tasc_format",) in tables:
            migrations.read_format(self)
        elif tables:
            raise StoreError(f"{self.url} is another program's database; name a new file")
        if ("_litestream_seq",) in tables and not is_wal_safe(sqlite3.sqlite_version_info):
            raise StoreError(
                f"Litestream checkpoints {self.url}, and SQLite {sqlite3.sqlite_version} can then "
                "lose commits; use SQLite 3.51.3 or later, or stop Litestream and drop its table "
                "_litestream_seq"
            )

    def begin_work(self) -> None:
        if self._wal_inode is None:
            self._in_turn(self._switch_to_wal)

    def _switch_to_wal(self) -> None:
        try:
            [(mode,)] = self._db.execute("PRAGMA journal_mode = WAL")
        except sqlite3.OperationalError:
            # The switch does not wait for another program's write, but this does.
            self._db.executescript("BEGIN EXCLUSIVE; ROLLBACK")
            [(mode,)] = self._db.execute("PRAGMA journal_mode = WAL")
        if mode != "wal":
            raise StoreError(f"{self.url} cannot be put in WAL mode; keep it on a local disk")
        self._open_wal()

    def _connect(self) -> None:
        with _no_connecting:
            self._db = sqlite3.connect(
                self._file, timeout=self._timeout, isolation_level=None, check_same_thread=False
            )
            _connected.add(self)
        # So that damaged text spoils one record, and not the reading of all.
        self._db.text_factory = functools.partial(str, encoding="utf-8", errors="replace")
        self._db.create_function("has_lost_its_lock", 1, self.has_lost_its_lock)
        self._check_file()
        if self._turnstile is not None:
            self._remove_stale_wal()
        self._db.executescript(_SETTINGS)
        [(self._max_pages,)] = self._db.execute("PRAGMA max_page_count")
        self._room_measured_at = -1.0

    def _remove_stale_wal(self) -> None:
        """SQLite would take the WAL of a deleted or replaced file for that of the new one."""
        wal_inode, _, file_inode = self._turn.read_text().partition(" ")
        # A WAL that is not the one on record has been copied here along with its file.
        is_stale = wal_inode == str(_inode_of(self._wal)) and file_inode != str(self._inode)
        if is_stale or self._file.stat().st_size == 0:
            self._shm.unlink(missing_ok=True)
            self._wal.unlink(missing_ok=True)

    def _open_wal(self) -> None:
        """If there is one, and put on record whose it is."""
        self._db.execute("PRAGMA schema_version").fetchall()  # Any read opens it.
        self._wal_inode = _inode_of(self._wal)
        if self._wal_inode is not None:
            self._share_like_the_file(self._wal)
            self._share_like_the_file(self._shm)
            self._record(f"{self._wal_inode} {self._inode}")

    def _record(self, inodes: str) -> None:
        if self._turn.read_text() != inodes:
            with self._turn.open("w") as file:
                print(inodes, end="", file=file, flush=True)
                os.fsync(file.fileno())

    def _check_file(self) -> None:
        if _inode_of(self._file) != self._inode:
            raise OSError("its file has been deleted or replaced")

    def close(self) -> None:
        with _no_fork:
            self._resources.close()
        self.disconnect(_CLOSE_SECONDS)

    def disconnect(self, patience: float) -> None:
        """The last connection checkpoints and removes the WAL, unless its file was replaced."""
        with self._in_use:
            if self not in _connected:
                return
            try:
                with contextlib.suppress(OSError), self._turn.open() as turn:
                    self._close_in_turn(turn.fileno(), patience)
            finally:
                self._db.close()
                self._wal_inode = None
                _connected.discard(self)

    def _close_in_turn(self, turn: int, patience: float) -> None:
        deadline = time.monotonic() + patience
        while not _try_lock(turn):
            if time.monotonic() >= deadline:
                # Whoever has the turn has the file open, so this is not the last connection.
                if sys.version_info >= (3, 12):
                    self._db.setconfig(sqlite3.SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE)
                return
            time.sleep(_POLL_SECONDS)
        self._db.close()
        if not self._wal.exists():
            self._record("")  # Another file may get its inode.

    # Reading and writing

    def read_all(self, statements: Sequence[Statement]) -> list[Rows]:
        def read() -> list[Rows]:
            return [self._execute(statement, values) for statement, values in statements]

        with self._in_use, self._translating_errors():
            if self._wal_inode is not None:
                self._check_file()
                return read()
        return self._in_turn(read)

    def write(self, statements: Sequence[Statement], lock: Lock | None) -> list[Rows]:
        return self._in_turn(lambda: self._commit(statements))

    def migrate(self) -> None:
        self._in_turn(self._migrate)

    def _execute(self, statement: str, values: Values) -> Rows:
        cursor = self._db.execute(in_sqlite(statement), values)
        if "must_change" in values and cursor.rowcount != values["must_change"]:
            raise Refused("another writer came first")
        return cursor.fetchall()

    def _commit(self, statements: Sequence[Statement]) -> list[Rows]:
        if self._wal_inode is not None:
            self._bound_wal()
            self._bound_file()
        try:
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                return [self._execute(statement, values) for statement, values in statements]
        except sqlite3.OperationalError:
            with contextlib.suppress(sqlite3.Error):
                self._checkpoint(patience=0)  # On a full disk, that makes room for the next write.
            raise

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

    def _in_turn(self, work: Callable[[], T]) -> T:
        """No interrupt can leave the turn taken."""
        try:
            # SQLite's own wait is unfair: one busy node would take nearly every turn.
            if self._turnstile is not None:
                self._take_turn(self._turnstile)
            with self._in_use, self._translating_errors():
                if self not in _connected:
                    self._connect()
                self._check_file()
                if self._wal_inode is None and self._turnstile is not None:
                    self._open_wal()
                return work()
        finally:
            if self._turnstile is not None:
                fcntl.flock(self._turnstile, fcntl.LOCK_UN)

    def _take_turn(self, turnstile: int) -> None:
        if self._waits_its_turn:
            fcntl.flock(turnstile, fcntl.LOCK_EX)
        elif not self._line.lock(turnstile, self._timeout):
            raise TimeoutError(f"another process has held its lock for {self._timeout:g}s")

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
                raise StoreError(f"{self.url} is not a tasc store; name a new file") from None
            raise OSError(str(error)) from None
        except UnicodeEncodeError as error:
            raise refusal_of_text(error) from None

    # Keeping within the disk

    def _bound_wal(self) -> None:
        wal = self._wal.stat()
        if wal.st_ino != self._wal_inode:
            raise OSError(f"{self._wal.name} has been replaced")
        # A long read, such as a backup, defeats a checkpoint. The next try is at the next multiple.
        multiple = wal.st_size // _WAL_BYTES
        if multiple not in (0, self._failed_checkpoint):
            is_done = self._checkpoint(patience=min(0.05 * multiple, 1))
            self._failed_checkpoint = 0 if is_done else multiple

    def _checkpoint(self, patience: float) -> bool:
        """It waits for readers, since ones that overlap would else keep the WAL growing."""
        self._db.execute(f"PRAGMA busy_timeout = {patience * 1000:.0f}")
        try:
            [(is_busy, _, _)] = self._db.execute("PRAGMA wal_checkpoint(RESTART)")
        finally:
            self._db.execute(f"PRAGMA busy_timeout = {self._timeout * 1000:.0f}")
        return not is_busy

    def _bound_file(self) -> None:
        """A commit that the file has no room for would stay in the WAL, and block even a purge."""
        if time.monotonic() < self._room_measured_at + 1:
            return
        self._room_measured_at = time.monotonic()
        [(page_size,)] = self._db.execute("PRAGMA page_size")
        pages = min(_largest_size_of(self._file) // page_size, self._max_pages)
        self._db.execute(f"PRAGMA max_page_count = {max(pages, 1)}")

    # Liveness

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

    def forget_lock(self, session: str) -> None:
        self._lock_of(session).unlink(missing_ok=True)

    def _lock_of(self, session: str) -> Path:
        return self._locks / session.encode().hex()  # Stored text must not be able to name a path.

    def _open_lock(self, path: Path) -> int:
        with _no_fork:
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, _PRIVATE_FILE)
            _lock_files.add(descriptor)
        self._resources.callback(_close_lock, descriptor)
        return descriptor

    def _share_like_the_file(self, path: Path) -> None:
        """Whoever can open a lock can hold up the store. SQLite gives its WAL only the mode."""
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


class _Line:
    """The threads of this process that want a turn at one file, and will not wait for ever.

    `flock` has no timeout, and one who polls it loses to all who block. So a thread blocks on
    behalf of the first in line. If that one has left, the turn ends as its connection closes.
    """

    def __init__(self) -> None:
        self._first = threading.RLock()
        self._blocking: threading.Lock | None = None
        """It is locked while the thread blocks. A `join` would list a shield thread for good."""

    def lock(self, turnstile: int, timeout: float) -> bool:
        is_first, deadline = False, time.monotonic() + timeout
        try:
            is_first = Taker(functools.partial(self._first.acquire, True, timeout)).taken
            return is_first and self._lock_by(turnstile, deadline)
        finally:
            if is_first:
                self._first.release()

    def _lock_by(self, turnstile: int, deadline: float) -> bool:
        while not _try_lock(turnstile):
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            if self._blocking is None or not self._blocking.locked():
                self._blocking = _start_stand_in(turnstile)
            if self._blocking is None:
                time.sleep(_POLL_SECONDS)
            elif not _is_released_within(self._blocking, left):
                return False
        return True


def _is_released_within(lock: "threading.Lock", seconds: float) -> bool:
    is_taken = False
    try:
        is_taken = Taker(functools.partial(lock.acquire, True, seconds)).taken
        return bool(is_taken)
    finally:
        if is_taken:
            lock.release()


def _start_stand_in(turnstile: int) -> "threading.Lock | None":
    def block() -> None:
        try:
            fcntl.flock(twin, fcntl.LOCK_EX)
        finally:
            _close_lock(twin)
            blocking.release()

    if is_patched_by_gevent("threading"):  # It would block the whole process.
        return None
    with _no_fork:
        twin = os.dup(turnstile)  # The two share their lock.
        _lock_files.add(twin)
    blocking = threading.Lock()
    blocking.acquire()
    try:
        threading.Thread(target=block, name="tasc-turn", daemon=True).start()
    except RuntimeError:  # At a process limit, or while Python exits.
        _close_lock(twin)
        return None
    return blocking


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _close_lock(descriptor: int) -> None:
    with _no_fork:
        _lock_files.discard(descriptor)
        os.close(descriptor)


def _inode_of(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return None


def _largest_size_of(file: Path) -> int:
    """What it can grow to, given that each new page is written to the WAL first."""
    disk = os.statvfs(file)
    free = disk.f_bavail * disk.f_frsize if disk.f_blocks else sys.maxsize  # Some do not tell.
    size = file.stat().st_size + (free - 2 * _WAL_BYTES) // 2
    limit, _ = resource.getrlimit(resource.RLIMIT_FSIZE)
    return size if limit == resource.RLIM_INFINITY else min(size, limit)


def is_wal_safe(version: tuple[int, ...]) -> bool:
    mended = {(3, 44): (3, 44, 6), (3, 50): (3, 50, 7)}
    return version >= mended.get((version[0], version[1]), (3, 51, 3))


# Forks


def _disconnect_all() -> None:
    """SQLite in a child would think that it held its parent's locks, and so take none of its own.

    The parent could then remove the WAL under it. Each connection opens again at its next use.
    """
    for database in _connected.copy():
        database.disconnect(patience=0)


def _reset_in_forked_child() -> None:
    _lines.clear()
    while _lock_files:  # Else a lock would outlive the parent.
        os.close(_lock_files.pop())


# A fork takes these three steps from the last to the first.
_no_fork = fork_safe_lock()
os.register_at_fork(before=_disconnect_all)
_no_connecting = fork_safe_lock()
after_fork(_reset_in_forked_child)
