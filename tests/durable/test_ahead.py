"""Claiming ahead, which only real time shows. The tests say what the pace is."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

import tasc
from tasc.client import stored_of
from tasc.durable import consumer, pace, turns
from tasc.jobs.pool import backend_of
from tasc.store import postgres as tasc_postgres
from tests.cluster.proxy import Proxy
from tests.durable.stage import calls, note, on_postgres
from tests.jobs.kit import Gate, echo
from tests.waiting import PATIENCE, eventually


def test_the_pace_follows_the_last_few_milliseconds():
    quick = pace.Pace()
    for step in range(200):
        quick.note_ends(20, step / 1000)
    assert 100 <= quick.jobs_ahead() <= 105  # That is 5 ms of 20,000 a second.
    quick.note_ends(1, 1.0)
    assert quick.jobs_ahead() == 0


@pytest.fixture
def gate(monkeypatch):
    monkeypatch.setattr(pace.Pace, "jobs_ahead", lambda _: 5)
    gate = Gate()
    yield gate
    gate.open()


def test_jobs_behind_a_slow_one_go_to_another_node_in_their_order(node, client, gate, monkeypatch):
    slow = client.pool("p").queue("gate")
    behind = [client.pool("p").queue("note", (n,)) for n in range(8)]
    node(1, clock=None, handlers={"gate": gate, "note": note})
    gate.await_entry()
    monkeypatch.setattr(pace.Pace, "jobs_ahead", lambda _: 0)
    eventually(lambda: [job.status for job in behind] == ["waiting"] * 8)
    assert [step.status for step in behind[0].history][:3] == ["waiting", "doing", "waiting"]
    node(1, clock=None, handlers={"note": note})
    assert [(job.result(PATIENCE), job.attempts) for job in behind] == [(n, 1) for n in range(8)]
    assert (calls, slow.status) == (list(range(8)), "doing")


@pytest.mark.parametrize("limit", [{"cluster_size": 9}, {"rate": "999/s"}, {"max_lost": 0}])
def test_nothing_is_claimed_ahead_under_a_limit(node, client, gate, limit):
    jobs = [client.pool("p").queue("gate") for _ in range(3)]
    node(1, clock=None, handlers={"gate": gate}, **limit)
    gate.await_entry()
    assert [len(client.pool("p").job(job.id).history) for job in jobs] == [2, 1, 1]


def test_jobs_that_are_given_back_do_not_quicken_the_pace(node, client, gate, monkeypatch):
    noted = []
    monkeypatch.setattr(pace.Pace, "note_ends", lambda _, count, now: noted.append(count))
    client.pool("p").queue("gate")
    behind = client.pool("p").queue("note")
    node(1, clock=None, handlers={"gate": gate, "note": note})
    eventually(lambda: len(behind.history) > 2)
    assert set(noted) == {0}


def test_claiming_ahead_stops_at_a_member_or_a_job_with_a_deadline(node, client, gate):
    pool = client.pool("p")
    pool.queue("gate")
    plain = pool.queue("note", (1,))
    with pool.group() as group:
        member = group.queue("note", (2,))
    later = [pool.queue("note", (3,), deadline="1h"), pool.queue("note", (4,))]
    node(1, clock=None, handlers={"gate": gate, "note": note})
    eventually(lambda: len(plain.history) > 2)
    assert [len(pool.job(job.id).history) for job in (member, *later)] == [1, 1, 1]
    gate.open()
    assert (later[-1].result(PATIENCE), calls) == (4, [1, 2, 3, 4])


@pytest.mark.parametrize("halt", ["pause", "shutdown"])
def test_a_job_that_was_claimed_ahead_does_not_start_after_a_halt(
    node, client, gate, monkeypatch, halt
):
    monkeypatch.setattr(turns, "GIVE_BACK_SECONDS", 3600)
    first, behind = client.pool("p").queue("gate"), client.pool("p").queue("note")
    pool = node(1, clock=None, handlers={"gate": gate, "note": note})
    gate.await_entry()
    pool.pause() if halt == "pause" else pool.shutdown(wait=False)
    gate.open()
    first.result(PATIENCE)
    eventually(lambda: len(behind.history) == 3)
    assert (behind.status, calls) == ("waiting", [])


@on_postgres
def test_a_node_that_is_cut_off_starts_no_job_that_it_claimed_ahead(
    node, client, gate, postgres, url, monkeypatch
):
    def cut_off():
        proxy.hang_up()
        gate()

    monkeypatch.setattr(consumer.Consumer, "give_back_unstarted", lambda _: [])
    client.pool("p").queue("cut_off")
    behind = [client.pool("p").queue("note", (n,)) for n in range(3)]
    with Proxy(postgres, url) as proxy:
        handlers = {"cut_off": cut_off, "note": note}
        lost = node(1, clock=None, url=proxy.url, lease="500ms", handlers=handlers)
        gate.await_entry()
        node(1, clock=None, lease="500ms", handlers={"note": note})
        assert [job.result(PATIENCE) for job in behind] == [0, 1, 2]
        gate.open()
        executor = backend_of(lost).run.executor
        eventually(lambda: not executor.backlog and not executor.running)
    assert calls == [0, 1, 2]


@pytest.mark.slow
def test_a_job_that_was_claimed_ahead_is_not_lost_with_its_node_but_only_once(workers, client, sql):
    killer, bystander = client.pool("p").queue("die"), client.pool("p").queue("bystand")
    for name in "ab":
        node = workers.start(name, jobs_ahead=5, pool={"size": 1})
        node.process.wait(PATIENCE)
    assert sql("SELECT lost, status FROM tasc_job") == [(0, "doing")] * 2
    workers.start("c", pool={"size": 1, "max_lost": 0})
    assert type(killer.exception(PATIENCE)).__name__ == "WorkerDied"
    assert bystander.exception(PATIENCE) is not None


@on_postgres
def test_aqueue_stores_a_job_once_though_its_connection_has_gone(postgres, url, sql):
    async def queue_twice(pool):
        await pool.aqueue(echo, (1,))
        proxy.hang_up()
        proxy.heal()
        await asyncio.gather(*(pool.aqueue(echo, (n,)) for n in range(2, 30)))

    with Proxy(postgres, url) as proxy, tasc.Client(proxy.url) as client:
        asyncio.run(queue_twice(client.pool("p")))
    assert sql("SELECT count(*), count(DISTINCT args) FROM tasc_job") == [(29, 29)]


@on_postgres
def test_aqueue_succeeds_though_the_loop_was_held_up_past_its_timeout(client, sql):
    async def queue_and_block(pool):
        await pool.aqueue(echo, (1,))
        with stored_of(client).jobs.connections.idle_one() as database:
            database._timeout = 0.1
        queueing = asyncio.create_task(pool.aqueue(echo, (2,)))
        await asyncio.sleep(0)
        late = time.monotonic() + 0.1 + tasc_postgres._SERVER_FIRST_SECONDS
        eventually(lambda: sql("SELECT count(*) FROM tasc_job") == [(2,)])
        eventually(lambda: time.monotonic() > late)
        return await queueing

    assert asyncio.run(queue_and_block(client.pool("p"))).status == "waiting"


@on_postgres
def test_a_batch_that_is_cancelled_in_its_commit_still_leads_to_the_holder_of_its_key(
    client, url, sql
):
    pool, repeats = client.pool("p"), []
    first = pool.queue(echo, key="k")

    async def repeat():
        async with pool.batch():
            repeats.append(await pool.aqueue(echo, key="k"))

    async def cancel_it():
        with psycopg.connect(url) as rival:
            rival.execute("LOCK tasc_job_key")
            batch = asyncio.create_task(repeat())
            await asyncio.to_thread(
                eventually, lambda: sql("SELECT 1 FROM pg_locks WHERE NOT granted")
            )
            batch.cancel()
            await asyncio.wait([batch])

    asyncio.run(cancel_it())
    eventually(lambda: repeats[0].id == first.id)


def test_an_event_loop_takes_no_connection_while_a_thread_waits_for_one(client):
    client.pool("p").queue(echo)
    shared = stored_of(client).jobs.connections

    def borrow():
        with shared.idle_one() as database:
            return database is not None

    with ThreadPoolExecutor(1) as loop:
        assert loop.submit(borrow).result()
        with shared._first_in_line:
            assert not loop.submit(borrow).result()
