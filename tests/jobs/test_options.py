from concurrent.futures import CancelledError
from datetime import timedelta

import pytest

import tasc
from tasc.errors import Stuck
from tests.jobs.kit import (
    START,
    echo,
    events,
    fail,
    fail_after,
    is_the_same,
    kind_of,
    path_of,
    succeed_on,
    times_of,
    work,
)

pytestmark = pytest.mark.every_store


def test_args_and_kwargs_are_copied_when_queued(pool, clock):
    args, kwargs = [1], {"b": 2}
    job = pool.queue(lambda a, b: (a, b), args, kwargs, delay="1s")
    args.clear()
    kwargs.clear()
    clock.advance("1s")
    assert job.result() == (1, 2)


@pytest.mark.in_memory
def test_at_follows_the_wall_clock_and_delay_does_not(pool, clock):
    timed = pool.queue(echo, at=START + timedelta(hours=1))
    delayed = pool.queue(echo, delay=timedelta(hours=1))
    clock.jump_wall(timedelta(hours=1))
    assert (timed.status, delayed.status) == ("success", "delayed")
    clock.advance("1h")
    assert delayed.status == "success"


def test_at_is_a_time_on_the_wall_clock(pool, clock):
    job = pool.queue(echo, at=START + timedelta(hours=1))
    clock.advance("2h")
    assert times_of(job, "doing") == [3600]


def test_a_time_in_the_past_runs_at_once_and_is_the_due_time(pool):
    past = START - timedelta(days=1)
    assert pool.queue(lambda: tasc.current().due, at=past).result() == past


def test_higher_priority_goes_first_and_equals_keep_their_order(new_pool, clock):
    pool, order = new_pool(1), []
    pool.submit(work, 1)
    clock.advance()
    for name, priority in zip("abcde", [0, -1, 5, 0, 5], strict=True):
        pool.queue(order.append, (name,), priority=priority)
    clock.advance("1s")
    assert "".join(order) == "ceadb"


def test_waiting_of_any_kind_occupies_no_worker(new_pool, clock):
    pool = new_pool(1)
    delayed = pool.queue(echo, delay="1h")
    jobs = [
        delayed,
        pool.queue(echo, after=delayed),
        pool.queue(echo, reschedule_if=lambda: True),
        pool.queue(fail, retries=1),
        pool.submit(echo),
    ]
    clock.advance()
    assert " ".join(job.status for job in jobs) == "delayed blocked reschedule retrying success"


def test_a_job_as_an_argument_is_waited_for_and_its_result_passed(new_pool, clock):
    first, second = new_pool(), new_pool()
    a, b = first.submit(work, 1, "a"), second.submit(work, 2, "b")
    both = first.queue(lambda x, y: x + y, (a,), {"y": b})
    clock.advance("2s")
    assert (both.result(), times_of(both, "doing")) == ("ab", [2])


@pytest.mark.in_memory
def test_submit_passes_a_job_untouched(pool):
    delayed = pool.queue(echo, delay="1h")
    assert pool.submit(echo, delayed).result() is delayed


def test_one_dependency_may_be_named_several_times(pool, clock):
    a = pool.submit(work, 1, 3)
    job = pool.queue(pow, (a, a), after=[a, a], after_done=a)
    clock.advance("1s")
    assert job.result() == 27


def test_a_failure_cancels_its_dependants_in_every_pool_and_is_their_cause(new_pool, clock):
    failing = new_pool().submit(fail_after, 1)
    child = new_pool().queue(echo, after=failing)
    grandchild = new_pool().queue(echo, (child,), delay="1h")
    clock.advance("1s")
    with pytest.raises(CancelledError, match=f"job {child.id} .* did not succeed") as caught:
        grandchild.result(0)
    assert is_the_same(caught.value.__cause__, failing.exception())
    assert child.attempts == grandchild.attempts == 0


def test_after_done_waits_for_any_end(pool, clock):
    ends = [pool.submit(work, 1), pool.submit(fail_after, 2), pool.queue(echo, delay="1h")]
    job = pool.queue(echo, after_done=iter(ends))
    clock.advance("3s")
    assert job.status == "blocked"
    ends[2].cancel()
    clock.advance()
    assert job.status == "success"


def test_no_dependant_starts_while_its_dependency_is_between_retries(pool, clock):
    flaky = pool.queue(succeed_on, (3,), retries=2, backoff="1s")
    dependants = [pool.queue(echo, after=flaky), pool.queue(echo, after_done=flaky)]
    clock.advance("1m")
    assert [times_of(job, "doing") for job in dependants] == [[3], [3]]


@pytest.mark.parametrize("is_coroutine", [False, True])
def test_reschedule_if_puts_the_job_back_and_spends_no_attempt(pool, clock, is_coroutine):
    answers = iter([True, "yes", False, True, None])

    async def ask():
        return next(answers)

    question = ask if is_coroutine else answers.__next__
    job = pool.queue(succeed_on, (2,), reschedule_if=question, retries=1, backoff="1s")
    clock.advance("1m")
    assert [times_of(job, each) for each in ("reschedule", "retrying", "success")] == [
        [0, 1, 3],
        [2],
        [4],
    ]
    assert (job.result(), job.attempts) == (2, 2)


@pytest.mark.in_memory
def test_reschedule_with_no_backoff_asks_once_for_each_advance(pool, clock):
    job = pool.queue(echo, reschedule_if=lambda: True, backoff="0s")
    clock.advance()
    asked = len(times_of(job, "reschedule"))
    clock.advance("1h")
    assert len(times_of(job, "reschedule")) == asked + 1


def test_a_reschedule_if_that_raises_or_hangs_is_a_failed_attempt(pool, clock):
    ran = []
    raising = pool.queue(ran.append, (1,), reschedule_if=fail, retries=1)
    hanging = pool.queue(ran.append, (2,), reschedule_if=lambda: clock.sleep(5), timeout="1s")
    clock.advance("1m")
    assert (kind_of(raising.exception()), raising.attempts) == ("ValueError", 2)
    assert isinstance(hanging.exception(), tasc.TimedOut)
    assert ran == []


@pytest.mark.in_memory
def test_a_job_that_is_cancelled_during_its_question_never_runs(pool, clock):
    ran = []
    job = pool.queue(ran.append, (1,), reschedule_if=lambda: work(1, False))
    clock.advance()
    assert job.cancel()
    clock.advance("1m")
    assert (ran, path_of(job)) == ([], "waiting cancelled")


def test_the_backoff_doubles_up_to_max_backoff(pool, clock, logs):
    job = pool.queue(fail, retries=4, backoff="1s", max_backoff="5s")
    clock.advance("1m")
    assert times_of(job, "doing") == [0, 1, 3, 7, 12]
    assert [entry["attempt"] for entry in events(logs, "job_attempt_failed")] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("retry_on", "attempts"), [(ValueError, 3), ((KeyError, Exception), 3), (KeyError, 1)]
)
def test_only_the_types_in_retry_on_are_retried(pool, clock, retry_on, attempts):
    job = pool.queue(fail, retries=2, retry_on=retry_on)
    clock.advance("1m")
    assert (job.status, job.attempts) == ("error", attempts)


def test_every_try_has_the_same_key_and_due_time(pool, clock):
    tries = []

    def note():
        now = tasc.current()
        tries.append((now.attempt, now.key, now.due))
        fail()

    pool.queue(note, retries=1, delay="1s")
    clock.advance("1m")
    key, due = tries[0][1], START + timedelta(seconds=1)
    assert tries == [(1, key, due), (2, key, due)]
    assert pool.submit(lambda: tasc.current().key).result() != key


def test_the_timeout_is_for_each_attempt_and_not_for_the_wait(new_pool, clock):
    pool = new_pool(1)
    pool.submit(work, 10)
    job = pool.queue(clock.sleep, (3,), timeout="2s", retries=1, backoff="1s")
    clock.advance("1m")
    assert (times_of(job, "doing"), times_of(job, "error")) == ([10, 13], [15])
    with pytest.raises(tasc.TimedOut, match="timeout of 2s"):
        job.result()


def test_a_job_with_three_abandoned_calls_starts_no_more(pool, clock):
    calls = []
    job = pool.queue(lambda: calls.append(1) or clock.sleep(3600), timeout="1s", retries=5)
    clock.advance("5m")
    assert len(calls) == 3
    assert isinstance(job.exception(), Stuck)


def test_a_pool_full_of_abandoned_calls_refuses_their_function_and_no_other(new_pool, clock, url):
    pool = new_pool(256, timeout="1s")
    for _ in range(256):
        pool.submit(clock.sleep, 60)
    clock.advance("1s")
    refused = pool.submit(clock.sleep, 0)
    assert pool.submit(echo, 1).result() == 1
    clock.advance("1s")
    assert refused.status == ("waiting" if url else "error")  # Another node may take a stored one.
    clock.advance("1m")
    assert refused.exception() is None if url else isinstance(refused.exception(), Stuck)
    assert pool.submit(clock.sleep, 0).exception() is None


def test_the_deadline_cancels_a_job_that_is_not_running(new_pool, clock, logs):
    pool = new_pool(1)
    jobs = [
        pool.queue(echo, delay="1h", deadline="5s"),
        pool.queue(echo, reschedule_if=lambda: True, backoff="1h", deadline="5s"),
        pool.queue(fail, retries=1, backoff="1h", deadline="5s"),
        pool.queue(echo, after=pool.submit(work, 60), deadline="5s"),
        pool.queue(echo, deadline="5s"),
    ]
    cleanup = pool.queue(echo, after_done=jobs)
    clock.advance("2h")
    assert [times_of(job, "cancelled") for job in jobs] == [[5]] * 5
    assert len(events(logs, "job_missed_deadline")) == 5
    assert cleanup.status == "success"


def test_the_deadline_lets_a_running_attempt_end_but_allows_no_retry(pool, clock):
    slow = pool.queue(work, (9, "done"), deadline="5s")
    failing = pool.queue(fail_after, (9,), deadline="5s", retries=3)
    clock.advance("1m")
    assert (slow.result(), failing.attempts) == ("done", 1)
    with pytest.raises(CancelledError, match="at its deadline") as caught:
        failing.result()
    assert kind_of(caught.value.__cause__) == "ValueError"


def test_retention_keeps_an_ended_job_findable_and_a_handle_keeps_its_result(new_pool, clock, url):
    pool = new_pool(keep=url and "0s")
    job = pool.queue(work, (1, "kept"), retention="1m")
    assert pool.job(job.id) == job
    clock.advance("60s")
    assert (pool.job(job.id), job.status) == (job, "success")
    clock.advance("1s")
    with pytest.raises(tasc.UnknownJob, match="retention"):
        pool.job(job.id)
    assert (job.status, job.result()) == ("success" if url else "purged", "kept")


@pytest.mark.in_memory
def test_without_retention_a_job_is_forgotten_at_its_end(pool):
    job = pool.submit(echo)
    job.result()
    with pytest.raises(tasc.UnknownJob):
        pool.job(job.id)


@pytest.mark.parametrize(("retention", "held_for"), [(None, 1), ("10s", 11)])
def test_a_key_gives_the_same_job_while_it_is_unfinished_or_retained(
    pool, clock, retention, held_for
):
    job = pool.queue(work, (1,), key=("report", 1), retention=retention)
    clock.advance(timedelta(seconds=held_for - 0.5))
    assert pool.queue(work, (2,), key=("report", 1)) == job
    assert pool.queue(work, (2,), key=("report", 2)) != job
    assert pool.queue(echo, key=("report", 1)) != job
    clock.advance("500ms")
    assert pool.queue(work, (0, 7), key=("report", 1)).result() == 7


def test_a_pool_gives_its_jobs_defaults_that_they_may_override(new_pool, clock):
    pool = new_pool(retries=2, timeout="1s")
    jobs = [pool.submit(fail), pool.queue(fail, priority=1), pool.queue(fail, retries=0)]
    patient = pool.queue(work, (5,), timeout="never")
    clock.advance("1m")
    assert [job.attempts for job in jobs] == [3, 3, 1]
    assert patient.status == "success"
