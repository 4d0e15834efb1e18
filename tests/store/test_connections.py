"""Connections for calls are few and are given back, and PostgreSQL's are set up for their work."""

import contextlib
import functools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import tasc
from tasc.options import read_url
from tasc.store import connections
from tasc.store.connections import MAX_CONNECTIONS, Connections
from tasc.store.database import Refused
from tasc.store.opening import open_database
from tests.waiting import PATIENCE, eventually


def connect(url, timeout=PATIENCE):
    return open_database(read_url(url), "", timeout, None, waits_its_turn=False)


class Watched:
    """Connections to a store, and which of them are open."""

    def __init__(self, url):
        self.url, self.open, self.most = url, set(), 0
        self.connections = Connections("here", self.connect, is_local=False)

    def connect(self):
        database = connect(self.url)
        close = database.close
        database.close = lambda: (close(), self.open.discard(database))
        self.open.add(database)
        self.most = max(self.most, len(self.open))
        return database

    @contextlib.contextmanager
    def all_busy(self):
        go_on = threading.Event()
        with ThreadPoolExecutor(MAX_CONNECTIONS) as threads:
            for _ in range(MAX_CONNECTIONS):
                threads.submit(self.connections.use, lambda _: go_on.wait(PATIENCE))
            try:
                eventually(lambda: len(self.open) == MAX_CONNECTIONS)
                yield
            finally:
                go_on.set()


def test_a_call_that_finds_all_connections_busy_opens_no_more_and_says_why(sqlite_url, monkeypatch):
    watched = Watched(sqlite_url)
    with contextlib.closing(watched.connections), watched.all_busy():
        monkeypatch.setattr(connections, "TIMEOUT", 0.01)
        with pytest.raises(tasc.StoreError, match="all 8 connections of this process were busy"):
            watched.connections.use(id)
    assert (watched.most, watched.open) == (MAX_CONNECTIONS, set())


def test_spare_connections_are_closed_first_and_then_the_last(sqlite_url, monkeypatch):
    watched = Watched(sqlite_url)
    for _ in range(2):
        monkeypatch.setattr(connections, "IDLE_SECONDS", 3600)
        with watched.all_busy():
            pass
        eventually(lambda: len(watched.open) == 1)
        monkeypatch.setattr(connections, "IDLE_SECONDS", 0)
        eventually(lambda: not watched.open)


@pytest.mark.slow
def test_greenlets_share_the_connections(url):
    program = """
import gevent.monkey
gevent.monkey.patch_all()
import os, sys, tasc
pool = tasc.Client(sys.argv[1], namespace=os.urandom(8).hex()).pool("p")
gevent.joinall([gevent.spawn(pool.queue, "f") for _ in range(30)], raise_error=True)
print(len(pool.jobs()))
"""
    command = [sys.executable, "-c", program, url]
    assert subprocess.check_output(command, timeout=PATIENCE) == b"30\n"


def test_a_call_waits_for_room_on_a_full_server(postgres, monkeypatch):
    url = postgres.new_database()
    with tasc.Client(url) as client, contextlib.ExitStack() as crowd:
        with contextlib.suppress(psycopg.OperationalError):
            while True:
                crowd.enter_context(psycopg.connect(url))
        monkeypatch.setattr(connections, "longer_pause", lambda _: crowd.close() or 0.05)
        monkeypatch.setattr(connections, "MAX_WAIT", 0)
        assert client.nodes() == []


def test_the_server_watches_the_host_of_a_liveness_lock_and_lets_it_idle(postgres):
    url = f"{postgres.new_database()}?options=-c%20idle_session_timeout%3D60000"
    with contextlib.closing(connect(url, timeout=10)) as database:
        database.take_liveness_lock("session")
        settings = dict(database.read("SELECT name, setting FROM pg_settings", {}))
    probes = [int(settings[f"tcp_keepalives_{each}"]) for each in ("idle", "interval", "count")]
    assert probes[0] + probes[1] * probes[2] == 10
    assert (settings["tcp_user_timeout"], settings["idle_session_timeout"]) == ("10000", "0")
    assert settings["statement_timeout"] == "10000"


def lose_a_deadlock(url, write):
    """`write` updates the rows 1, 2 and 3. Returns its future, once a rival has had its way."""
    waiters = "SELECT count(*) FROM pg_locks WHERE NOT granted AND pid = ANY(%s)"
    neighbours = "SELECT pid FROM pg_stat_activity WHERE datname = current_database()"
    with (
        ThreadPoolExecutor() as threads,
        psycopg.connect(url, autocommit=True) as watcher,
        psycopg.connect(url) as rival,
        psycopg.connect(url) as gate,
    ):

        def count_waiters():
            pids = [pid for (pid,) in watcher.execute(neighbours)]
            return watcher.execute(waiters, [pids]).fetchone()[0]

        watcher.execute("CREATE TABLE t AS SELECT generate_series(1, 3) AS id, 0 AS n")
        rival.execute("SET deadlock_timeout = '1h'")  # Whoever notices a deadlock gives way.
        rival.execute("UPDATE t SET n = 5 WHERE id = 3")
        gate.execute("SELECT 1 FROM t WHERE id = 2 FOR UPDATE")
        written = threads.submit(write)
        eventually(lambda: count_waiters() == 1)
        closes_the_circle = threads.submit(rival.execute, "UPDATE t SET n = 5 WHERE id = 1")
        eventually(lambda: count_waiters() == 2)
        gate.commit()
        closes_the_circle.result(PATIENCE)
    return written


def add_one_to_each(**values):
    return [("UPDATE t SET n = n + 1 WHERE id = :id", {"id": id, **values}) for id in (1, 2, 3)]


def test_a_deadlock_refuses_a_write_that_counts_its_changes(postgres):
    url, statements = postgres.new_database(), add_one_to_each(must_change=1)
    with contextlib.closing(connect(url)) as database:
        written = lose_a_deadlock(url, lambda: database.write(statements, None))
        with pytest.raises(Refused, match="deadlock"):
            written.result()
        database.write(statements, None)
        assert database.read("SELECT n FROM t ORDER BY id", {}) == [(6,), (1,), (6,)]


def test_a_call_that_loses_a_deadlock_is_tried_again(postgres):
    url = postgres.new_database()
    with contextlib.closing(Watched(url).connections) as shared:
        use = functools.partial(shared.use, lambda db: db.write(add_one_to_each(), None))
        lose_a_deadlock(url, use).result()
        found = shared.use(lambda db: db.read("SELECT n FROM t ORDER BY id", {}))
        assert found == [(6,), (1,), (6,)]
