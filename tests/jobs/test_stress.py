"""Real threads on the real clock, switching as often as the interpreter will."""

import collections
import concurrent.futures as futures
import contextlib
import itertools
import random
import threading

import pytest

import tasc
from tasc.jobs.lifecycle import MOVES, UNDER_WAY
from tests.jobs.kit import aecho, echo, fail, succeed_on, work
from tests.waiting import PATIENCE, eventually

pytestmark = pytest.mark.usefixtures("hasty_switching")


@pytest.fixture(autouse=True)
def _no_fault_of_the_pool_is_logged(logs):
    yield
    faults = ("worker_failed", "timer_failed", "job_callback_failed")
    assert [entry for entry in logs if entry["event"] in faults] == []


def together(*functions):
    start = threading.Barrier(len(functions))

    def run(function):
        start.wait(PATIENCE)
        return function()

    with futures.ThreadPoolExecutor(len(functions)) as threads:
        return list(threads.map(run, functions))


def assert_settled(pool, jobs):
    assert futures.wait(jobs, PATIENCE).not_done == set()
    table = pool._backend.dispatcher.table
    eventually(table.is_empty)
    assert not any(table.counts[status] for status in UNDER_WAY)
    for job in jobs:
        path = ["queued", *(step.status for step in job.history)]
        assert all(to in MOVES[source] for source, to in itertools.pairwise(path))


def queue_something(queue, chance, earlier, **options):
    function, args = chance.choice(
        [(echo, ()), (echo, ()), (aecho, ()), (succeed_on, (2,)), (work, (0.002,)), (fail, ())]
    )
    return queue(
        function,
        args,
        **{chance.choice(["after", "after_done"]): earlier[-chance.randint(1, 4) :][:2]},
        delay=chance.choice([None, None, "1ms"]),
        timeout=chance.choice([None, None, "1ms"]),
        deadline=chance.choice([None, None, None, "5ms"]),
        reschedule_if=chance.choice([None, lambda: chance.random() < 0.3]),
        retries=1,
        backoff="0s",
        **options,
    )


def test_jobs_that_are_queued_cancelled_and_aborted_from_many_threads_each_end_once(new_pool):
    pools, jobs, ends = [new_pool(3, clock=None) for _ in range(2)], [], []

    def churn(seed):
        chance = random.Random(seed)
        for _ in range(300):
            job = queue_something(chance.choice(pools).queue, chance, jobs)
            jobs.append(job)
            job.add_done_callback(ends.append)
            if chance.random() < 0.3:
                victim = chance.choice(jobs[-8:])
                assert not chance.choice([victim.cancel, victim.abort])() or victim.cancelled()
            if chance.random() < 0.2:
                assert futures.wait([job], PATIENCE).done

    together(*(lambda seed=seed: churn(seed) for seed in range(4)))
    for pool in pools:
        assert_settled(pool, jobs)
    assert collections.Counter(ends) == dict.fromkeys(jobs, 1)


def test_the_size_holds_and_a_cancelled_job_never_runs(new_pool):
    pool, places, ran = new_pool(3, clock=None), threading.BoundedSemaphore(3), []

    def run(token):
        assert places.acquire(blocking=False)
        ran.append(token)
        places.release()
        return token

    def churn():
        jobs = [pool.submit(run, object()) for _ in range(1000)]
        return [job.result(PATIENCE) for n, job in enumerate(jobs) if n % 2 or not job.cancel()]

    results = [token for tokens in together(churn, churn, churn) for token in tokens]
    pool.shutdown()
    assert collections.Counter(ran) == collections.Counter(results)


def test_groups_that_race_with_aborts_undo_each_success_once(new_pool):
    pool = new_pool(4, clock=None)

    def churn(seed):
        chance = random.Random(seed)
        for _ in range(40):
            undone, members = [], []
            with pool.group("undo") as group:
                for n in range(5):
                    undo = lambda _, n=n, undone=undone: undone.append(n)  # noqa: E731
                    members.append(group.queue(echo, after=members[-2:-1], undo=undo))
                queue_something(group.queue, chance, members)
            chance.choice(group.jobs).abort()
            assert group.wait(PATIENCE)
            assert sorted(undone) == [n for n, job in enumerate(members) if job.status == "undone"]
            assert all(n + 2 not in undone[place:] for place, n in enumerate(undone))
            if group.status != "success":
                assert group.status == "undone"
                assert {job.status for job in members} <= {"undone", "cancelled"}

    together(*(lambda seed=seed: churn(seed) for seed in range(4)))
    assert_settled(pool, [])


@pytest.mark.parametrize("end", ["shutdown", "cancel", "stop"])
def test_a_job_that_races_with_the_end_of_its_pool_is_refused_or_ends(new_pool, end):
    def one_round(chance):
        pool, jobs, groups = new_pool(2, clock=None), [], []

        def submit():
            jobs.append(pool.submit(echo))

        def group():
            with pool.group("undo") as group:
                groups.append(group)
                for _ in range(3):
                    jobs.append(queue_something(group.queue, chance, jobs, undo=echo))

        def repeat(action):
            with contextlib.suppress(tasc.NotRunning):
                for _ in range(30):
                    action()

        def finish():
            eventually(lambda: jobs)
            pool.stop(0) if end == "stop" else pool.shutdown(cancel_futures=end == "cancel")

        together(lambda: repeat(submit), lambda: repeat(group), finish)
        assert_settled(pool, jobs)
        assert all(each.wait(PATIENCE) for each in groups)

    for seed in range(20):
        one_round(random.Random(seed))


def test_threads_that_race_for_a_key_get_one_job(new_pool):
    pool = new_pool(clock=None, retention="1h")

    def take_all():
        return [pool.queue(echo, key=n) for n in range(300)]

    first, *others = together(*[take_all] * 4)
    assert others == [first] * 3


def test_threads_that_race_for_the_last_places_do_not_overfill_the_backlog(new_pool):
    pool, taken = new_pool(1, max_backlog=200), []

    def fill():
        with contextlib.suppress(tasc.BacklogFull):
            while True:
                taken.append(pool.queue(echo, delay="1h"))

    together(*[fill] * 4)
    assert len(taken) == 200
