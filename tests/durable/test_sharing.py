"""No job, pool or node holds up or uses up the work of another."""

import threading

import pytest

import tasc
from tasc.durable import consumer, node_sql
from tasc.errors import Stuck
from tasc.execution import executor
from tasc.jobs import attempt
from tests.durable.stage import calls, note
from tests.jobs.kit import Gate, echo, kind_of, work
from tests.waiting import PATIENCE, eventually

# Jobs that wait for others


@pytest.mark.parametrize("is_elsewhere", [False, True], ids=["one node", "two nodes"])
def test_a_job_that_waits_gives_up_its_place_in_cluster_size(node, client, is_elsewhere):
    def parent():
        return client.pool("p").queue("echo", (7,)).result(PATIENCE)

    handlers = {"parent": parent} if is_elsewhere else {"parent": parent, "echo": echo}
    node(clock=None, cluster_size=1, handlers=handlers)
    if is_elsewhere:
        node(clock=None, cluster_size=1, handlers=[echo])
    jobs = [client.pool("p").queue("parent") for _ in range(3)]
    assert [job.result(PATIENCE) for job in jobs] == [7, 7, 7]


def test_a_job_takes_its_place_again_after_its_wait(node, clock):
    def parent():
        pool.queue(echo).result()
        work(10)

    pool = node(cluster_size=1, handlers={"parent": parent, "echo": echo})
    first = pool.queue("parent")
    eventually(lambda: clock.advance() or len(pool.jobs("success")) == 1)
    eventually(lambda: not pool._backend.run.executor.slots.lent)
    later = pool.queue(echo)
    clock.advance("1s")
    assert (first.status, later.status) == ("doing", "waiting")
    clock.advance("20s")
    assert (first.status, later.status) == ("success", "success")


def test_a_suspect_that_waits_lets_the_next_one_run(node, client, sql):
    def parent():
        return pool.job(child.id).result(PATIENCE)

    pool = node(clock=None, handlers={"parent": parent, "echo": echo})
    pool.pause()
    first, child = pool.queue("parent"), pool.queue(echo, (7,))
    sql("UPDATE tasc_job SET lost = 2, suspect = 1")
    pool.resume()
    assert first.result(PATIENCE) == 7


# Calls that hang


@pytest.fixture
def crowded(node, monkeypatch):
    """A pool with as many abandoned calls of `call` as it may have, and what lets them return."""
    for module in (attempt, consumer, executor):
        monkeypatch.setattr(module, "MAX_ABANDONED", 2)
    gate = Gate()

    def call(hangs=False):
        return gate() if hangs else "here"

    pool = node(clock=None, handlers={"call": call, "echo": echo})
    for job in [pool.queue("call", (True,), timeout="200ms", retries=0) for _ in range(2)]:
        assert isinstance(job.exception(PATIENCE), tasc.TimedOut)
    yield pool, gate
    gate.open()


def test_a_crowded_node_leaves_the_functions_that_hang_to_others(node, crowded):
    pool, _ = crowded
    job = pool.queue("call", retries=0)
    assert pool.queue(echo, (1,)).result(PATIENCE) == 1
    assert job.status == "waiting"
    node(clock=None, handlers={"call": lambda: "there"})
    assert (job.result(PATIENCE), job.attempts) == ("there", 1)


def test_a_crowded_node_goes_on_once_its_calls_return(crowded):
    pool, gate = crowded
    job = pool.queue("call", retries=0)
    gate.open()
    assert (job.result(PATIENCE), job.attempts) == ("here", 1)


def test_a_job_claimed_just_as_its_node_gets_crowded_is_given_back(node, monkeypatch):
    for module in (attempt, consumer, executor):
        monkeypatch.setattr(module, "MAX_ABANDONED", 1)
    gate, asked = Gate(), Gate()
    pool = node(clock=None, handlers={"call": gate, "ask": asked})
    job = pool.queue("call", reschedule_if=asked, retries=0)
    asked.await_entry()
    pool.queue("call", timeout="100ms", retries=0).exception(PATIENCE)
    asked.open()
    eventually(lambda: job.status != "doing")
    gate.open()
    assert (job.result(PATIENCE), job.attempts) == (None, 1)


def test_a_job_whose_own_calls_hang_still_fails(node):
    opened = threading.Event()
    pool = node(clock=None, handlers={"call": lambda: opened.wait(PATIENCE)})
    error = pool.queue("call", timeout="100ms", retries=3, backoff="1ms").exception(PATIENCE)
    opened.set()
    assert isinstance(error, Stuck)


# Many jobs at once


def test_a_due_job_does_not_wait_for_those_of_another_pool(node, client, sql):
    with client.pool("bulk").batch():
        for _ in range(6 * node_sql.BATCH):
            client.pool("bulk").queue(echo, delay="1h")
    job = client.pool("p").queue(echo, delay="2h")
    sql("UPDATE tasc_job SET due = due - 7200")
    node(clock=None)
    job.result(PATIENCE)
    eventually(lambda: not sql("SELECT 1 FROM tasc_job WHERE status = 'delayed'"))
    [(history,)] = sql("SELECT max(history) FROM tasc_job WHERE pool = 'bulk'")
    [started] = [step.at for step in job.history if step.status == "doing"]
    assert started.timestamp() < float(history.rpartition("@")[2])


def test_a_long_error_is_stored_once_however_many_jobs_depend_on_it(node, clock, sql):
    def fetch():
        raise ValueError("HTTP 500: " + '<p class="é">an error page</p>' * 500)

    pool = node(handlers={"fetch": fetch, "note": note})
    with pool.batch():
        first = pool.queue("fetch", retries=0)
        dependants = [pool.queue(note, after=first) for _ in range(3)]
        last = pool.queue(note, after=dependants[0])
    clock.advance()
    assert sql(f"SELECT handler FROM tasc_job WHERE length(error) > {node_sql.LONG_ERROR}") == [
        ("fetch",)
    ]
    assert len(first.exception().text) > 15_000
    with pytest.raises(BaseException, match="did not succeed") as caught:
        last.result()
    cause = caught.value.__cause__
    assert (kind_of(cause), cause.text[:10], calls) == ("ValueError", "HTTP 500: ", [])
