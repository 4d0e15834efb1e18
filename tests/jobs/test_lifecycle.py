"""Every edge of the lifecycle. Each scenario says which path its job must take."""

import itertools
from concurrent.futures import CancelledError, InvalidStateError

import pytest

import tasc
from tasc.jobs.lifecycle import MOVES
from tests.jobs.kit import (
    echo,
    fail,
    fail_after,
    path_of,
    put_off_until,
    succeed_on,
    times_of,
    work,
)

pytestmark = pytest.mark.every_store

SCENARIOS = {}


def takes(path):
    return lambda scenario: SCENARIOS.setdefault(path, scenario)


def cancelled(job, clock):
    clock.advance()
    assert job.cancel()
    return job


def rolled_back(pool, function, args=(), **options):
    with pool.group("undo") as group:
        job = group.queue(function, args, retention="1m", **options)
        group.queue(fail, after=job)
    return job


@takes("waiting doing success purged")
def _(pool, clock):
    return pool.queue(echo, retention="1m")


@takes("waiting doing error purged")
def _(pool, clock):
    return pool.queue(fail, retention="1m")


@takes("delayed waiting doing success")
def _(pool, clock):
    return pool.queue(echo, delay="1s")


@takes("blocked waiting doing success")
def _(pool, clock):
    return pool.queue(echo, after=pool.submit(work, 1))


@takes("delayed blocked waiting doing success")
def _(pool, clock):
    return pool.queue(echo, delay="1s", after=pool.submit(work, 2))


@takes("waiting delayed waiting doing success")
def _(pool, clock):
    pool.pause()
    job = pool.queue(echo, key="k")
    pool.queue(echo, key="k", debounce="1s")
    pool.resume()
    return job


@takes("blocked delayed waiting doing success")
def _(pool, clock):
    job = pool.queue(echo, key="k", after=pool.submit(work, 1))
    clock.advance()
    pool.queue(echo, key="k", debounce="2s")
    return job


@takes("waiting reschedule waiting doing success")
def _(pool, clock):
    return pool.queue(echo, reschedule_if=iter([True, False]).__next__)


@takes("waiting doing retrying waiting doing success")
def _(pool, clock):
    return pool.queue(succeed_on, (2,), retries=1)


@takes("waiting doing reschedule waiting doing success")
def _(pool, clock):
    return pool.queue(put_off_until, (1,))


@takes("cancelled")
def _(pool, clock):
    failed = pool.submit(fail)
    clock.advance()
    return pool.queue(echo, after=failed)


@takes("delayed cancelled purged")
def _(pool, clock):
    return cancelled(pool.queue(echo, delay="1s", retention="1m"), clock)


@takes("blocked cancelled")
def _(pool, clock):
    return cancelled(pool.queue(echo, after=pool.submit(work, 1)), clock)


@takes("waiting cancelled")
def _(pool, clock):
    pool.submit(work, 1)
    return cancelled(pool.submit(echo), clock)


@takes("waiting reschedule cancelled")
def _(pool, clock):
    return cancelled(pool.queue(echo, reschedule_if=lambda: True), clock)


@takes("waiting doing retrying cancelled")
def _(pool, clock):
    return cancelled(pool.queue(fail, retries=1), clock)


@takes("waiting doing cancelled")
def _(pool, clock):
    job = pool.submit(work, 1)
    clock.advance()
    assert job.abort()
    return job


@takes("waiting doing success undoing undone purged")
def _(pool, clock):
    return rolled_back(pool, echo, undo=echo)


@takes("waiting doing success undoing undo_failed purged")
def _(pool, clock):
    return rolled_back(pool, echo, undo=fail)


@takes("waiting doing error undoing undone purged")
def _(pool, clock):
    return rolled_back(pool, clock.sleep, (3,), timeout="2s", undo=echo)


@takes("waiting doing cancelled undoing undone purged")
def _(pool, clock):
    job = rolled_back(pool, clock.sleep, (3,), undo=echo)
    clock.advance()
    assert job.abort()
    return job


@pytest.mark.parametrize("path", SCENARIOS)
def test_a_job_takes_the_path(path, new_pool, clock, url):
    job = SCENARIOS[path](new_pool(1), clock)
    clock.advance("1h")
    if url:  # It is kept for a day, and a node claims it before it asks `reschedule_if`.
        path = path.removesuffix(" purged").replace("waiting resch", "waiting doing resch")
    assert path_of(job) == path
    assert job.status == path.split()[-1]
    assert job.done()


@pytest.mark.in_memory
def test_the_scenarios_cover_every_edge_of_the_table_and_no_other():
    taken = {edge for path in SCENARIOS for edge in itertools.pairwise(["queued", *path.split()])}
    # Only a stored job takes these, which `test_steering.py` shows.
    taken |= {("error", "queued"), ("cancelled", "queued"), ("undo_failed", "undoing")}
    taken |= {("doing", "waiting")}  # And this one, in `test_ahead.py`.
    assert taken == {(source, to) for source, moves in MOVES.items() for to in moves}


def test_history_gives_the_time_of_each_status(pool, clock):
    job = pool.queue(work, (3,), delay="2s")
    clock.advance("1m")
    assert [times_of(job, step.status) for step in job.history] == [[0], [2], [2], [5]]
    assert isinstance(job.status, tasc.JobStatus)


def test_a_long_history_keeps_its_first_step_and_its_latest(pool, clock):
    job = pool.queue(succeed_on, (50,), delay="1s", retries=49, backoff="0s")
    clock.advance("1s")
    assert (job.attempts, len(job.history)) == (50, 100)
    assert (job.history[0].status, job.history[-1].status) == ("delayed", "success")


def test_a_job_is_not_done_between_attempts(pool, clock):
    job, ends = pool.queue(fail_after, (1,), retries=1, backoff="1s"), []
    job.add_done_callback(ends.append)
    clock.advance()
    assert (job.running(), job.cancel(), job.done()) == (True, False, False)
    clock.advance("1s")
    assert (job.running(), job.done(), ends) == (False, False, [])
    clock.advance("2s")
    assert (job.status, job.attempts, ends) == ("error", 2, [job])


def test_an_ended_job_cannot_be_cancelled_or_aborted(pool):
    job = pool.submit(echo, 1)
    assert job.result() == 1
    assert (job.cancel(), job.abort(), job.status) == (False, False, "success")


def test_abort_signals_the_call_frees_its_worker_and_spends_no_retry(new_pool, clock):
    pool, seen = new_pool(1), []

    def hang():
        clock.sleep(60)
        seen.append(tasc.current().cancelled)

    job, following = pool.queue(hang, retries=5), pool.submit(echo, 1)
    clock.advance()
    assert job.abort()
    assert following.result() == 1
    clock.advance("1h")
    assert (seen, job.attempts) == ([True], 1)
    with pytest.raises(CancelledError, match=r"by abort\(\)"):
        job.result()


def test_only_the_pool_ends_a_job(pool):
    job = pool.queue(echo, delay="1s")
    with pytest.raises(InvalidStateError, match="cancel"):
        job.set_result(1)
    with pytest.raises(InvalidStateError):
        job.set_exception(ValueError())
    assert not job.done()
