import pytest

import tasc
from tests.jobs.kit import echo, fail, work

pytestmark = pytest.mark.every_store

LATER = {"delay": "1h"}


def test_jobs_are_found_by_function(pool):
    job = pool.queue(echo, **LATER)
    pool.queue(work, (1,), **LATER)
    assert pool.jobs(function=echo) == pool.jobs(function=job.name) == [job]


def test_jobs_are_found_by_a_text_in_the_error(pool, clock):
    job = pool.queue(fail, retention="1h")
    pool.queue(lambda: 1 / 0, retention="1h")
    clock.advance(0)
    assert pool.jobs(error="of stock") == pool.jobs("error", error="ValueError") == [job]
    assert pool.jobs("success", error="of stock") == []


@pytest.mark.parametrize("text", ["ops@example.com", "50%_off", 'say "é"', "a\\b'; --"])
def test_jobs_are_found_by_a_key_a_partition_or_a_text_in_the_arguments(pool, text):
    pool.queue(echo, ("other",), key="other", partition="other", **LATER)
    jobs = [
        pool.queue(echo, (f"to {text}!",), **LATER),
        pool.queue(echo, kwargs={"value": text}, **LATER),
        pool.queue(echo, key=text, **LATER),
        pool.queue(echo, once=text, **LATER),
        pool.queue(echo, partition=text, **LATER),
    ]
    assert pool.jobs(search=text) == jobs
    assert pool.jobs(search=text, limit=2, after=jobs[0]) == jobs[1:3]


def test_a_job_is_found_by_its_id_or_by_a_number(pool):
    first, second = pool.queue(echo, key=98765432, **LATER), pool.queue(echo, **LATER)
    assert (pool.jobs(search=98765432), pool.jobs(search=second.id)) == ([first], [second])


@pytest.mark.parametrize("name", ["function", "error", "search"])
def test_a_bad_filter_is_refused_by_name(pool, name):
    with pytest.raises(tasc.InvalidSetting, match=name):
        pool.jobs(**{name: ["a"]})


def test_an_error_is_searched_beyond_its_first_line(pool, clock):
    def refuse():
        raise ValueError("refused\nby the second line")

    job = pool.queue(refuse, retention="1h")
    clock.advance(0)
    assert pool.jobs(error="second line") == [job]
