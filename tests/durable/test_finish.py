"""A job that ends in a transaction of its own, and what else an attempt leaves in the store."""

import dataclasses
import functools
import queue
import signal

import psycopg
import pytest

import tasc
from tasc.testing import running
from tests.durable.stage import calls, on_postgres
from tests.jobs.kit import Gate, fail
from tests.waiting import PATIENCE, eventually


def pay(url, amount, mishap=None):
    with psycopg.connect(url) as connection:
        connection.execute("INSERT INTO paid VALUES (%s)", [amount])
        tasc.current().finish(amount, connection=connection)
        if tasc.current().attempt == 1 and mishap == "raises":
            fail()
        if tasc.current().attempt == 1 and mishap == "rolls back":
            connection.rollback()
    if mishap == "raises afterwards":
        fail()
    return "ignored"


async def apay(url, amount):
    async with await psycopg.AsyncConnection.connect(url) as connection:
        await connection.execute("INSERT INTO paid VALUES (%s)", [amount])
        await tasc.current().afinish(amount, connection=connection)


def pay_slowly(url, before, after):
    with psycopg.connect(url) as connection:
        connection.execute("INSERT INTO paid VALUES (1)")
        gates[before]()
        try:
            tasc.current().finish("paid", connection=connection)
        finally:
            calls.append("tried")
        gates[after]()


gates = {}


@pytest.fixture
def gate():
    gates.update(open=lambda: None, shut=Gate())
    yield gates["shut"]
    gates["shut"].open()


@pytest.fixture
def paid(sql):
    sql("CREATE TABLE paid (amount INTEGER)")
    return lambda: [amount for (amount,) in sql("SELECT amount FROM paid")]


@pytest.fixture
def node(node):
    return functools.partial(node, clock=None, handlers=[pay, apay, pay_slowly, str], backoff="1ms")


@on_postgres
@pytest.mark.parametrize(
    ("mishap", "attempts"), [(None, 1), ("raises", 2), ("rolls back", 2), ("raises afterwards", 1)]
)
def test_the_job_succeeds_if_and_only_if_its_writes_are_committed(
    node, url, paid, mishap, attempts
):
    pool = node()
    job = pool.queue(pay, (url, 5, mishap), retries=1)
    assert pool.queue(str, (job,)).result(PATIENCE) == "5"
    assert (job.result(PATIENCE), job.attempts, paid()) == (5, attempts, [5])


@on_postgres
@pytest.mark.parametrize(("function", "isolation"), [(apay, "pool"), (pay, "process")])
def test_a_coroutine_and_a_worker_process_finish_too(node, url, paid, function, isolation):
    pool = node(isolation=isolation)
    jobs = [pool.queue(function, (url, n), partition="one") for n in range(3)]
    assert [job.result(PATIENCE) for job in jobs] == paid() == [0, 1, 2]


@on_postgres
def test_an_attempt_that_was_aborted_cannot_finish(node, url, paid, gate):
    job = node().queue(pay_slowly, (url, "shut", "open"))
    gate.await_entry()
    job.abort()
    gate.open()
    eventually(lambda: calls)
    assert (job.status, paid()) == ("cancelled", [])


@on_postgres
def test_an_open_transaction_holds_up_nobody_and_outranks_an_abort(node, url, paid, gate):
    pool = node()
    job = pool.queue(pay_slowly, (url, "open", "shut"))
    gate.await_entry()
    job.abort()
    assert pool.queue(str, (1,)).result(PATIENCE) == "1"
    gate.open()
    assert (job.result(PATIENCE), paid()) == ("paid", [1])


@on_postgres
def test_a_connection_to_another_database_is_refused(node, postgres):
    other = postgres.new_database()
    with psycopg.connect(other) as connection:
        connection.execute("CREATE TABLE paid (amount INTEGER)")
    assert "another database" in str(node().queue(pay, (other, 5)).exception(PATIENCE))


@pytest.mark.slow
def test_a_job_that_is_lost_for_good_keeps_its_errors_and_calls_its_hook(workers, client):
    job = client.pool("p").queue("die", on_failure="mourn")
    for name in "ab":
        node = workers.start(name, pool={"max_lost": 1})
        assert node.process.wait(PATIENCE) == -signal.SIGKILL
    node = workers.start("c", pool={"max_lost": 1})
    assert isinstance(job.exception(PATIENCE), tasc.WorkerDied)
    assert [(each.attempt, each.node) for each in job.errors] == [(1, "a"), (1, "b")]
    eventually(lambda: [each for each in node.reports if each.task == job.id])


def test_a_retry_keeps_the_errors(node):
    job = node(handlers=[fail]).queue(fail)
    job.exception(PATIENCE)
    job.retry()
    job.exception(PATIENCE)
    assert len(job.errors) == 2


def pay_at_the_second_try(url):
    if tasc.current().attempt == 1:
        fail()
    pay_slowly(url, "open", "shut")


@on_postgres
def test_the_open_transaction_of_a_retried_job_in_a_partition_holds_up_no_other(
    node, url, paid, gate, sql
):
    pool = node(handlers=[pay_at_the_second_try, str], backoff="50ms")
    pool.queue(pay_at_the_second_try, (url,), retries=1, partition="a")
    gate.await_entry()
    assert sql("SELECT to_settle FROM tasc_job") == [(None,)]
    assert pool.queue(str, (1,), partition="b").result(PATIENCE) == "1"


def test_progress_that_another_process_could_not_read_is_refused(node):
    @dataclasses.dataclass
    class Cursor:
        page: int

    pool = node(handlers={"save": lambda: tasc.current().save_progress(Cursor(1))})
    assert "types" in str(pool.queue("save").exception(PATIENCE))


def test_a_program_tests_its_transactions_on_a_database_of_its_own(postgres_url):
    rt = tasc.Runtime("postgresql:///production")

    @rt.job(name="credit")
    def credit(cents):
        with psycopg.connect(postgres_url) as connection:
            connection.execute("INSERT INTO account VALUES (%s)", [cents])
            tasc.current().finish(cents, connection=connection)

    with running(rt, store=postgres_url) as clock:
        with psycopg.connect(postgres_url) as connection:
            connection.execute("CREATE TABLE account (cents int)")
            job = credit.using(connection=connection, delay="3d").queue(5)
        clock.advance("3d")
        assert (job.status, job.result(0)) == ("success", 5)


def test_a_wait_that_begins_inside_the_transaction_frees_its_place_after_it(postgres_url):
    rt = tasc.Runtime(postgres_url, pools={"default": {"cluster_size": 1}})
    connections = queue.SimpleQueue()

    @rt.job(name="child")
    def child(): ...

    @rt.job(name="parent")
    def parent():
        with psycopg.connect(postgres_url) as connection:
            tasc.current().finish(connection=connection)
            connections.put((connection, job := child.queue()))
            job.result(PATIENCE)

    with rt:
        job = parent.queue()
        connection, awaited = connections.get(timeout=PATIENCE)
        eventually(rt._engine.pools["default"]._consumer.waiting)
        # This job's turn comes after the one that found the parent's row locked.
        eventually(child.using(deadline="50ms").queue().cancelled)
        connection.rollback()
        assert awaited.result(PATIENCE) is None
        job.exception(PATIENCE)
