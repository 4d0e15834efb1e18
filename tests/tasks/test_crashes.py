import gc
import sys
import weakref

import pytest

import tasc
from tests.tasks.kit import Spy, at, count, fail, ids, last_words, play, start, unread


def raising(error):
    def callback(*_args):
        raise error

    return callback


@pytest.mark.parametrize(
    "crash", [fail, lambda *_: sys.exit(1), raising(KeyboardInterrupt), raising(TimeoutError)]
)
def test_a_crashed_task_goes_on_from_its_last_state_with_its_subscribers(rt, clock, crash):
    init = Spy("nochange")
    start(rt, play(count, crash), init=init)
    subscription = rt.schedule("job", "a")
    clock.advance("4s")
    assert unread(subscription) == [1, 2, 3]
    assert len(init.calls) == 1
    info = rt.task("job", "a")
    assert (info.runs, info.crashes, info.timeouts) == (3, 1, 0)


def test_a_returned_interval_outlasts_a_crash(rt, clock):
    run = Spy(play(("reschedule", 1, 2000), fail), clock)
    start(rt, run)
    rt.schedule("job", "a")
    clock.advance("7s")
    assert run.times == [1, 3, 5, 7]


def test_the_next_run_comes_at_its_time_or_after_a_doubling_backoff_if_that_is_later(rt, clock):
    run = Spy(fail, clock)
    start(rt, run, backoff="400ms", max_backoff="3s")
    rt.schedule("job", "a")
    clock.advance("11s")
    assert run.times == [1, 2, 3, 4.6, 7.6, 10.6]
    info = rt.task("job", "a")
    assert (info.status, info.next_due) == ("restarting", at(13.6))


@pytest.mark.parametrize(
    ("settings", "waits"),
    [
        ({}, [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 12.8, 25.6, 30, 30]),
        ({"backoff": "1m"}, [60, 120, 240, *[480] * 8]),
    ],
)
def test_the_backoff_ends_at_thirty_seconds_or_eight_times_the_first(rt, clock, settings, waits):
    run = Spy(fail, clock)
    start(rt, run, interval="1ms", evict_after=12, **settings)
    rt.schedule("job", "a")
    clock.advance("2h")
    assert [round(run.times[n + 1] - run.times[n], 3) for n in range(11)] == waits


def test_with_no_backoff_a_crashing_task_keeps_its_pace(rt, clock):
    run = Spy(fail, clock)
    start(rt, run, backoff="0s", retries=1)
    rt.schedule("job", "a")
    clock.advance("3s")
    assert run.times == [1, 1, 2, 2, 3, 3]


def test_a_join_during_the_backoff_is_answered_at_once_and_does_not_shorten_it(rt, clock):
    run = Spy(play(fail), clock)
    start(rt, run, backoff="10s")
    rt.schedule("job", "a")
    clock.advance("2s")
    joiner = rt.schedule("job", "a")
    clock.advance()
    assert joiner.ready(0)
    clock.advance("9s")
    assert run.times == [1, 11]


@pytest.mark.parametrize(("settings", "crashes"), [({}, 10), ({"evict_after": 1}, 1)])
def test_a_streak_of_crashes_evicts_the_task(rt, clock, settings, crashes):
    start(rt, play(count, then=fail), **settings)
    subscription = rt.schedule("job", "a")
    clock.advance("1h")
    assert subscription.get(0) == 1
    with pytest.raises(tasc.TaskEvicted, match="'a' of scheduler 'job'") as failure:
        next(subscription)
    assert isinstance(failure.value.__cause__, ValueError)
    info, metrics = rt.task("job", "a"), rt.metrics("job")
    assert (info.status, info.subscribers, info.next_due) == ("evicted", 0, None)
    assert 'raise ValueError("boom")' in info.traceback
    assert (metrics.count, metrics.crashes, metrics.evictions) == (0, crashes, 1)


def test_a_run_that_returns_ends_the_streak(rt, clock):
    start(rt, play(fail, fail, count, fail, fail, count, then=fail), evict_after=3)
    subscription = rt.schedule("job", "a")
    clock.advance("1m")
    assert last_words(subscription, tasc.TaskEvicted) == [1, 2]
    assert rt.metrics("job").crashes == 7


def test_neither_time_nor_a_join_ends_the_streak(rt, clock):
    start(rt, fail, interval="1h", evict_after=2)
    rt.schedule("job", "a")
    clock.advance("90m")
    rt.schedule("job", "a")
    clock.advance("30m")
    assert rt.task("job", "a").status == "evicted"


@pytest.mark.parametrize(
    ("settings", "detached", "evictions"),
    [({}, True, 0), ({"evict_after": "never"}, False, 0), ({"evict_after": 12}, True, 1)],
)
def test_a_detached_task_is_evicted_only_if_the_setting_says_so(
    rt, clock, settings, detached, evictions
):
    start(rt, fail, max_backoff="1s", **settings)
    rt.schedule("job", "a", detached=detached)
    clock.advance("15s")
    assert rt.metrics("job").crashes >= 12
    assert rt.metrics("job").evictions == evictions


def test_an_evicted_task_can_be_scheduled_anew(rt, clock):
    start(rt, play(count, fail), evict_after=1)
    rt.schedule("job", "a")
    clock.advance("2s")
    again = rt.schedule("job", "a")
    clock.advance("1s")
    assert unread(again) == [1]
    assert [info.status for info in rt.tasks("job")] == ["idle"]


def test_the_last_hundred_evicted_tasks_stay_listed(rt, clock):
    start(rt, fail, evict_after=1)
    for batch in (range(5), range(5, 105)):
        for task_id in batch:
            rt.schedule("job", task_id)
        clock.advance("1s")
    assert sorted(ids(rt)) == list(range(5, 105))


def test_retries_follow_the_backoff_alone_and_only_the_last_lengthens_the_streak(rt, clock):
    run = Spy(fail, clock)
    start(rt, run, interval="10s", retries=2, backoff="1s", evict_after=2)
    subscription = rt.schedule("job", "a")
    clock.advance("1m")
    assert run.times == [10, 11, 12, 22, 24, 26]
    assert last_words(subscription, tasc.TaskEvicted) == []


def test_a_retry_that_returns_ends_the_tries(rt, clock):
    run = Spy(play(fail), clock)
    start(rt, run, retries=5, evict_after=1)
    subscription = rt.schedule("job", "a")
    clock.advance("2.5s")
    assert run.times == [1, 1.1, 2.1]
    assert unread(subscription) == [1, 2]


def test_a_kept_failure_keeps_no_local_variable_alive(rt, clock):
    class Heavy:
        pass

    held = weakref.WeakSet()

    def crash(*_args):
        heavy = Heavy()
        held.add(heavy)
        try:
            fail(heavy)
        except ValueError as error:
            raise RuntimeError from error

    start(rt, crash, init=play(crash, then="nochange"), terminate=crash, evict_after=2)
    subscriptions = [rt.schedule("job", "a", events=True) for _ in range(2)]
    clock.advance("3s")
    gc.collect()
    assert len(last_words(subscriptions[1], tasc.TaskEvicted)) == 2
    assert "fail(heavy)" in rt.task("job", "a").traceback
    assert not held


@pytest.mark.in_memory
def test_ten_thousand_crashes_are_all_dealt_with_while_a_neighbour_keeps_its_pace(rt, clock):
    crashed, paces = set(), []

    def run(task_id, state):
        if task_id == "healthy":
            paces.append(round(clock.monotonic(), 3))
            return ("reschedule", None, 500)
        if task_id % 2 or task_id not in crashed:
            crashed.add(task_id)
            raise ValueError
        return ("reschedule", "healed", "1h")

    start(rt, run, evict_after=2)
    for task_id in [*range(10_000), "healthy"]:
        rt.schedule("job", task_id)
    clock.advance("3s")
    assert paces == [1, 1.5, 2, 2.5, 3]
    metrics = rt.metrics("job")
    assert (metrics.crashes, metrics.evictions, metrics.count) == (15_000, 5000, 5001)
    assert sum(info.state == "healed" for info in rt.tasks("job")) == 5000
    assert rt.tree(1)["schedulers"]["job"].restarts == 0


@pytest.mark.parametrize("read", [lambda rt: rt.tasks("job"), lambda rt: [rt.task("job", "a")]])
def test_an_evicted_task_that_is_scheduled_anew_during_a_read_is_found(clock, read):
    class Overtaken(dict):
        """The task is scheduled just after this has been read."""

        def copy(self):
            return overtake(dict(self))

        def get(self, id):
            return overtake(dict.get(self, id))

    def overtake(answer):
        scheduler.table.live = {}
        rt.schedule("job", "a", detached=True)
        return answer

    with tasc.Runtime(clock=clock) as rt:
        start(rt, fail, evict_after=1)
        rt.schedule("job", "a")
        clock.advance("1s")
        (scheduler := rt._engine.scheduler("job")).table.live = Overtaken()
        assert [info.task_id for info in read(rt)] == ["a"]
