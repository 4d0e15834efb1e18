"""A client's calls for tasks."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import tasc
from tests.store.stage import Point
from tests.tasks.kit import Spy, at, fail

HOUR = 3600


@pytest.fixture
def client(nodes, clock):
    with tasc.Runtime(nodes.url, namespace=nodes.namespace, clock=clock).client as client:
        yield client


def test_a_task_is_dormant_until_a_node_has_its_scheduler(nodes, client, clock):
    client.schedule("job", 42, ["report"], cron="0 6 * * *", timezone="Asia/Tokyo")
    task = client.task("job", 42)
    assert (task.status, task.next_due, task.detached) == ("dormant", at(21 * HOUR), True)
    assert (task.schedule, client.nodes()) == ("at 06:00 every day (Asia/Tokyo)", [])
    nodes.start("a", init=(init := Spy(("ok", 0))))
    clock.advance("22h")
    task = client.task("job", 42)
    assert (task.status, task.owner, task.state) == ("remote", "a", 1)
    assert (task.last_success, task.next_due) == (at(21 * HOUR), at(45 * HOUR))
    assert init.calls == [(42, ["report"], None, None)]
    assert [(run.task_id, run.node) for run in client.history("job", 42)] == [(42, "a")]
    assert (client.schedulers(), client.nodes(), client.pools()) == (["job"], ["a"], [])


def test_it_steers_a_task_that_a_node_runs(nodes, client, clock):
    dues = []
    [a] = nodes.start("a", lambda *_: dues.append(tasc.current().due) or ("continue", 0))
    client.schedule("job", "t", interval="1h")
    clock.advance("30m")
    client.reschedule("job", "t", interval="2h")
    clock.advance("2h")
    client.pause("job", "t")
    client.trigger("job", "t", due=at(-5))
    clock.advance("10h")
    assert (client.task("job", "t").status, dues) == ("paused", [at(2.5 * HOUR), at(-5)])
    client.resume("job", "t")
    clock.advance()
    client.stop_task("job", "t")
    clock.advance()
    assert (len(dues), a.tasks("job")) == (3, [])
    for call in (client.task, client.pause, client.trigger, client.stop_task, client.reschedule):
        with pytest.raises(tasc.UnknownTask, match="no task 't' of scheduler 'job'"):
            call("job", "t")


def test_an_edit_while_no_node_is_up_governs_from_its_own_time(nodes, client, clock):
    dues, settings = [], {"interval": None, "cron": "@hourly", "misfire": "all"}
    run = Spy(lambda *_: dues.append(tasc.current().due) or ("continue", 0))
    client.schedule("job", "t")
    nodes.stop(*nodes.start("a", run, **settings))
    clock.advance("2h 10m")
    client.reschedule("job", "t", cron="30 * * * *")
    clock.advance("2h")
    nodes.start("b", run, **settings)
    assert dues == [at(hours * HOUR) for hours in (1, 2, 2.5, 3.5)]


def test_a_history_stays_for_a_week_after_its_task_has_stopped(nodes, client, clock):
    nodes.start("a", interval="100d", immediate=True)
    for id in ("stopped", "revived", "live"):
        client.schedule("job", id)
    clock.advance("30d")
    client.stop_task("job", "stopped")
    client.stop_task("job", "revived")
    client.schedule("job", "revived")
    for days, ids in (("6d 23h", {"stopped", "revived", "live"}), ("2h", {"revived", "live"})):
        clock.advance(days)
        nodes.settle()
        assert {run.task_id for run in client.history("job")} == ids


def test_an_init_that_fails_leaves_no_task_and_shows_in_the_history(nodes, client, clock):
    nodes.start("ab", init=(init := Spy(fail)), placement="spread")
    client.schedule("job", "t", ["bad"])
    clock.advance("1m")
    [run] = client.history("job", "t", failed=True)
    assert (client.tasks("job"), len(init.calls), "boom" in run.error) == ([], 1, True)


def test_tasks_come_a_page_at_a_time(nodes, client, monkeypatch):
    monkeypatch.setattr("tasc.cluster.store.FIRST_PAGE", 1)
    monkeypatch.setattr("tasc.cluster.store.PAGE", 3)
    ids = [1, 10, "a", "a b", "A", "a\tb", "é", ("a", 1), "x" * 900]
    for id in ids:
        client.schedule("job", id)
        client.schedule("job 2", id)
    for _ in range(5):
        client.trigger("job", "a")
    client.pause("job", 10)
    found = client.tasks("job", limit=2)
    while page := client.tasks("job", limit=2, after=found[-1]):
        found += page
    assert sorted(map(repr, (task.task_id for task in found))) == sorted(map(repr, ids))
    assert [task.task_id for task in client.tasks("job", "paused")] == [10]
    assert client.schedulers() == ["job", "job 2"]


def test_the_order_of_a_databases_text_does_not_matter(postgres):
    url = postgres.new_database(
        "TEMPLATE template0 LOCALE_PROVIDER icu ICU_LOCALE 'en-u-ka-shifted'"
    )
    with tasc.Client(url) as client:
        for scheduler, id in [("a", "b"), ("a", "B c"), ("ab", "x"), ("A", "b"), ("a b", 1)]:
            client.schedule(scheduler, id)
        assert [task.task_id for task in client.tasks("a")] == ["B c", "b"]
        assert client.schedulers() == ["A", "a", "a b", "ab"]


def test_a_client_without_the_types_still_shows_a_state(nodes, client, clock):
    [a] = nodes.start("a", lambda *_: ("continue", Point(1)), types=[Point], immediate=True)
    a.client.schedule("job", "t", Point(0))
    clock.advance()
    assert (a.client.task("job", "t").state, repr(client.task("job", "t").state)) == (
        Point(1),
        "Point(x=1, y=0)",
    )
    client.schedule("job", "u", Point(0))
    clock.advance()
    assert a.client.task("job", "u").state == Point(1)


def test_edits_that_race_are_all_made(client):
    client.schedule("job", "t")
    changes = [{"cron": "@daily"}, {"timezone": "Asia/Tokyo"}, {"start": at(0)}, {"end": at(9)}]
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda change: client.reschedule("job", "t", **change), changes))
    assert client.task("job", "t").schedule.startswith("at 00:00 every day (Asia/Tokyo), from ")
    with pytest.raises(tasc.InvalidSetting, match="before start"):
        client.reschedule("job", "t", start=at(10))
    assert "until" in asyncio.run(client.atask("job", "t")).schedule


def test_a_config_file_gives_a_task_its_schedule(nodes, clock, tmp_path):
    (tmp_path / "tasc.toml").write_text(
        f'[runtime]\nstore = "{nodes.url}"\nnamespace = "{nodes.namespace}"\n'
        '[schedulers.job]\nfunction = "time:time"\ninterval = "1s"\ntimeout = "1s"\n'
        'tasks = [{ id = "a", cron = "@daily", start = 2025-02-01T00:00:00Z }]\n'
    )
    rt = nodes.adopt(tasc.Runtime.from_config(tmp_path / "tasc.toml", clock=clock))
    assert rt.task("job", "a").next_due == at(31 * 24 * HOUR)


def test_a_batch_stores_its_tasks_and_jobs_in_one_commit(client):
    pool = client.pool("mail")
    first = pool.queue("send", key="k")
    with client.batch():
        for id in range(3):
            client.schedule("job", id, cron="@daily")
        with pool.batch():
            client.schedule("job", 0, cron="@hourly")
            new, repeat = pool.queue("send"), pool.queue("send", key="k")
        assert (client.tasks("job"), len(pool.jobs())) == ([], 1)
    assert [(task.task_id, task.next_due) for task in client.tasks("job")] == [
        (0, at(HOUR)),
        (1, at(24 * HOUR)),
        (2, at(24 * HOUR)),
    ]
    assert ([job.id for job in pool.jobs()], repeat.id) == ([first.id, new.id], first.id)


def test_a_batch_that_raises_or_is_refused_stores_nothing(nodes, client):
    def schedule_and_queue(then):
        with client.batch():
            client.schedule("job", "new")
            client.pool("mail").queue("send")
            then()

    with pytest.raises(ValueError, match="boom"):
        schedule_and_queue(fail)
    client.schedule("job", "damaged")
    nodes.execute(
        "UPDATE tasc_task SET roster = 'junk' WHERE key = :prefix || :key", key='"job"\t"damaged"'
    )
    with pytest.raises(tasc.StoreError, match="'damaged' of scheduler 'job' cannot be read"):
        schedule_and_queue(lambda: client.schedule("job", "damaged"))
    assert [task.task_id for task in client.tasks("job")] == ["damaged"]
    assert client.pool("mail").jobs() == []


def test_a_batch_in_a_coroutine_takes_the_calls_of_its_own_asyncio_task(client):
    async def schedule():
        async with client.batch():
            await client.aschedule("job", "inside")
            await asyncio.create_task(client.aschedule("job", "beside"))
            return await client.atasks("job")

    assert [task.task_id for task in asyncio.run(schedule())] == ["beside"]
    assert [task.task_id for task in client.tasks("job")] == ["beside", "inside"]


def test_a_pools_batch_takes_no_task(client):
    with client.pool("mail").batch():
        client.schedule("job", "t")
        assert client.task("job", "t").status == "dormant"
