import asyncio
import dataclasses
import fcntl
import functools
import inspect
import sqlite3

import pytest

import tasc
from tasc.admin.job_lists import problems
from tests.cluster.proxy import Proxy
from tests.durable.stage import Order, calls, note, on_postgres, on_sqlite, unstorable
from tests.jobs.kit import Gate, echo, events, fail, path_of
from tests.waiting import PATIENCE, eventually

HOSTILE = "'; DROP TABLE tasc_job; -- :now {id} %s $1 \\ \0 \udc80 é"


def test_a_durable_pool_needs_a_store():
    with pytest.raises(tasc.InvalidSetting, match="needs a store"):
        tasc.Pool(durable=True, handlers=[echo])
    with tasc.Runtime() as rt:
        with pytest.raises(tasc.InvalidSetting, match="needs a store"):
            rt.start_pool("p", durable=True, handlers=[echo])
        with pytest.raises(tasc.TascError, match="has no store"):
            _ = rt.client


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"durable": True}, "list the functions"),
        ({"handlers": [echo]}, "durable=True"),
        ({"cluster_size": 3}, "durable=True"),
        ({"durable": True, "handlers": [lambda: 1]}, "in a dict"),
        ({"durable": True, "handlers": [calls.append, Gate().open]}, "in a dict"),
        ({"durable": True, "handlers": echo}, "a list of functions"),
        ({"durable": True, "handlers": [], "max_backlog": 1}, "no limit"),
        ({"durable": True, "handlers": [], "types": [int]}, "dataclasses"),
        ({"rate": 100}, "100/s"),
        ({"rate": "0/s"}, "above 0"),
        ({"burst": 5}, "needs a rate"),
    ],
)
def test_a_bad_setting_of_a_durable_pool_is_refused(sqlite_url, settings, remedy):
    with tasc.Runtime(sqlite_url) as rt, pytest.raises(tasc.InvalidSetting, match=remedy):
        rt.start_pool("p", **settings)


@on_sqlite
@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"function": print}, "add it to the pool's handlers"),
        ({"function": "ecko"}, "did you mean 'echo'"),
        ({"undo": print}, "undo = .* handlers"),
        ({"reschedule_if": "ready"}, "no handler 'ready'"),
        ({"args": (object(),)}, "cannot keep a value of type object"),
        ({"kwargs": {"value": Gate}}, "cannot keep"),
        ({"args": ("x" * 2**21,)}, "at most 1 MiB"),
        ({"key": object()}, "key = .* cannot keep"),
        ({"connection": sqlite3}, "after your transaction has committed"),
        ({"pool": "other"}, "for a group's members"),
        ({"after": 3}, "only for durable jobs"),
        ({"retrys": 1}, "did you mean 'retries'"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_a_bad_job_is_refused_and_stores_nothing(node, sql, options, remedy):
    pool = node()
    with pytest.raises(tasc.InvalidSetting, match=remedy):
        pool.queue(**{"function": echo, **options})
    with pool.batch(), pytest.raises(tasc.InvalidSetting, match=remedy):
        pool.queue(**{"function": echo, "key": "k", **options})
    assert sql("SELECT id FROM tasc_job UNION ALL SELECT job FROM tasc_job_key") == []


@on_sqlite
def test_a_job_waits_only_for_what_is_sure_to_be_in_its_own_store(node, url):
    pool = node()
    with tasc.Pool() as memory, tasc.Client(url, namespace="other") as other:
        with pytest.raises(tasc.InvalidSetting, match="only for durable jobs"):
            pool.queue(echo, (memory.submit(echo),))
        with pytest.raises(tasc.InvalidSetting, match="cannot wait for a durable"):
            memory.queue(echo, after=pool.submit(echo))
        for foreign in (memory, other.pool("p")):
            with pool.group() as group, pytest.raises(tasc.InvalidSetting, match="of this store"):
                group.queue(echo, pool=foreign)
        with pytest.raises(tasc.InvalidSetting, match="another store or namespace"):
            pool.queue(echo, after=other.pool("p").submit(echo))
    with pool.batch(), pytest.raises(tasc.InvalidSetting, match="until its `with` block ends"):
        pool.queue(echo, after=pool.queue(echo, key="may be another job's"))


@on_sqlite
def test_a_blocking_call_on_an_event_loop_names_its_twin(client):
    pool = client.pool("p")
    job = pool.submit(echo)
    twins = {
        "aqueue": lambda: pool.queue(echo),
        "asubmit": lambda: pool.submit(echo),
        "ajobs": pool.jobs,
        "acancel": job.cancel,
        "await": job.result,
        "async with": pool.group().__enter__,
    }

    async def main():
        for twin, call in twins.items():
            with pytest.raises(tasc.TascError, match=twin):
                call()

    asyncio.run(main())
    assert pool.jobs() == [job]


def test_names_keys_arguments_and_errors_stay_data(node, clock, logs):
    name = "'; DROP TABLE tasc_job; -- :now {id} %s $1 \\ é"

    def complain(text):
        raise ValueError(text)

    pool = node(name=name, handlers={name: echo, "complain": complain})
    job = pool.queue(name, (HOSTILE,), key=HOSTILE, retention="1h")
    failed = pool.queue(complain, (job,), key=(HOSTILE * 100, Order(1)))
    clock.advance()
    assert (job.result(), pool.queue(name, key=HOSTILE)) == (HOSTILE, job)
    assert "DROP TABLE" in str(failed.exception())
    with pytest.raises(tasc.UnknownJob):
        pool.job(HOSTILE)


def test_after_a_rollback_a_job_with_a_new_argument_waits_and_undoes_nothing(node, clock):
    old = node(handlers={"note": note, "ship": lambda order: order})
    with old.group("undo") as group:
        charge = group.queue("note", ("charged",), undo="note")
        group.queue("ship", (1,), {"express": True}, after=charge)
    clock.advance("10m")
    assert ([job.status for job in group.jobs], calls) == (["success", "reschedule"], ["charged"])
    [problem] = problems(old.runtime._engine.stored().jobs)
    assert "unexpected keyword argument 'express'" in problem
    old.runtime.stop()
    node(handlers={"note": note, "ship": lambda order, express=False: express})
    clock.advance("1m")
    assert group.result(20) == ["charged", True]


def test_a_job_that_puts_itself_off_once_it_can_be_read_is_no_problem(node, clock):
    def ship(order, express):
        raise tasc.Reschedule("1h")

    old = node(handlers={"ship": lambda order: order})
    job = old.submit("ship", 1, True)
    clock.advance()
    assert len(list(problems(old.runtime._engine.stored().jobs))) == 1
    new = node(handlers={"ship": ship})
    old.runtime.stop()
    clock.advance("1m")
    assert list(problems(new.runtime._engine.stored().jobs)) == []
    assert new.job(job.id).status == "reschedule"


def test_arguments_that_do_not_fit_a_given_function_are_refused_at_once(node):
    with pytest.raises(tasc.InvalidSetting, match="too many positional arguments"):
        node().submit(note, 1, 2)


def test_an_undo_unknown_that_cannot_take_the_arguments_is_refused_at_once(node):
    refusal = pytest.raises(tasc.InvalidSetting, match=r"undo_unknown.*the job's own arguments")
    with refusal, node(handlers=[note, divmod]).group(on_error="undo") as group:
        group.queue(divmod, (1, 2), undo_unknown=note)


def test_a_pool_that_no_node_has_is_a_problem_unless_it_is_paused(node):
    runtime = node().runtime
    (sms := runtime.client.pool("sms")).submit("note")
    store = runtime._engine.stored().jobs
    [problem] = problems(store)
    assert problem.startswith("pool sms has ready jobs of note, which no live node can run; start")
    sms.pause()
    assert list(problems(store)) == []


def test_a_job_that_this_node_cannot_read_is_kept_and_runs_on_one_that_can(node, clock, logs):
    new = node(name="other").runtime.client.pool("p")
    old = node(handlers=[echo], types=[])
    jobs = [new.submit(note, 1), new.submit(echo, Order(2)), new.queue(echo, (3,), undo=note)]
    plain = old.submit(echo, 4)
    clock.advance("10m")
    assert (path_of(jobs[0]), old.jobs("reschedule"), plain.result()) == ("waiting", jobs[1:], 4)
    assert [job.attempts for job in jobs] == [0, 0, 0]
    assert path_of(jobs[1]).count("doing") == 15  # Its wait doubles, up to a minute.
    complaints = " ".join(entry["error"] for entry in events(logs, "job_unreadable"))
    assert "no handler 'tests.durable.stage.note'" in complaints
    assert "add that class to the pool's types" in complaints
    old.shutdown()
    node()
    clock.advance("1m")
    assert [job.result(0) for job in jobs] == [1, Order(2), 3]


@pytest.mark.parametrize(
    "damage",
    [
        "args = '[['",
        "args = '7'",
        "options = '{\"colour\": 1}'",
        "takes = '[1]'",
    ],
)
def test_a_damaged_job_is_kept_and_listed_and_holds_up_no_other(node, clock, sql, damage):
    pool = node()
    damaged = pool.queue(note, ("damaged",), delay="1s")
    sql(f"UPDATE tasc_job SET {damage}, history = 'x@y'")
    sound = pool.queue(note, ("sound",), delay="1s")
    clock.advance("1m")
    assert (pool.jobs(), calls, damaged.done()) == ([damaged, sound], ["sound"], False)


def test_a_result_that_cannot_be_stored_does_not_make_the_job_run_again(node, clock, logs):
    pool = node(retries=3)
    job = pool.submit(unstorable)
    following, taking = pool.queue(echo, after=job), pool.queue(echo, (job,), retries=0)
    with pool.group("undo") as group:
        group.queue(fail, after=group.queue(unstorable, ("arg",), undo=note, undo_unknown=note))
    clock.advance("1m")
    assert (job.status, following.status, taking.status) == ("success", "success", "error")
    assert (group.status, calls) == ("undone", ["ran", "ran", "arg"])
    with pytest.raises(tasc.BadResult, match=r"succeeded, but .* of type object"):
        job.result()
    assert len(events(logs, "job_result_not_stored")) == 2


def test_a_client_that_lacks_the_type_of_a_result_says_so(node, clock, url):
    job = node().submit(echo, Order(1))
    clock.advance()
    with tasc.Client(url) as bare, pytest.raises(tasc.StoreError, match="the client's types"):
        bare.pool("p").job(job.id).result()


@on_postgres
@pytest.mark.parametrize("outage", ["hang_up", "go_silent"])
def test_while_the_store_is_down_queue_raises_and_outcomes_wait(
    node, postgres, url, client, outage, monkeypatch, logs
):
    monkeypatch.setattr("tasc.durable.job_store.TIMEOUT", 1.1)
    with Proxy(postgres, url) as proxy:
        gate = Gate()
        pool = node(clock=None, url=proxy.url, handlers={"gate": gate})
        job = pool.queue("gate", ("kept",))
        gate.await_entry()
        getattr(proxy, outage)()
        gate.open()
        with pytest.raises(tasc.StoreError, match=r"store postgresql://tasc:\*\*\*@.* fails"):
            pool.queue("gate")
        if outage == "hang_up":
            assert eventually(lambda: events(logs, "job_store_failed"))
        proxy.heal()
        found = client.pool("p").job(job.id)
        assert (found.result(PATIENCE), path_of(found)) == ("kept", "waiting doing success")
        pool.runtime.stop()


@on_sqlite
@pytest.mark.slow
def test_a_file_that_another_process_holds_makes_queue_raise(client, url, monkeypatch):
    monkeypatch.setattr("tasc.durable.job_store.TIMEOUT", 0.1)
    client.pool("p").submit(echo)
    with open(url.removeprefix("sqlite:///") + "-locks/turn") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(tasc.StoreError, match="held its lock"):
            client.pool("p").submit(echo)
    assert len(client.pool("p").jobs()) == 1


@dataclasses.dataclass(frozen=True)
class Greeter:
    greetings: list

    def __call__(self, name):
        return [*self.greetings, name]


def test_a_handler_whose_hash_raises_is_run(node):
    greeter = Greeter(["hello"])
    assert node(handlers={"greet": greeter}).submit(greeter, "you").result(20) == ["hello", "you"]


def test_a_wrapper_that_shows_the_inner_signature_may_supply_an_argument(node):
    def inner(session, value):
        return [session, value]

    @functools.wraps(inner)
    def wrapper(*args):
        return inner("session", *args)

    wrapper.__signature__ = inspect.signature(inner)
    pool = node(handlers={"wrapper": wrapper, "partial": functools.partial(wrapper)})
    jobs = [pool.submit(wrapper, 1), pool.submit("partial", 1)]
    assert [job.result(20) for job in jobs] == [["session", 1]] * 2
