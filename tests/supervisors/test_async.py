"""Handlers and hooks that are `async def`."""

import asyncio
import contextvars
import inspect
import threading

import pykka
import pytest

import tasc
from supervisors import (
    Actor,
    ActorSystem,
    Child,
    Deadlock,
    StartFailed,
    Supervisor,
    kill,
    send_after,
    sibling,
)
from tasc.testing import ManualClock
from tests.supervisors.stage import Boom, Pooled, Scripted, boom, leave, logged, statuses
from tests.waiting import PATIENCE, eventually


def awaited(method):
    async def twin(self, *args):
        await asyncio.sleep(0)
        result = method(self, *args)
        return await result if inspect.isawaitable(result) else result

    return twin


class Async(Pooled):
    on_start, on_stop = awaited(Scripted.on_start), awaited(Scripted.on_stop)
    on_failure, on_receive = awaited(Scripted.on_failure), awaited(Scripted.on_receive)
    double = awaited(Scripted.double)


@pytest.fixture
def stage(pooled):
    pooled.kind = Async
    return pooled


async def which_loop(_actor):
    return asyncio.get_running_loop()


def test_hooks_are_awaited_in_the_order_of_plain_ones(stage):
    root = stage.supervise("a", "b", "c", strategy="rest_for_one")
    assert stage.tell(root, "b", boom) == ["fail b", "stop c", "start b", "start c"]
    assert stage.tell(root, "c", leave) == ["stop c", "start c"]
    root.stop()
    assert stage.take() == ["stop c", "stop b", "stop a"]
    stage.script("start", "b", boom)
    with pytest.raises(StartFailed, match="Boom"):
        stage.supervise("a", "b", "c")
    assert stage.take() == ["start a", "start b", "stop a"]


def test_messages_are_awaited_one_at_a_time_and_asks_get_results_or_errors(stage, hasty_switching):
    ref, inside = stage.supervise("a").child("a"), []

    async def alone(_actor):
        inside.append(1)
        await asyncio.sleep(0)
        return inside.pop() + len(inside)

    asks = [ref.ask(alone, block=False) for _ in range(200)]
    assert pykka.get_all(asks, timeout=PATIENCE) == [1] * 200
    with pytest.raises(Boom):
        ref.ask(boom)
    assert ref.proxy().double(2).get() == 4
    assert ref.ask(lambda actor: actor.defer_reply().set("deferred")) == "deferred"
    assert stage.take() == []


@pytest.mark.parametrize("end", ["kill", "overrun"])
def test_a_kill_cancels_the_handler_and_abandons_no_thread(stage, caplog, end):
    root, steps = stage.supervise(stage.child("a", shutdown_seconds=0.01)), []

    async def hang(_actor):
        try:
            steps.append("began")
            await asyncio.Event().wait()
        finally:
            steps.append("cancelled")

    asked = root.child("a").ask(hang, block=False)
    eventually(lambda: steps)
    kill(root.child("a")) if end == "kill" else root.terminate_child("a")
    with pytest.raises(pykka.ActorDeadError):
        asked.get(timeout=PATIENCE)
    assert (stage.take(), steps) == (["start a"] * (end == "kill"), ["began", "cancelled"])
    assert not logged(caplog, "actor_abandoned")


def test_kills_at_any_moment_leave_nothing_running(stage, hasty_switching):
    root = stage.supervise("a", max_restarts=10_000)
    for n in range(300):
        root.child("a").tell(n)
        kill(root.child("a"))
    stage.settle()
    assert (statuses(root), root.child("a").ask("alive")) == ({"a": "running"}, "alive")


def test_an_actor_awaits_another_on_the_same_loop_but_not_itself(stage):
    a, b = map(stage.supervise("a", "b").child, "ab")
    assert a.ask(lambda _: b.ask("through", block=False)) == "through"
    for hopeless in (lambda _: a.ask("me", block=False), lambda _: b.ask("blocking")):
        with pytest.raises(Deadlock):
            a.ask(hopeless, timeout=PATIENCE)


@pytest.mark.parametrize("block", [False, True])
def test_a_hook_that_waits_for_a_sibling_which_is_not_up_is_told_so(stage, block):
    def ask_b(actor):
        return actor.args[0].ask("there?", block=block)

    stage.script("start", "a", ask_b)
    with pytest.raises(StartFailed, match="Deadlock"):
        stage.supervise(stage.child("a", sibling("b")), "b")
    root = stage.supervise(
        "b", stage.child("a", sibling("b"), shutdown_seconds=None), strategy="one_for_all"
    )
    stage.script("stop", "a", ask_b)
    root.child("b").tell(boom)
    eventually(lambda: "is down until" in (root.tree()["a"].last_error or ""))


def test_actors_that_wait_hold_no_thread(stage):
    replies, keeper = [], stage.system.start(Pooled, stage, "keeper")

    def wait(_actor):
        return keeper.ask(lambda actor: replies.append(actor.defer_reply()), block=False)

    asks = [stage.system.start(Async, stage, "a").ask(wait, block=False) for _ in range(200)]
    stage.settle()
    assert (len(replies), stage.system.workers.holds()) == (200, frozenset())
    for reply in replies:
        reply.set("go")
    assert pykka.get_all(asks, timeout=PATIENCE) == ["go"] * 200


def test_a_manual_clock_waits_for_a_handler_and_moves_past_one_that_awaits_a_reply():
    system, heard = ActorSystem(clock := ManualClock(patience=1000)), []

    class Alarm(Actor):
        async def on_receive(self, message):
            if message == "wake me":
                send_after(60, self.actor_ref, self.defer_reply())
            elif message == "sleep":
                await alarm.ask("wake me", block=False)
                await asyncio.sleep(0.01)
                heard.append(clock.monotonic())
            else:
                message.set()

    alarm, sleeper = system.start(Alarm), system.start(Alarm)
    sleeper.tell("sleep")
    clock.advance("1h")
    assert heard == [60]
    pykka.get_all([each.stop(block=False) for each in (alarm, sleeper)])
    system.close()


def test_a_threading_actor_still_returns_its_coroutine(threaded):
    coroutine = threaded.supervise("a").child("a").ask(which_loop)
    assert isinstance(asyncio.run(coroutine), asyncio.AbstractEventLoop)


def test_under_async_with_subscribers_run_on_the_callers_loop(pooled):
    async def main():
        async with tasc.Runtime() as rt:
            child = await asyncio.to_thread(rt.start_child, Child("a", Async, (pooled, "a")))
            for ref in (child, alone := Async.start(pooled, "b")):
                assert await ref.ask(which_loop, block=False) is asyncio.get_running_loop()
            with pytest.raises(Deadlock, match="to_thread"):
                rt.start_child(Child("c", Async, (pooled, "c")))
        return alone

    alone = asyncio.run(main())
    pooled.spare(thread := alone.ask(lambda _: threading.current_thread()))
    assert thread.name == "tasc-loop"  # The default system's, now that the caller's has closed.
    assert {"stop a", "stop c"} <= set(pooled.events)


class Recorder(Actor):
    """It waits at the first message, so that the others are in its mailbox together."""

    colour = contextvars.ContextVar("colour", default=None)

    def __init__(self, seen, go):
        super().__init__()
        self.seen, self.go = seen, go

    async def on_receive(self, message):
        if message == "wait":
            await asyncio.to_thread(self.go.wait, PATIENCE)
        elif message == "paint":
            self.colour.set("red")
        elif message == "boom":
            raise Boom
        else:
            self.seen.append((message, self.colour.get()))


def test_waiting_messages_keep_their_order_and_share_no_context_variable():
    seen, go = [], threading.Event()
    ref = Recorder.start(seen, go)
    for message in ["wait", 1, "paint", 2, 3]:
        ref.tell(message)
    asked = ref.ask(4, block=False)
    ref.tell(5)
    stopped = ref.stop(block=False)
    ref.tell(6)
    go.set()
    assert (asked.get(timeout=PATIENCE), stopped.get(timeout=PATIENCE)) == (None, True)
    assert seen == [(n, None) for n in range(1, 6)]


def test_the_messages_behind_a_crash_reach_the_next_incarnation():
    seen, go = [], threading.Event()
    root = Supervisor.start([Child("a", Recorder, args=(seen, go))])
    for message in ["wait", 1, 2, "boom", 3, 4]:
        root.child("a").tell(message)
    go.set()
    eventually(lambda: len(seen) == 4)
    root.stop()
    assert seen == [(n, None) for n in range(1, 5)]
