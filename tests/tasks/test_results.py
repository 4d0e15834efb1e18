from datetime import timedelta

import pytest

import tasc
from tests.tasks.kit import Spy, count, ids, last_words, play, slow, start, unread


def test_a_counter_emits_once_each_interval_starting_one_interval_after_init(rt, clock):
    class Counter(tasc.TascBehaviour):
        def init(self, task_id, args, state, interval):
            return ("ok", {"counter": 0}) if state is None else "nochange"

        def run(self, task_id, state):
            n = state["counter"]
            return ("continue", n, {"counter": n + 1})

    assert rt.start_scheduler(Counter, interval=1000, timeout=30000) == "Counter"
    counts = rt.schedule(Counter, "a", [0, 1])
    clock.advance("999ms")
    assert unread(counts) == []
    clock.advance("2001ms")
    assert unread(counts) == [0, 1, 2]


@pytest.mark.parametrize(
    ("result", "messages", "times"),
    [
        (("continue", 7), [], [1, 2, 3, 4, 5]),
        (("continue", "hi", 7), ["hi"], [1, 2, 3, 4, 5]),
        (("continue", None, 7), [None], [1, 2, 3, 4, 5]),
        (("reschedule", 7, 2000), [], [1, 3, 5]),
        (("reschedule", "hi", 7, 2000), ["hi"], [1, 3, 5]),
        (("reschedule", None, 7, "2s"), [None], [1, 3, 5]),
        (("reschedule", 7, timedelta(seconds=2)), [], [1, 3, 5]),
    ],
)
def test_a_run_sets_the_state_the_message_and_a_lasting_interval(
    rt, clock, result, messages, times
):
    run = Spy(play(result, then=lambda _id, state: ("continue", state)), clock)
    start(rt, run)
    subscription = rt.schedule("job", "a")
    clock.advance("5s")
    assert unread(subscription) == messages
    assert run.times == times
    assert run.calls[:2] == [("a", None), ("a", 7)]


@pytest.mark.parametrize(
    ("result", "messages"),
    [("stop", []), (("stop",), []), (("stop", "bye"), ["bye"]), (("stop", None), [None])],
)
def test_a_task_that_stops_is_forgotten_and_its_id_is_free(rt, clock, result, messages):
    start(rt, play(count, result))
    first = rt.schedule("job", "a")
    clock.advance("5s")
    assert list(first) == [1, *messages]
    assert ids(rt) == []
    second = rt.schedule("job", "a")
    clock.advance("1s")
    assert unread(second) == [1]


@pytest.mark.parametrize(
    "result",
    [None, 3, (), "continue", ("continue",), ("contniue", 1), ["continue", 1], ("stop", 1, 2)],
)
def test_any_other_result_is_a_crash_that_shows_it_and_the_forms_allowed(rt, clock, result):
    start(rt, play(result))
    subscription = rt.schedule("job", "a")
    clock.advance("2s")
    error = rt.task("job", "a").last_error
    assert isinstance(error, tasc.BadResult)
    assert repr(result) in str(error)
    assert '("reschedule", message, state, interval)' in str(error)
    assert unread(subscription) == [1]


@pytest.mark.parametrize("interval", [-1, 1.5, True, None, "soon"])
def test_a_result_with_a_bad_interval_changes_nothing(rt, clock, interval):
    start(rt, play(count, ("reschedule", "hi", 99, interval)))
    subscription = rt.schedule("job", "a")
    clock.advance("3s")
    assert f"the interval {interval!r}" in str(rt.task("job", "a").last_error)
    assert unread(subscription) == [1, 2]


def test_init_is_called_for_each_schedule_with_the_present_state_and_interval(rt, clock):
    init = Spy("nochange")
    start(rt, play(("reschedule", 5, 3000)), init=init)
    rt.schedule("job", "a", [1])
    clock.advance("1s")
    rt.schedule("job", "a")
    clock.advance()
    assert init.calls == [("a", [1], None, 1000), ("a", (), 5, 3000)]


@pytest.mark.parametrize(
    ("result", "times", "state"),
    [
        (("ok", 10), [1, 2, 3, 4], 10),
        ("nochange", [1, 2, 3, 4], 1),
        (("nochange",), [1, 2, 3, 4], 1),
        (("reschedule", 10, "1200ms"), [1, 2.7, 3.9], 10),
    ],
)
def test_only_an_init_that_reschedules_moves_a_running_timer(rt, clock, result, times, state):
    run = Spy(count, clock)
    start(rt, run, init=play("nochange", result))
    rt.schedule("job", "a")
    clock.advance("1.5s")
    rt.schedule("job", "a")
    clock.advance("2.5s")
    assert run.times == times
    assert run.calls[1] == ("a", state)


def test_a_bad_result_from_init_fails_the_schedule_and_shows_the_forms(rt, clock):
    start(rt, init=Spy(("continue", 1)))
    subscription = rt.schedule("job", "a")
    clock.advance()
    with pytest.raises(tasc.InitFailed, match=r"\('continue', 1\).*\"ok\", state"):
        subscription.ready(0)


def test_the_interval_counts_from_the_end_of_a_run(rt, clock):
    run = Spy(slow(0.5), clock)
    start(rt, run)
    rt.schedule("job", "a")
    clock.advance("4.5s")
    assert run.times == [1, 2.5, 4]


def test_immediate_runs_a_new_task_at_once_but_not_a_joined_one(rt, clock):
    run = Spy(count, clock)
    start(rt, run, immediate=True)
    rt.schedule("job", "a")
    clock.advance("500ms")
    rt.schedule("job", "a")
    clock.advance("1.5s")
    assert run.times == [0, 1, 2]


def test_an_interval_of_zero_runs_once_for_each_advance(rt, clock):
    start(rt, interval=0)
    subscription = rt.schedule("job", "a")
    for _ in range(3):
        clock.advance("1s")
    assert unread(subscription) == [1, 2, 3]


@pytest.mark.parametrize("task_id", [None, 0, "", ("a", 1), 2.5])
def test_any_plain_value_is_a_task_id(rt, clock, task_id):
    start(rt, lambda task_id, _state: ("stop", task_id))
    subscription = rt.schedule("job", task_id)
    clock.advance("1s")
    assert last_words(subscription) == [task_id]


@pytest.mark.in_memory
def test_ids_states_and_messages_may_be_any_objects(rt, clock):
    task_id, thing = object(), object()
    start(rt, lambda _id, state: ("stop", state), init=lambda _id, args, *_: ("ok", args))
    subscription = rt.schedule("job", task_id, thing)
    clock.advance("1s")
    assert last_words(subscription) == [thing]
