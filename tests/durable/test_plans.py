"""No statement of a node reads the whole table, however long the backlog is."""

import collections
import contextlib
import re
import sqlite3

import pytest

from tasc.durable import client_sql, node_sql, partition_sql
from tasc.store.database import in_sqlite
from tests.durable.stage import on_postgres, on_sqlite
from tests.jobs.kit import echo, fail
from tests.waiting import eventually


def statements():
    for module in (client_sql, node_sql, partition_sql):
        for name, value in vars(module).items():
            for each in value if isinstance(value, tuple) else [value]:
                is_whole = name[0] != "_" and isinstance(each, str) and "pg_try_" not in each
                if is_whole and re.match(r"\s*(SELECT|UPDATE|INSERT|DELETE|WITH)", each):
                    yield each


@on_sqlite
def test_on_sqlite_each_uses_an_index(client, tmp_path):
    client.pool("p").jobs()
    with contextlib.closing(sqlite3.connect(tmp_path / "tasc.db")) as db:
        db.create_function("has_lost_its_lock", 1, bool)

        def scans(statement):
            explain = f"EXPLAIN QUERY PLAN {in_sqlite(statement)}"
            steps = db.execute(explain, collections.defaultdict(int)).fetchall()
            return [step for *_, step in steps if re.match(r"SCAN (tasc_\w+|[dgjkmeps])\b", step)]

        assert scans("SELECT * FROM tasc_job AS m WHERE handler = 'x'")
        assert len(every := list(statements())) > 45
        assert {each: scans(each) for each in every if scans(each)} == {}


def rows_read(sql):
    # A server process reports its figures as it ends.
    others = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() OFFSET 1"
    eventually(lambda: not sql(others))
    tables = "pg_class WHERE relname LIKE 'tasc_job%'"
    return sql(f"SELECT sum(pg_stat_get_tuples_returned(oid)) FROM {tables}")[0][0]


@on_postgres
@pytest.mark.parametrize("query", ["", "?liveness=lease"], ids=["prepared", "literals"])
@pytest.mark.parametrize("statistics", ["stale", "fresh"])
def test_on_postgres_a_claim_reads_no_backlog_of_another_function(
    node, client, clock, sql, url, query, statistics
):
    with client.pool("p").batch():
        for name in ["other"] * 5000 + ["echo"] * 4:
            client.pool("p").submit(name)
    client.close()
    if statistics == "fresh":
        sql("ANALYZE")
    before, pool = rows_read(sql), node(2, url=url + query)
    clock.advance()
    assert len(pool.jobs("success")) == 4
    pool.runtime.stop()
    assert 0 < rows_read(sql) - before < 2000


@on_sqlite
def test_on_sqlite_a_claim_by_function_searches_by_function(client, tmp_path):
    client.pool("p").jobs()
    with contextlib.closing(sqlite3.connect(tmp_path / "tasc.db")) as db:
        explain = f"EXPLAIN QUERY PLAN {in_sqlite(node_sql.CLAIM_BY_FUNCTION)}"
        steps = [step for *_, step in db.execute(explain, collections.defaultdict(int))]
    searches = [step for step in steps if re.search("tasc_job_(by_function|ready)", step)]
    assert [bool(re.search(r"handler[=>]\?", step)) for step in searches] == [True] * 3


@on_postgres
def test_on_postgres_a_saga_reads_none_of_the_backlog(node, client, clock, sql):
    with client.pool("p").batch():
        for n in range(3000):
            client.pool("p").queue(echo, delay="1h", key=n, deadline="2h")
            client.pool("idle").queue(echo, after=client.pool("idle").submit(echo))
    admitting = node()
    clock.advance()
    admitting.runtime.stop()
    client.close()
    sql("VACUUM")  # Else each dead index entry is read once.
    before, pool = rows_read(sql), node(rate="100/s", keep="1s")
    with pool.group("undo", key="k") as group:
        group.queue(fail, (group.queue(echo, undo=echo),), deadline="1m")
    assert pool.queue(echo, after=pool.submit(echo), delay="1m").cancel()
    clock.advance("2s")
    assert group.status == "undone"
    pool.runtime.stop()
    assert 0 < rows_read(sql) - before < 2000
