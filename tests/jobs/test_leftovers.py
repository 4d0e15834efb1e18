"""What a job leaves behind: a log entry if nobody read its failure, and nothing else."""

import gc
import subprocess
import sys
import textwrap
import weakref

import pytest

import tasc
from tests.jobs.kit import echo, events, fail, succeed_on, work
from tests.waiting import PATIENCE


class Heavy:
    pass


def run_program(source):
    command = [sys.executable, "-W", "ignore:This process", "-c", textwrap.dedent(source)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=True)


def test_a_failure_that_nobody_reads_is_logged_once(pool, clock, logs):
    unread, read = pool.submit(fail), pool.submit(fail)
    read.exception()
    clock.advance("1m")
    pool.stop()
    [entry] = events(logs, "job_failed")
    assert (entry["job"], entry["log_level"]) == (unread.id, "error")
    assert entry["function"] == "tests.jobs.kit.fail"
    assert entry["exc_info"] is unread.exception()


def test_a_failure_is_logged_as_soon_as_its_job_is_dropped(pool, clock, logs):
    pool.submit(fail)
    clock.advance()
    gc.collect()
    clock.advance()
    assert len(events(logs, "job_failed")) == 1


def test_a_failure_that_is_read_through_its_group_is_not_logged(pool, clock, logs):
    with pool.group() as group:
        group.queue(fail)
    with pytest.raises(tasc.GroupFailed):
        group.result()
    clock.advance("1m")
    assert events(logs, "job_failed") == []


def test_a_thousand_failures_are_counted_and_do_not_flood_the_log(pool, clock, logs):
    for _ in range(1000):
        pool.submit(fail)
    clock.advance("1m")
    assert len(events(logs, "job_failed")) == 10
    assert [entry["count"] for entry in events(logs, "log_events_suppressed")] == [990]


@pytest.mark.parametrize("kind", ["thread", "coroutine", "chained"])
def test_a_kept_failure_holds_neither_locals_nor_arguments(pool, clock, kind):
    held = weakref.WeakSet()

    def thread(argument):
        local = Heavy()
        held.update([argument, local])
        fail()

    async def coroutine(argument):
        thread(argument)

    def chained(argument):
        try:
            thread(argument)
        except ValueError as error:
            raise KeyError from error

    job = pool.queue(locals()[kind], (Heavy(),), retries=1)
    clock.advance("1s")
    gc.collect()
    assert (job.attempts, len(held)) == (2, 0)
    assert job.exception().__traceback__ is not None


def test_the_pool_holds_no_argument_or_result_of_an_ended_job(pool, clock):
    values = [Heavy() for _ in range(3)]
    held = weakref.WeakSet(values)
    pool.submit(echo, values.pop())
    pool.queue(echo, (values.pop(),), delay="1h", deadline="2h").cancel()
    with pool.group() as group:
        group.queue(echo, (values.pop(),), undo=echo)
    del group
    clock.advance()
    gc.collect()
    assert len(held) == 0


@pytest.mark.slow
def test_ten_thousand_jobs_leave_no_timer_and_no_entry(pool, clock):
    for n in range(2000):
        pool.queue(echo, timeout="1d", deadline="1d", key=n)
        pool.queue(echo, delay="1d").cancel()
        pool.queue(succeed_on, (2,), retries=1, retention="1s", key=str(n))
        with pool.group() as group:
            group.queue(echo, after=group.queue(echo, deadline="1d"))
    clock.advance("1m")
    dispatcher = pool._backend.dispatcher
    table = dispatcher.table
    assert table.counts["success"] + table.counts["cancelled"] == 10_000
    assert not any([table.unfinished, table.retained, table.keys, table.groups])
    assert len(table.summaries(50)) == 1000
    assert len(dispatcher.timers) <= 1  # One alarm serves all the pool's timeouts.
    pool.shutdown()
    clock.advance()
    assert len(dispatcher.timers) == 0


def test_a_job_cancelled_behind_a_busy_worker_lets_go_of_its_arguments_at_once(new_pool, clock):
    pool, values = new_pool(1), [Heavy()]
    held = weakref.WeakSet(values)
    pool.submit(work, 1)
    clock.advance()
    handle = weakref.ref(pool.submit(echo, values.pop()))
    assert handle().cancel()
    assert len(held) == 0
    clock.advance("1s")
    gc.collect()
    assert handle() is None


def test_the_exit_waits_for_work_drops_what_is_postponed_and_shows_an_unread_failure():
    ended = run_program("""
        import tasc, time
        pool = tasc.Pool(1)
        pool.submit(time.sleep, 0.05)
        pool.submit(print, "worked")
        pool.queue(print, ("too late",), delay="1h")
        kept = pool.submit(lambda: 1 / 0)
    """)
    assert ended.stdout == "worked\n"
    assert ended.stderr.count("job_failed") == ended.stderr.count("Traceback") == 1
    assert "jobs_cancelled_at_exit" in ended.stderr


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_forked_child_can_use_the_pool_but_not_the_jobs_of_its_parent():
    ended = run_program("""
        import os, sys, tasc
        pool = tasc.Pool(1)
        pool.submit(int).result()
        parents = pool.queue(int, delay="1h")
        if os.fork() == 0:
            print(pool.submit(pow, 2, 3).result())
            try:
                parents.result()
            except tasc.TascError as error:
                print(error)
            sys.exit()
        os.wait()
        print(parents.status, parents.cancel())
    """)
    child_result, child_error, parent = ended.stdout.splitlines()
    assert (child_result, parent, ended.stderr) == ("8", "delayed True", "")
    assert "forked" in child_error
