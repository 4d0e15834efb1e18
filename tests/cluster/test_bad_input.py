import contextlib
import sqlite3
import sys
import traceback

import psycopg
import pytest

import tasc
from tasc.admin import queries
from tasc.errors import StoreError
from tests.postgres import free_port
from tests.store.stage import Nodes, link_of
from tests.tasks.kit import ids, named, unread
from tests.waiting import eventually

SECRET = "s3cr3t"


def files_in(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def run_sql(file, script):
    with contextlib.closing(sqlite3.connect(file)) as db:
        db.executescript(script)


@pytest.mark.parametrize(
    ("url", "words"),
    [
        ("", "names no store"),
        ("tasc.db", 'names no store; write "sqlite:///tasc.db"'),
        ("redis://127.0.0.1", "names no store"),
        ("sqlite://tasc.db", "names no file"),
        ("sqlite:///", "names no file"),
        ("sqlite:///:memory:", "names no file"),
        ("sqlite:///a\0b", "cannot be printed"),
        ("sqlite:///tasc.db?mode=ro", "only option"),
        ("postgresql://127.0.0.1/db?nonsense=1", "check its options"),
        (5, "write"),
    ],
)
def test_a_malformed_url_is_refused_with_the_remedy(url, words):
    with pytest.raises(tasc.InvalidSetting, match=words):
        tasc.Runtime(url)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(tasc.InvalidSetting, match=r"extra \[postgres\]"):
        tasc.Runtime("postgresql://127.0.0.1/db")


@pytest.mark.parametrize(
    "form",
    [
        "mysql://me:{0}@127.0.0.1/db",
        " post-gres://me:{0}@127.0.0.1/db",
        "postgresql:/me:{0}@127.0.0.1/db",
        "me:{0}@127.0.0.1/db",
        "host=127.0.0.1 password = {0}:{0}@{0}",
        "postgresql://me:/{0}@127.0.0.1/db",
        "postgresql://me:{0}@{0}@127.0.0.1/db",
        "postgresql://me:{0}%zz@127.0.0.1/db",
        "postgresql://me:{0}password=?@127.0.0.1/db",
        "postgresql://127.0.0.1:1/db?password={0}@{0}",
        "postgresql://127.0.0.1/db?password={0}&nonsense=1",
    ],
)
def test_the_password_of_a_malformed_url_is_in_no_error(form, tmp_path, monkeypatch):
    url, config = form.format(SECRET), tmp_path / "tasc.toml"
    with pytest.raises(tasc.InvalidSetting) as direct:
        tasc.Runtime(url)
    config.write_text(f'[runtime]\nstore = "{url}"')
    with pytest.raises(tasc.ConfigError, match="store") as from_file:
        tasc.Runtime.from_config(config)
    monkeypatch.setenv("TASC_STORE", url)
    with pytest.raises(tasc.ConfigError, match="TASC_STORE") as from_variable:
        tasc.Runtime.from_config(config)
    for error in direct.value, from_file.value, from_variable.value:
        assert SECRET not in "".join(traceback.format_exception(error)) + repr(error)


@pytest.mark.parametrize(
    "form",
    [
        "postgresql://tasc:{0}@127.0.0.1:{live}/postgres",
        " postgresql://tasc:{0}@127.0.0.1:{dead}/postgres",
        "postgresql://127.0.0.1:{live}/postgres?user=tasc&password={0}&liveness=lease",
    ],
)
def test_a_store_that_turns_a_node_away_is_reported_without_the_password(form, postgres, logs):
    with tasc.Runtime(form.format(SECRET, live=postgres.port, dead=free_port())) as rt:
        [failure] = named(logs, "store_failed")
        shown = [logs, rt, rt._engine.settings, rt.tree(), str(rt.tree()), rt._engine.store_state()]
        shown.append(queries.health(rt._engine, ""))
    assert "***" in failure["store"]
    assert "connection" in failure["error"]
    assert SECRET not in repr(shown)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda file: file.write_text("Dear diary," * 100), "not a tasc store"),
        (lambda file: run_sql(file, "CREATE TABLE t (x)"), "another program's database"),
        (
            lambda file: run_sql(file, "PRAGMA journal_mode = WAL; CREATE TABLE t (x)"),
            "another program's database",
        ),
        (
            lambda file: run_sql(file, "CREATE TABLE tasc_format AS SELECT 99 AS version"),
            r"has format 99, and this tasc reads up to format \d+; upgrade tasc",
        ),
        (lambda file: file.mkdir(), "cannot be a file"),
    ],
)
def test_a_file_that_cannot_be_used_is_refused_and_left_unchanged(
    tmp_path, sqlite_url, make, words
):
    make(tmp_path / "tasc.db")
    before = files_in(tmp_path)
    with pytest.raises(StoreError, match=words):
        tasc.Runtime(sqlite_url).start()
    assert files_in(tmp_path) == before


def test_a_missing_folder_is_refused(tmp_path):
    with pytest.raises(StoreError, match="a folder that exists"):
        tasc.Runtime(f"sqlite:///{tmp_path}/missing/tasc.db").start()
    assert files_in(tmp_path) == {}


def test_a_database_of_a_newer_format_is_refused_and_left_unchanged(postgres):
    with psycopg.connect(url := postgres.new_database(), autocommit=True) as db:
        db.execute("CREATE TABLE tasc_format AS SELECT 99 AS version")
        with pytest.raises(StoreError, match="has format 99") as refusal:
            tasc.Runtime(url).start()
        tables = db.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        assert tables.fetchall() == [("tasc_format",)]
    assert postgres.PASSWORD not in str(refusal.value)


def test_a_server_that_is_too_old_is_refused_with_the_remedy(postgres_url, monkeypatch):
    monkeypatch.setattr(psycopg.ConnectionInfo, "server_version", 110005)
    with pytest.raises(StoreError, match=r"PostgreSQL .* is too old; use 13 or later"):
        tasc.Runtime(postgres_url).start()


def test_a_relative_path_names_the_same_file_after_a_change_of_directory(
    tmp_path, monkeypatch, clock
):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    with Nodes("sqlite:///tasc.db", clock) as nodes:
        a = nodes.bare("a")
        session = link_of(a).session
        monkeypatch.chdir(elsewhere)
        link_of(a).reconnect("a test")
        nodes.await_new_session(a, session)
    assert files_in(elsewhere) == {}


def test_a_full_disk_is_logged_retried_and_healed(sqlite_url, clock, logs, monkeypatch):
    connect = sqlite3.connect

    def connect_with_no_room(*args, **options):
        db = connect(*args, **options)
        db.execute("PRAGMA max_page_count = 30")
        return db

    monkeypatch.setattr(sqlite3, "connect", connect_with_no_room)
    with Nodes(sqlite_url, clock) as nodes:
        [a] = nodes.start("a")
        messages = a.schedule("job", "t", bytes(200_000))
        assert "full" in eventually(lambda: named(logs, "store_failed"))[0]["error"]
        assert "full" in link_of(a).problem
        monkeypatch.undo()
        messages.ready(20)
        clock.advance("1s")
        assert (unread(messages), link_of(a).problem) == (["1a"], None)


def test_names_and_ids_that_are_sql_or_hold_nul_stay_data(url, clock, tmp_path):
    texts = [
        "'; DROP TABLE tasc_task; --",
        "a\0b",
        "\\'\t{x} :body %s $1 \"",
        "\udc80é",
        "é" * 150,
    ]
    task_ids = [*texts, "x" * 1000, "t\tsession", ("\0", b"\0")]
    for text in texts[:4]:
        with Nodes(url, clock, f"{text}{tmp_path.name}") as nodes:
            a, b = nodes.bare(text), nodes.bare("b")
            for rt in a, b:
                rt.start_scheduler(tasc.periodic(ascii), name=text, interval="1s", timeout="1h")
            heard = b.subscribe(text)
            for task_id in task_ids:
                a.schedule(text, task_id, (task_id,))
            clock.advance("1s")
            assert sorted(unread(heard)) == sorted(map(ascii, task_ids))
            assert set(ids(b, text)) == set(task_ids)


def test_an_id_or_args_that_cannot_be_stored_fail_that_one_call(nodes, clock):
    [a] = nodes.start("a")
    [messages] = nodes.schedule([a])
    with pytest.raises(tasc.InvalidSetting, match=r"task_id.*type object"):
        a.schedule("job", object())
    for task_id in "t", "new":
        with pytest.raises(tasc.InvalidSetting, match=r"args.*type object"):
            a.schedule("job", task_id, (object(),))
    clock.advance("1s")
    assert (unread(messages), ids(a)) == (["1a"], ["t"])


def test_the_longest_lease_is_held(url):
    with tasc.Runtime(url, namespace="long lease", lease="36500 days") as rt:
        assert link_of(rt).problem is None


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_a_run_whose_record_is_no_json_is_left_out_of_the_history(nodes, clock, tmp_path):
    [a] = nodes.start("a", interval="1m")
    nodes.schedule([a])
    clock.advance("2m")
    damage = "UPDATE tasc_run SET body = '[' WHERE rowid = (SELECT min(rowid) FROM tasc_run)"
    run_sql(tmp_path / "tasc.db", damage)
    assert len(a.client.history("job", "t")) == 1
