import asyncio
import contextlib
import threading

import pytest

import tasc
from tasc.jobs import dispatcher
from tests.jobs.kit import echo, events, fail, fail_after, succeed_on, times_of, work
from tests.waiting import PATIENCE, eventually

pytestmark = pytest.mark.every_store

MODES = ["continue", "stop", "undo"]


def statuses(group):
    return " ".join(job.status for job in group.jobs)


def failure_of(group):
    with pytest.raises(tasc.GroupFailed) as caught:
        group.result(0)
    assert caught.value.status == group.status
    return caught.value


@pytest.mark.parametrize("mode", MODES)
def test_members_are_queued_when_the_block_ends_and_give_their_results_in_order(pool, clock, mode):
    undone = []
    with pool.group(mode) as group:
        first = group.queue(work, (1, 2), undo=undone.append)
        group.queue(pow, (first, 3))
        group.queue(echo, ("quick",))
        clock.advance("1m")
        assert statuses(group) == "queued queued queued"
    assert (group.wait(0), group.status) == (False, "doing")
    with pytest.raises(TimeoutError, match="still doing"):
        group.result(0)
    clock.advance("1s")
    assert (group.result(), group.status, undone) == ([2, 8, "quick"], "success", [])


def test_the_members_of_a_block_that_raises_are_cancelled_and_never_run(pool, clock):
    group, ran = pool.group(), []
    with contextlib.suppress(KeyError), group:
        group.queue(ran.append, (1,))
        raise KeyError
    clock.advance()
    assert (group.status, statuses(group), ran, pool.jobs()) == ("cancelled", "cancelled", [], [])
    assert "never queued" in str(failure_of(group))


def test_an_empty_group_succeeds(pool):
    with pool.group() as group:
        pass
    assert group.result() == []


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.in_memory
def test_a_block_that_raises_queues_nothing_and_leaves_nothing_pending(pool, clock, mode):
    group, outsiders = pool.group(mode), []

    def fill():
        with group:
            outsiders.append(pool.queue(echo, after_done=group.queue(echo)))
            raise KeyError

    with pytest.raises(KeyError):
        fill()
    clock.advance()
    assert (group.status, statuses(group)) == ("cancelled", "cancelled")
    assert (group.jobs[0].attempts, outsiders[0].status) == (0, "success")
    assert "never queued" in str(failure_of(group))


@pytest.mark.parametrize(
    ("mode", "status", "members"),
    [
        ("continue", "error", "success error success success cancelled"),
        ("stop", "error", "success error success cancelled cancelled"),
        ("undo", "undone", "undone error undone cancelled cancelled"),
    ],
)
def test_what_a_failure_does_to_the_other_members(pool, clock, mode, status, members):
    with pool.group(mode) as group:
        group.queue(echo, undo=echo)
        failing = group.queue(fail_after, (1,), undo=fail)
        group.queue(work, (2,), undo=echo)
        group.queue(echo, delay="3s", undo=echo)
        group.queue(echo, after=failing, undo=echo)
    clock.advance("1s")
    assert not group.wait(0)
    clock.advance("2s")
    assert (group.status, statuses(group)) == (status, members)
    error = failure_of(group)
    assert error.errors == {failing: failing.exception()}
    assert error.__cause__ is failing.exception()
    assert "ValueError: out of stock" in str(error)


@pytest.mark.parametrize(
    ("mode", "status", "members"),
    [
        ("continue", "cancelled", "success cancelled success"),
        ("stop", "cancelled", "success cancelled cancelled"),
        ("undo", "undone", "undone cancelled cancelled"),
    ],
)
def test_what_a_cancellation_does_to_the_other_members(pool, clock, mode, status, members):
    with pool.group(mode) as group:
        group.queue(echo, undo=echo)
        group.queue(echo, delay="1h", deadline="1s")
        group.queue(echo, delay="2s")
    clock.advance("2s")
    assert (group.status, statuses(group)) == (status, members)
    assert "cancelled at its deadline" in str(failure_of(group))


@pytest.mark.in_memory
def test_a_group_stops_by_default_even_for_a_member_cancelled_inside_the_block(pool):
    with pool.group() as group:
        group.queue(echo).cancel()
        group.queue(echo)
    assert (group.status, statuses(group)) == ("cancelled", "cancelled cancelled")


def test_a_running_member_of_a_stopped_group_is_not_retried(pool, clock):
    with pool.group() as group:
        group.queue(fail_after, (1,))
        running = group.queue(fail_after, (2,), retries=5)
    clock.advance("1m")
    assert (running.status, running.attempts) == ("cancelled", 1)


@pytest.mark.in_memory
def test_no_member_starts_once_a_failure_can_be_seen(new_pool, gate, monkeypatch):
    pool, follow_up, may_follow_up = new_pool(clock=None), dispatcher.follow_up, threading.Event()

    def late_after_a_failure(jobs, **how):
        if any(job.ended_as == "error" for job in jobs):
            assert may_follow_up.wait(PATIENCE)
        follow_up(jobs, **how)

    monkeypatch.setattr(dispatcher, "follow_up", late_after_a_failure)
    with pool.group() as group:
        running = group.queue(gate)
        failing = group.queue(lambda: gate.await_entry() or fail())
        following = group.queue(echo, after=running)
    failing.exception()
    gate.open()
    eventually(lambda: following.status != "blocked" and following._record.call is None)
    may_follow_up.set()
    assert group.wait(PATIENCE)
    assert (following.status, following.attempts) == ("cancelled", 0)


def test_a_diamond_is_undone_from_its_last_success_back_to_its_root(pool, clock):
    undone = []
    with pool.group("undo") as group:
        a = group.queue(echo, ("a",), undo=undone.append)
        b = group.queue(work, (10, "b"), after=a, undo=undone.append)
        c = group.queue(fail, after=a, retries=2, backoff="1s", undo=undone.append)
        d = group.queue(echo, ("d",), after=[b, c], undo=undone.append)
    clock.advance("9s")
    assert (statuses(group), undone) == ("success doing error cancelled", [])
    clock.advance("1s")
    assert (statuses(group), undone) == ("undone undone error cancelled", ["b", "a"])
    assert (c.attempts, d.attempts) == (3, 0)
    assert (a.result(), b.result()) == ("a", "b")


def test_undos_run_one_at_a_time_and_latest_first(pool, clock, url):
    with pool.group("undo") as group:
        jobs = [group.queue(work, (seconds, 10), undo=work) for seconds in (2, 3, 1)]
        group.queue(fail, after=jobs)
    clock.advance("5s")
    assert group.status == "undoing"
    clock.advance("1m")
    by_adding, by_ending = [[23], [13], [3]], [[13], [3], [23]]
    assert [times_of(job, "undoing") for job in jobs] == (by_adding if url else by_ending)


def test_an_undo_gets_the_retries_and_timeout_of_its_job(pool, clock, logs):
    with pool.group("undo") as group:
        flaky = group.queue(echo, (3,), undo=succeed_on, retries=2, backoff="1s")
        hung = group.queue(echo, (60,), after=flaky, undo=clock.sleep, timeout="5s")
        group.queue(fail, after=hung)
    clock.advance("10s")
    assert (times_of(hung, "undo_failed"), times_of(flaky, "undone")) == ([5], [8])
    error = failure_of(group)
    assert error.status == "undo_failed"
    assert {job: type(each) for job, each in error.undo_errors.items()} == {hung: tasc.TimedOut}
    assert [entry["job"] for entry in events(logs, "undo_failed")] == [hung.id]
    assert [entry["attempt"] for entry in events(logs, "undo_attempt_failed")] == [1, 2]


def test_an_undo_has_a_key_of_its_own(pool):
    keys = []

    def note(_=None):
        keys.append(tasc.current().key)

    with pool.group("undo") as group:
        group.queue(fail, after=group.queue(note, undo=note))
    assert group.wait(PATIENCE)
    assert len(set(keys)) == 2


@pytest.mark.parametrize(
    ("seconds", "status", "expected"),
    [(9, "undone", ["late", "first"]), (11, "undo_failed", ["first"])],
)
@pytest.mark.parametrize("is_aborted", [False, True])
def test_a_member_that_was_cut_off_is_undone_if_it_returns_within_one_more_timeout(
    pool, clock, logs, is_aborted, seconds, status, expected
):
    undone = []
    with pool.group("undo") as group:
        first = group.queue(echo, ("first",), undo=undone.append)
        slow = group.queue(
            lambda: clock.sleep(seconds) or "late", after=first, timeout="5s", undo=undone.append
        )
    clock.advance("4500ms")
    if is_aborted:
        assert slow.abort()
    clock.advance("1m")
    assert (group.status, undone) == (status, expected)
    error, is_unknown = failure_of(group), status == "undo_failed"
    assert error.unknown == (slow,) * is_unknown
    assert (f"the outcome of {slow} is unknown" in str(error)) == is_unknown
    assert len(events(logs, "job_outcome_unknown")) == is_unknown


def test_a_timed_out_member_that_then_raises_has_nothing_to_undo(pool, clock):
    with pool.group("undo") as group:
        group.queue(lambda: clock.sleep(6) or fail(), timeout="5s", undo=fail)
    clock.advance("6s")
    assert (group.status, statuses(group)) == ("undone", "error")


def test_the_outcome_of_a_coroutine_that_was_cancelled_half_way_is_unknown(pool, clock):
    async def slow():
        await tasc.current().asleep(60)
        await asyncio.Event().wait()

    with pool.group("undo") as group:
        job = group.queue(slow, timeout="5s", undo=echo)
    clock.advance("10s")
    assert failure_of(group).unknown == (job,)


def test_the_retention_of_a_member_counts_from_the_end_of_its_group(new_pool, clock, url):
    pool = new_pool(keep=url and "0s")
    with pool.group() as group:
        quick = group.queue(echo, retention="10s")
        group.queue(work, (60,))
    clock.advance("69s")
    assert pool.job(quick.id) == quick
    clock.advance("1s")
    assert (quick.status, pool.jobs()) == ("purged", [])


@pytest.mark.in_memory
def test_shutdown_waits_for_the_undo(new_pool):
    undone = []
    with new_pool(clock=None) as pool, pool.group("undo") as group:
        group.queue(fail, after=group.queue(echo, (1,), undo=undone.append))
    assert (group.status, undone) == ("undone", [1])


@pytest.mark.in_memory
def test_stop_undoes_what_it_can_before_its_deadline(pool, clock):
    undone = []
    with pool.group("undo") as group:
        group.queue(echo, (1,), undo=undone.append)
        group.queue(echo, delay="1h")
    clock.advance()
    assert pool.stop(PATIENCE) == []
    assert (group.status, undone) == ("undone", [1])


@pytest.mark.in_memory
def test_stop_names_the_undos_that_it_had_no_time_for(pool, clock):
    with pool.group("undo") as group:
        first = group.queue(echo, undo=echo)
        second = group.queue(echo, (60,), after=first, undo=clock.sleep)
        group.queue(fail, after=second)
    clock.advance()
    pool.stop(0)
    assert statuses(group) == "undo_failed undo_failed error"
    assert set(failure_of(group).undo_errors) == {first, second}


def test_a_group_can_be_awaited_and_its_undo_can_be_a_coroutine(pool):
    undone = []

    async def undo(result):
        undone.append(result)

    async def main():
        async with pool.group() as good:
            good.queue(echo, (1,))
        async with pool.group("undo") as bad:
            bad.queue(fail, after=bad.queue(echo, (2,), undo=undo))
        assert await good == [1]
        with pytest.raises(tasc.GroupFailed):
            await bad

    asyncio.run(main())
    assert undone == [2]


def test_waiting_inside_the_block_is_refused_since_it_would_never_end(pool):
    async def await_it(thing):
        async with asyncio.timeout(PATIENCE):
            await thing

    with pool.group() as group:
        member = group.queue(echo, (1,))
        waits = [group.wait, group.result, member.result]
        waits += [lambda: asyncio.run(await_it(group)), lambda: asyncio.run(await_it(member))]
        for wait in waits:
            with pytest.raises(tasc.TascError, match="wait after it"):
                wait()
    assert group.result() == [1]
