"""What only stored partitions have. `tests/jobs/test_partitions.py` has the rest."""

import pytest

from tasc.durable import node_sql, partition_sql
from tasc.durable.job_store import JobStore, Transaction
from tasc.options import read_url
from tests.durable.stage import HANDLERS, calls, note, on_postgres
from tests.durable.test_plans import rows_read
from tests.jobs.kit import echo, fail, times_of, work
from tests.jobs.test_partitions import flaky, play, starts, violations
from tests.waiting import eventually


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "size"), [(5, 1), (6, 2)])
def test_partitions_keep_to_their_model_over_nodes_that_are_lost(node, clock, sql, seed, size):
    settings = {"handlers": [*HANDLERS, flaky], "partition_size": size, "lease": "400ms"}
    pools = [node(10, **settings) for _ in range(2)]

    def lose_the_running_jobs():
        sql("UPDATE tasc_job SET owner = 'gone', claim = claim + 1 WHERE status = 'doing'")
        eventually(lambda: not sql("SELECT 1 FROM tasc_job WHERE owner = 'gone'"))

    assert violations(play(pools, clock, seed, lose_the_running_jobs), size) == set()
    assert sql("SELECT 1 FROM tasc_job WHERE lost > 0")
    assert sql("SELECT 1 FROM tasc_job_knock") == []


def test_the_lowest_size_among_the_nodes_holds(node, clock):
    pool, _ = node(partition_size=3), node(partition_size=2)
    jobs = [pool.queue(work, (1,), partition="a") for _ in range(3)]
    clock.advance("2s")
    assert starts(jobs) == [[0], [0], [1]]


def test_the_order_is_the_stores_and_not_that_of_the_queuers_clocks(node, clock, client, sql):
    for n in range(3):
        client.pool("p").queue(note, (n,), partition="a")
    sql("""UPDATE tasc_job SET id = 'ffffffff-ffff-7fff-bfff-ffffffffffff' WHERE args = '[[0]]'""")
    node()
    clock.advance()
    assert calls == [0, 1, 2]


def test_many_knocks_of_one_partition_hold_up_no_other(node, clock, client, monkeypatch):
    few = partition_sql.TAKE_KNOCKS.replace(f"LIMIT {node_sql.BATCH}", "LIMIT 2")
    monkeypatch.setattr(partition_sql, "TAKE_KNOCKS", few)
    monkeypatch.setattr(node_sql, "BATCH", 2)
    for name in "a" * 30 + "bc":
        client.pool("p").queue(note, (name,), partition=name)
    node(1)
    clock.advance()
    assert (len(calls), set(calls[:6])) == (32, {"a", "b", "c"})


def test_a_job_that_is_retried_by_hand_waits_for_a_seat(node, clock):
    pool = node()
    failed = pool.queue(fail, partition="a")
    jobs = [pool.queue(work, (5,), partition="a") for _ in range(2)]
    clock.advance("1s")
    failed.retry()
    clock.advance("1m")
    assert starts([failed, *jobs]) == [[0, 5], [0], [5]]


def test_a_job_that_is_purged_at_once_still_frees_its_seat(node, clock):
    pool = node(keep="0s")
    first = pool.queue(work, (60,), partition="a")
    second = pool.queue(echo, partition="a", retention="1h")
    clock.advance("1s")
    first.abort()
    clock.advance()
    assert times_of(second, "success") == [1]


def test_jobs_with_no_seat_count_as_waiting(client, url):
    for _ in range(3):
        client.pool("p").queue("echo", partition="a")
    store = JobStore(read_url(url), "tasc")
    assert (store.tally("p").jobs["waiting"], store.count_waiting()) == (3, 3)
    assert [row.status for row in store.overview("p", "waiting", 9)] == ["waiting"] * 3
    assert store.unserved() == {"p": ["echo"]}
    store.close()


def test_a_pool_with_no_partitions_sends_nothing_for_them(node, clock, monkeypatch):
    sent, add = [], Transaction.add
    monkeypatch.setattr(Transaction, "add", lambda *a, **k: sent.append(a[1]) or add(*a, **k))
    pool = node()
    pool.queue(echo, after=pool.queue(echo, key="k", delay="1s"))
    clock.advance("1s")
    assert node_sql.CLAIM in sent
    assert {partition_sql.SEAT, *partition_sql.KNOCK_FOR_MARKED, *node_sql.GRANT}.isdisjoint(sent)


@on_postgres
@pytest.mark.parametrize("query", ["", "?liveness=lease"], ids=["prepared", "literals"])
@pytest.mark.parametrize("statistics", ["stale", "fresh"])
def test_on_postgres_no_backlog_of_a_partition_is_read(
    node, client, clock, sql, url, query, statistics
):
    with client.pool("p").batch():
        for name in ["large"] * 5000 + ["small"] * 4:
            client.pool("p").queue(work, (int(name == "large"),), partition=name)
    client.close()
    if statistics == "fresh":
        sql("ANALYZE")
    before, pool = rows_read(sql), node(2, url=url + query)
    clock.advance("2s")
    assert len(pool.jobs("success")) == 6
    pool.runtime.stop(0)
    assert 0 < rows_read(sql) - before < 2000
