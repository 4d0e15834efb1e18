"""Claiming ahead, which only real time shows. The tests say what the pace is."""

import asyncio

import pytest

import tasc
from tasc.durable import pace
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
    assert "doing" in [step.status for step in behind[0].history]
    node(1, clock=None, handlers={"note": note})
    assert [(job.result(PATIENCE), job.attempts) for job in behind] == [(n, 1) for n in range(8)]
    assert (calls, slow.status) == (list(range(8)), "doing")


@pytest.mark.parametrize("limit", [{"cluster_size": 9}, {"rate": "999/s"}, {"max_lost": 0}])
def test_nothing_is_claimed_ahead_under_a_limit(node, client, gate, limit):
    jobs = [client.pool("p").queue("gate") for _ in range(3)]
    node(1, clock=None, handlers={"gate": gate}, **limit)
    gate.await_entry()
    assert [len(client.pool("p").job(job.id).history) for job in jobs] == [2, 1, 1]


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
