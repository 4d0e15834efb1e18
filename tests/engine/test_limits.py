import asyncio
import concurrent.futures
import contextlib
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

import tasc
from tasc.engine.engine import KEPT_ENDED_POOLS
from tasc.jobs import job as waiting
from tests.tasks.kit import Spy, fail, hung, play, start
from tests.waiting import PATIENCE, eventually


def test_abandoned_calls_count_by_id_across_joins(rt, clock):
    start(rt, run := Spy(hung(clock, 600)))
    for _ in range(10):
        with rt.schedule("job", "a"):
            clock.advance("2s")
    assert len(run.calls) == rt.metrics("job").abandoned == 3
    clock.advance("10m")
    rt.schedule("job", "a")
    clock.advance("1s")
    assert len(run.calls) == 4


def test_a_triggered_run_of_a_paused_task_gets_its_retries(rt, clock):
    start(rt, run := Spy(play(fail)), interval="1h", retries=3)
    rt.schedule("job", "a", detached=True)
    clock.advance()
    rt.pause("job", "a")
    rt.trigger("job", "a")
    clock.advance("24h")
    assert len(run.calls) == 2


def test_a_runtime_keeps_only_its_last_few_ended_pools():
    with tasc.Runtime() as rt:
        pools = weakref.WeakSet()
        for n in range(50):
            pools.add(rt.start_pool(f"p{n}"))
            rt.pool(f"p{n}").shutdown()
        eventually(lambda: gc.collect() is not None and len(pools) == KEPT_ENDED_POOLS)
        eventually(lambda: len(rt.tree()["pools"].children) == KEPT_ENDED_POOLS)
        assert rt.tree()["pools"]["p49"].status == "closed"


def test_a_cancelled_dependant_is_let_go_by_the_job_that_it_waited_for():
    pool = tasc.Pool()
    gate = pool.queue(int, delay="1h")
    dependant = pool.queue(int, after=gate, undo=(held := Spy()))
    held = weakref.ref(held)
    dependant.cancel()
    del dependant
    eventually(lambda: held() is None)
    pool.stop(0)


def test_the_work_of_starting_a_scheduler_does_not_grow_with_their_number():
    def lines_run_by_one_start(rt, name):
        lines = []
        sys.settrace(trace := lambda frame, event, _: lines.append(event) or trace)
        start(rt, name=name)
        sys.settrace(None)
        return len(lines)

    with tasc.Runtime() as rt, ThreadPoolExecutor(1) as thread:
        counts = [thread.submit(lines_run_by_one_start, rt, f"s{n}").result() for n in range(300)]
    assert min(counts[-10:]) < min(counts[:10]) + 100


def test_a_scheduler_works_after_many_threads_have_each_stopped_and_started_it():
    def reload(_):
        for step in lambda: rt.stop_scheduler("job"), lambda: start(rt, interval="1ms"):
            with contextlib.suppress(tasc.UnknownScheduler, tasc.InvalidSetting):
                step()

    with tasc.Runtime() as rt, ThreadPoolExecutor(8) as threads:
        for _ in range(40):
            list(threads.map(reload, range(8)))
            with contextlib.suppress(tasc.InvalidSetting):
                start(rt, interval="1ms")
            with rt.schedule("job", "a") as heard:
                assert heard.get(PATIENCE) == 1


def by_result(pool):
    return pool.submit(pow, 2, 3).result()


async def by_await(pool):
    return await pool.submit(pow, 2, 3)


async def by_gather(pool):
    return sum(await asyncio.gather(by_await(pool), pool.submit(int)))


def by_group(pool):
    with pool.group() as group:
        group.queue(pow, (2, 3))
    return group.result()[0]


@pytest.mark.parametrize("outer", [by_result, by_await, by_gather, by_group])
def test_a_job_that_waits_for_another_gives_up_its_worker(outer):
    with tasc.Pool(1) as pool:
        jobs = [pool.submit(outer, pool) for _ in range(20)]
        assert [job.result(PATIENCE) for job in jobs] == [8] * 20


def test_jobs_that_wait_for_jobs_start_few_threads():
    def outer():
        pool.submit(threading.Event().wait, 0.0002).result()
        return threading.get_ident()

    with tasc.Pool(3) as pool:
        jobs = [pool.submit(outer) for _ in range(500)]
        assert len({job.result(PATIENCE) for job in jobs}) < 100


def test_a_job_goes_on_at_once_after_its_wait_and_none_starts_until_the_pool_has_room():
    awaited, went_on, may_end = threading.Event(), threading.Event(), threading.Event()

    def outer():
        other.submit(awaited.wait, PATIENCE).result()
        went_on.set()
        may_end.wait(PATIENCE)

    with tasc.Pool() as other, tasc.Pool(1) as pool:
        pool.submit(outer)
        stand_in = pool.submit(lambda: awaited.set() or went_on.wait(PATIENCE))
        last = pool.submit(may_end.is_set)
        assert stand_in.result(PATIENCE)
        assert not concurrent.futures.wait([last], 0.05).done
        may_end.set()
        assert last.result(PATIENCE)


def test_jobs_that_wait_while_they_hold_a_lock_all_finish():
    def outer():
        with lock:
            return other.queue(int, delay="5ms").result()

    lock = threading.Lock()
    with tasc.Pool(2) as other, tasc.Pool(2) as pool:
        assert [job.result(PATIENCE) for job in [pool.submit(outer) for _ in range(6)]] == [0] * 6


def test_only_so_many_jobs_give_way_while_they_wait_for_a_running_one(monkeypatch):
    monkeypatch.setattr(waiting, "MAX_WAITING", 5)
    with tasc.Pool(2) as pool:
        slow = pool.submit((gate := threading.Event()).wait, PATIENCE)
        eventually(slow.running)
        jobs = [pool.submit(slow.result) for _ in range(20)]
        eventually(lambda: sum(job.running() for job in jobs) == 6)
        assert pool._backend.dispatcher.executor.slots.lent == 5
        gate.set()
