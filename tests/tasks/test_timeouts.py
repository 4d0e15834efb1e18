import pytest

import tasc
from tasc.execution import executor
from tests.tasks.kit import Spy, at, count, fail, hung, last_words, named, play, slow, start, unread


def test_a_run_that_overruns_is_a_crash_and_its_late_result_is_discarded(rt, clock):
    start(rt, play(count, hung(clock, 4, then=Spy(("continue", "late", 99)))), timeout="2s")
    subscription = rt.schedule("job", "a")
    clock.advance("3999ms")
    assert rt.task("job", "a").status == "running"
    clock.advance("1ms")
    info = rt.task("job", "a")
    assert isinstance(info.last_error, tasc.TimedOut)
    assert "run of task 'a'" in str(info.last_error)
    assert (info.crashes, info.timeouts, info.abandoned) == (1, 1, 1)
    clock.advance("3s")
    assert unread(subscription) == [1, 2, 3, 4]
    assert (rt.task("job", "a").abandoned, rt.metrics("job").abandoned) == (0, 0)


def test_an_abandoned_instance_is_terminated_only_when_its_call_returns(rt, clock):
    setup, terminate = Spy(None, clock), Spy(None, clock)
    start(rt, play(hung(clock, 10)), setup=setup, terminate=terminate, timeout="2s")
    rt.schedule("job", "a")
    clock.advance("12s")
    assert (setup.times, terminate.times) == ([0, 3.1], [11])
    assert isinstance(terminate.calls[0][2], tasc.TimedOut)


def test_a_setup_that_returns_after_its_timeout_is_terminated(rt, clock):
    terminate = Spy(None, clock)
    start(rt, setup=hung(clock, 5, then=Spy()), terminate=terminate, timeout="1s")
    subscription = rt.schedule("job", "a")
    clock.advance("6s")
    assert last_words(subscription, tasc.InitFailed) == []
    assert terminate.times == [5]


def test_an_abandoned_call_gives_up_its_share_of_max_concurrency(rt, clock):
    start(rt, play(hung(clock, 60)), timeout="1s", max_concurrency=1)
    subscription = rt.schedule("job", "a")
    clock.advance("4s")
    assert unread(subscription) == [1, 2]


def test_a_timeout_of_never_lets_a_run_take_its_time(rt, clock):
    start(rt, slow(86400), timeout="never")
    subscription = rt.schedule("job", "a")
    clock.advance("1d 1s")
    assert unread(subscription) == [1]


def test_three_abandoned_calls_make_a_task_stuck_until_one_returns(logs, rt, clock):
    run = Spy(play(*[hung(clock, 8.5)] * 3), clock)
    start(rt, run, timeout="1s", max_backoff="100ms")
    subscription = rt.schedule("job", "a")
    clock.advance("9s")
    info = rt.task("job", "a")
    assert (info.status, info.abandoned, info.timeouts, info.crashes) == ("stuck", 3, 3, 6)
    assert isinstance(info.last_error, tasc.Stuck)
    assert (len(named(logs, "task_timed_out")), len(named(logs, "task_stuck"))) == (3, 3)
    clock.advance("1s")
    assert run.times == [1, 3, 5, 10]
    assert unread(subscription) == [1]


def test_the_due_times_that_a_stuck_task_misses_evict_it(rt, clock):
    start(rt, hung(clock, 600), timeout="1s", evict_after=5)
    subscription = rt.schedule("job", "a")
    clock.advance("1m")
    with pytest.raises(tasc.TaskEvicted) as failure:
        subscription.get(0)
    assert isinstance(failure.value.__cause__, tasc.Stuck)


def test_joins_to_a_stuck_task_fail_however_many_wait(rt, clock):
    start(rt, hung(clock, 600), timeout="1s", init=Spy("nochange"))
    rt.schedule("job", "a")
    clock.advance("5.5s")
    joiners = [rt.schedule("job", "a") for _ in range(400)]
    clock.advance("500ms")
    for joiner in joiners:
        with pytest.raises(tasc.InitFailed, match="Stuck"):
            joiner.ready(0)
    assert isinstance(rt.task("job", "a").last_error, tasc.Stuck)
    assert rt.task("job", "a").crashes == 3


def test_one_abandoned_call_is_enough_once_the_scheduler_has_256(rt, clock):
    hang = hung(clock, 600)
    start(
        rt,
        lambda id, state: (count if id == "healthy" else hang)(id, state),
        timeout="1s",
        max_concurrency=300,
    )
    for task_id in range(executor.MAX_ABANDONED):
        rt.schedule("job", task_id)
    healthy = rt.schedule("job", "healthy")
    clock.advance("3s")
    assert rt.metrics("job").abandoned == 256
    assert sum(info.status == "stuck" for info in rt.tasks("job")) == 256
    assert unread(healthy) == [1, 2, 3]


def test_wait_sleeps_on_the_clock_and_ends_early_when_cancelled(rt, clock):
    seen = []

    def run(task_id, state):
        me = tasc.current()
        for seconds in (1, 60, 60):
            seen.append((me.cancelled, me.wait(seconds), me.cancelled, clock.monotonic()))
        return "stop"

    start(rt, run, timeout="3s")
    rt.schedule("job", "a")
    clock.advance("4s")
    assert seen == [(False, False, False, 2), (False, True, True, 4), (True, True, True, 4)]
    assert rt.task("job", "a").status == "restarting"


def test_due_and_key_are_the_same_for_every_try_of_a_run(rt, clock):
    seen, outcome = [], play(fail, fail)

    def run(task_id, state):
        me = tasc.current()
        seen.append((me.due, me.attempt, me.key))
        return outcome(task_id, state)

    start(rt, run, retries=2)
    rt.schedule("job", "a")
    clock.advance("2.5s")
    assert [each[:2] for each in seen] == [(at(1), 1), (at(1), 2), (at(1), 3), (at(2.2), 1)]
    assert seen[0][2] == seen[1][2] == seen[2][2] != seen[3][2]


def test_keys_differ_between_tasks_and_between_lives_of_one_id(rt, clock):
    start(rt, lambda *_: ("stop", tasc.current().key))
    keys = set()
    for task_id in "aab":
        subscription = rt.schedule("job", task_id)
        clock.advance("1s")
        keys.update(subscription)
    assert len(keys) == 3


def test_due_is_in_the_zone_of_the_scheduler(rt, clock):
    start(rt, lambda *_: ("stop", tasc.current().due.isoformat()), timezone="Europe/Berlin")
    subscription = rt.schedule("job", "a")
    clock.advance("1s")
    assert list(subscription) == ["2025-01-01T01:00:01+01:00"]


def test_every_callback_has_the_node_and_a_log_that_is_bound_to_its_task(logs, rt, clock):
    def speak(result):
        def callback(*_args):
            tasc.current().log.info("hello", node=tasc.current().node)
            return result

        return callback

    start(rt, speak("stop"), init=speak("nochange"), setup=speak(None), terminate=speak(None))
    rt.schedule("job", "a")
    clock.advance()
    node = rt.task("job", "a").owner
    clock.advance("1s")
    said = [(each["scheduler"], each["task_id"], each["node"]) for each in named(logs, "hello")]
    assert said == [("job", "a", node)] * 4


def test_current_is_refused_outside_a_callback():
    with pytest.raises(tasc.TascError, match="only inside a callback"):
        tasc.current()
