import concurrent.futures
import itertools
import math
import random
import uuid
from typing import NamedTuple

import pytest

import tasc
from tests.jobs.kit import START, echo, fail, path_of, succeed_on, times_of, work
from tests.waiting import PATIENCE

pytestmark = pytest.mark.every_store


def starts(jobs):
    return [times_of(job, "doing") for job in jobs]


@pytest.mark.parametrize(("size", "expected"), [(1, [0, 1, 2, 3]), (3, [0, 0, 0, 1])])
def test_a_partition_runs_so_many_jobs_at_once_in_order(new_pool, clock, size, expected):
    pool = new_pool(10, partition_size=size)
    jobs = [pool.queue(work, (1,), partition="a") for _ in range(4)]
    others = [pool.queue(work, (1,), partition=name) for name in ("b", None, None)]
    clock.advance()
    assert pool.jobs("waiting") == jobs[size:]
    clock.advance("1m")
    assert starts(jobs + others) == [[each] for each in [*expected, 0, 0, 0]]
    assert path_of(jobs[-1]) == "waiting doing success"
    assert [job.partition for job in (jobs[0], *others)] == ["a", "b", None, None]


def test_partitions_take_turns(new_pool, clock):
    pool, order = new_pool(1), []
    pool.pause()
    for name in "aaaaabbc":
        pool.queue(order.append, (name,), partition=name)
    pool.resume()
    clock.advance()
    assert "".join(order) == "abcabaaa"


def test_a_job_that_waits_for_a_retry_keeps_its_place(pool, clock):
    first = pool.queue(succeed_on, (3,), partition="a", retries=2, backoff="10s")
    second = pool.queue(fail, partition="a")
    third = pool.queue(echo, partition="a")
    clock.advance("1m")
    assert starts([first, second, third]) == [[0, 10, 30], [30], [30]]
    assert second.exception(0) is not None


@pytest.mark.parametrize("end", ["abort", "deadline"])
def test_a_job_that_is_ended_gives_up_its_place(pool, clock, end):
    if end == "abort":
        first = pool.queue(work, (60,), partition="a")
    else:
        first = pool.queue(fail, partition="a", retries=1, backoff="1m", deadline="5s")
    second, third = (pool.queue(echo, partition="a") for _ in range(2))
    clock.advance("5s" if end == "abort" else "4s")
    assert second.cancel()
    assert end == "deadline" or first.abort()
    clock.advance("1s")
    assert starts([second, third]) == [[], [5]]


def test_a_job_that_is_not_ready_holds_up_nobody_and_then_has_its_old_place(pool, clock):
    delayed = pool.queue(work, (1,), partition="a", delay="1s")
    first = pool.queue(work, (2,), partition="a")
    dependant = pool.queue(work, (1,), partition="a", after=first)
    last = pool.queue(work, (1,), partition="a")
    clock.advance("1m")
    assert starts([first, delayed, dependant, last]) == [[0], [2], [3], [4]]


def test_a_higher_priority_goes_first_in_its_partition(pool, clock):
    running = pool.queue(work, (1,), partition="a")
    clock.advance()
    usual, urgent = (pool.queue(work, (1,), partition="a", priority=n) for n in (0, 1))
    clock.advance("1m")
    assert starts([running, urgent, usual]) == [[0], [1], [2]]


def test_a_group_that_is_undone_leaves_its_partition_free(pool, clock):
    with pool.group("undo") as group:
        for function in echo, fail, echo:
            group.queue(function, partition="a", undo=echo)
    after = pool.queue(echo, partition="a")
    clock.advance("1m")
    assert [job.status for job in (*group.jobs, after)] == [
        "undone",
        "error",
        "cancelled",
        "success",
    ]


@pytest.mark.parametrize("way", ["result", "await", "dependant", "group", "wait"])
def test_a_job_may_not_wait_for_one_behind_it_in_its_own_partition(new_pool, way):
    pool, children = new_pool(clock=None), []

    def parent():
        if way == "group":
            with pool.group() as group:
                children.append(group.queue(echo, partition="a"))
            return group.result()
        children.append(pool.queue(echo, partition="a"))
        if way == "wait":
            return concurrent.futures.wait(children)
        return (
            pool.queue(echo, after=iter(children)) if way == "dependant" else children[0]
        ).result()

    async def async_parent():
        children.append(await pool.aqueue(echo, partition="a"))
        return await children[0]

    job = pool.queue(async_parent if way == "await" else parent, partition="a")
    assert "needs the partition 'a'" in str(job.exception(PATIENCE))
    assert children[0].result(PATIENCE) is None


def test_a_job_may_wait_for_another_partition_or_pool(new_pool):
    pool, other = new_pool(1, clock=None), new_pool(clock=None)

    def parent():
        children = pool.queue(echo, (1,), partition="b"), other.queue(echo, (2,), partition="a")
        return [child.result() for child in children]

    assert pool.queue(parent, partition="a").result(PATIENCE) == [1, 2]


@pytest.mark.parametrize("bad", ["", " ", "x" * 201, "a\0", True, 1.5, ("a",), b"a", str.lower])
def test_a_bad_partition_is_refused(pool, bad):
    with pytest.raises(tasc.InvalidSetting, match="partition"):
        pool.queue(echo, partition=bad)
    assert pool.jobs() == []


@pytest.mark.parametrize("bad", [0, None, "2"])
def test_a_bad_partition_size_is_refused(new_pool, bad):
    with pytest.raises(tasc.InvalidSetting, match="partition_size"):
        new_pool(partition_size=bad)


def test_a_number_or_a_uuid_stands_for_its_text(pool):
    for value in 7, uuid.UUID(int=7), "é ' :now {id} %s":
        assert pool.queue(echo, partition=value).partition == str(value)


@pytest.mark.in_memory
def test_a_job_that_waits_for_its_partition_counts_in_the_backlog(new_pool, clock):
    pool = new_pool(10, max_backlog=1)
    for name in "aab":
        pool.queue(work, (1,), partition=name)
    with pytest.raises(tasc.BacklogFull):
        pool.queue(echo, partition="b")
    clock.advance("1s")
    assert pool.queue(echo, partition="a").status == "waiting"


# A model


def flaky(seconds, attempts):
    work(seconds)
    return succeed_on(attempts)


class Queued(NamedTuple):
    job: tasc.Job
    partition: str
    due: float
    needs: list

    @property
    def start(self):
        return min(times_of(self.job, "doing"), default=math.inf)

    @property
    def end(self):
        return (self.job.history[-1].at - START).total_seconds()

    @property
    def ready(self):
        return max([self.due, *(each.end for each in self.needs)])


def play(pools, clock, seed, mishap=None):
    """Queue and cancel at random. The times are such that no two unrelated events coincide."""
    rng, queued = random.Random(seed), []
    for second in range(40):
        name, delay = rng.choice("aab"), rng.choice([0, 0, rng.uniform(0, 9)])
        needs = rng.sample(queued[-6:], min(len(queued), rng.choice([0, 0, 1])))
        options = {rng.choice(["after", "after_done"]): [each.job for each in needs]}
        options |= {"partition": name, "delay": f"{delay:.4f}s", "backoff": "0.777s", "retries": 1}
        job = rng.choice(pools).queue(flaky, (rng.uniform(0.1, 4), rng.randint(1, 3)), **options)
        queued.append(Queued(job, name, second + delay, needs))
        clock.advance("0.5s")
        if rng.random() < 0.3:
            victim = rng.choice(queued[-8:]).job
            rng.choice([victim.cancel, victim.abort])()
        elif mishap and second % 13 == 12:
            mishap()
        clock.advance("0.5s")
    clock.advance("1h")
    for each in queued:
        assert each.job.done() or concurrent.futures.wait([each.job], PATIENCE).done
        assert each.job.cancelled() or each.job.exception() or each.job.result()
    return queued


def violations(queued, size):
    found, slack = set(), 0.001
    moments = sorted({time for each in queued for time in (each.ready, each.start, each.end)})
    for before, after in itertools.pairwise(time for time in moments if time < math.inf):
        now = (before + after) / 2
        for name in "ab" if after - before > slack else ():
            live = [
                each for each in queued if each.partition == name and each.ready < now < each.end
            ]
            under_way = sum(each.start < now for each in live)
            if under_way > size:
                found.add("over the limit")
            if under_way < min(size, len(live)):
                found.add("stuck")
    for earlier, later in itertools.combinations(queued, 2):
        was_passed = earlier.ready + slack < later.start < min(earlier.start, earlier.end) - slack
        if was_passed and earlier.partition == later.partition:
            found.add("out of order")
    return found


@pytest.mark.slow
@pytest.mark.parametrize(("seed", "size"), [(1, 1), (2, 1), (3, 2), (4, 3)])
def test_partitions_keep_to_their_model(new_pool, clock, seed, size):
    queued = play([new_pool(20, partition_size=size)], clock, seed)
    assert violations(queued, size) == set()
    assert "stuck" in violations(queued, size + 1)
    assert "over the limit" in violations(queued, size - 1)
    assert "out of order" in violations(queued[::-1], size)
