"""Retries, dependencies and handles of durable jobs, with nothing configured."""

import itertools

import psycopg
import pytest

from tasc.jobs.settings import DurableSettings
from tests.durable.stage import calls, note, on_postgres
from tests.jobs.kit import echo, fail, times_of
from tests.waiting import eventually


@pytest.fixture(autouse=True)
def _exact_backoff():
    """In place of the one that the other tests have."""
    assert DurableSettings.JITTER > 0


def waits_of(job):
    return [b - a for a, b in itertools.pairwise(times_of(job, "doing"))]


def is_near(waits, longest):
    pairs = zip(waits, longest, strict=True)
    return all(0.75 * most - 0.001 <= wait <= most + 0.001 for wait, most in pairs)


@pytest.mark.parametrize(
    ("options", "longest"),
    [
        ({}, [5, 10, 20, 40, 80, 160, 320, 640, 1280, 2560, 3600, 3600]),
        ({"backoff": "2h"}, [7200, 14400, 28800, 57600, 57600]),
        ({"max_backoff": "1s"}, [1, 1]),
    ],
    ids=["by default", "a long backoff", "a short limit"],
)
def test_the_wait_doubles_up_to_its_limit(node, clock, options, longest):
    job = node().queue(fail, retries=len(longest), **options)
    clock.advance("2d")
    assert is_near(waits_of(job), longest)


def test_jobs_that_fail_together_do_not_retry_together(node, clock):
    pool = node()
    jobs = [pool.queue(fail, retries=1, backoff="1h") for _ in range(10)]
    clock.advance("1h")
    waits = [wait for job in jobs for wait in waits_of(job)]
    assert is_near(waits, [3600] * 10)
    assert len(set(waits)) > 5


@pytest.mark.parametrize(("module", "attempts"), [("builtins", 2), ("somelib", 1)])
def test_retry_on_matches_the_class_and_not_its_namesake(node, clock, module, attempts):
    kind = ValueError if module == "builtins" else type("ValueError", (Exception,), {})
    job = node().queue(fail, retries=1, retry_on=kind)
    clock.advance("1m")
    assert job.attempts == attempts


@pytest.mark.parametrize(("first", "status"), [(echo, "success"), (fail, "cancelled")])
def test_a_purged_job_counts_as_what_it_was(node, clock, sql, first, status):
    pool = node()
    unread = pool.queue(first)
    with pool.group() as unread_group:
        unread_group.queue(first)
    clock.advance("30d")
    assert sql("SELECT id FROM tasc_job") == []
    later = [pool.queue(note, after=each) for each in (unread, unread_group)]
    clock.advance()
    assert [job.status for job in later] == [status] * 2
    clock.advance("400d")
    pool.queue(echo)
    clock.advance("2d")
    kept = sql("SELECT count(*) FROM tasc_job_unsuccessful")
    assert kept == [(0,)]


@on_postgres
def test_a_job_that_was_rolled_back_is_no_success(node, url, clock):
    pool = node()
    with psycopg.connect(url) as connection:
        never = pool.queue(note, connection=connection)
        connection.rollback()
    job = pool.queue(note, after=never)
    clock.advance()
    assert (job.status, calls) == ("cancelled", [])


def test_equal_handles_hash_alike(client):
    pool = client.pool("p")
    first = pool.queue("f", key="k")
    with pool.batch():
        untouched, hashed = pool.queue("f", key="k"), pool.queue("f", key="k")
        held = {hashed}
    assert (untouched == first, untouched in {first}) == (True, True)
    assert (hashed.id, hashed in held) == (first.id, True)
    assert (hashed == first) == (hash(hashed) == hash(first))


@on_postgres
@pytest.mark.parametrize(("rival", "jobs"), [("send", 1), ("mail.send", 1), ("sms.send", 2)])
@pytest.mark.parametrize("in_transaction", [False, True])
def test_two_that_race_for_a_key_get_one_job_unless_they_are_namesakes(
    client, node, url, rival, jobs, in_transaction
):
    pool = client.pool("p")
    with psycopg.connect(url) as connection, psycopg.connect(url) as other:
        first = pool.queue("mail.send", once="k", connection=connection)
        racing = pool.queue(rival, once="k", connection=other if in_transaction else None)
    node(name="another", clock=None)
    eventually(lambda: [job.status for job in (first, racing)] == ["waiting"] * 2)
    assert (pool.jobs()[0], pool.jobs()[-1], len(pool.jobs())) == (first, racing, jobs)


def test_in_one_batch_too_only_namesakes_get_a_job_each(client):
    pool = client.pool("p")
    with pool.batch():
        for name in "mail.send", "send", "sms.send", "sms.send":
            pool.queue(name, once="k")
    assert [job.name for job in pool.jobs()] == ["mail.send", "sms.send"]
