import heapq
import threading

import pytest

from supervisors import ActorSystem, Clock, monitor, send_after
from supervisors.lowlevel import lifetime_of
from tests.supervisors.stage import boom, logged
from tests.waiting import PATIENCE, eventually


@pytest.fixture
def timers():
    system = ActorSystem()
    yield system.timers
    system.close()


def test_timers_fire_in_order_of_time_and_then_of_creation(pooled):
    fired = []
    for seconds, name in [(2, "c"), (1, "a"), (1, "b"), (3, "late")]:
        pooled.system.timers.after(seconds, fired.append, name)
    pooled.advance(2)
    assert fired == ["a", "b", "c"]


def test_a_timer_that_raises_is_logged_and_the_next_still_fires(pooled, caplog):
    fired = []
    pooled.system.timers.after(1, boom, None)
    pooled.system.timers.after(1, fired.append, "next")
    pooled.advance(1)
    assert (fired, len(logged(caplog, "timer_failed"))) == (["next"], 1)


def test_an_earlier_timer_wakes_the_thread(timers, monkeypatch):
    monkeypatch.setattr("supervisors.actors.timers.MAX_SLEEP", 3600)
    timers.after(3600, boom, None)
    for _ in range(20):
        timers.after(0.001, threading.Event.set, fired := threading.Event())
        assert fired.wait(PATIENCE)


def test_a_jump_of_the_wall_clock_is_noticed(monkeypatch):
    class Jumping(Clock):
        wall = 0

        def time(self):
            return self.wall

    monkeypatch.setattr("supervisors.actors.timers.MAX_SLEEP", 0.005)
    system = ActorSystem(Jumping())
    system.timers.at(3600, threading.Event.set, fired := threading.Event(), wall=True)
    assert not fired.wait(0.01)
    system.clock.wall = 3600
    assert fired.wait(PATIENCE)
    system.close()


def test_cancelled_timers_do_not_pile_up_behind_a_live_one(timers, monkeypatch):
    monkeypatch.setattr("supervisors.actors.timers.MAX_SLEEP", 0.005)
    timers.after(1800, boom, None)
    for _ in range(10_000):
        timers.after(3600, boom, None).cancel()
    eventually(lambda: 1 <= len(timers) <= 2)


def test_timers_that_are_cancelled_during_a_clean_up_are_shed_by_the_next(timers, monkeypatch):
    def push_and_be_overtaken(heap, timer):
        monkeypatch.undo()
        heapq.heappush(heap, timer)
        for _ in range(100):
            timers.after(3600, boom, None).cancel()

    timers.driven = True
    timers.after(1800, boom, None)
    monkeypatch.setattr("supervisors.actors.timers.heappush", push_and_be_overtaken)
    timers.earliest()
    timers.earliest()
    assert len(timers) == 1


def test_delayed_messages_and_monitors_leave_no_entry_behind(pooled):
    a, b = pooled.alone("a"), pooled.alone("b")
    for _ in range(1000):
        send_after(1, a, "sent")
        send_after(3600, a, "cancelled").cancel()
        monitor(a, b).cancel()
    pooled.advance(1)
    assert pooled.heard["a"] == ["sent"] * 1000
    pooled.advance(0)
    assert (len(pooled.system.timers), lifetime_of(a)._watchers, lifetime_of(b)._watchers) == (
        0,
        {},
        {},
    )


def test_a_backoff_of_zero_waits_for_the_next_step_of_a_hand_driven_clock(pooled):
    root = pooled.supervise(pooled.child("a", backoff=0))
    assert pooled.tell(root, "a", boom) == ["fail a"]
    assert pooled.advance(0) == ["start a"]
