import asyncio
import contextlib
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tasc
from tasc.store.postgres import PostgresDatabase
from tests.cli.programs import run
from tests.durable.stage import on_postgres, on_sqlite
from tests.jobs.kit import echo
from tests.waiting import PATIENCE

FORKING = """
import os, sys, tasc
pool = tasc.Client(sys.argv[1]).pool("p")
first = pool.queue("echo", ("parent",))
assert first.status == "waiting"
for _ in range(3):
    if os.fork() == 0:
        seen = f"{pool.queue('echo', ('child',)).status} {first.status} "
        os.write(1, seen.encode())  # In one piece, since the children write at once.
        sys.exit()
assert [os.wait()[1] for _ in range(3)] == [0, 0, 0]
print(len({job.id for job in [pool.queue("echo"), *pool.jobs()]}))
"""


@on_sqlite
def test_a_client_connects_at_its_first_use_and_is_no_node(client, tmp_path, sql):
    pool, threads = client.pool("p"), threading.active_count()
    assert list(tmp_path.iterdir()) == []
    pool.submit(echo)
    assert (sql("SELECT * FROM tasc_session"), threading.active_count() <= threads) == ([], True)


def test_a_client_may_be_used_on_both_sides_of_a_fork(url):
    done = run(sys.executable, "-W", "ignore::DeprecationWarning", "-c", FORKING, url)
    assert (done.stdout.split(), done.stderr) == (["waiting"] * 6 + ["5"], "")


def test_threads_that_race_for_keys_get_one_job_for_each(client):
    pool = client.pool("p")
    with ThreadPoolExecutor(12) as threads:
        jobs = list(threads.map(lambda n: pool.queue(echo, key=n // 12), range(120)))
    assert len(set(jobs)) == len(pool.jobs()) == 10


def test_a_batch_is_stored_at_its_end_or_not_at_all(client):
    pool, other = client.pool("p"), client.pool("other")
    earlier = pool.queue(echo, key="k")
    with contextlib.suppress(KeyError), pool.batch():
        dropped = pool.submit(echo)
        raise KeyError
    with pool.batch():
        first, repeat = pool.submit(echo), pool.queue(echo, key="k")
        twins = [other.queue(echo, (first,), key="k") for _ in range(2)]
        with pool.batch(), pool.group() as group:
            member = group.queue(echo, after=first)
        assert (pool.jobs(), first.status) == ([earlier], "queued")
    assert (pool.jobs(), other.jobs()) == ([earlier, first, member], twins[:1])
    assert (repeat, twins[1], dropped.cancelled()) == (earlier, twins[0], True)


@on_sqlite
def test_a_batch_takes_no_job_of_a_task_that_was_started_inside_it(client):
    pool = client.pool("p")

    async def main():
        with contextlib.suppress(KeyError):
            async with pool.batch():
                await pool.asubmit(echo)
                kept = await asyncio.create_task(pool.aqueue(echo))
                raise KeyError
        return kept

    assert [asyncio.run(main())] == pool.jobs()


def test_a_large_batch_keeps_its_order(client):
    pool = client.pool("p")
    with pool.batch():
        for n in range(5010):
            pool.submit(echo, "x" * 2**19 if n < 20 else n)
    assert [job.args[0] for job in pool.jobs(limit=6000)[20:]] == [*range(20, 5010)]


@on_postgres
def test_an_insert_whose_answer_was_lost_is_stored_once(client, monkeypatch):
    pool, write = client.pool("p"), PostgresDatabase.write
    pool.jobs()

    def lose_the_answer(*args):
        monkeypatch.undo()
        write(*args)
        raise OSError("the connection broke")

    for key in (None, "k"):
        monkeypatch.setattr(PostgresDatabase, "write", lose_the_answer)
        monkeypatch.setattr("tasc.store.connections.MAX_WAIT", PATIENCE)
        assert pool.queue(echo, key=key) == pool.jobs()[-1]
    assert len(pool.jobs()) == 2


@on_postgres
def test_a_client_goes_on_after_the_server_has_restarted(client, postgres):
    first = client.pool("p").submit(echo)
    postgres.stop()
    postgres.start()
    second = client.pool("p").submit(echo)
    assert client.pool("p").jobs() == [first, second]


@on_postgres
def test_all_works_with_no_prepared_statement_as_behind_a_pooler(node, clock, url):
    pool = node(url=f"{url}?liveness=lease", rate="10/s")
    with pool.group("undo", key="k") as group:
        group.queue("fail", after=group.queue(echo, undo=echo))
    clock.advance("1s")
    assert group.status == "undone"
    assert pool._backend.store.read("SELECT count(*) FROM pg_prepared_statements") == [(0,)]


@on_sqlite
def test_the_client_of_a_runtime_works_before_it_starts_and_after_it_stops(url):
    rt = tasc.Runtime(url, namespace="shop")
    job = rt.client.pool("p").submit(echo, 1)
    with rt:
        rt.start_pool("p", durable=True, handlers=[echo])
        assert job.result(PATIENCE) == 1
        with pytest.raises(tasc.InvalidSetting, match="handlers"):
            rt.client.pool("p").submit(print)
    assert rt.client.pool("p").jobs() == [job]
    with tasc.Client(url) as elsewhere:
        assert elsewhere.pool("p").jobs() == []
