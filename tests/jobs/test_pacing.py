"""Rates, pauses, the keys of groups, and listing."""

import asyncio
import concurrent.futures

import pytest

import tasc
from tests.jobs.kit import aecho, echo, fail, times_of, work
from tests.waiting import PATIENCE

pytestmark = pytest.mark.every_store


def starts_of(jobs):
    return [round(time, 3) for job in jobs for time in times_of(job, "doing")]


def test_a_rate_spaces_the_starts_after_a_burst(new_pool, clock):
    pool = new_pool(10, rate="30/minute", burst=3)
    jobs = [pool.submit(echo) for _ in range(6)]
    clock.advance("1h")
    jobs += [pool.submit(echo) for _ in range(4)]
    clock.advance("1h")
    assert starts_of(jobs) == [0, 0, 0, 2, 4, 6, 3600, 3600, 3600, 3602]


def test_a_retry_spends_a_token_and_a_cancelled_job_does_not(new_pool, clock):
    pool = new_pool(rate="1/s")
    failing = pool.queue(fail, retries=1, backoff="0s")
    clock.advance()
    cancelled, last = pool.submit(echo), pool.submit(echo)
    assert cancelled.cancel()
    clock.advance("1m")
    assert starts_of([failing, last]) == [0, 1, 2]


def test_a_paused_pool_finishes_what_runs_and_starts_the_rest_when_it_resumes(pool, clock):
    running = pool.submit(work, 5)
    clock.advance()
    pool.pause()
    held = pool.submit(echo)
    clock.advance("1m")
    assert (running.status, held.status) == ("success", "waiting")
    pool.resume()
    clock.advance()
    assert starts_of([held]) == [60]


@pytest.mark.parametrize(("retention", "held_for"), [(None, 5), ("10s", 15)])
def test_a_group_with_a_key_that_is_held_is_the_earlier_group(pool, clock, retention, held_for):
    def order(value):
        with pool.group(key=("order", 1), retention=retention) as group:
            member = group.queue(work, (5, value))
        return group, member

    first, _ = order("first")
    clock.advance(f"{held_for - 1}s")
    repeat, dropped = order("repeat")
    assert (repeat.id, repeat.jobs, dropped.status) == (first.id, first.jobs, "cancelled")
    assert pool.group_of(("order", 1)).id == first.id
    clock.advance("1s")
    later, _ = order("later")
    clock.advance("5s")
    assert (repeat.result(), later.result()) == (["first"], ["later"])


def test_a_job_and_a_group_may_have_the_same_key(pool):
    job = pool.queue(work, (1,), key="k")
    with pytest.raises(tasc.UnknownJob, match="no group with the key 'k'"):
        pool.group_of("k")
    with pool.group(key="k") as group:
        group.queue(work, (1,))
    assert pool.group_of("k").id == group.id
    assert pool.queue(work, (2,), key="k") == job


def test_jobs_are_listed_oldest_first_by_status_and_a_page_at_a_time(new_pool, clock):
    pool = new_pool(retention="1h")
    jobs = [pool.queue(fail if n % 2 else echo, (n,)) for n in range(5)]
    jobs.append(pool.queue(work, (0,), {"value": 1}, delay="1h"))
    clock.advance()
    assert pool.jobs() == jobs
    assert pool.jobs("error") == [jobs[1], jobs[3]]
    assert pool.jobs("success", limit=1, after=jobs[0]) == [jobs[2]]
    [delayed] = pool.jobs(tasc.JobStatus.DELAYED, after=jobs[1].id)
    assert (delayed.args, delayed.kwargs) == ((0,), {"value": 1})
    with pytest.raises(tasc.InvalidSetting, match="did you mean 'error'"):
        pool.jobs("eror")


def test_a_pool_is_an_executor(new_pool):
    pool = new_pool(clock=None)
    assert list(pool.map(pow, [2, 3], [3, 2], timeout=PATIENCE)) == [8, 9]
    jobs = [pool.submit(echo, 1), pool.submit(fail), pool.queue(echo, delay="1h")]
    jobs[2].cancel()
    assert concurrent.futures.wait(jobs, PATIENCE).done == set(jobs)
    later = [pool.submit(abs, -n) for n in range(20)]
    ended = concurrent.futures.as_completed(later, PATIENCE)
    assert sorted(job.result() for job in ended) == [*range(20)]


def test_a_job_that_waits_for_another_gives_up_its_worker(new_pool):
    pool = new_pool(1, clock=None)
    assert pool.submit(lambda: pool.submit(echo, 1).result(PATIENCE) + 1).result(PATIENCE) == 2


def test_each_call_has_a_twin_for_coroutines(new_pool):
    pool = new_pool(clock=None)

    async def main():
        await pool.apause()
        async with pool.batch():
            first = await pool.aqueue(aecho, (1,), retention="1h")
            second = await pool.asubmit(echo, 2)
        async with pool.group(key="k") as group:
            member = group.queue(echo, (3,))
        assert await pool.ajobs("waiting") == [first, second, member]
        assert (await pool.agroup_of("k")).id == group.id
        assert await second.acancel()
        await pool.aresume()
        assert (await (await pool.ajob(first.id)), await group) == (1, [3])
        assert not await first.aabort()

    asyncio.run(asyncio.wait_for(main(), PATIENCE))
