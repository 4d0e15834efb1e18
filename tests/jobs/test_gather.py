import pytest

import tasc
from tests.jobs.kit import echo, fail, work

pytestmark = pytest.mark.every_store


def test_it_waits_for_all_and_gives_their_results_in_order(pool, clock):
    parts = [pool.queue(work, (seconds, seconds)) for seconds in (3, 1, 2)]
    whole = pool.queue(echo, (tasc.gather(parts),))
    clock.advance("2s")
    assert whole.status == "blocked"
    clock.advance("1s")
    assert whole.result(0) == [3, 1, 2]


def test_it_may_be_a_keyword_be_empty_or_name_a_job_twice(pool, clock):
    part = pool.queue(echo, (1,))
    twice = pool.queue(echo, kwargs={"value": tasc.gather(each for each in [part, part])})
    empty = pool.queue(echo, (tasc.gather([]),))
    clock.advance(0)
    assert (twice.result(0), empty.result(0)) == ([1, 1], [])


def test_one_failure_cancels_the_job(pool, clock):
    whole = pool.queue(echo, (tasc.gather([pool.queue(echo), pool.queue(fail)]),))
    clock.advance(0)
    assert whole.status == "cancelled"


def test_a_thousand_parts_are_gathered_in_one_batch(pool, clock):
    with pool.batch():
        whole = pool.queue(echo, (tasc.gather([pool.queue(echo, (n,)) for n in range(1000)]),))
    clock.advance(0)
    assert whole.result(0) == list(range(1000))


@pytest.mark.parametrize("jobs", [None, [1], "ab"])
def test_anything_but_jobs_is_refused(jobs):
    with pytest.raises(tasc.InvalidSetting, match="pass a list of jobs"):
        tasc.gather(jobs)
