"""Stores as people really host them: behind a pooler, in WAL mode, and restored from a backup."""

import contextlib
import sqlite3

import psycopg
import pytest

import tasc
from tests.jobs.kit import echo
from tests.store.stage import Nodes, link_of
from tests.tasks.kit import unread
from tests.waiting import PATIENCE, eventually


def test_behind_pgbouncer_all_works_with_no_option_and_no_lock_is_left(pgbouncer, clock, logs):
    with Nodes(pgbouncer.url, clock) as nodes:
        a, b = nodes.start("ab", interval="1m")
        _, heard = nodes.schedule([a, b])
        clock.advance("2m")
        nodes.stop(a)
        b.client.reschedule("job", "t", interval="1h")
        clock.advance("1h")
        assert unread(heard) == ["1a", "2a", "3b"]
        assert [run.node for run in b.client.history("job", "t")] == ["b", "a", "a"]
    with tasc.Runtime(pgbouncer.url) as rt:
        pool = rt.start_pool("p", size=4, durable=True, handlers=[echo])
        assert [*pool.map(echo, range(50), timeout=PATIENCE)] == [*range(50)]
    assert [each for each in logs if each["log_level"] in ("warning", "error")] == []
    locks = """SELECT count(*) FROM pg_locks JOIN pg_database AS d ON d.oid = database
        WHERE locktype = 'advisory' AND datname = current_database()"""
    with psycopg.connect(pgbouncer.direct_url) as connection:
        assert connection.execute(locks).fetchone() == (0,)


def test_a_read_that_waits_for_a_lock_ends_on_the_server_too(postgres):
    url = postgres.new_database()
    with tasc.Runtime(url, lease="1s") as rt, psycopg.connect(url) as other:
        other.execute("LOCK tasc_event")
        eventually(lambda: "canceling statement" in (link_of(rt).problem or ""))
        other.rollback()
        eventually(lambda: link_of(rt).problem is None)


def test_litestream_is_refused_only_where_it_could_lose_commits(sqlite_url, tmp_path, monkeypatch):
    with tasc.Client(sqlite_url) as client:
        client.schedule("job", "t")
    with contextlib.closing(sqlite3.connect(tmp_path / "tasc.db")) as other:
        other.execute("CREATE TABLE _litestream_seq (id INTEGER PRIMARY KEY, seq INTEGER)")
        monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 51, 3))
        assert client.schedulers() == ["job"]
        monkeypatch.setattr(sqlite3, "sqlite_version_info", (3, 51, 2))
        with pytest.raises(tasc.StoreError, match=r"Litestream .* use SQLite 3\.51\.3"):
            client.schedulers()
        other.execute("DROP TABLE _litestream_seq")
        assert client.schedulers() == ["job"]


@pytest.mark.parametrize(
    "option",
    ["password", "sslpassword", "oauth_client_secret", "scram_client_key", "scram_server_key"],
)
def test_no_secret_of_a_url_is_shown(option):
    if option.encode() not in {each.keyword for each in psycopg.pq.Conninfo.get_defaults()}:
        pytest.skip("this libpq is older than the option")
    shown = repr(tasc.Client(f"postgresql://me@127.0.0.1/db?sslmode=require&{option}=hunter2"))
    assert "hunter2" not in shown
    assert "sslmode=require" in shown


def test_a_restored_backup_shows_as_a_gap(sqlite_url, tmp_path, clock):
    with (
        Nodes(sqlite_url, clock) as nodes,
        contextlib.closing(sqlite3.connect(":memory:")) as backup,
        contextlib.closing(sqlite3.connect(tmp_path / "tasc.db", timeout=PATIENCE)) as file,
    ):
        [a] = nodes.start("a", interval="1m")
        [events] = nodes.schedule([a], events=True)
        clock.advance("1m")
        file.backup(backup)
        clock.advance("2m")
        unread(events)
        session = link_of(a).session
        with nodes.deaf(a):
            backup.backup(file)
        nodes.await_new_session(a, session)
        gap, repeated = unread(events)
        assert (type(gap), repeated.message) == (tasc.Lagged, "2a")
