import pytest

import tasc
from tests.jobs.kit import echo, events, fail, kind_of, succeed_on, work

pytestmark = pytest.mark.every_store

heard = []


def hear(job):
    heard.append((job.id, job.args, kind_of(job.exception(0)), len(job.errors)))


async def ahear(job):
    heard.append(job.id)


@pytest.fixture(autouse=True)
def _nothing_heard_yet():
    heard.clear()


def test_the_hook_gets_the_job_once_it_has_failed_for_good(pool, clock):
    job = pool.queue(fail, ("order 7",), retries=1, backoff="1m", on_failure=hear)
    clock.advance("1s")
    assert heard == []
    clock.advance("1h")
    assert heard == [(job.id, ("order 7",), "ValueError", 2)]


def test_it_hears_of_a_timeout_and_may_be_a_coroutine(pool, clock):
    job = pool.queue(work, (60,), timeout="1s", on_failure=ahear)
    clock.advance("1h")
    assert heard == [job.id]


def test_it_hears_of_no_success_and_no_cancellation(pool, clock):
    pool.queue(succeed_on, (2,), retries=1, on_failure=hear)
    pool.queue(fail, delay="1s", on_failure=hear).cancel()
    clock.advance("1h")
    assert heard == []


def test_a_pool_gives_a_default_which_a_job_can_turn_off(new_pool, clock):
    pool = new_pool(on_failure=hear)
    job = pool.queue(fail)
    pool.queue(fail, on_failure=None)
    clock.advance("1h")
    assert [id for id, *_ in heard] == [job.id]


def refuse(job):
    heard.append(job.id)
    fail()


def test_a_hook_that_raises_is_retried_and_logged_and_calls_no_hook(new_pool, clock, logs):
    pool = new_pool(on_failure=refuse, retries=1)
    job = pool.queue(fail, retries=0)
    clock.advance("1h")
    assert (heard, job.status) == ([job.id, job.id], "error")
    assert any(each["function"].endswith("refuse") for each in events(logs, "job_failed"))


def test_a_failure_in_a_partition_holds_up_neither_the_hook_nor_the_next_job(pool, clock):
    pool.queue(fail, partition="a", on_failure=hear)
    following = pool.queue(echo, partition="a")
    clock.advance(0)
    assert (len(heard), following.status) == (1, "success")


@pytest.mark.parametrize("hook", [5, lambda: None, lambda job, more: None])
def test_a_hook_that_cannot_take_a_job_is_refused_at_the_call(pool, hook):
    with pytest.raises(tasc.InvalidSetting, match="on_failure"):
        pool.queue(fail, on_failure=hook)
