"""Keys and partitions where other transactions, or a decorator, have a say."""

import functools
import operator
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import tasc
from tasc.durable import rows
from tasc.store.database import lock_number
from tests.durable.stage import calls, note, on_postgres
from tests.waiting import PATIENCE, eventually


@on_postgres
def test_a_key_in_a_transaction_is_no_repeat_of_a_job_that_ends_before_the_commit(node, url):
    pool = node(clock=None)
    pool.pause()
    first = pool.queue(note, ("old",), key="page")
    with psycopg.connect(url) as connection:
        second = pool.queue(note, ("new",), key="page", connection=connection)
        pool.resume()
        first.result(PATIENCE)
    assert (second.result(PATIENCE), calls) == ("new", ["old", "new"])


@on_postgres
def test_a_debounced_repeat_locks_no_job_while_a_turn_has_the_namespace(client, url, sql):
    repeat = functools.partial(client.pool("p").queue, note, key="page", debounce="1h")
    first = repeat()
    with ThreadPoolExecutor(1) as thread, psycopg.connect(url) as turn:
        turn.execute("SELECT pg_advisory_xact_lock(%s)", [lock_number('jobs "tasc"')])
        again = thread.submit(repeat)
        eventually(lambda: sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        turn.execute("SELECT 1 FROM tasc_job FOR UPDATE NOWAIT")
    assert again.result().id == first.id


def test_each_part_of_a_large_batch_has_a_later_place_than_the_one_before(client, sql, monkeypatch):
    monkeypatch.setattr(rows, "_ROWS_AT_ONCE", 2)
    with client.pool("p").batch():
        for _ in range(5):
            client.pool("p").queue(note, partition="a")
    assert sql("SELECT place FROM tasc_job ORDER BY id") == [(1,), (1,), (2,), (2,), (3,)]


@pytest.mark.parametrize("store", [None, "sqlite"])
def test_anything_that_can_be_called_computes_a_key_on_a_decorator(store, sqlite_url):
    rt = tasc.Runtime(store and sqlite_url)

    @rt.job(once=operator.itemgetter("id"))
    def ship(order):
        return order["id"]

    with rt:
        jobs = [ship.queue({"id": id}) for id in (1, 2, 1)]
        assert [job.result(PATIENCE) for job in jobs] == [1, 2, 1]
        assert jobs[0].id == jobs[2].id
        for option in "key", "once":
            with pytest.raises(tasc.InvalidSetting, match=r"only @rt\.job takes a function"):
                rt.pool("default").queue(ship, ({"id": 3},), **{"once": None, option: str})


def test_a_decorators_options_hold_for_submit_and_for_a_name(url, sql):
    rt = tasc.Runtime(url)

    @rt.job(partition=lambda customer: customer, name="deliver")
    def deliver(customer): ...

    with rt:
        rt.pool("default").submit(deliver, "a").result(PATIENCE)
        rt.pool("default").queue("deliver", ("b",)).result(PATIENCE)
    assert sql("SELECT part FROM tasc_job ORDER BY id") == [("a",), ("b",)]


def test_map_gives_each_calls_own_result_though_the_decorator_has_a_fixed_key(url):
    rt = tasc.Runtime(url)

    @rt.job(key="all", debounce="1h", name="double")
    def double(number):
        return 2 * number

    with rt:
        assert list(rt.pool("default").map(double, [1, 2, 3], timeout=PATIENCE)) == [2, 4, 6]


@on_postgres
def test_a_repeat_whose_deadline_passes_before_its_commit_is_still_a_repeat(node, url, clock, sql):
    pool = node()
    first = pool.queue(note, ("first",), key="page", delay="1h")
    with psycopg.connect(url) as connection:
        repeat = pool.queue(note, ("repeat",), key="page", deadline="1s", connection=connection)
        clock.advance("1m")
    eventually(lambda: not sql("SELECT 1 FROM tasc_job_want"))
    clock.advance("1h")
    assert (repeat.result(PATIENCE), repeat.id) == ("first", first.id)
