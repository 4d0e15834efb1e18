"""A pool as a `concurrent.futures.Executor`. What takes `executor` holds for both kinds."""

import asyncio
import concurrent.futures as futures
import functools
import sys
import threading

import pytest

import tasc
from tests.jobs.kit import aecho, afail, echo, events, fail, work
from tests.waiting import PATIENCE, eventually


@pytest.fixture(params=[tasc.Pool, futures.ThreadPoolExecutor])
def executor(request, gate):
    with request.param(2) as executor:
        yield executor
        gate.open()


def occupy(executor, gate):
    running = [executor.submit(gate, n) for n in range(2)]
    for _ in running:
        gate.await_entry()
    return running


def test_submit_gives_a_future_and_passes_any_keyword(executor):
    future = executor.submit(dict, fn=1, timeout=2, self=3)
    assert isinstance(executor, futures.Executor)
    assert isinstance(future, futures.Future)
    assert future.result() == {"fn": 1, "timeout": 2, "self": 3}


def test_a_crash_costs_only_its_own_job(executor):
    crashes = [executor.submit(each) for each in (fail, sys.exit, None)]
    assert [type(job.exception()) for job in crashes] == [ValueError, SystemExit, TypeError]
    assert executor.submit(echo, 1).result() == 1


def test_a_wait_that_times_out_leaves_the_job_alone(executor, gate):
    future = executor.submit(gate, 1)
    for wait in future.result, future.exception:
        with pytest.raises(TimeoutError):
            wait(0.001)
    gate.open()
    assert future.result() == 1


def test_map_keeps_the_order_and_raises_in_place(executor):
    assert list(executor.map(pow, range(200), [2] * 200)) == [n * n for n in range(200)]
    results = executor.map(int, ["1", "x"])
    assert next(results) == 1
    with pytest.raises(ValueError, match="invalid literal"):
        next(results)


def test_a_map_that_times_out_cancels_the_rest(executor, gate):
    ran = []
    occupy(executor, gate)
    with pytest.raises(TimeoutError):
        list(executor.map(ran.append, range(3), timeout=0.001))
    gate.open()
    executor.shutdown()
    assert ran == []


@pytest.mark.parametrize(
    ("return_when", "function"), [(futures.FIRST_COMPLETED, echo), (futures.FIRST_EXCEPTION, fail)]
)
def test_wait_returns_when_asked(executor, gate, return_when, function):
    slow, quick = executor.submit(gate), executor.submit(function)
    assert futures.wait([slow, quick], return_when=return_when) == ({quick}, {slow})
    assert futures.wait([slow, quick], timeout=0.001) == ({quick}, {slow})
    gate.open()
    assert futures.wait([slow, quick]) == ({slow, quick}, set())


def test_as_completed_yields_in_the_order_of_the_ends(executor, gate):
    slow, quick = executor.submit(gate), executor.submit(echo)
    ends = futures.as_completed([slow, quick])
    assert next(ends) is quick
    gate.open()
    assert list(ends) == [slow]


def test_run_in_executor_gives_results_and_errors_and_passes_on_a_cancellation(executor, gate):
    ran = []

    async def main():
        run = functools.partial(asyncio.get_running_loop().run_in_executor, executor)
        assert await run(pow, 2, 3) == 8
        with pytest.raises(ValueError, match="out of stock"):
            await run(fail)
        occupy(executor, gate)
        run(ran.append, 1).cancel()
        await asyncio.sleep(0)

    asyncio.run(main())
    gate.open()
    executor.shutdown()
    assert ran == []


def test_shutdown_lets_the_backlog_run_and_waits_for_callbacks(executor):
    ends = []
    for n in range(100):
        executor.submit(echo, n).add_done_callback(lambda future: ends.append(future.result()))
    executor.shutdown()
    assert sorted(ends) == [*range(100)]


def test_shutdown_can_cancel_the_backlog_and_not_wait(executor, gate):
    running, waiting = occupy(executor, gate), executor.submit(echo)
    executor.shutdown(wait=False, cancel_futures=True)
    assert waiting.cancelled()
    gate.open()
    assert [future.result() for future in running] == [0, 1]


def test_a_cancellation_wakes_wait_and_as_completed(pool):
    for wait in (lambda jobs: futures.wait(jobs).done, futures.as_completed):
        job = pool.queue(echo, delay="1h")
        with futures.ThreadPoolExecutor(1) as other:
            waited = other.submit(lambda wait=wait, job=job: list(wait([job])))
            eventually(lambda job=job: job._waiters)
            job.cancel()
            assert waited.result() == [job]


def test_at_most_size_jobs_run_and_the_rest_start_in_order(new_pool, clock):
    pool = new_pool(3)
    jobs = [pool.submit(work, 1) for _ in range(8)]
    for running in jobs[:3], jobs[3:6], jobs[6:]:
        clock.advance()
        assert [job for job in jobs if job.running()] == running
        clock.advance("1s")


def test_the_default_size_lets_a_hundred_jobs_block_together():
    meeting = threading.Barrier(100)
    with tasc.Pool() as pool:
        assert sorted(pool.map(meeting.wait, [PATIENCE] * 100)) == [*range(100)]


def test_a_callback_that_raises_is_logged_and_stops_nothing(pool, clock, logs):
    job, ends = pool.submit(work, 1), []
    job.add_done_callback(fail)
    job.add_done_callback(ends.append)
    dependant = pool.queue(echo, after=job)
    clock.advance("1s")
    assert (ends, dependant.status) == ([job], "success")
    assert len(events(logs, "job_callback_failed")) == 1


def test_shutdown_lets_delays_and_retries_run_their_course(pool, clock):
    delayed, flaky = pool.queue(echo, delay="1h"), pool.queue(fail, retries=2)
    pool.shutdown(wait=False)
    clock.advance("1h")
    assert (delayed.status, flaky.attempts) == ("success", 3)


def test_a_job_or_its_callback_cannot_wait_for_its_own_pool(pool, clock, logs):
    for end in pool.shutdown, pool.stop:
        with pytest.raises(tasc.TascError, match="would wait for itself"):
            pool.submit(end).result()
    pool.submit(work, 1).add_done_callback(lambda _: pool.shutdown())
    clock.advance("1s")
    assert "would wait for itself" in str(events(logs, "job_callback_failed")[0]["exc_info"])


def test_stop_cancels_the_backlog_and_signals_the_running_jobs(new_pool, clock):
    pool = new_pool(1)
    polite = pool.submit(lambda: tasc.current().wait())
    backlog = [pool.submit(echo), pool.queue(echo, delay="1h"), pool.queue(echo, after=polite)]
    clock.advance()
    assert pool.stop(PATIENCE) == []
    assert polite.result(0) is True
    assert [job.status for job in backlog] == ["cancelled"] * 3


def test_stop_aborts_names_and_returns_the_jobs_that_outlast_it(pool, clock, logs):
    deaf = pool.submit(clock.sleep, 60)
    clock.advance()
    assert pool.stop(0.01) == [deaf]
    assert deaf.cancelled()
    assert [entry["job"] for entry in events(logs, "job_aborted_at_stop")] == [deaf.id]
    assert pool.stop() == []


def test_a_pool_that_is_dropped_finishes_its_jobs_and_ends_its_threads(clock):
    job = tasc.Pool(1, clock=clock).queue(aecho, (1,), delay="1s")
    clock.advance("1s")
    assert job.result() == 1


# Coroutines


@pytest.mark.parametrize("function", [aecho, functools.partial(aecho), lambda n: aecho(n)])
def test_whatever_returns_a_coroutine_is_awaited(pool, function):
    assert pool.submit(function, 1).result() == 1


def test_coroutines_count_towards_the_size_and_are_retried(new_pool, clock):
    pool = new_pool(2)
    naps = [pool.submit(lambda: tasc.current().asleep(1)) for _ in range(3)]
    failing = pool.queue(afail, retries=1)
    clock.advance()
    assert [job.status for job in naps] == ["doing", "doing", "waiting"]
    clock.advance("2s")
    assert (type(failing.exception(0)), failing.attempts) == (ValueError, 2)


def test_a_coroutine_is_cancelled_at_its_timeout(pool, clock):
    seen = []

    async def hang():
        try:
            await tasc.current().asleep()
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            seen.append("cancelled")
            raise

    job = pool.queue(hang, timeout="1s")
    clock.advance("1s")
    assert eventually(lambda: seen) == ["cancelled"]
    assert isinstance(job.exception(), tasc.TimedOut)


def test_a_waiter_that_gives_up_does_not_cancel_the_job(pool, clock):
    job = pool.queue(echo, (1,), delay="1s")

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(job, 0.001)
        assert job.status == "delayed"
        return await asyncio.gather(job, clock.aadvance("1s"))

    assert asyncio.run(main()) == [1, None]


def test_blocking_on_the_loop_of_the_pool_is_refused(pool):
    async def impatient():
        pool.queue(echo, delay="1h").result()

    with pytest.raises(tasc.TascError, match="await job"):
        pool.submit(impatient).result()


def test_async_with_waits_for_the_jobs_while_the_loop_goes_on(gate):
    async def main():
        async with tasc.Pool(1) as pool:
            job = pool.submit(gate, 1)
            asyncio.get_running_loop().call_soon(gate.open)
        return job.result(0)

    assert asyncio.run(main()) == 1
