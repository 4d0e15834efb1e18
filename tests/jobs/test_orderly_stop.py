"""What becomes of the jobs in memory when their runtime stops."""

import threading

import pytest

import tasc
from tests.jobs.kit import echo, work
from tests.waiting import PATIENCE


def until_the_stop():
    assert tasc.current().wait(PATIENCE)


def test_those_that_are_ready_run_and_so_do_those_that_they_make_ready():
    with tasc.Runtime(stop_timeout="1m") as rt:
        first, second = rt.start_pool("first", 1), rt.start_pool("second", 1)
        has_begun = threading.Event()
        second.queue(lambda: has_begun.set() or until_the_stop())
        assert has_begun.wait(PATIENCE)
        ready = [second.queue(lambda: tasc.current().cancelled) for _ in range(3)]
        blocked = first.queue(echo, (ready[-1],))
        follow_up = second.queue(lambda: first.queue(echo, (7,)))
        later = first.queue(echo, delay="1h")
    assert [job.result(0) for job in (*ready, blocked)] == [False] * 4
    assert (follow_up.result(0).result(0), later.status) == (7, "cancelled")


def test_those_that_wait_for_the_pools_rate_run():
    with tasc.Runtime(stop_timeout="1m") as rt:
        pool = rt.start_pool("p", rate="50/s", burst=1)
        jobs = [pool.queue(echo, (n,)) for n in range(5)]
    assert [job.result(0) for job in jobs] == [*range(5)]


def test_those_of_a_paused_pool_are_cancelled():
    with tasc.Runtime(stop_timeout="1h") as rt:
        (pool := rt.start_pool("p")).pause()
        job = pool.queue(echo)
    assert job.status == "cancelled"


def test_the_stop_timeout_cuts_the_backlog_short():
    with tasc.Runtime(stop_timeout="100ms") as rt:
        pool = rt.start_pool("p", 1)
        jobs = [pool.queue(work, (3600,)) for _ in range(3)]
    assert (jobs[-1].status, jobs[-1].attempts) == ("cancelled", 0)
    with pytest.raises(tasc.NotRunning):
        pool.queue(echo)


def test_a_group_that_cannot_finish_in_time_is_undone():
    undone, has_begun = [], threading.Event()
    with tasc.Runtime(stop_timeout="4s") as rt:
        with rt.start_pool("p", 1).group("undo") as group:
            first = group.queue(lambda: has_begun.set() or until_the_stop(), undo=undone.append)
            group.queue(echo, after=group.queue(until_the_stop, after=first))
        assert has_begun.wait(PATIENCE)
    assert (group.status, undone) == ("undone", [None])
