"""Each test blocks a piece of users' code until it ends, and waits for ours to go on."""

import asyncio
import contextlib
import logging
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import tasc
from supervisors import Actor, Child
from tasc.runtime import launcher_of
from tests.tasks.kit import Spy, count, run_program, slow, start, unread
from tests.waiting import PATIENCE, eventually


class Block:
    def __init__(self):
        self.entered, self.released, self.has_left = threading.Event(), threading.Event(), False

    def __call__(self, *_):
        self.entered.set()
        self.released.wait(3 * PATIENCE)
        self.has_left = True
        return "at last"


@pytest.fixture
def block():
    block = Block()
    yield block
    was_waited_for = block.has_left
    block.released.set()
    assert block.entered.is_set()
    assert not was_waited_for


def assert_timers_fire(rt):
    start(rt, name="ticks", interval="1ms")
    with rt.schedule("ticks", "a") as ticks:
        assert [ticks.get(PATIENCE) for _ in range(3)] == [1, 2, 3]


def test_a_log_handler_delays_no_timer_and_no_stop(block, caplog):
    handler = logging.Handler()
    handler.handle = lambda record: "task_stopped" in record.getMessage() and block()
    logging.getLogger("tasc").addHandler(handler)
    try:
        with caplog.at_level(logging.INFO, "tasc"), tasc.Runtime() as rt:
            start(rt, interval="1h", linger="1ms")
            with rt.schedule("job", "a") as lingering:
                lingering.ready(PATIENCE)
            assert block.entered.wait(PATIENCE)
            assert_timers_fire(rt)
        assert rt.wait(0)
    finally:
        logging.getLogger("tasc").removeHandler(handler)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.slow
def test_an_exceptions_str_delays_no_timer_loop_or_stop(new_runtime, block, is_async):
    def fail(*_):
        raise type("Slow", (Exception,), {"__str__": block})

    async def afail(*_):
        fail()

    with new_runtime(stop_timeout="0s") as rt:
        pool = rt.start_pool("p")
        start(rt, afail if is_async else fail, interval="1h", immediate=True)
        rt.schedule("job", "a")
        pool.submit(afail if is_async else fail)
        assert block.entered.wait(PATIENCE)
        assert pool.submit(asyncio.sleep, 0, "awake").result(PATIENCE) == "awake"
        assert rt.task("job", "a").task_id == "a"
        assert_timers_fire(rt)
    assert rt.wait(0)


def test_a_done_callback_delays_no_other_timeout_and_no_stop(block):
    pool, hang = tasc.Pool(8), lambda: tasc.current().wait()
    first = pool.queue(int, delay="1h")
    jobs = [pool.queue(hang, timeout="10ms", after_done=first) for _ in range(6)]
    for job in (*jobs, pool.queue(int, delay="1h"), pool.submit(hang)):
        job.add_done_callback(block)
    first.cancel()
    assert all(isinstance(job.exception(PATIENCE), tasc.TimedOut) for job in jobs)
    pool.stop(0)


def test_a_coroutines_done_callback_does_not_run_on_the_loop(block):
    pool = tasc.Pool()
    first = pool.queue(int, delay="1h")
    pool.queue(asyncio.sleep, (0,), after_done=first).add_done_callback(block)
    first.cancel()
    assert block.entered.wait(PATIENCE)
    assert pool.submit(asyncio.sleep, 0, "awake").result(PATIENCE) == "awake"
    pool.stop(0)


@pytest.mark.parametrize("hook", ["on_start", "on_receive", "on_stop"])
def test_a_hung_subscriber_does_not_hold_up_a_stop(block, hook):
    rt = tasc.Runtime().start()
    child = Child("hung", type("Hung", (Actor,), {hook: block}), shutdown_seconds=None)
    with ThreadPoolExecutor() as threads:
        starting = threads.submit(lambda: rt.start_child(child).tell("anything"))
        eventually(lambda: block.entered.is_set() or (hook == "on_stop" and starting.done()))
        rt.stop(0)
        assert rt.wait(0)
        assert hook != "on_start" or isinstance(starting.exception(PATIENCE), tasc.NotRunning)


@contextlib.contextmanager
def locked(url):
    tasc.Runtime(url).start().stop()
    with contextlib.closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as db:
        db.execute("BEGIN EXCLUSIVE")
        yield


def test_a_stop_during_a_start_that_waits_for_the_store_ends_both(sqlite_url):
    rt = tasc.Runtime(sqlite_url, lease="1h")
    with ThreadPoolExecutor() as threads, locked(sqlite_url):
        starting = threads.submit(rt.start)
        eventually(lambda: launcher_of(rt).engine)
        rt.stop(0)
        assert rt.wait(0)
        assert isinstance(starting.exception(PATIENCE), tasc.NotRunning)


def test_an_async_with_that_is_cancelled_as_it_starts_leaves_nothing_running(sqlite_url):
    rt = tasc.Runtime(sqlite_url, lease="1h")

    async def main():
        entering = asyncio.create_task(rt.__aenter__())
        await asyncio.sleep(0)
        entering.cancel()
        with pytest.raises(asyncio.CancelledError):
            await entering

    with locked(sqlite_url):
        asyncio.run(main())
        assert rt.wait(0)


def test_a_pools_async_with_can_be_cancelled_while_it_waits(block):
    async def main():
        async with asyncio.timeout(None) as limit, tasc.Pool() as pool:
            pool.submit(block)
            await asyncio.to_thread(block.entered.wait, PATIENCE)
            limit.reschedule(0)

    with pytest.raises(TimeoutError):
        asyncio.run(main())


def test_the_exit_stops_a_runtime_in_order_though_no_thread_can_start():
    done = run_program("""
        import atexit, _thread, threading, tasc

        class Closing(tasc.TascBehaviour):
            def run(self, task_id, state):
                return ("continue", 1, state)
            def terminate(self, task_id, state, reason):
                print(reason)

        def refuse(*_):
            raise RuntimeError("can't create new thread at interpreter shutdown")

        def forbid_threads():
            threading.Thread.start = _thread.start_new_thread = refuse

        from supervisors.actors import system
        system._STARTS_RESERVE = True  # As on Python 3.12, which this plays.
        rt = tasc.Runtime().start()
        rt.start_scheduler(Closing, interval="1h", immediate=True, timeout="1m")
        rt.schedule(Closing, "a").get(20)
        atexit.register(forbid_threads)
    """)
    assert (done.stdout, done.stderr) == ("shutdown\n", "")


def test_a_join_with_no_init_does_not_wait_for_the_run_in_progress(rt, clock):
    start(rt, Spy(slow(10, then=count)))
    rt.schedule("job", "a")
    clock.advance("13s")
    joiner = rt.schedule("job", "a", replay=True)
    clock.advance()
    assert (joiner.ready(0), unread(joiner)) == (True, [1])
    clock.advance("10s")
    assert unread(joiner) == [2]


@pytest.mark.parametrize("last_run", [2, 3])
def test_such_a_join_starts_the_task_anew_only_if_that_very_run_ends_it(rt, clock, last_run):
    run = Spy(slow(10, then=lambda *_: "stop" if len(run.calls) == last_run else ("continue", 0)))
    start(rt, run)
    rt.schedule("job", "a")
    clock.advance("13s")
    rt.schedule("job", "a", detached=True)
    clock.advance("1m")
    assert len(rt.tasks("job")) == (last_run == 2)
