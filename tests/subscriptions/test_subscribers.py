from concurrent.futures import ThreadPoolExecutor

import pykka
import pytest

import tasc
from supervisors import Actor, Child, Supervisor, kill
from tasc.subscriptions import ActorSubscription
from tests.tasks.kit import (
    Inbox,
    Spy,
    count,
    fail,
    ids,
    last_words,
    play,
    slow,
    start,
    unread,
)
from tests.waiting import PATIENCE, HeldCall, eventually


def test_an_actor_is_told_each_message_as_it_is_and_nothing_else(rt, clock, inbox):
    start(rt, play(count, fail, ("continue", None, 1), ("stop", {"k": [1]})))
    rt.schedule("job", "a", subscriber=inbox.ref)
    clock.advance("5s")
    assert inbox.received() == [1, None, {"k": [1]}]


def test_an_actor_is_told_when_its_own_init_fails(rt, clock, inbox):
    start(rt, init=play("nochange", fail))
    bystander = Inbox().start()
    rt.schedule("job", "a", subscriber=bystander.ref)
    rt.schedule("job", "a", subscriber=inbox.ref)
    clock.advance("1s")
    [notice] = inbox.received()
    assert notice == tasc.TaskFailed("job", "a", "init", notice.reason, False)
    assert isinstance(notice.reason, ValueError)
    assert bystander.received() == [1]


def test_an_actor_is_told_of_an_eviction_and_may_schedule_again(rt, clock, inbox):
    start(rt, play(fail, fail), evict_after=2)
    rt.schedule("job", "a", subscriber=inbox.ref)
    clock.advance("2s")
    error = rt.task("job", "a").last_error
    rt.schedule("job", "a", subscriber=inbox.ref)
    clock.advance("1s")
    assert inbox.received() == [tasc.TaskFailed("job", "a", "run", error, True), 1]


def test_the_same_actor_twice_is_refused_before_init(rt, clock, inbox):
    init = Spy("nochange")
    start(rt, init=init)
    rt.schedule("job", "a", subscriber=inbox.ref)
    with pytest.raises(tasc.AlreadyScheduled, match="task 'a' of scheduler 'job'"):
        rt.schedule("job", "a", subscriber=inbox.ref)
    with pytest.raises(tasc.AlreadyScheduled):
        inbox.do(lambda actor: rt.schedule("job", "a", subscriber=actor.actor_ref))
    clock.advance("1s")
    assert (len(init.calls), inbox.received()) == (1, [1])


def test_a_task_lives_until_its_last_subscriber_leaves(rt, clock, inbox):
    start(rt)
    rt.schedule("job", "a", subscriber=inbox.ref)
    with rt.schedule("job", "a") as mailbox:
        clock.advance("1s")
        for _ in range(2):
            rt.unschedule("job", "a", inbox.ref)
        clock.advance("1s")
        assert (inbox.received(), unread(mailbox)) == ([1], [1, 2])
    clock.advance()
    assert ids(rt) == []


@pytest.mark.parametrize("death", ["stop", "before"])
def test_a_task_ends_when_its_subscriber_is_gone_for_good(rt, clock, inbox, death):
    start(rt)
    if death == "before":
        inbox.ref.stop()
    rt.schedule("job", "a", subscriber=inbox.ref)
    clock.advance()
    if death == "stop":
        inbox.ref.stop()
    eventually(lambda: clock.advance() or ids(rt) == [])


@pytest.mark.parametrize("base", [Actor, pykka.ThreadingActor])
def test_a_task_ends_when_its_unsupervised_subscriber_crashes(rt, clock, base):
    start(rt, Spy(("continue", "poison", 0)))
    rt.schedule("job", "a", subscriber=Inbox(base).start().ref)
    clock.advance("1s")
    eventually(lambda: clock.advance() or ids(rt) == [])


def test_the_last_leave_cancels_the_run_in_progress(rt, clock):
    terminate = Spy(None, clock)
    start(rt, slow(60), terminate=terminate)
    listener, subscription = rt.subscribe("job"), rt.schedule("job", "a")
    clock.advance("2s")
    subscription.close()
    clock.advance("2m")
    assert (terminate.times, terminate.calls) == ([2], [("a", None, "normal")])
    assert (unread(listener), rt.metrics("job").crashes) == ([], 0)


@pytest.mark.parametrize("base", [Actor, pykka.ThreadingActor])
@pytest.mark.parametrize("own_ref", [False, True])
def test_a_supervised_subscriber_keeps_its_subscriptions_across_restarts(rt, clock, base, own_ref):
    start(rt, play(count, ("continue", "poison", 1)))
    inbox = Inbox(base)
    inbox.ref = rt.start_child(Child("inbox", inbox.actor_class, backoff=2.5))
    ref = inbox.do(lambda actor: actor.actor_ref) if own_ref else inbox.ref
    rt.schedule("job", "a", subscriber=ref)
    clock.advance("5s")
    assert inbox.received() == [1, "poison", 2, 3, 4]
    assert rt.tree()["subscribers"]["inbox"].restarts == 1


def test_a_subscriber_that_schedules_in_on_start_may_do_so_at_each_restart(rt, clock):
    init, inbox = Spy("nochange"), Inbox()

    class Eager(inbox.actor_class):
        def on_start(self):
            rt.schedule("job", "a", subscriber=self.actor_ref)

    start(rt, init=init)
    inbox.ref = rt.start_child(Child("eager", Eager))
    clock.advance("1s")
    kill(inbox.ref)
    clock.advance("1s")
    assert (inbox.received(), len(init.calls)) == ([1, 2], 1)


@pytest.mark.parametrize("verb", ["schedule", "subscribe"])
def test_a_subscriber_that_is_revived_during_its_stop_keeps_its_new_subscription(
    rt, clock, monkeypatch, verb
):
    inbox, subscriptions = Inbox(), []

    class Eager(inbox.actor_class):
        def on_start(self):
            subscriptions.append(getattr(rt, verb)("job", "a", subscriber=self.actor_ref))

    start(rt)
    rt.schedule("job", "a", detached=True)
    middle = rt.start_child(Child("middle", Supervisor, args=([Child("eager", Eager)],)))
    inbox.ref = middle.child("eager")
    clock.advance()
    closing = HeldCall(monkeypatch, ActorSubscription, "__call__")
    with ThreadPoolExecutor() as threads:
        threads.submit(middle.terminate_child, "eager")
        closing.wait()
        kill(middle)
        eventually(lambda: len(subscriptions) == 2)
        closing.finish()
    clock.advance("2s")
    assert inbox.received() == [1, 2]


def test_an_evicted_subscriber_lets_go_of_its_tasks(rt, clock):
    start(rt, Spy(("continue", "poison", 0)))
    ref = rt.start_child(Child("inbox", Inbox().actor_class, evict_after=2))
    rt.schedule("job", "a", subscriber=ref)
    clock.advance("1s")
    assert ids(rt) == ["a"]
    clock.advance("1s")
    assert ids(rt) == []


def test_a_lingering_task_keeps_its_state_without_running(rt, clock):
    run = Spy(count, clock)
    start(rt, run, linger="10s")
    with rt.schedule("job", "a"):
        clock.advance("2s")
    clock.advance("9s")
    assert (rt.task("job", "a").status, run.times) == ("lingering", [1, 2])
    again = rt.schedule("job", "a")
    clock.advance("2s")
    assert unread(again) == [3, 4, 5]


def test_a_lingering_task_is_forgotten_that_long_after_its_latest_leave(rt, clock):
    start(rt, linger="10s")
    for _ in range(2):
        with rt.schedule("job", "a"):
            clock.advance("1s")
        clock.advance("5s")
    clock.advance("4999ms")
    assert ids(rt) == ["a"]
    clock.advance("1ms")
    assert ids(rt) == []


@pytest.mark.parametrize("closed", [False, True])
def test_a_detached_task_needs_nobody_and_its_subscription_receives_nothing(rt, clock, closed):
    start(rt, play(count, count, count, "stop"))
    subscription = rt.schedule("job", "a", detached=True, events=True)
    if closed:
        subscription.close()
    with rt.schedule("job", "a") as guest:
        clock.advance("1s")
        assert unread(guest) == [1]
    clock.advance("2s")
    info = rt.task("job", "a")
    assert (info.state, info.detached, info.subscribers) == (3, True, 0)
    clock.advance("1s")
    assert (last_words(subscription), ids(rt)) == ([], [])


def test_a_reader_that_waits_on_a_detached_task_from_before_its_init_sees_it_end(rt, clock):
    start(rt, Spy("stop"), init=slow(1, then=Spy("nochange")))
    subscription = rt.schedule("job", "a", detached=True)
    with ThreadPoolExecutor() as pool:
        reader = pool.submit(subscription.get, 5)
        eventually(lambda: subscription._waiters)
        clock.advance("2s")
        assert isinstance(reader.exception(PATIENCE), tasc.TaskEnded)


def test_an_actor_that_leaves_a_detached_task_before_its_init_may_come_back(rt, clock):
    inbox = Inbox().start()
    start(rt, init=play(slow(1, then=Spy("nochange")), then="nochange"))
    rt.schedule("job", "a", subscriber=inbox.ref, detached=True).close()
    again = rt.schedule("job", "a", subscriber=inbox.ref)
    clock.advance("2s")
    again.close()
    clock.advance("1s")
    assert (inbox.received(), rt.task("job", "a").state) == ([1], 2)


def test_a_listener_calls_no_init_and_keeps_no_task_alive(rt, clock, inbox):
    init = Spy("nochange")
    start(rt, lambda task_id, _state: ("continue", task_id, 0), init=init)
    everything = rt.subscribe("job")
    rt.subscribe("job", "a", subscriber=inbox.ref)
    for task_id in "aba":
        with rt.schedule("job", task_id):
            clock.advance("1s")
        clock.advance("1s")
    assert (unread(everything), inbox.received()) == (["a", "b", "a"], ["a", "a"])
    assert (len(init.calls), ids(rt)) == (3, [])


def test_a_mailbox_that_listens_to_one_task_ends_with_it(rt, clock):
    start(rt, play(count, "stop"))
    listener = rt.subscribe("job", "a")
    rt.schedule("job", "a", detached=True)
    clock.advance("2s")
    assert last_words(listener) == [1]


def test_an_actor_that_both_listens_and_schedules_gets_each_message_once(rt, clock, inbox):
    start(rt)
    rt.subscribe("job", subscriber=inbox.ref)
    rt.subscribe("job", "a", subscriber=inbox.ref)
    rt.schedule("job", "a", subscriber=inbox.ref)
    clock.advance("2s")
    assert inbox.received() == [1, 2]


def test_unschedule_closes_a_listener_too(rt, clock, inbox):
    start(rt)
    rt.subscribe("job", subscriber=inbox.ref)
    rt.schedule("job", "a", detached=True)
    clock.advance("1s")
    rt.unschedule("job", tasc.ALL, inbox.ref)
    clock.advance("1s")
    assert inbox.received() == [1]


@pytest.mark.parametrize(("has_init", "own"), [(True, [2]), (False, [1, 2])])
def test_a_callback_may_schedule_even_its_own_task(rt, clock, has_init, own):
    joined = []

    def run(task_id, state):
        joined.extend(rt.schedule("job", id) for id in "ab")
        if not has_init:  # This join does not wait for the run, so it races the run's end.
            joined[0].ready(PATIENCE)
        return count(task_id, state)

    start(rt, play(run), max_concurrency=1, **({"init": Spy("nochange")} if has_init else {}))
    rt.schedule("job", "a")
    clock.advance("2s")
    assert [unread(each) for each in joined] == [own, [1]]


@pytest.mark.in_memory
def test_ten_thousand_rounds_leave_no_timer_or_subscriber_entry(rt, clock):
    start(rt, interval="1h")
    scheduler, ref = rt._started_engine.scheduler("job"), Inbox().start().ref
    for _ in range(10):
        held = [rt.schedule("job", n, subscriber=ref if n % 2 else None) for n in range(500)]
        held += [rt.subscribe("job", n, subscriber=None if n % 2 else ref) for n in range(500)]
        clock.advance()
        for subscription in held:
            subscription.close()
    clock.advance()
    assert len(scheduler.system.timers) <= 1  # The scheduler's one alarm for timeouts.
    assert (
        scheduler.table.live
        == scheduler.joins.listeners.by_task
        == scheduler.held_ids.holders
        == {}
    )
    assert not ref.actor_inbox._watchers
    assert rt._started_engine.tree.root.child("schedulers").child("job").which_children() == []
