import threading

import pytest

import tasc
from tests.jobs.kit import echo, path_of, succeed_on, times_of, work
from tests.waiting import PATIENCE

pytestmark = pytest.mark.every_store

SOON = {"key": "k", "debounce": "5s"}


def test_the_job_starts_after_the_last_repeat_with_its_arguments(pool, clock):
    jobs = []
    for n in range(3):
        jobs.append(pool.queue(echo, (n,), **SOON))
        clock.advance("4s")
    assert (jobs[0].args, jobs[0].status) == ((2,), "delayed")
    clock.advance("1s")
    assert jobs == [jobs[0]] * 3
    assert (jobs[0].result(0), times_of(jobs[0], "doing")) == (2, [13])


def test_of_the_repeats_in_a_batch_the_last_counts(pool, clock):
    for _ in range(2):
        with pool.batch():
            jobs = [pool.queue(echo, (n,), **SOON) for n in range(3)]
    clock.advance("5s")
    assert [job.result(0) for job in jobs] == [2, 2, 2]


def test_one_more_follows_a_job_that_runs(pool, clock):
    first = pool.queue(work, (60, "old"), **SOON)
    clock.advance("10s")
    second = pool.queue(work, (1, "newer"), **SOON)
    clock.advance("10s")
    assert pool.queue(work, (1, "newest"), **SOON) == second != first
    clock.advance("2m")
    assert (first.result(0), second.result(0), times_of(second, "doing")) == ("old", "newest", [65])
    assert path_of(second) == "delayed blocked delayed blocked waiting doing success"


def test_one_more_follows_a_job_that_is_retried_and_fails(pool, clock):
    first = pool.queue(succeed_on, (3,), retries=1, backoff="1m", **SOON)
    clock.advance("10s")
    second = pool.queue(succeed_on, (1,), **SOON)
    clock.advance("2m")
    assert (first.exception(0) is None, times_of(second, "success")) == (False, [65])


def test_a_job_that_is_retained_swallows_no_later_change(pool, clock):
    jobs = []
    for n in range(2):
        jobs.append(pool.queue(echo, (n,), retention="1h", **SOON))
        clock.advance("5s")
    assert [job.result(0) for job in jobs] == [0, 1]


def test_a_job_that_is_ready_is_put_off_again_and_gives_up_its_seat(pool, clock):
    pool.pause()
    job = pool.queue(echo, (1,), partition="a", **SOON)
    clock.advance("5s")
    behind = pool.queue(echo, partition="a")
    assert pool.queue(echo, (2,), partition="a", **SOON) == job
    pool.resume()
    clock.advance("5s")
    assert (job.result(0), times_of(job, "doing"), times_of(behind, "doing")) == (2, [10], [5])


def test_a_job_can_queue_its_own_successor(pool, clock):
    runs = []

    def again(n):
        runs.append(n)
        if n:
            pool.queue(again, (n - 1,), **SOON)

    pool.queue(again, (2,), **SOON)
    clock.advance("15s")
    assert runs == [2, 1, 0]


@pytest.mark.slow
def test_racing_repeats_lose_no_change_and_never_overlap(new_pool):
    pool, running, changes, seen = new_pool(clock=None), threading.Lock(), [], []

    def reindex():
        assert running.acquire(blocking=False)
        seen.append(len(changes))
        work(0.003)
        running.release()

    def edit():
        for _ in range(40):
            changes.append(None)
            jobs.append(pool.queue(reindex, key="k", debounce="1ms"))

    jobs = [pool.queue(reindex, key="k", debounce="1ms")]
    threads = [threading.Thread(target=edit) for _ in range(3)]
    for step in threading.Thread.start, threading.Thread.join:
        list(map(step, threads))
    assert [job.result(PATIENCE) for job in jobs] == [None] * 121
    assert seen[-1] == 120


@pytest.mark.parametrize(
    "options",
    [
        {"debounce": "5s"},
        {"debounce": "5s", "once": "k"},
        SOON | {"debounce": "0s"},
        SOON | {"debounce": "soon"},
        SOON | {"delay": "1s"},
    ],
)
def test_a_bad_debounce_is_refused(pool, options):
    with pytest.raises(tasc.InvalidSetting, match="debounce"):
        pool.queue(echo, **options)


def test_a_debounced_job_waits_for_no_other(pool):
    other = pool.queue(echo)
    for link in {"after": other}, {"after_done": other}, {"args": (other,)}:
        with pytest.raises(tasc.InvalidSetting, match="cannot wait for other jobs"):
            pool.queue(echo, **link, **SOON)


def test_a_repeat_after_a_cancelled_follower_still_waits_for_the_job_that_runs(pool, clock):
    pool.queue(work, (60,), **SOON)
    clock.advance("10s")
    assert pool.queue(work, (1,), **SOON).cancel()
    third = pool.queue(work, (1,), **SOON)
    clock.advance("2m")
    assert times_of(third, "doing") == [65]
