"""The work for an edit, a commit or a look is the same with 100 tasks as with 10,000."""

import itertools
import math
from collections import Counter

import pytest

from tasc.cluster import edits, sql
from tasc.cluster.records import NewRun
from tasc.cluster.tables import TaskTables, new_token
from tasc.store import mail
from tasc.store.mail import NewMail
from tasc.values.codec import to_text
from tests.cluster.test_operations import editing, enrol, put
from tests.store.stage import Nodes

JOB = '"job"'
ROWS_READ = """SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class
    WHERE relnamespace = CAST('public' AS REGNAMESPACE)"""
NAMES = {text: name for name, text in vars(sql).items() if name.isupper()}
NAMES |= {text: f"PURGE_RUNS[{n}]" for n, text in enumerate(sql.PURGE_RUNS)}
NUMBERS = """WITH RECURSIVE numbers (n) AS (
    SELECT CAST(:first AS BIGINT) UNION ALL SELECT n + 1 FROM numbers WHERE n < :last)"""
# Half are unloaded until a distant time, and half are loaded on another node.
FILL = (
    f"""{NUMBERS} INSERT INTO tasc_task
        (key, scheduler, edition, status, owner, wake, plan, roster, progress)
    SELECT :prefix || :job || chr(9) || n, :prefix || :job, n, 'active',
        CASE n % 2 WHEN 0 THEN 'other' ELSE '' END, CASE n % 2 WHEN 1 THEN 9000000000000 + n END,
        CASE n % 2 WHEN 1 THEN :plan ELSE '' END, '', '' FROM numbers""",
    f"""{NUMBERS} INSERT INTO tasc_request
    SELECT :prefix || :job || chr(9) || n, 'ticket', n, '' FROM numbers""",
    f"""{NUMBERS} INSERT INTO tasc_run
    SELECT :namespace, :job || chr(9) || n, 0, 1, :job, n, '[]' FROM numbers""",
    f"""{NUMBERS} INSERT INTO tasc_run_ended
    SELECT :namespace, :job || chr(9) || n, 9000000000 FROM numbers""",
)
# One task has a long line and many dead letters, and each task has some mail that is not ready.
FILL_MAIL = [
    f"""{NUMBERS} INSERT INTO tasc_mail (namespace, key, box, task_id, body, size, due, once)
        SELECT :namespace, :prefix || :job || chr(9) || {task}, '{box}', '1', '1', 1, {due}, {once}
        FROM numbers"""
    for task, box, due, once in [
        ("1", "ready", "NULL", "NULL"),
        ("1", "dead", "NULL", "NULL"),
        ("n", "parked", "NULL", "NULL"),
        ("n", "delayed", "9000000000000 + n", "NULL"),
        ("n", "done", "9000000000000 + n", "'once ' || n"),
    ]
]
FILL_EVENTS = f"""{NUMBERS} INSERT INTO tasc_event
    (writer, turn, written, at, token, changes, messages)
    SELECT :session, -n, 0, 0, '', '', '' FROM numbers"""


def fill(tables, first, last, plan="plan", more=FILL_MAIL):
    tables.write(*FILL, FILL_EVENTS, *more, first=first, last=last, job=JOB, plan=plan)


def test_a_node_sends_as_many_statements_and_reads_as_many_rows(nodes, clock, monkeypatch):
    [a] = nodes.start("a", interval="1h")
    nodes.schedule([a])
    plan = a._engine.scheduler("job").backend._follower.loader.plan

    def work():
        sent, read, commit, rows = [], [], TaskTables.commit, TaskTables.rows

        def counted_commit(tables, turn):
            sent.append((len(turn.edited), len(turn.commits)))
            return commit(tables, turn)

        with monkeypatch.context() as patch:
            patch.setattr(TaskTables, "commit", counted_commit)
            patch.setattr(TaskTables, "rows", lambda *args: read.extend(args[1]) or rows(*args))
            for command in a.pause, a.resume, a.trigger:
                command("job", "t")
                clock.advance("1m")
        return sent, len(read), len(a._engine.scheduler("job").table.live)

    with nodes.connect() as tables:
        fill(tables, 1, 100, plan, ())
        with_few = work()
        fill(tables, 101, 10_000, plan, ())
        assert work() == with_few == ([(1, 0)] * 3 + [(0, 1)] * 2, 3, 1)


@pytest.fixture
def own_nodes(url, clock, request):
    """In a database of their own, so that no other test's rows shape its statistics."""
    if not url.startswith("sqlite"):
        url = request.getfixturevalue("postgres").new_database()
    with Nodes(url, clock, "own") as nodes:
        yield nodes


def use_every_mail_statement(tables, key):
    letters = [NewMail(key, "1", "1", 0, due, f"ask {n}") for n, due in enumerate([None, None, 1])]
    tables.database.write(mail.sending(tables.namespace, letters, new_token(), 0), None)
    tables.write(*sql.MOVE_DUE_MAIL, until=10**6)
    lines = tables.mail([key, f"{JOB}\t1"], 10)
    first, second, third = (letter.id for letter in lines[key])
    assert tables.read(sql.READ_REPLY, key=key, once="ask 0")
    tables.write(sql.DELETE_MAIL, rows=to_text([[first]]))
    tables.write(sql.UPDATE_MAIL, rows=to_text([[second, "dead", 1, 0, None, 1, "", None]]))
    assert tables.write(sql.REDELIVER, id=second)
    assert not tables.write(sql.BURY_FOR_NO_TASK, key=key, box="ready", error="", at=1)
    moving = {"box": "ready", "new_box": "dead", "error": "", "died": 1}
    tables.write(sql.MOVE_MAIL, keys=to_text([[key]]), **moving)
    assert tables.write(sql.DISCARD, id=third)
    assert tables.read(sql.NEXT_WITH_MAIL, box="dead", after="")
    assert tables.count(sql.COUNT_MAIL, '"idle"', box="dead") == 0
    dead = {"box": "dead", "most": 10}
    assert tables.read(sql.LIST_MAIL, first=f"{JOB}\t", last=f"{JOB}\n", **dead)
    assert not tables.write(sql.REDELIVER_AMONG, first=key, last=key, id=third, **dead)
    assert len(tables.write(sql.DISCARD_AMONG, first=key, last=key, id=0, **dead)) == 1


def use_every_hot_statement(tables):
    keys = [f'{JOB}\t"{name}"' for name in "abc"]
    assert put(tables, enrol, *keys)
    assert put(tables, lambda *args: edits.trigger("ticket", 0.0, *args), *keys)
    turn, row = editing(tables, edits.pause, keys[1]), tables.rows(keys)[0][keys[0]]
    turn.commits.append((row.key, row.claim, 1, None))
    turn.answered.append((row.key, "ticket"))
    turn.runs.append(NewRun(row.key, False, 1, "[]"))
    assert tables.commit(turn, "token") is not None
    assert tables.renew()
    tables.look("", {each.id: each.turn - 1 for each in tables.sessions()}, True, [(JOB, 0, 1)])
    assert tables.read(sql.FIND_TURN, token="token")
    assert tables.keys(sql.OWNED, peer=tables.session)
    assert tables.count(sql.COUNT_OWNED, JOB, peer=tables.session) == 3
    assert tables.count(sql.COUNT_WITH_STATUS, JOB, status="paused") == 1
    assert tables.keys(sql.DUE, 10, scheduler=JOB, until=2**62, share=0, shares=1)
    assert not tables.keys(sql.MISPLANNED, scheduler=JOB, plan="plan", latest=1.0)
    assert tables.page(sql.FAILING, JOB, None) == keys[:1]
    assert tables.page(sql.WITH_STATUS, JOB, None, status="paused") == keys[1:2]
    for after in None, f"{JOB}\t5":
        assert tables.page(sql.LISTED, JOB, after, most=10)
        assert tables.page(sql.WITH_STATUS, JOB, after, most=10, status="active")
    assert tables.page(sql.MATCHING, JOB, None, most=2, status="", pattern="%") == keys[:2]
    assert not tables.keys(sql.OVERDUE, scheduler=JOB, until=1)
    assert tables.count(sql.COUNT_OVERDUE, JOB, until=1) == 0
    assert tables.count(sql.COUNT_FAILING, JOB) == 1
    assert tables.read(sql.HOLDINGS, peer=tables.session, second_holder="") == [(JOB, None, 3)]
    use_every_mail_statement(tables, keys[2])
    assert tables.runs(JOB, 10, False)
    assert tables.runs(row.key, 10, False)
    assert tables.schedulers(with_histories=True) == {JOB}
    assert put(tables, edits.stop, *keys)
    tables.purge_histories()
    tables.write(*sql.PURGE_RUNS, keep=-60, most=10)


def costs(tables, monkeypatch):
    """Of each statement: in steps of SQLite's machine, or in entries that PostgreSQL read."""
    database, counts = tables.database, Counter()

    def on_sqlite(text, values):
        database._db.set_progress_handler(lambda: counts.update([NAMES.get(text, text)]), 1)
        try:
            return type(database)._execute(database, text, values)
        finally:
            database._db.set_progress_handler(None, 1)

    def on_postgres(statements, lock):
        reading = ROWS_READ, {}
        counted = [reading, *itertools.chain(*((each, reading) for each in statements))]
        results = type(database).write(database, counted, lock)
        steps = itertools.pairwise(count for [(count,)] in results[::2])
        for (text, _), (before, after) in zip(statements, steps, strict=True):
            counts[NAMES.get(text, text)] += after - before
        return results[1::2]

    with monkeypatch.context() as patch:
        if database.url.file is None:
            patch.setattr(database, "write", on_postgres)
        else:
            patch.setattr(database, "_execute", on_sqlite)
        use_every_hot_statement(tables)
    return counts


@pytest.mark.parametrize("statistics", ["none", "fresh", "of few rows", "of other namespaces"])
@pytest.mark.parametrize(
    ("url", "option"),
    [("sqlite", ""), ("postgres", ""), ("postgres", "?liveness=lease")],
    ids=["sqlite", "postgres-prepared", "postgres-literal"],
    indirect=["url"],
)
def test_the_database_does_no_more_by_its_own_count(own_nodes, monkeypatch, option, statistics):
    nodes = own_nodes
    nodes.url += option
    monkeypatch.setattr("tasc.store.postgres._PLANS_LAST_SECONDS", math.inf)
    with nodes.connect() as tables:
        if statistics == "of other namespaces":
            with Nodes(nodes.url, nodes.clock, "other").connect() as others:
                fill(others, 1, 2000)
                tables.write("ANALYZE")
        tables.open_session("node", "node", 600)
        fill(tables, 1, 100)
        if statistics == "of few rows":
            tables.write("ANALYZE")
        with_few = costs(tables, monkeypatch)
        assert with_few["COMMIT"] > 0
        fill(tables, 101, 10_000)
        if statistics == "fresh":
            tables.write("ANALYZE")
        with_old_plans = costs(tables, monkeypatch)
        if tables.database.url.file is None:
            tables.write("DISCARD PLANS")
        for counts in with_old_plans, costs(tables, monkeypatch):
            assert {name: n for name, n in counts.items() if n > 2 * with_few[name] + 100} == {}
