import pytest

import tasc
from tests.jobs.kit import echo, fail, kind_of, succeed_on
from tests.waiting import PATIENCE, eventually

pytestmark = pytest.mark.every_store


def count_to(total, fails_at):
    """Returns where its last attempt began."""
    start, _ = tasc.current().progress or (0, total)
    for done in range(start + 1, total + 1):
        tasc.current().save_progress((done, total))
        if done in fails_at:
            fail()
    return start


async def acount_to(total):
    await tasc.current().asave_progress((total, total))
    return tasc.current().progress


def test_a_later_attempt_goes_on_from_what_was_saved(pool, clock):
    job = pool.queue(count_to, (9, [3, 7]), retries=2, backoff="1s")
    clock.advance(0)
    assert (job.status, job.progress) == ("retrying", (3, 9))
    clock.advance("1m")
    assert (job.result(0), job.progress) == (7, (9, 9))


def test_a_job_that_has_saved_nothing_has_no_progress(pool):
    job = pool.queue(lambda: tasc.current().progress)
    assert (job.result(PATIENCE), job.progress) == (None, None)


def test_progress_is_seen_while_the_job_runs(pool, gate):
    job = pool.queue(lambda: (tasc.current().save_progress("half"), gate()))
    gate.await_entry()
    eventually(lambda: job.progress == "half")


def test_what_is_changed_after_a_save_is_not_saved(pool):
    def save_and_change():
        tasc.current().save_progress(done := [1])
        done.append(2)
        return tasc.current().progress

    job = pool.queue(save_and_change)
    assert (job.result(PATIENCE), job.progress) == ([1], [1])


def test_a_coroutine_saves_progress(pool):
    assert pool.queue(acount_to, (2,)).result(PATIENCE) == (2, 2)


@pytest.mark.slow
def test_a_worker_process_saves_progress_and_reads_it(new_pool):
    pool = new_pool(1, isolation="process", clock=None)
    job = pool.queue(count_to, (4, [2]), retries=1, backoff="1ms")
    assert (job.result(PATIENCE), job.progress) == (2, (4, 4))


def test_an_attempt_that_has_timed_out_saves_nothing(pool, clock):
    def save_late():
        tasc.current().save_progress("in time")
        tasc.current().wait()
        tasc.current().save_progress("late")

    job = pool.queue(save_late, timeout="1s")
    clock.advance("1m")
    assert (kind_of(job.exception(0)), job.progress) == ("TimedOut", "in time")


def test_progress_that_cannot_be_kept_is_refused_by_name(pool):
    job = pool.queue(lambda: tasc.current().save_progress(n for n in "ab"))
    assert "value" in str(job.exception(PATIENCE))
    assert kind_of(job.exception(0)).endswith("InvalidSetting")


def test_each_failed_attempt_is_kept_with_its_node_and_time(pool, clock):
    job = pool.queue(succeed_on, (3,), retries=2, backoff="1s")
    clock.advance("1m")
    first, second = job.errors
    assert (job.result(0), first.attempt, second.attempt) == (3, 1, 2)
    assert (second.at - first.at).total_seconds() == 1
    assert kind_of(first.error) == "ValueError"
    assert first.node == pool.queue(lambda: tasc.current().node).result(PATIENCE)


def test_only_the_last_twenty_errors_are_kept(pool, clock):
    job = pool.queue(fail, retries=24, backoff="1s", max_backoff="1s")
    clock.advance("1m")
    assert [each.attempt for each in job.errors] == list(range(6, 26))


def test_a_reschedule_is_no_error(pool, clock):
    job = pool.queue(echo, reschedule_if=lambda: clock.monotonic() < 1, backoff="1s")
    clock.advance("1m")
    assert (job.status, job.errors) == ("success", ())


def test_finish_says_where_it_works(pool, url):
    if url is not None and url.startswith("postgres"):
        job = pool.queue(lambda: tasc.current().finish(connection="text"))
        assert "pass a psycopg" in str(job.exception(PATIENCE))
    else:
        job = pool.queue(lambda: tasc.current().finish(connection=None))
        assert "needs a durable pool on PostgreSQL" in str(job.exception(PATIENCE))


@pytest.mark.in_memory
def test_a_task_is_told_that_it_has_no_progress(clock):
    errors = []

    def run():
        with pytest.raises(tasc.TascError, match="only a job has progress") as caught:
            tasc.current().save_progress(1)
        errors.append(caught.value)

    rt = tasc.Runtime(clock=clock)
    rt.every("1s", name="run")(run)
    with rt:
        clock.advance("1s")
    assert errors
