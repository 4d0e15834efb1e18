from concurrent.futures import Future
from datetime import datetime

import pytest

import tasc
from tests.jobs.kit import START, echo, work


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"function": 3}, "pass a function"),
        ({"args": "text"}, r"args=\(value,\)"),
        ({"kwargs": {1: 2}}, "keys are text"),
        ({"kwargs": [("a", 1)]}, "pass a dict"),
        ({"delay": 5}, "5s"),
        ({"delay": "soon"}, "delay"),
        ({"at": datetime(2025, 1, 1)}, "time zone"),
        ({"at": START, "delay": "1s"}, "keep one"),
        ({"priority": "high"}, "whole number"),
        ({"after": 3}, "pass a job"),
        ({"after_done": [Future()]}, "from a tasc pool"),
        ({"reschedule_if": True}, "pass a function"),
        ({"retries": -1}, "from 0"),
        ({"retrys": 1}, "did you mean 'retries'"),
        ({"retry_on": ValueError()}, "exception class"),
        ({"backoff": "2s", "max_backoff": "1s"}, "shorter than backoff"),
        ({"timeout": "0s"}, "above 0"),
        ({"timeout": 30}, "30s"),
        ({"deadline": "0s"}, "above 0"),
        ({"undo": "refund"}, "pass a function"),
        ({"retention": 1}, "1s"),
        ({"key": []}, "not hashable"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_a_bad_option_raises_at_the_call_and_queues_nothing(pool, options, remedy):
    with pool.group() as group:
        for queue in pool.queue, group.queue:
            if queue == group.queue and "key" in options:
                remedy = "cannot be shared"
            with pytest.raises(tasc.InvalidSetting, match=remedy):
                queue(**{"function": echo, **options})
    assert group.jobs == ()
    assert not any(pool._backend.dispatcher.table.counts.values())


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ({"size": 0}, "from 1"),
        ({"size": 2.5}, "whole number"),
        ({"name": ""}, "text"),
        ({"isolation": "proces"}, "did you mean 'process'"),
        ({"max_backlog": -1}, "from 0"),
        ({"max_backlg": 1}, "did you mean 'max_backlog'"),
        ({"delay": "1s"}, "no such setting"),
        ({"timeout": 5}, "5s"),
        ({"clock": "manual"}, "ManualClock"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_a_bad_setting_of_a_pool_is_refused(settings, remedy):
    with pytest.raises(tasc.InvalidSetting, match=remedy):
        tasc.Pool(**settings)


@pytest.mark.parametrize("timeout", ["5s", float("nan")])
def test_a_bad_timeout_is_refused_before_anything_is_stopped(pool, timeout):
    with pytest.raises(tasc.InvalidSetting, match="seconds"):
        pool.stop(timeout)
    assert pool.submit(echo, 1).result() == 1


def test_a_group_is_used_once_and_only_inside_its_block(pool):
    with pytest.raises(tasc.InvalidSetting, match="did you mean 'undo'"):
        pool.group("undoo")
    group = pool.group()
    with pytest.raises(tasc.TascError, match="inside `with"):
        group.queue(echo)
    with group:
        pass
    with pytest.raises(tasc.TascError, match="inside `with"):
        group.queue(echo)
    with pytest.raises(tasc.TascError, match="queued once"), group:
        pass


@pytest.mark.parametrize("end", ["shutdown", "stop"])
def test_a_job_after_the_end_raises_what_the_standard_pools_raise(pool, end):
    getattr(pool, end)()
    for call in (lambda: pool.submit(echo), lambda: pool.queue(echo), pool.group):
        with pytest.raises(RuntimeError, match="after the shutdown") as caught:
            call()
        assert isinstance(caught.value, tasc.TascError)


def test_a_shutdown_during_the_block_cancels_the_group(pool):
    group = pool.group().__enter__()
    member = group.queue(echo)
    pool.shutdown()
    with pytest.raises(RuntimeError, match="after the shutdown"):
        group.__exit__(None, None, None)
    assert (group.status, member.status) == ("cancelled", "cancelled")


def test_a_full_backlog_refuses_jobs_until_there_is_room(new_pool, clock):
    pool = new_pool(1, max_backlog=2)
    pool.submit(work, 1)
    pool.submit(work, 1)
    delayed = pool.queue(echo, delay="1h", key="k")
    for queue in pool.submit, pool.queue:
        with pytest.raises(tasc.BacklogFull, match="max_backlog=2"):
            queue(echo)
    assert pool.queue(echo, key="k") is delayed
    delayed.cancel()
    last = pool.submit(echo, 1)
    clock.advance("2s")
    assert last.result(0) == 1


def test_with_no_backlog_a_job_is_taken_only_for_a_free_worker(new_pool):
    pool = new_pool(1, max_backlog=0)
    assert [pool.submit(echo, n).result() for n in range(200)] == [*range(200)]
    with pytest.raises(tasc.BacklogFull):
        pool.queue(echo, delay="1s")


def test_a_group_that_does_not_fit_is_refused_whole(new_pool, clock):
    group = new_pool(1, max_backlog=1).group().__enter__()
    members = [group.queue(echo) for _ in range(3)]
    with pytest.raises(tasc.BacklogFull):
        group.__exit__(None, None, None)
    clock.advance()
    assert [(job.status, job.attempts) for job in members] == [("cancelled", 0)] * 3
