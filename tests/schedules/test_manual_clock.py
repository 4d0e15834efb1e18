import asyncio
import threading
from datetime import datetime, timedelta

import pytest

import tasc
from supervisors import Actor, ActorSystem, send_after
from tasc.testing import ManualClock
from tests.schedules.stage import START, Runs, unread
from tests.waiting import PATIENCE, eventually


class Collector(Actor):
    def __init__(self, messages):
        super().__init__()
        self.messages = messages

    def on_receive(self, message):
        self.messages.append(message)


def test_it_stands_still_until_it_is_advanced_and_shows_the_zone_of_its_start():
    clock = ManualClock("2025-06-01T12:00+02:00")
    assert clock.now().isoformat() == "2025-06-01T12:00:00+02:00"
    clock.advance(timedelta(minutes=1))
    clock.jump_wall(timedelta(hours=-1))
    assert (clock.now().isoformat(), clock.monotonic()) == ("2025-06-01T11:01:00+02:00", 60)


def test_it_starts_at_the_present_by_default():
    before = datetime.now().astimezone().replace(microsecond=0)
    assert before <= ManualClock().now() <= datetime.now().astimezone()


@pytest.mark.parametrize(
    ("misuse", "remedy"),
    [
        (lambda: ManualClock("2025-01-01T00:00"), "give a zone"),
        (lambda: ManualClock("tomorrow"), "start = 'tomorrow': write an ISO 8601 time"),
        (lambda: ManualClock(patience="5s"), "a number of seconds"),
        (lambda: ManualClock().advance(5), 'write "5s"'),
        (lambda: ManualClock().advance("-1s"), "negative"),
        (lambda: ManualClock().jump_wall("1h"), "pass a timedelta"),
        (lambda: ManualClock().sleep(1), r"a test calls advance\(\)"),
    ],
)
def test_misuse_is_refused_with_the_remedy(misuse, remedy):
    with pytest.raises(tasc.TascError, match=remedy):
        misuse()


def test_a_callback_cannot_advance_it(rt, clock):
    Runs(rt, clock, lambda _number: clock.advance("1s"), interval="1s")
    clock.advance("1s")
    assert "move the clock from the test" in str(rt.task("timed", "a").last_error)


def test_runs_come_in_order_across_schedulers_and_runtimes(rt, clock):
    order = []
    note = tasc.periodic(lambda name: order.append((clock.monotonic(), name)))
    with tasc.Runtime(clock=clock) as other:
        rt.start_scheduler(note, interval="25s", timeout="1s")
        other.start_scheduler(note, cron="*/20 * * * * *", timeout="1s")
        rt.schedule(note, "a", ["interval"])
        other.schedule(note, "a", ["cron"])
        clock.advance("59s")
    assert order == [(20, "cron"), (25, "interval"), (40, "cron"), (50, "interval")]


def test_small_steps_add_up_exactly(rt, clock):
    runs = Runs(rt, clock, interval="100ms")
    for step in range(1, 101):
        clock.advance("100ms")
        assert len(runs.began) == step


def test_a_zero_interval_runs_once_for_each_advance(rt, clock):
    runs = Runs(rt, clock, interval=0)
    clock.advance("1h")
    clock.advance()
    assert runs.began == [0, 0, 3600]


def test_a_subscriber_actor_has_had_every_message_when_it_returns(rt, clock):
    heard, ticks = [], tasc.periodic(clock.monotonic)
    actor = Collector.start(heard)
    rt.start_scheduler(ticks, interval="1s", timeout="1s")
    rt.schedule(ticks, "a", subscriber=actor)
    clock.advance("200s")
    snapshot = list(heard)
    actor.stop()
    assert snapshot == list(range(1, 201))


def test_it_drives_an_actor_system_too(clock):
    heard, system = [], ActorSystem(clock)
    actor = system.start(Collector, heard)
    send_after(60, actor, "ring")
    clock.advance("59s")
    early = list(heard)
    clock.advance("1s")
    assert (early, heard) == ([], ["ring"])
    actor.stop()
    system.close()


async def asleep():
    await tasc.current().asleep(30)
    return "rested"


def wait():
    tasc.current().wait(30)
    return "rested"


@pytest.mark.parametrize("isolation", ["pool", "thread"])
@pytest.mark.parametrize("function", [wait, asleep])
def test_a_call_that_waits_on_the_clock_is_idle(function, isolation):
    clock = ManualClock(patience=float("inf"))
    with tasc.Runtime(clock=clock, stop_timeout="0s") as rt:
        resting = tasc.periodic(function)
        rt.start_scheduler(resting, interval="1s", timeout="1m", isolation=isolation)
        subscription = rt.schedule(resting, "a")
        clock.advance("30s")
        assert (unread(subscription), rt.task(resting, "a").status) == ([], "running")
        clock.advance("1s")
        assert unread(subscription) == ["rested"]


def test_sleep_stands_for_a_hung_call(rt, clock):
    hung = tasc.periodic(lambda: clock.sleep(100))
    rt.start_scheduler(hung, interval="1h", timeout="10s", immediate=True)
    rt.schedule(hung, "a")
    clock.advance("10s")
    assert (rt.task(hung, "a").timeouts, rt.task(hung, "a").abandoned) == (1, 1)
    clock.advance("90s")
    assert rt.task(hung, "a").abandoned == 0


def test_a_call_that_blocks_on_something_else_is_taken_to_be_hung():
    clock, began, release = ManualClock(patience=0.05), threading.Event(), threading.Event()
    blocked = tasc.periodic(lambda: began.set() or release.wait())
    with tasc.Runtime(clock=clock) as rt:
        rt.start_scheduler(blocked, interval="1h", timeout="10s", immediate=True)
        rt.schedule(blocked, "a")
        assert began.wait(PATIENCE)
        clock.advance("10s")
        eventually(lambda: rt.task(blocked, "a").timeouts == 1)
        release.set()


def test_a_sleeper_that_outlives_its_call_does_not_hold_the_clock_up():
    clock, sleepers = ManualClock(patience=float("inf")), []

    async def start_sleeper():
        sleepers.append(asyncio.create_task(tasc.current().asleep(5)))

    with tasc.Runtime(clock=clock) as rt:
        rt.start_scheduler(
            tasc.periodic(start_sleeper), interval="1h", timeout="1s", immediate=True
        )
        rt.schedule("start_sleeper", "a")
        clock.advance()
        eventually(lambda: clock.advance("1s") or sleepers[0].done())
        assert sleepers[0].result() is False


def test_get_waits_in_real_time(rt, clock):
    Runs(rt, clock, interval="1ms")
    with pytest.raises(TimeoutError):
        rt.subscribe("timed").get(0.01)
    assert clock.now() == START


def test_on_the_loop_it_is_advanced_by_awaiting(clock):
    async def main():
        async with tasc.Runtime(clock=clock, stop_timeout="0s") as rt:
            rt.start_scheduler(tasc.periodic(asleep), interval="1s", timeout="1m")
            subscription = rt.schedule("asleep", "a")
            with pytest.raises(tasc.TascError, match=r"await aadvance\(\)"):
                clock.advance("1s")
            await clock.aadvance("62s")
            return unread(subscription)

    assert asyncio.run(main()) == ["rested", "rested"]
