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


@pytest.mark.slow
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


@pytest.mark.slow
def test_an_actor_that_is_behind_loses_no_notice(rt, clock, inbox):
    start(rt, play(count, count, fail), evict_after=1)
    rt.schedule("job", "a", subscriber=inbox.ref, buffer=1)
    go_on = inbox.stall(clock)
    clock.advance("3s")
    go_on.set()
    error = rt.task("job", "a").last_error
    assert inbox.received() == [1, TaskFailed("job", "a", "run", error, True)]


def emit(rt, clock, times):
    for _ in range(times):
        rt.trigger("job", "a")
    clock.advance()


@pytest.mark.in_memory
@pytest.mark.parametrize(("buffer", "kept"), [(10_000, 10_000), (None, 10_005)])
def test_a_subscriber_that_chose_its_buffer_gets_messages_alone(rt, clock, buffer, kept):
    start(rt)
    inbox = Inbox().start()
    mailbox = rt.schedule("job", "a", buffer=buffer)
    rt.schedule("job", "a", subscriber=inbox.ref, buffer=buffer)
    go_on = inbox.stall(clock)
    emit(rt, clock, 10_005)
    go_on.set()
    rt.stop_task("job", "a")
    assert len(list(mailbox)) == len(inbox.received()) == kept


@pytest.mark.in_memory
def test_by_default_a_reader_ten_thousand_behind_gets_an_error_and_can_read_on(rt, clock):
    start(rt)
    reader, with_events = rt.schedule("job", "a"), rt.schedule("job", "a", events=True)
    emit(rt, clock, 10_005)
    with pytest.raises(tasc.BacklogFull, match=r"5 message.* 10,000 behind.*buffer=None"):
        list(reader)
    assert unread(with_events) == [Lagged(5), *emitted(*range(6, 10_006))]
    emit(rt, clock, 3)
    assert reader.get(0) == 6
    with pytest.raises(tasc.BacklogFull, match="2 message"):
        reader.get(0)
    assert (unread(reader), reader.dropped) == (list(range(9, 10_009)), 7)


@pytest.mark.in_memory
@pytest.mark.parametrize("goes_on", [True, False])
def test_by_default_an_actor_is_told_of_a_gap_before_the_next_message_or_at_the_end(
    rt, clock, goes_on
):
    start(rt)
    inbox = Inbox().start()
    rt.schedule("job", "a", subscriber=inbox.ref)
    go_on = inbox.stall(clock)
    emit(rt, clock, 10_005)
    go_on.set()
    assert inbox.received() == list(range(1, 10_001))
    emit(rt, clock, int(goes_on))
    rt.stop_task("job", "a")
    assert inbox.received()[10_000:] == [Lagged(5), *[10_006] * goes_on]


@pytest.mark.parametrize("options", [{}, {"buffer": None}])
def test_a_gap_that_a_store_reports_is_raised_in_its_place(rt, clock, options):
    start(rt, play(count, ("continue", Lagged(7), 2)), types=[Lagged])
    reader = rt.schedule("job", "a", **options)
    clock.advance("1s")
    reader.note_gap(1)
    reader.note_gap(2)
    clock.advance("2s")
    assert reader.get(0) == 1
    with pytest.raises(tasc.BacklogFull, match=r"3 message.*from the store.*events=True"):
        reader.get(0)
    assert unread(reader) == [Lagged(7), 3]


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
