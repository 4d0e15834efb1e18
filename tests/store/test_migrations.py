"""Stores that earlier releases really wrote, and their nodes and clients beside a migration."""

import contextlib
import json
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import tasc
from tasc.options import read_url
from tasc.store import migrations, opening
from tasc.testing import ManualClock
from tests.cli.programs import TASC, Program, run
from tests.store.stage import connect
from tests.waiting import PATIENCE, eventually

pytestmark = pytest.mark.slow

FIRST, SECOND = "6836fa7", "1180675"
LATEST = migrations.latest_format()

both_releases = pytest.mark.parametrize("commit", [FIRST, SECOND])
on_postgres = pytest.mark.parametrize("url", ["postgres"], indirect=True)

COUNTER = """
import sys, tasc
url, lease = sys.argv[1:3]
class Counter(tasc.TascBehaviour):
    def run(self, task_id, state):
        return ("continue", (state or 0) + 1, (state or 0) + 1)
"""
COUNTING = f"""{COUNTER}
with tasc.Runtime(url, node="veteran", lease=lease, namespace="shop") as rt:
    rt.start_scheduler(Counter, interval="20ms", timeout="1m")
    for count in rt.schedule(Counter, "a"):
        print("count", count, flush=True)
        if count >= int(sys.argv[3]):
            break
"""
OWN_SCHEDULE = f"""{COUNTER}
tasc.Client(url, namespace="shop").schedule("Counter", "own", cron="@yearly")
"""
JOBS = """
import sys, tasc
pool = tasc.Client(sys.argv[1], namespace="shop").pool("p")
for name in ("send", "mail.tasks.send", "é.ü"):
    pool.queue(name, key=name)
with pool.group(key="all") as group:
    group.queue("send")
"""
LINGERING_CLIENT = """
import sys, tasc
client = tasc.Client(sys.argv[1])
pool, url = client.pool("p"), sys.argv[1]
job = pool.queue("send", key="k")
writes = [
    lambda: pool.queue("send"),
    lambda: pool.queue("send", key="new"),
    lambda: client.schedule("Counter", "new"),
    job.cancel,
    pool.pause,
]
client.schedule("Counter", "a")
if url.startswith("postgres"):
    import psycopg
    connection = psycopg.connect(url, autocommit=True)
    pool.queue("send", connection=connection)
    writes.append(lambda: pool.queue("send", key="k", connection=connection))
print("connected", flush=True)
input()
try:
    writes[int(sys.argv[2])]()
except Exception as error:
    print("refused:", error)
"""
LATE_NODE = """
import sys
from tasc import store
try:
    from tasc.settings.store_url import read_url
except ImportError:
    from tasc.store_url import read_url
db = store.connect(read_url(sys.argv[1]), '"tasc"', 20)
print("connected", flush=True)
input()
db.open("late", "late", 600, 0)
"""
# It leaves a trigger and a join in the store that nobody has answered.
HALF_DONE = f"""{COUNTER}
import contextlib, sqlite3, threading, time
is_held = threading.Event()
class Counter(Counter):
    def init(self, task_id, args, state, interval):
        if task_id == "joined":
            is_held.set()
            threading.Event().wait()
        return "nochange"
def is_stored(task):
    if url.startswith("sqlite"):
        db = sqlite3.connect(url.removeprefix("sqlite:///"), timeout=20)
    else:
        import psycopg
        db = psycopg.connect(url)
    with contextlib.closing(db):
        keys = db.execute("SELECT key FROM tasc_record").fetchall()
    return any(task in key and "request" in key for (key,) in keys)
rt = tasc.Runtime(url, node="veteran", lease=lease, namespace="shop").start()
rt.start_scheduler(Counter, interval="1h", timeout="1m", immediate=True, max_concurrency=1)
messages = rt.subscribe(Counter)
tasks = dict.fromkeys(["idle", "paused", "triggered", "no roster", "no progress"], {{}})
if hasattr(tasc, "Client"):
    tasks["own"] = {{"interval": "2h"}}
for task, own in tasks.items():
    rt.schedule(Counter, task, detached=True, **own)
    messages.get(20)
held = rt.schedule(Counter, "held")
held.get(20)
rt.pause(Counter, "paused")
print(rt.task(Counter, "idle").next_due.timestamp())
if hasattr(tasc, "Client"):
    rt.stop()
    client = tasc.Client(url, namespace="shop")
    client.schedule("Counter", "joined")
    client.trigger("Counter", "triggered")
else:  # The trigger waits for the slot that `init` holds.
    rt.schedule(Counter, "joined", detached=True)
    is_held.wait()
    rt.trigger(Counter, "triggered")
    while not is_stored("triggered"):
        time.sleep(0.01)
print("done", flush=True)
input()
"""
# For each line of its input, a child migrates one statement further and is then killed.
KILLED_IN_TURN = """
import os, signal, sys
from tasc.options import read_url
from tasc.store import migrations, opening, sqlite
def some_and_die(found_format, for_sqlite=migrations.for_sqlite):
    yield from for_sqlite(found_format)[: count + 1]
    os.kill(os.getpid(), signal.SIGKILL)
migrations.for_sqlite, sqlite._CACHE_KIB = some_and_die, 1  # So that pages reach the disk.
for count, _ in enumerate(sys.stdin):
    if not os.fork():
        opening.open_database(read_url(sys.argv[1]), "", 20, None, True)
        os._exit(0)
    print(f"after {count}: {os.waitstatus_to_exitcode(os.wait()[1])}", flush=True)
"""

STORES = {
    "first": [(FIRST, COUNTING)],
    "second": [(SECOND, COUNTING)],
    "second, with jobs and no run tables": [(FIRST, COUNTING), (SECOND, JOBS)],
    "second, of format 2": [(SECOND, COUNTING), (SECOND, OWN_SCHEDULE)],
    "second, of format 2 with jobs": [(SECOND, COUNTING), (SECOND, OWN_SCHEDULE), (SECOND, JOBS)],
}


class Counter(tasc.TascBehaviour):
    def run(self, task_id, state):
        return ("continue", (state or 0) + 1, (state or 0) + 1)


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, sqlite_url):
    """A store of its own, since the format is that of the whole store."""
    is_file = request.param == "sqlite"
    return sqlite_url if is_file else request.getfixturevalue("postgres").new_database()


@pytest.fixture
def write(release, url):
    """Has earlier releases write one of `STORES`."""

    def write(name):
        for commit, source in STORES[name]:
            done = run(sys.executable, "-c", source, url, "10m", "3", cwd=release(commit))
            assert done.returncode == 0, done.stderr

    return write


@pytest.fixture
def old(release):
    def start(commit, source, *arguments):
        command = sys.executable, "-c", source, *arguments
        return Program(*command, cwd=release(commit), stdin=subprocess.PIPE)

    return start


def sql(url, statement):
    if url.startswith("sqlite"):
        connection = sqlite3.connect(url.removeprefix("sqlite:///"), timeout=PATIENCE)
    else:
        connection = psycopg.connect(url)
    with contextlib.closing(connection):
        cursor = connection.execute(statement)
        rows = cursor.fetchall() if cursor.description else []
        connection.commit()
        return rows


def shape(url):
    """Each table's columns, and each index."""
    if url.startswith("sqlite"):
        columns = """SELECT s.name, c.cid, c.name, c.type, c."notnull", c.dflt_value, c.pk
            FROM sqlite_schema AS s, pragma_table_info(s.name) AS c ORDER BY 1, 2"""
        indexes = "SELECT name, sql FROM sqlite_schema WHERE type = 'index' ORDER BY 1"
    else:
        columns = """SELECT table_name, ordinal_position, column_name, data_type, is_nullable,
            column_default, collation_name FROM information_schema.columns
            WHERE table_schema = 'public' ORDER BY 1, 2"""
        indexes = (
            "SELECT indexname, indexdef FROM pg_indexes WHERE schemaname = 'public' ORDER BY 1"
        )
    return sql(url, columns), [(name, (text or "").split()) for name, text in sql(url, indexes)]


def contents(url):
    tables = {column[0] for column in shape(url)[0]}
    return {table: sorted(sql(url, f"SELECT * FROM {table}"), key=repr) for table in tables}


def records_in(tables):
    """The tasks' rows, as the records that earlier releases kept."""
    found = {f"{key}\trequest {ticket}": body for key, ticket, _, body in tables["tasc_request"]}
    for key, *_, roster, progress in tables["tasc_task"]:
        found |= {f"{key}\troster": roster, f"{key}\tprogress": progress}
    return {tuple(key.split("\t", 1)): value for key, value in found.items() if value}


def format_of(url):
    [(found,)] = sql(url, "SELECT version FROM tasc_format")
    return found


def migrate(url):
    with tasc.Client(url) as client:
        client.nodes()


def go_on(program):
    program.process.stdin.write(b"\n")
    program.process.stdin.flush()
    return program.wait()


def as_plain_role(url):
    """The URL of a user who may use the present tables, and no more."""
    role = f"plain_{url.rpartition('/')[2]}"
    sql(url, f"CREATE ROLE {role} LOGIN PASSWORD 'plain'")
    sql(url, "REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    sql(url, f"GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA public TO {role}")
    return f"postgresql://{role}:plain@{url.partition('@')[2]}"


@pytest.fixture
def new_shape(url, request):
    is_file = url.startswith("sqlite")
    new = f"{url}.new" if is_file else request.getfixturevalue("postgres").new_database()
    migrate(new)
    return shape(new)


@pytest.fixture(scope="module")
def script():
    return run(*TASC, "schema").stdout


@pytest.mark.parametrize("name", STORES)
def test_an_earlier_store_is_migrated_whole(write, url, name, new_shape):
    write(name)
    assert format_of(url) == (2 if "format 2" in name else 1)
    before = contents(url)
    migrate(url)
    after = contents(url)
    assert (format_of(url), shape(url)) == (LATEST, new_shape)
    changed = {table for table in before if before[table] != after.get(table)}
    replaced = {"tasc_record", "tasc_log", "tasc_session"}
    assert changed - replaced <= {"tasc_format", "tasc_job_format", "tasc_job", "tasc_job_key"}
    for job, old in zip(after["tasc_job"], before.get("tasc_job", []), strict=True):
        assert (job[: len(old)], set(job[len(old) :])) == (old, {None})
    assert records_in(after) == {row[:2]: row[3] for row in before["tasc_record"]}
    assert [row[:4] for row in after["tasc_job_key"]] == before.get("tasc_job_key", [])
    with tasc.Runtime(url, namespace="shop") as rt:
        rt.start_scheduler(Counter, interval="20ms", timeout="1m")
        assert rt.schedule(Counter, "a").get(PATIENCE) > 3


@both_releases
def test_tasks_go_on_from_where_an_earlier_release_left_them(old, url, commit):
    with old(commit, HALF_DONE, url, "10m") as program:
        program.says("done")
        [due] = program.lines[:-1]
    for task, kind in ("no roster", "roster"), ("no progress", "progress"):
        where = f"""key LIKE '%"{task}"_{kind}'"""
        sql(url, f"UPDATE tasc_record SET value = '{{junk' WHERE {where}")
    with tasc.Runtime(url, namespace="shop", node="new") as rt:
        before = {each.task_id: each for each in rt.client.tasks("Counter")}
        assert [each.task_id for each in rt.client.tasks("Counter", status="paused")] == ["paused"]
        rt.start_scheduler(Counter, interval="1h", timeout="1m", immediate=True)
        for task, state in ("triggered", 2), ("joined", 1):
            eventually(
                lambda task=task, state=state: rt.client.task("Counter", task).state == state
            )
        eventually(lambda: len(rt.client.tasks("Counter", status="unreadable")) == 2)
        tasks = {each.task_id: each for each in rt.tasks("Counter")}
        assert {id: (tasks[id].status, tasks[id].state) for id in ("idle", "paused", "held")} == {
            "idle": ("idle", 1),
            "paused": ("paused", 1),
            "held": ("dormant", 1),
        }
        for each in before["idle"], tasks["idle"]:
            assert each.next_due.timestamp() == pytest.approx(float(due), abs=0.1)
        if commit == SECOND:
            assert (tasks["own"].state, tasks["own"].interval) == (1, 7_200_000)
            assert [run.node for run in rt.history("Counter", "triggered")] == ["new", "veteran"]
            assert [run.node for run in rt.history("Counter")] == ["new"] * 2 + ["veteran"] * 7
    damaged = "SELECT count(*) FROM tasc_task WHERE '{junk' IN (roster, progress)"
    assert sql(url, damaged) == [(2,)]


def opens_whole(url, before, new_shape):
    migrate(url)
    assert shape(url) == new_shape
    assert records_in(contents(url)) == {row[:2]: row[3] for row in before["tasc_record"]}


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_a_kill_after_any_statement_leaves_a_file_that_opens_whole(write, url, new_shape):
    write("second, of format 2 with jobs")
    before = shape(url), contents(url)
    with Program(sys.executable, "-c", KILLED_IN_TURN, url, stdin=subprocess.PIPE) as program:
        for count in range(len(migrations.for_sqlite(2))):
            program.process.stdin.write(b"\n")
            program.process.stdin.flush()
            program.says(f"after {count}: {-signal.SIGKILL}\n")
            assert (shape(url), contents(url)) == before
    opens_whole(url, before[1], new_shape)


@on_postgres
@pytest.mark.parametrize("table", ["tasc_session", "tasc_job_key", "tasc_log", "tasc_record"])
@pytest.mark.parametrize("victim", ["node", "its server process"])
def test_a_kill_half_way_leaves_a_database_that_opens_whole(write, url, new_shape, table, victim):
    write("second, of format 2 with jobs")
    before = contents(url)
    held_up = """SELECT pid FROM pg_stat_activity
        WHERE wait_event = 'relation' AND datname = current_database()"""
    source = "import sys, tasc; tasc.Runtime(sys.argv[1]).start(); input()"
    with psycopg.connect(url) as holder:
        holder.execute(f"LOCK {table} IN ROW SHARE MODE")
        with Program(sys.executable, "-c", source, url, stdin=subprocess.PIPE):
            [(pid,)] = eventually(lambda: sql(url, held_up))
            if victim != "node":
                sql(url, f"SELECT pg_terminate_backend({pid})")
    opens_whole(url, before, new_shape)


def test_each_key_gets_the_bare_name_of_its_holder(write, url):
    write("second, with jobs and no run tables")
    gone = "00000000-0000-0000-0000-000000000000"
    sql(url, f"INSERT INTO tasc_job_key VALUES ('\"shop\"', 'p', 'orphan', '{gone}')")
    migrate(url)
    assert set(sql(url, "SELECT key, function, module FROM tasc_job_key")) == {
        ('"send"', "send", ""),
        ('"mail.tasks.send"', "send", ""),
        (json.dumps("é.ü"), "ü", ""),
        ('group "all"', "", ""),
        ("orphan", "", ""),
    }


@pytest.mark.parametrize("name", [None, "first"])
def test_nodes_and_clients_that_start_together_take_each_step_once(write, url, name, monkeypatch):
    if name:
        write(name)
    counting = (
        "CREATE TABLE IF NOT EXISTS tasc_times (n INTEGER)",
        "INSERT INTO tasc_times VALUES (1)",
    )
    monkeypatch.setattr(
        migrations, "STEPS", [*migrations.STEPS, migrations.Step("Count", counting)]
    )
    together = threading.Barrier(8)

    def start(number):
        together.wait(PATIENCE)
        if number % 2:
            with tasc.Client(url) as client:
                client.pool("p").queue("send")
        else:
            with tasc.Runtime(url) as rt:
                assert rt._engine.store_state()["problem"] is None

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(start, range(8)))
    assert sql(url, "SELECT n FROM tasc_times") == [(1,)]
    assert len(sql(url, "SELECT id FROM tasc_job")) == 4


@both_releases
@pytest.mark.parametrize(("option", "lease"), [("", "10m"), ("?liveness=lease", "2s")])
def test_it_is_refused_beside_a_live_node_and_not_once_that_is_killed(
    old, url, commit, option, lease
):
    with old(commit, COUNTING, url + option, lease, "1000000") as node:
        node.says("count 2\n")
        before = shape(url)
        with pytest.raises(tasc.StoreError, match=r"node veteran of an older tasc.*stop it"):
            tasc.Runtime(url).start()
        node.says(f"count {len(node.lines) + 2}\n")
        assert (shape(url), format_of(url)) == (before, 1)
        node.process.kill()
        with tasc.Runtime(url):
            assert format_of(url) == LATEST


def test_it_is_refused_beside_a_node_that_holds_its_lock_though_its_lease_has_ended(old, url):
    with old(SECOND, LATE_NODE + "print('open', flush=True); input()", url) as node:
        node.process.stdin.write(b"\n")
        node.process.stdin.flush()
        node.says("open")
        sql(url, "UPDATE tasc_session SET expires = 0")
        with pytest.raises(tasc.StoreError, match=r"node late of an older tasc.*stop it"):
            migrate(url)
        with contextlib.closing(opening._connect(read_url(url), PATIENCE, False)) as database:
            database.migrate()  # It looks for itself too.
        assert format_of(url) == 1
        node.process.kill()
        node.wait()
        migrate(url)
    assert format_of(url) == LATEST


def test_a_node_that_opens_its_session_after_the_look_stops_the_migration(
    old, url, write, monkeypatch
):
    write("second")
    look = opening._await_end_of_older_nodes

    def look_and_be_overtaken(database):
        look(database)
        monkeypatch.undo()
        nodes.enter_context(old(SECOND, COUNTING, url, "10m", "1000000")).says("count")

    monkeypatch.setattr(opening, "_await_end_of_older_nodes", look_and_be_overtaken)
    with contextlib.ExitStack() as nodes, pytest.raises(tasc.StoreError, match="node veteran"):
        opening.open_database(read_url(url), "", PATIENCE, None, True)
    assert format_of(url) == 1


@both_releases
def test_an_old_node_that_has_connected_opens_no_session_afterwards(old, url, commit):
    with old(commit, LATE_NODE, url) as node:
        node.says("connected")
        migrate(url)
        before = contents(url)
        assert (go_on(node), "OSError" in node.stderr) == (1, True)
    assert contents(url) == before


def test_nor_does_a_node_of_this_release_after_a_later_migration(url):
    with connect(url, "tasc") as tables:
        sql(url, "UPDATE tasc_format SET version = 99")
        with pytest.raises(tasc.StoreError, match="has format 99"):
            tables.open_session("late", "late", 600)
    assert sql(url, "SELECT id FROM tasc_session UNION ALL SELECT token FROM tasc_event") == []


@pytest.mark.parametrize(
    ("commit", "source"),
    [(FIRST, COUNTING), (SECOND, COUNTING), (SECOND, JOBS)],
    ids=["first", "second", "client"],
)
def test_an_earlier_release_refuses_the_store_afterwards(old, url, commit, source):
    migrate(url)
    before = shape(url), contents(url)
    with old(commit, source, url, "10m", "3") as program:
        assert (program.wait(), f"has format {LATEST}" in program.stderr) == (1, True)
    assert (shape(url), contents(url)) == before


def test_an_old_client_that_is_still_connected_writes_nothing(old, url):
    with contextlib.ExitStack() as stack:
        writes = range(5 if url.startswith("sqlite") else 6)
        clients = [stack.enter_context(old(SECOND, LINGERING_CLIENT, url, str(n))) for n in writes]
        for client in clients:
            client.says("connected")
        migrate(url)
        before = contents(url)
        for client in clients:
            assert (go_on(client), "refused:" in client.stdout) == (0, True)
        assert all("upgrade tasc" in client.stdout for client in clients[:5])
    assert contents(url) == before


def test_a_failure_half_way_leaves_the_store_as_it_was(write, url):
    write("second, with jobs and no run tables")
    sql(url, "CREATE TABLE tasc_clock (in_the_way TEXT)")
    before = shape(url), contents(url)
    with pytest.raises(tasc.StoreError, match="already exists"):
        migrate(url)
    assert (shape(url), contents(url)) == before
    sql(url, "DROP TABLE tasc_clock")
    migrate(url)
    assert format_of(url) == LATEST


def test_a_manual_clock_neither_migrates_nor_uses_an_earlier_store(write, url):
    write("first")
    before = shape(url), contents(url)
    with pytest.raises(tasc.StoreError, match="used in real time"):
        tasc.Runtime(url, clock=ManualClock(), namespace="another").start()
    assert (shape(url), contents(url)) == before
    migrate(url)
    with pytest.raises(tasc.StoreError, match="used in real time"):
        tasc.Runtime(url, clock=ManualClock(), namespace="shop").start()


@on_postgres
@pytest.mark.parametrize("name", [None, "first", "second, of format 2 with jobs"])
def test_a_user_who_may_not_migrate_is_sent_to_the_script_which_does_the_same(
    write, url, name, script, new_shape
):
    if name:
        write(name)
    plain = as_plain_role(url)
    with pytest.raises(tasc.StoreError, match="apply the output of `tasc schema`"):
        tasc.Runtime(plain).start()
    for _ in range(2):
        sql(url, script)
        assert (format_of(url), shape(url)) == (LATEST, new_shape)
    if name:  # Its rights have come with it.
        with tasc.Runtime(plain) as rt:
            pool = rt.start_pool("new", durable=True, handlers={"abs": abs})
            assert pool.queue("abs", (-1,), key="k").result(PATIENCE) == 1


@on_postgres
def test_the_script_refuses_a_live_node_and_a_later_format(old, url, script):
    assert all(f"-- Step {number}. " in script for number in range(1, LATEST + 1))
    with old(FIRST, COUNTING, url, "10m", "1000000") as node:
        node.says("count 2\n")
        with pytest.raises(psycopg.Error, match="node veteran of an older tasc is running"):
            sql(url, script)
    assert format_of(url) == 1
    sql(url, "UPDATE tasc_format SET version = 99")
    with pytest.raises(psycopg.Error, match="has format 99"):
        sql(url, script)


@on_postgres
def test_new_tables_join_the_old_ones_whichever_schema_comes_first(write, url, new_shape):
    write("first")
    sql(url, "CREATE SCHEMA tasc")  # The user's own, which is first in the path.
    migrate(url)
    assert shape(url) == new_shape


@on_postgres
def test_a_store_that_is_spread_over_two_schemas_is_refused(write, url, release):
    write("first")
    sql(url, "CREATE SCHEMA tasc")
    run(sys.executable, "-c", JOBS, url, cwd=release(SECOND))
    with pytest.raises(tasc.StoreError, match="tasc_job is not in the schema public; move"):
        migrate(url)


@on_postgres
def test_a_migration_that_is_slow_outlasts_the_timeout_of_those_who_wait(url, monkeypatch):
    slow = migrations.Step("Wait", ("LOCK TABLE held",))
    monkeypatch.setattr(migrations, "STEPS", [*migrations.STEPS, slow])
    sql(url, "CREATE TABLE held ()")
    waited_long = """SELECT 1 FROM pg_stat_activity WHERE wait_event = 'advisory'
        AND datname = current_database() AND clock_timestamp() - query_start > '1.5s'"""

    def open_store(timeout):
        opening.open_database(read_url(url), "", timeout, None, True).close()

    with ThreadPoolExecutor() as threads, psycopg.connect(url) as holder:
        holder.execute("LOCK TABLE held")
        first = threads.submit(open_store, PATIENCE)
        eventually(lambda: sql(url, "SELECT 1 FROM pg_locks WHERE NOT granted"))
        second = threads.submit(open_store, 1)
        eventually(lambda: sql(url, waited_long))
    assert (first.exception(), second.exception()) == (None, None)


@on_postgres
def test_a_deadlock_with_anothers_migration_does_not_fail_the_opening(
    write, url, new_shape, monkeypatch
):
    write("second, of format 2 with jobs")
    before = contents(url)
    body = "BEGIN RAISE deadlock_detected; END"
    sql(url, f"CREATE FUNCTION lose() RETURNS int LANGUAGE plpgsql AS '{body}'")
    monkeypatch.setattr(opening, "OLDER_SESSIONS", "SELECT lose()")
    opens_whole(url, before, new_shape)
