"""Members that may have had their effect, and what a job raises to steer its own attempts."""

import pytest

import tasc
from tests.jobs.kit import echo, events, fail, kind_of, put_off_until, succeed_on, times_of

pytestmark = pytest.mark.every_store


class GatewayTimeout(Exception):
    pass


def raising(error):
    def step(*_, **__):
        raise error

    return step


def failure_of(group):
    with pytest.raises(tasc.GroupFailed) as caught:
        group.result(0)
    return caught.value


@pytest.mark.parametrize(
    ("error", "doubt_on", "is_undone"),
    [
        (TimeoutError(), None, True),
        (ValueError(), None, False),
        (GatewayTimeout(), GatewayTimeout, True),
        (ConnectionResetError(), (KeyError, OSError), True),
        (TimeoutError(), GatewayTimeout, False),
    ],
)
def test_a_member_in_doubt_is_undone_from_its_own_arguments(
    pool, clock, error, doubt_on, is_undone
):
    undone = []
    with pool.group("undo") as group:
        order = group.queue(echo, ("order",), undo=undone.append)
        charge = group.queue(
            raising(error),
            (order,),
            {"cents": 5},
            undo=fail,
            undo_unknown=lambda *args, **kwargs: undone.append((args, kwargs)),
            doubt_on=doubt_on,
        )
    clock.advance()
    assert undone == [(("order",), {"cents": 5})] * is_undone + ["order"]
    assert (group.status, charge.status) == ("undone", "undone" if is_undone else "error")
    assert kind_of(charge.exception()) == type(error).__name__


def test_a_member_in_doubt_with_only_an_undo_is_unknown(pool, clock, logs):
    with pool.group("undo") as group:
        charge = group.queue(raising(TimeoutError()), undo=fail, doubt_on=TimeoutError)
    clock.advance()
    assert (group.status, failure_of(group).unknown) == ("undo_failed", (charge,))
    assert [entry["job"] for entry in events(logs, "job_outcome_unknown")] == [charge.id]


def test_the_doubt_of_one_attempt_outlasts_the_plain_failure_of_the_next(pool, clock):
    undone = []

    def charge():
        raise TimeoutError if tasc.current().attempt == 1 else ValueError

    with pool.group("undo") as group:
        group.queue(charge, retries=1, undo_unknown=lambda: undone.append(1))
    clock.advance("5s")
    assert (group.status, undone) == ("undone", [1])


@pytest.mark.parametrize(("seconds", "undone_by"), [(7, ("result", 7)), (60, ("arguments", 10))])
def test_a_member_that_timed_out_is_undone_by_its_late_result_if_there_is_one(
    pool, clock, seconds, undone_by
):
    undone = []
    with pool.group("undo") as group:
        group.queue(
            lambda _: clock.sleep(seconds) or "result",
            ("arguments",),
            timeout="5s",
            undo=(note := lambda what: undone.append((what, clock.monotonic()))),
            undo_unknown=note,
        )
    clock.advance("2m")
    assert (group.status, undone) == ("undone", [undone_by])


def test_undo_unknown_alone_undoes_a_success_too(pool, clock):
    undone = []
    with pool.group("undo") as group:
        group.queue(fail, after=group.queue(abs, (-1,), undo_unknown=undone.append))
    clock.advance()
    assert (group.status, undone) == ("undone", [-1])


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ({"retries": 2, "retry_on": KeyError}, "undone"),
        ({"undo_retries": 2}, "undone"),
        ({"retries": 5, "undo_retries": 1}, "undo_failed"),
    ],
)
def test_an_undo_is_retried_whatever_it_raises_up_to_undo_retries(pool, clock, options, status):
    with pool.group("undo") as group:
        step = group.queue(echo, (3,), undo=succeed_on, **options)
        group.queue(fail, after=step)
    clock.advance("1m")
    assert (group.status, step.attempts, step.result()) == (status, 1, 3)


def test_reschedule_spends_no_attempt(pool, clock):
    job = pool.queue(put_off_until, (3,))
    clock.advance("1m")
    assert (times_of(job, "reschedule"), job.attempts, job.status) == ([0, 1, 2], 1, "success")


def test_reschedule_with_no_delay_waits_for_the_backoff_and_ends_at_the_deadline(pool, clock):
    job = pool.queue(raising(tasc.Reschedule()), backoff="2s", deadline="5s")
    clock.advance("1m")
    assert (times_of(job, "reschedule"), times_of(job, "cancelled")) == ([0, 2, 4], [5])


def test_an_undo_may_reschedule_itself(pool, clock):
    with pool.group("undo") as group:
        step = group.queue(echo, (3,), undo=put_off_until)
        group.queue(fail, after=step)
    clock.advance("1m")
    assert (times_of(step, "undoing"), times_of(step, "undone")) == ([0], [3])


def test_no_retry_fails_a_job_for_good(pool, clock):
    job = pool.queue(raising(tasc.NoRetry("no such user")), retries=5)
    clock.advance("1m")
    assert job.attempts == 1
    with pytest.raises(tasc.NoRetry, match="no such user"):
        job.result()
