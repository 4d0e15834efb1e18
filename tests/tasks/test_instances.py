import pytest

import tasc
from tests.tasks.kit import (
    Spy,
    count,
    fail,
    hung,
    ids,
    last_words,
    named,
    play,
    slow,
    start,
    unread,
)


def test_each_task_and_each_restart_gets_an_instance_that_is_set_up_and_terminated(rt, clock):
    lives = []

    class Job(tasc.TascBehaviour):
        def __init__(self, calls):
            self.calls = calls
            lives.append(calls)

        def setup(self, task_id):
            self.calls.append(f"setup {task_id}")

        def init(self, task_id, args, state, interval):
            self.calls.append("init")
            return ("ok", args)

        def run(self, task_id, state):
            self.calls.append("run")
            return ("continue", 1 / state)

        def terminate(self, task_id, state, reason):
            self.calls.append(f"terminate {state} {reason}")

    rt.start_scheduler(Job, factory=lambda: Job([]), interval="1s", timeout="1s")
    good = rt.schedule(Job, "good", 2)
    clock.advance()
    rt.schedule(Job, "bad", 0)
    clock.advance("1.5s")
    good.close()
    clock.advance()
    rt.stop()
    assert lives == [
        ["setup good", "init", "run", "terminate 0.5 normal"],
        ["setup bad", "init", "run", "terminate 0 division by zero"],
        ["setup bad", "terminate 0 shutdown"],
    ]


def test_a_task_that_stops_itself_is_terminated_with_its_last_state(rt, clock):
    terminate = Spy()
    start(rt, play(count, "stop"), terminate=terminate)
    rt.schedule("job", "a")
    clock.advance("3s")
    assert terminate.calls == [("a", 1, "normal")]


def test_a_setup_that_fails_fails_the_schedule_and_is_not_terminated(rt, clock):
    terminate = Spy()
    start(rt, setup=fail, terminate=terminate)
    subscription = rt.schedule("job", "a")
    clock.advance()
    with pytest.raises(tasc.InitFailed, match="boom"):
        subscription.ready(0)
    assert (ids(rt), terminate.calls) == ([], [])


def test_a_setup_that_fails_at_a_restart_is_a_crash(rt, clock):
    setup = Spy(play(None, then=fail), clock)
    start(rt, fail, setup=setup, evict_after=3)
    subscription = rt.schedule("job", "a")
    clock.advance("5s")
    assert setup.times == [0, 1.1, 1.3]
    assert last_words(subscription, tasc.TaskEvicted) == []


@pytest.mark.parametrize(
    ("factory", "cause"), [(fail, ValueError), (dict, tasc.BadResult), (slow(9), tasc.TimedOut)]
)
def test_a_factory_that_raises_hangs_or_returns_junk_fails_the_schedule(rt, clock, factory, cause):
    start(rt, factory=factory, timeout="1s")
    subscription = rt.schedule("job", "a")
    clock.advance("1s")
    with pytest.raises(tasc.InitFailed) as failure:
        subscription.ready(0)
    assert isinstance(failure.value.__cause__, cause)


@pytest.mark.parametrize("bad_init", [fail, slow(9, then=Spy(("ok", 99)))])
def test_a_failed_init_fails_that_schedule_alone(rt, clock, bad_init):
    start(rt, init=play("nochange", bad_init), timeout="500ms")
    first = rt.schedule("job", "a")
    clock.advance("1s")
    second = rt.schedule("job", "a")
    clock.advance("2s")
    assert last_words(second, tasc.InitFailed) == []
    assert unread(first) == [1, 2, 3]
    assert rt.task("job", "a").crashes == 0


def test_a_join_behind_a_failed_first_init_starts_the_task(rt, clock):
    start(rt, init=play(slow(1, then=fail), ("ok", 10)))
    first, second = rt.schedule("job", "a"), rt.schedule("job", "a")
    clock.advance("2s")
    assert last_words(first, tasc.InitFailed) == []
    assert unread(second) == [11]


def test_no_run_comes_before_an_init_has_succeeded(rt, clock):
    run = Spy(count)
    start(rt, run, init=play(slow(1, then=fail), ("ok", 10)))
    rt.schedule("job", "a")
    clock.advance()
    rt.trigger("job", "a")
    rt.schedule("job", "a")
    clock.advance("2s")
    assert run.calls == [("a", 10)]


def test_an_init_waits_for_the_run_in_progress(rt, clock):
    init = Spy("nochange", clock)
    start(rt, slow(2), init=init)
    rt.schedule("job", "a")
    clock.advance("2s")
    joiner = rt.schedule("job", "a")
    clock.advance("1s")
    assert init.times == [0, 3]
    assert init.calls[1] == ("a", (), 1, 1000)
    assert unread(joiner) == []


@pytest.mark.parametrize("result", [fail, "stop"])
def test_the_next_instance_of_an_id_waits_until_the_last_is_terminated(rt, clock, result):
    setup = Spy(None, clock)
    start(rt, play(result), setup=setup, terminate=play(slow(3, then=Spy()), then=None))
    rt.schedule("job", "a")
    clock.advance("1s")
    rt.schedule("job", "a")
    clock.advance("3s")
    assert setup.times == [0, 4]


@pytest.mark.parametrize("outcome", ["raises", "hangs"])
def test_a_terminate_that_fails_is_logged_and_harms_nothing(logs, rt, clock, outcome):
    bad = fail if outcome == "raises" else hung(clock, 60, then=Spy())
    start(rt, play(fail), terminate=play(bad, then=None), timeout="500ms")
    subscription = rt.schedule("job", "a")
    clock.advance("3s")
    assert unread(subscription) == [1, 2]
    assert [entry["task_id"] for entry in named(logs, "terminate_failed")] == ["a"]


@pytest.mark.parametrize("ending", ["stop", fail])
def test_a_join_that_waits_while_the_task_ends_starts_it_anew(rt, clock, ending):
    start(rt, play(count, slow(1, then=play(ending))), evict_after=1)
    rt.schedule("job", "a")
    clock.advance("2.5s")
    joiner = rt.schedule("job", "a")
    clock.advance("1.5s")
    assert unread(joiner) == [1]
    joiner.close()
    clock.advance()
    assert ids(rt) == []


def test_max_concurrency_admits_callbacks_first_in_first_out(rt, clock):
    run = Spy(slow(1, then=Spy("stop")), clock)
    start(rt, run, max_concurrency=2, timeout="1.5s")
    for task_id in "abcde":
        rt.schedule("job", task_id)
        clock.advance("10ms")
    clock.advance("1s")
    metrics = rt.metrics("job")
    assert (metrics.running, metrics.message_queue_len) == (2, 3)
    assert [rt.task("job", id).status for id in "bc"] == ["running", "waiting"]
    clock.advance("5s")
    assert [task_id for task_id, _ in run.calls] == list("abcde")
    assert run.times == [1, 1.01, 2, 2.01, 3]
    assert rt.metrics("job").timeouts == 0  # The wait for a turn is not part of the timeout.


def test_a_full_scheduler_delays_no_other(rt, clock):
    start(rt, slow(600), name="full")
    start(rt)
    for task_id in range(101):
        rt.schedule("full", task_id)
    subscription = rt.schedule("job", "a")
    clock.advance("3s")
    assert rt.metrics("full").running == 100
    assert unread(subscription) == [1, 2, 3]
