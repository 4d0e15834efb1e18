"""Connections for calls are few and are given back, and PostgreSQL's are set up for their work."""

import contextlib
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


def test_a_deadlock_refuses_a_write_that_counts_its_changes(postgres):
    url = postgres.new_database()
    update = "UPDATE t SET n = n + 1 WHERE id = :id"
    both = [(update, {"id": id, "must_change": 1}) for id in (1, 2)]
    with (
        contextlib.closing(connect(url)) as database,
        psycopg.connect(url) as rival,
        ThreadPoolExecutor() as threads,
    ):
        database.write([("CREATE TABLE t AS SELECT generate_series(1, 2) AS id, 0 AS n", {})], None)
        rival.execute("UPDATE t SET n = 5 WHERE id = 2")
        write = threads.submit(database.write, both, None)
        eventually(lambda: rival.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchall())
        rival.execute("UPDATE t SET n = 5 WHERE id = 1")  # The one who waited first gives way.
        rival.commit()
        with pytest.raises(Refused, match="deadlock"):
            write.result(PATIENCE)
        database.write(both, None)
        assert database.read("SELECT n FROM t", {}) == [(6,), (6,)]
