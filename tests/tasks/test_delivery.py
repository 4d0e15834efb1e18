import asyncio
import dataclasses
import gc

import pytest

import tasc
from tasc import Emitted, Lagged, Stopped, TaskFailed
from tests.tasks.kit import Inbox, Spy, count, fail, last_words, named, play, slow, start, unread
from tests.waiting import PATIENCE


def emitted(*numbers):
    return [Emitted("job", "a", n, n) for n in numbers]


def test_ready_waits_for_init(rt, clock):
    start(rt, init=slow(1, then=Spy("nochange")))
    subscription = rt.schedule("job", "a")
    with pytest.raises(TimeoutError):
        subscription.ready(0.01)
    clock.advance("1s")
    assert subscription.ready()


def test_a_failed_init_is_raised_with_its_cause(rt, clock):
    start(rt, init=fail)
    subscription = rt.schedule("job", "a")
    clock.advance()
    for read in (subscription.ready, subscription.get, lambda: list(subscription)):
        with pytest.raises(tasc.InitFailed, match="'a' of scheduler 'job'") as failure:
            read()
        assert isinstance(failure.value.__cause__, ValueError)


def test_get_times_out_while_open_and_says_so_once_closed(rt, clock):
    start(rt)
    subscription = rt.schedule("job", "a")
    with pytest.raises(TimeoutError):
        subscription.get(0.01)
    clock.advance("1s")
    for _ in range(2):
        subscription.close()
    assert last_words(subscription) == []


def test_a_subscription_stays_open_without_a_reference(rt, clock):
    start(rt)
    rt.schedule("job", "a")
    gc.collect()
    clock.advance("2s")
    assert rt.task("job", "a").state == 2


def test_a_subscription_can_be_read_from_a_coroutine(rt, clock):
    start(rt, play(count, count, ("stop", 3)))

    async def read():
        async with rt.schedule("job", "a") as subscription:
            await clock.aadvance()
            assert await subscription.aready()
            with pytest.raises(TimeoutError):
                await subscription.aget(0.01)
            first, _ = await asyncio.gather(subscription.aget(PATIENCE), clock.aadvance("3s"))
            return [first, *[message async for message in subscription]]

    assert asyncio.run(read()) == [1, 2, 3]


def test_get_with_no_wait_is_allowed_on_the_event_loop_of_the_runtime(new_runtime, clock):
    async def read():
        async with new_runtime(clock=clock) as rt:
            start(rt)
            subscription = rt.schedule("job", "a")
            await clock.aadvance("1s")
            return unread(subscription)

    assert asyncio.run(read()) == [1]


def test_the_subscription_of_an_actor_has_no_messages_to_get(rt, clock, inbox):
    start(rt)
    subscription = rt.schedule("job", "a", subscriber=inbox.ref)
    clock.advance()
    assert subscription.ready(0)
    with pytest.raises(tasc.TascError, match="go to an actor"):
        subscription.get(0)


def test_events_number_the_messages_and_report_each_crash_and_the_end(rt, clock, inbox):
    start(rt, play(count, ("continue", 1), fail, count, ("stop", 3)))
    mailbox, listener = rt.schedule("job", "a", events=True), rt.subscribe("job", events=True)
    rt.schedule("job", "a", subscriber=inbox.ref, events=True)
    clock.advance("3s")
    crash = TaskFailed("job", "a", "run", rt.task("job", "a").last_error, False)
    clock.advance("2s")
    expected = [*emitted(1), crash, *emitted(2, 3), Stopped("job", "a")]
    assert list(mailbox) == unread(listener) == inbox.received() == expected


def test_events_report_an_eviction_once_and_a_failed_init(rt, clock):
    start(rt, fail, init=play("nochange", fail), evict_after=2)
    first, second = (rt.schedule("job", "a", events=True) for _ in range(2))
    clock.advance("2s")
    assert [each.evicted for each in last_words(first, tasc.TaskEvicted)] == [False, True]
    assert [each.phase for each in last_words(second, tasc.InitFailed)] == ["init"]


def test_events_are_frozen_and_fit_for_match():
    match event := Emitted("job", "a", 1, "hi"):
        case Emitted(scheduler, task_id, seq, message):
            pass
    assert (scheduler, task_id, seq, message) == ("job", "a", 1, "hi")
    with pytest.raises(dataclasses.FrozenInstanceError):
        event.seq = 2


def test_a_full_mailbox_keeps_the_newest_and_counts_and_logs_the_rest(logs, rt, clock):
    start(rt)
    behind, boundless = rt.schedule("job", "a", buffer=2), rt.schedule("job", "a", buffer=None)
    clock.advance("30s")
    assert (unread(behind), unread(boundless)) == ([29, 30], list(range(1, 31)))
    assert (behind.dropped, boundless.dropped, rt.metrics("job").dropped) == (28, 0, 28)
    assert len(named(logs, "messages_dropped")) == 1


def test_a_full_mailbox_reports_each_gap_in_its_place_and_drops_no_notice(rt, clock):
    start(rt, play(count, count, fail, count, count, count, "stop"))
    subscription = rt.schedule("job", "a", events=True, buffer=1)
    clock.advance("7s")
    events = list(subscription)
    assert isinstance(events.pop(1), TaskFailed)
    assert events == [Lagged(2), Lagged(2), *emitted(5), Stopped("job", "a")]


def test_an_actor_that_is_behind_loses_messages_and_is_told_how_many(rt, clock, inbox):
    start(rt)
    subscription = rt.schedule("job", "a", subscriber=inbox.ref, events=True, buffer=2)
    go_on = inbox.stall(clock)
    clock.advance("5s")
    go_on.set()
    assert inbox.received() == emitted(1, 2)
    clock.advance("1s")
    assert inbox.received() == [*emitted(1, 2), Lagged(3), *emitted(6)]
    assert subscription.dropped == 3


def test_an_actor_that_is_behind_loses_no_notice(rt, clock, inbox):
    start(rt, play(count, count, fail), evict_after=1)
    rt.schedule("job", "a", subscriber=inbox.ref, buffer=1)
    go_on = inbox.stall(clock)
    clock.advance("3s")
    go_on.set()
    error = rt.task("job", "a").last_error
    assert inbox.received() == [1, TaskFailed("job", "a", "run", error, True)]


@pytest.mark.in_memory
@pytest.mark.parametrize(("delivery", "kept"), [({}, 10_000), ({"buffer": None}, 10_005)])
def test_the_buffer_holds_ten_thousand_by_default(rt, clock, delivery, kept):
    start(rt)
    inbox = Inbox().start()
    mailbox = rt.schedule("job", "a", **delivery)
    rt.schedule("job", "a", subscriber=inbox.ref, **delivery)
    go_on = inbox.stall(clock)
    for _ in range(10_005):
        rt.trigger("job", "a")
    clock.advance()
    go_on.set()
    assert len(unread(mailbox)) == len(inbox.received()) == kept


@pytest.mark.parametrize("call", ["schedule", "subscribe"])
def test_replay_gives_a_late_joiner_the_last_message_first(rt, clock, inbox, call):
    start(rt, play(count, count, ("continue", 2)))
    join = getattr(rt, call)
    rt.schedule("job", "a")
    early = join("job", "a", replay=True)
    clock.advance("3s")
    plain, late = join("job", "a"), join("job", "a", replay=True, events=True)
    join("job", "a", subscriber=inbox.ref, replay=True)
    clock.advance("1s")
    assert (unread(early), unread(plain)) == ([1, 2, 3], [3])
    assert (unread(late), inbox.received()) == (emitted(2, 3), [2, 3])


def test_replay_gives_a_listener_to_all_the_last_message_of_each_task(rt, clock):
    start(rt, lambda task_id, _state: ("continue", task_id, 0))
    for task_id in "ab":
        rt.schedule("job", task_id, detached=True)
    clock.advance("2s")
    listener = rt.subscribe("job", replay=True)
    clock.advance()
    assert sorted(unread(listener)) == ["a", "b"]
