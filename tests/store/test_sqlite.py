"""A SQLite store in WAL mode: turns, forks, a full disk, and files that are replaced."""

import contextlib
import fcntl
import shutil
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tasc.store import sqlite
from tests.store.test_connections import connect
from tests.waiting import PATIENCE, eventually

PRELUDE = """
import os, resource, signal, sys
from tests.store.test_sqlite import add, connect, numbers
url = sys.argv[1]
database = connect(url)
"""


def add(database, number, size=0):
    values = {"number": number, "size": size}
    database.write([("INSERT INTO t VALUES (:number, zeroblob(:size))", values)], None)


def numbers(database):
    assert database.read("PRAGMA integrity_check", {}) == [("ok",)]
    return [number for (number,) in database.read("SELECT number FROM t ORDER BY 1", {})]


def run(url, program):
    command = [sys.executable, "-c", PRELUDE + program, url]
    subprocess.run(command, check=True, timeout=PATIENCE)


@pytest.fixture
def file(tmp_path, sqlite_url):
    with contextlib.closing(connect(sqlite_url)) as database:
        database.write([("CREATE TABLE t (number, body)", {})], None)
    return tmp_path / "tasc.db"


@pytest.fixture
def opened(file, sqlite_url):
    with contextlib.ExitStack() as stack:
        yield lambda url=sqlite_url, **options: stack.enter_context(
            contextlib.closing(connect(url, **options))
        )


def foreign(file):
    return contextlib.closing(sqlite3.connect(file, isolation_level=None, check_same_thread=False))


@contextlib.contextmanager
def turn_taken(file):
    with open(f"{file}-locks/turn") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        yield


def test_commits_are_synced_and_the_last_to_close_leaves_one_whole_file(file, opened):
    database = opened()
    add(database, 1)
    pragmas = [("PRAGMA journal_mode", {}), ("PRAGMA synchronous", {})]
    assert database.read_all(pragmas) == [[("wal",)], [(2,)]]
    database.close()
    assert {each.name for each in file.parent.iterdir()} == {"tasc.db", "tasc.db-locks"}
    assert numbers(opened()) == [1]


def test_the_switch_to_wal_waits_for_another_programs_write(file, opened):
    with foreign(file) as other:
        other.executescript("PRAGMA journal_mode = DELETE; BEGIN IMMEDIATE")
        (timer := threading.Timer(0.1, other.rollback)).start()
        assert opened().read("PRAGMA journal_mode", {}) == [("wal",)]
        timer.join()


def test_a_read_needs_no_turn_and_writers_that_give_up_leave_nothing_behind(file, opened):
    reader, writers = opened(), [opened(timeout=0.02) for _ in range(2)]
    with turn_taken(file):
        assert numbers(reader) == []
        for writer in writers:
            with pytest.raises(OSError, match="held its lock"), contextlib.closing(writer):
                add(writer, 1)
        assert [each.name for each in threading.enumerate()].count("tasc-turn") == 1
    add(reader, 2)
    assert numbers(reader) == [2]


def test_a_file_that_another_program_has_locked_holds_up_no_other(file, opened):
    def has_its_turn():
        with open(f"{file}-locks/turn") as turn:
            return not sqlite._try_lock(turn.fileno())

    held_up = opened()
    with foreign(file) as other, ThreadPoolExecutor() as threads:
        other.execute("BEGIN EXCLUSIVE")
        write = threads.submit(add, held_up, 1)
        eventually(has_its_turn)
        opened(f"sqlite:///{file.parent}/free.db").write([("CREATE TABLE t (x)", {})], None)
        other.rollback()
        write.result(PATIENCE)
    assert numbers(held_up) == [1]


def test_a_backup_holds_up_no_write_and_the_wal_shrinks_after_it(file, opened):
    database, wal = opened(), file.with_name("tasc.db-wal")
    with foreign(file) as backup:
        backup.executescript("BEGIN; SELECT * FROM t")
        for number in range(10):
            add(database, number, 2**20)
    assert wal.stat().st_size > 10 * 2**20
    for number in range(10, 20):
        add(database, number, 2**20)
    assert wal.stat().st_size < 6 * 2**20
    assert numbers(database) == [*range(20)]


@pytest.mark.parametrize("old_closes_first", [False, True])
@pytest.mark.parametrize("is_restored", [False, True])
def test_a_replaced_file_is_noticed_and_not_damaged(file, opened, is_restored, old_closes_first):
    old = opened()
    add(old, 1)
    with foreign(file) as source, foreign(file.with_name("backup")) as backup:
        source.backup(backup)
    add(old, 2, 100_000)
    file.with_name("backup").replace(file) if is_restored else file.unlink()
    for use in numbers, lambda database: add(database, 3):
        with pytest.raises(OSError, match="deleted or replaced"):
            use(old)
    if old_closes_first:
        old.close()
    new = opened()
    new.write([("CREATE TABLE IF NOT EXISTS t (number, body)", {})], None)
    add(new, 4)
    old.close()
    assert numbers(opened()) == numbers(new) == ([1, 4] if is_restored else [4])


@pytest.mark.slow
def test_the_wal_of_a_killed_process_counts_also_in_a_copy_of_the_folder(
    file, sqlite_url, opened, tmp_path_factory
):
    run(sqlite_url, "add(database, 1); os._exit(0)")
    copy = shutil.copytree(file.parent, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)
    assert numbers(opened()) == numbers(opened(f"sqlite:///{copy}/tasc.db")) == [1]


@pytest.mark.slow
def test_a_forked_child_keeps_its_commits_when_its_parent_closes(sqlite_url, opened):
    program = """
(from_child, to_parent), (from_parent, to_child) = os.pipe(), os.pipe()
if os.fork() == 0:
    own = connect(url)
    add(own, 1)
    os.write(to_parent, b".")
    os.read(from_parent, 1)
    add(own, 3)
    os._exit(0)
os.read(from_child, 1)
add(database, 2)
database.close()
os.write(to_child, b".")
os.wait()
"""
    run(sqlite_url, program)
    assert numbers(opened()) == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("megabytes", [2, 10])
def test_a_store_that_cannot_grow_can_be_purged_and_filled_again(sqlite_url, opened, megabytes):
    program = f"""
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, ({megabytes} * 2**20, resource.RLIM_INFINITY))
for number in range(100):
    try:
        add(database, number, 500_000)
    except OSError:
        database.close()
        database = connect(url)
        database.write([("DELETE FROM t", {{}})], None)
        add(database, number, 500_000)
"""
    run(sqlite_url, program)
    assert numbers(opened())[-1] == 99
