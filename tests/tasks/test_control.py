import dataclasses

import pykka
import pytest

import tasc
from supervisors import Child
from tests.tasks.kit import (
    Inbox,
    Spy,
    at,
    count,
    fail,
    ids,
    last_words,
    play,
    slow,
    start,
    unread,
)


def test_a_paused_task_starts_no_run_until_it_is_resumed(rt, clock):
    run = Spy(count, clock)
    start(rt, run)
    rt.schedule("job", "a")
    clock.advance("1.5s")
    rt.pause("job", "a")
    joiner = rt.schedule("job", "a")
    clock.advance("5s")
    info = rt.task("job", "a")
    assert (info.status, info.next_due, joiner.ready(0)) == ("paused", None, True)
    rt.resume("job", "a")
    clock.advance("1s")
    assert run.times == [1, 6.5, 7.5]


def test_a_pause_lets_the_run_in_progress_finish(rt, clock):
    start(rt, slow(2))
    subscription = rt.schedule("job", "a")
    clock.advance("2s")
    rt.pause("job", "a")
    clock.advance("10s")
    assert unread(subscription) == [1]


def test_a_pause_outlasts_a_restart(rt, clock):
    start(rt, play(slow(2, then=fail)))
    subscription = rt.schedule("job", "a")
    clock.advance("2s")
    rt.pause("job", "a")
    clock.advance("10s")
    assert (unread(subscription), rt.task("job", "a").crashes) == ([], 1)


def test_a_trigger_runs_the_task_now_and_the_interval_counts_from_there(rt, clock):
    run = Spy(count, clock)
    start(rt, run, interval="10s")
    rt.schedule("job", "a")
    clock.advance("4s")
    rt.trigger("job", "a")
    clock.advance("10s")
    assert run.times == [4, 14]


def test_triggers_wait_for_the_run_in_progress_and_each_runs_once(rt, clock):
    run = Spy(slow(2), clock)
    start(rt, run)
    rt.schedule("job", "a")
    clock.advance("2s")
    for _ in range(2):
        rt.trigger("job", "a")
    clock.advance("6s")
    assert run.times == [1, 3, 5, 8]


def test_a_trigger_can_rerun_a_past_time_and_leaves_a_paused_task_paused(rt, clock):
    start(rt, lambda *_: ("continue", tasc.current().due.isoformat(), 0))
    subscription = rt.schedule("job", "a")
    clock.advance()
    rt.pause("job", "a")
    rt.trigger("job", "a", due=at(-60))
    clock.advance("5s")
    assert unread(subscription) == [at(-60).isoformat()]


def test_stop_task_ends_it_for_everyone_and_cancels_its_run(rt, clock, inbox):
    terminate = Spy(None, clock)
    start(rt, play(count, slow(60)), terminate=terminate)
    rt.schedule("job", "a", detached=True)
    mailbox = rt.schedule("job", "a")
    rt.schedule("job", "a", subscriber=inbox.ref, events=True)
    clock.advance("3s")
    waiting = rt.schedule("job", "a")
    rt.stop_task("job", "a")
    clock.advance("2m")
    assert (last_words(mailbox), last_words(waiting), ids(rt)) == ([1], [], [])
    assert inbox.received()[1:] == [tasc.Stopped("job", "a")]
    assert (terminate.times, terminate.calls) == ([3], [("a", 1, "normal")])


def test_a_task_may_stop_itself_through_the_runtime(rt, clock):
    start(rt, lambda task_id, state: rt.stop_task("job", task_id) or slow(60)(task_id, state))
    subscription = rt.schedule("job", "a")
    clock.advance("2m")
    assert (last_words(subscription), ids(rt)) == ([], [])


def test_an_evicted_task_takes_no_command_but_stop_which_strikes_it_off(rt, clock):
    start(rt, fail, evict_after=1)
    rt.schedule("job", "a")
    clock.advance("1s")
    with pytest.raises(tasc.UnknownTask, match="evicted; schedule it anew"):
        rt.trigger("job", "a")
    rt.stop_task("job", "a")
    clock.advance()
    assert ids(rt) == []


def test_no_message_follows_stop_scheduler_and_its_name_is_free(rt, clock):
    terminate = Spy()
    start(rt, play(count, slow(60)), terminate=terminate)
    start(rt, name="other")
    subscription, listener = rt.schedule("job", "a"), rt.subscribe("job")
    other = rt.schedule("other", "a")
    clock.advance("2s")
    rt.stop_scheduler("job")
    clock.advance("1s")
    assert last_words(subscription) == last_words(listener) == [1]
    assert (terminate.calls, unread(other)) == ([("a", 1, "shutdown")], [1, 2, 3])
    with pytest.raises(tasc.UnknownScheduler):
        rt.schedule("job", "a")
    start(rt)
    again = rt.schedule("job", "b")
    clock.advance("1s")
    assert unread(again) == [1]


def test_a_callback_may_stop_its_own_scheduler(rt, clock):
    start(rt, lambda *args: rt.stop_scheduler("job") or count(*args))
    subscription = rt.schedule("job", "a")
    clock.advance("2s")
    assert last_words(subscription) == []
    assert rt.tree()["schedulers"].children == ()


def test_task_gives_a_frozen_record(rt, clock):
    behaviour = start(rt, play(count, ("reschedule", 7, "1m")))
    for _ in range(2):
        rt.schedule(behaviour, "a")
    clock.advance("3s")
    info = rt.task(behaviour, "a")
    assert (info.scheduler, info.task_id, info.status, info.state) == ("job", "a", "idle", 7)
    assert (info.interval, info.next_due, info.subscribers) == (60_000, at(62), 2)
    assert (info.runs, info.crashes, info.last_error, info.traceback) == (2, 0, None, None)
    assert info.nodes == (info.owner,)
    assert rt.tasks("job") == [info]
    with pytest.raises(dataclasses.FrozenInstanceError):
        info.state = 0


def test_the_status_follows_the_life_of_a_task(rt, clock):
    start(rt, slow(1, then=fail), init=slow(1, then=Spy("nochange")), backoff="1s", evict_after=2)
    rt.schedule("job", "a")
    statuses = []
    for step in ("500ms", "1s", "1s", "1s", "1s", "1s"):
        clock.advance(step)
        statuses.append(rt.task("job", "a").status)
    assert statuses == ["starting", "idle", "running", "restarting", "running", "evicted"]


def test_metrics_count_what_happened(rt, clock):
    start(rt, play(slow(0.5), count, fail, slow(60)), timeout="1s", evict_after=2)
    rt.schedule("job", "a", buffer=1)
    clock.advance("1s")
    assert (rt.metrics("job").count, rt.metrics("job").running) == (1, 1)
    clock.advance("9s")
    metrics = rt.metrics("job")
    assert (metrics.count, metrics.message_queue_len, metrics.runs) == (0, 0, 2)
    assert (metrics.crashes, metrics.timeouts, metrics.evictions, metrics.dropped) == (2, 1, 1, 1)
    assert (metrics.run_time.count, metrics.run_time.longest) == (4, 1)
    assert metrics.run_time.total == 1.5
    with pytest.raises(dataclasses.FrozenInstanceError):
        metrics.count = 1


def test_the_tree_shows_schedulers_tasks_and_subscribers(rt, clock):
    start(rt, lambda id, state: (fail if id == "bad" else count)(id, state), evict_after=1)
    rt.start_child(Child("inbox", Inbox().actor_class))
    for task_id in ("good", "bad"):
        rt.schedule("job", task_id)
    clock.advance("1s")
    tree = rt.tree()
    statuses = {node.id: node.status for node in tree["schedulers"]["job"]}
    assert statuses == {"good": "idle", "bad": "evicted"}
    assert tree["subscribers"]["inbox"].status == "running"
    assert "good  idle  next in 1s" in str(tree)
    assert "bad  evicted  ValueError: boom" in str(tree)
    assert [node.id for node in rt.tree(1)["schedulers"]["job"]] == ["bad"]


@pytest.mark.in_memory
def test_a_subscriber_that_calls_back_from_tell_repeats_no_trigger_and_no_init(rt, clock):
    class Inline(pykka.ActorRef):
        def tell(self, message):
            rt.resume("job", "a")

    run, init = Spy(count), Spy("nochange")
    start(rt, run, init=init, interval="1h")
    first, second = Inbox(pykka.ThreadingActor).start().ref, Inbox(pykka.ThreadingActor).start().ref
    first.__class__ = second.__class__ = Inline
    rt.schedule("job", "a", subscriber=first)
    rt.trigger("job", "a")
    clock.advance()
    assert (len(run.calls), len(init.calls)) == (1, 1)
    rt.schedule("job", "a", subscriber=second, replay=True)
    clock.advance()
    assert (len(run.calls), len(init.calls)) == (1, 2)
