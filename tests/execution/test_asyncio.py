import asyncio
import threading

import pytest

import tasc
from supervisors import Actor, Deadlock
from tasc.testing import ManualClock
from tests.execution.stage import Driver, Obedient, throw_later
from tests.waiting import PATIENCE, eventually


def on_a_loop(test):
    """Run `test(rt)` under `async with`."""

    async def main():
        async with asyncio.timeout(PATIENCE), tasc.Runtime(stop_timeout="1s") as rt:
            return await test(rt)

    return asyncio.run(main())


class Countdown(tasc.TascBehaviour):
    def __init__(self, notes=None):
        self.notes = [] if notes is None else notes

    async def note(self, callback):
        await asyncio.sleep(0)
        self.notes.append((callback, asyncio.get_running_loop()))

    async def setup(self, task_id):
        await self.note("setup")

    async def init(self, task_id, args, state, interval):
        await self.note("init")
        return ("ok", args)

    async def run(self, task_id, state):
        await self.note("run")
        return ("continue", state, state - 1) if state else "stop"

    async def terminate(self, task_id, state, reason):
        await self.note("terminate")


def start_countdown(rt, notes):
    async def factory():
        return Countdown(notes)

    rt.start_scheduler(Countdown, factory=factory, interval=0, timeout="1m")
    return rt.schedule(Countdown, "a", 2)


CALLBACKS = ["setup", "init", "run", "run", "run", "terminate"]


def test_every_callback_may_be_a_coroutine_on_a_loop_that_ends_with_the_runtime():
    notes = []
    with tasc.Runtime() as rt:
        assert list(start_countdown(rt, notes)) == [2, 1]
    loop = notes[0][1]
    assert notes == [(callback, loop) for callback in CALLBACKS]
    eventually(loop.is_closed)


def test_under_async_with_coroutines_run_on_the_callers_loop():
    notes = []

    async def test(rt):
        async with start_countdown(rt, notes) as subscription:
            assert await subscription.aready()
            assert await subscription.aget() == 2
            assert [message async for message in subscription] == [1]
        return asyncio.get_running_loop()

    loop = on_a_loop(test)
    assert notes == [(callback, loop) for callback in CALLBACKS]


def test_under_async_with_a_plain_callback_stays_off_the_loop():
    async def test(rt):
        rt.start_scheduler(tasc.periodic(threading.get_ident), interval=0, timeout="1m")
        return await rt.schedule("get_ident", "a").aget()

    assert on_a_loop(test) != threading.get_ident()


@pytest.mark.parametrize(
    ("block", "remedy"),
    [
        (lambda rt, subscription: subscription.get(), "aget"),
        (lambda rt, subscription: next(subscription), "aget"),
        (lambda rt, subscription: subscription.ready(), "aready"),
        (lambda rt, subscription: rt.wait(), "await_stop"),
        (lambda rt, subscription: rt.stop(), "astop"),
    ],
)
def test_a_blocking_call_on_the_loop_raises_and_names_its_awaitable_form(block, remedy):
    async def test(rt):
        subscription = Driver(rt).events
        with pytest.raises(tasc.TascError, match=f"would block the event loop; use await {remedy}"):
            block(rt, subscription)

    on_a_loop(test)


def test_a_blocking_call_in_a_coroutine_callback_is_a_crash(rt):
    driver = Driver(rt)

    async def wait():
        tasc.current().wait(100)

    async def get():
        driver.events.get(100)

    assert "use await tasc.current().asleep()" in str(driver.run(wait))
    assert "use await aget()" in str(driver.run(get))


def test_awaiting_a_message_or_a_reply_leaves_the_loop_running():
    opened = threading.Event()

    class Gate(Actor):
        def on_receive(self, message):
            return opened.wait(PATIENCE)

    async def test(rt):
        rt.start_scheduler(tasc.periodic(opened.wait), interval=0, timeout="1m")
        subscription, gate = rt.schedule("wait", "a"), Gate.start()
        for awaitable in (lambda: gate.ask("open?", block=False), subscription.aget):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(awaitable(), 0.01)
        asyncio.get_running_loop().call_soon(opened.set)
        assert await gate.ask("open?", block=False) is True
        assert await subscription.aget() is True
        await gate.stop(block=False)

    on_a_loop(test)


def test_an_actor_that_blocks_on_its_own_reply_gets_an_error():
    class Narcissus(Actor):
        def on_receive(self, message):
            return self.actor_ref.ask("echo") if message == "call" else message

    actor = Narcissus.start()
    with pytest.raises(Deadlock, match=r"Narcissus .* would never end.* Use tell\(\)"):
        actor.ask("call", timeout=PATIENCE)
    assert actor.ask("echo", timeout=PATIENCE) == "echo"
    actor.stop()


def test_system_exit_in_a_coroutine_does_not_end_the_callers_loop():
    async def test(rt):
        rt.start_scheduler(tasc.periodic(throw_later), interval=0, timeout="1m", evict_after=1)
        with pytest.raises(tasc.TaskEvicted) as caught:
            await rt.schedule("throw_later", "a", [SystemExit, 3]).aget()
        return caught.value.__cause__.code

    assert on_a_loop(test) == 3


def test_system_exit_in_an_asyncio_task_of_a_callback_does_not_end_the_runtimes_loop(rt):
    async def delegate():
        await asyncio.create_task(throw_later(SystemExit))

    driver = Driver(rt)
    assert type(driver.run(delegate)) is SystemExit
    assert driver.run(asyncio.sleep, 0, "alive") == "alive"


def test_a_coroutine_that_ignores_cancellation_is_abandoned_and_terminated_when_it_returns():
    clock, notes, release = ManualClock(patience=0.01), [], threading.Event()

    class Stubborn(tasc.TascBehaviour):
        async def run(self, task_id, state):
            if notes:
                return ("continue", "fresh", state)
            notes.append("began")
            try:
                await asyncio.sleep(1000)
            except asyncio.CancelledError:
                notes.append(f"cancelled={tasc.current().cancelled}")
            await asyncio.to_thread(release.wait)
            return ("continue", "stale", state)

        async def terminate(self, task_id, state, reason):
            notes.append(type(reason))

    with tasc.Runtime(clock=clock) as rt:
        rt.start_scheduler(Stubborn, interval="1d", timeout="1m", immediate=True, backoff="0s")
        subscription = rt.schedule(Stubborn, "a")
        eventually(lambda: notes)
        clock.advance("1m")
        rt.trigger(Stubborn, "a")
        assert subscription.get(PATIENCE) == "fresh"
        assert (notes, rt.task(Stubborn, "a").abandoned) == (["began", "cancelled=True"], 1)
        release.set()
        eventually(lambda: notes[2:] == [tasc.TimedOut])
    assert list(subscription) == []


def test_a_coroutine_is_cancelled_when_its_last_subscriber_leaves():
    async def test(rt):
        began, ended = asyncio.Event(), asyncio.Event()

        async def poll():
            began.set()
            try:
                await asyncio.sleep(1000)
            finally:
                ended.set()

        rt.start_scheduler(tasc.periodic(poll), interval=0, timeout="never")
        async with rt.schedule("poll", "a"):
            await began.wait()
        await ended.wait()
        return rt.metrics("poll").crashes

    assert on_a_loop(test) == 0


def test_a_run_whose_asyncio_task_is_cancelled_before_its_first_step_is_a_crash():
    def doomed(loop, coroutine, **options):
        loop.set_task_factory(None)
        task = asyncio.Task(coroutine, loop=loop, **options)
        task.cancel()
        return task

    async def test(rt):
        asyncio.get_running_loop().set_task_factory(doomed)
        rt.start_scheduler(Countdown, interval=0, timeout="never")
        with pytest.raises(tasc.InitFailed) as caught:
            await rt.schedule(Countdown, "a", 1).aget()
        assert isinstance(caught.value.__cause__, asyncio.CancelledError)
        return await rt.schedule(Countdown, "a", 1).aget()

    assert on_a_loop(test) == 1


@pytest.mark.parametrize(("limit", "peak"), [(None, 300), (7, 7)])
def test_coroutines_wait_together_up_to_max_concurrency(limit, peak):
    async def test(rt):
        inside, release = [], asyncio.Event()

        async def wait():
            inside.append(None)
            await release.wait()
            return "done"

        settings = {"interval": "1d", "timeout": "1m", "immediate": True, "max_concurrency": limit}
        rt.start_scheduler(tasc.periodic(wait), **settings)
        subscriptions = [rt.schedule("wait", id) for id in range(300)]
        while len(inside) + rt.metrics("wait").message_queue_len < 300 or len(inside) < peak:
            await asyncio.sleep(0.001)
        assert len(inside) == peak
        release.set()
        assert [await each.aget() for each in subscriptions] == ["done"] * 300

    on_a_loop(test)


def test_each_coroutine_has_its_own_current_call(rt):
    async def key_twice():
        key = tasc.current().key
        await asyncio.sleep(0.001)
        return key, await asyncio.to_thread(lambda: tasc.current().key)

    driver = Driver(rt)
    for id in range(20):
        driver.begin(key_twice, task_id=id)
    keys = [driver.outcome() for _ in range(20)]
    assert all(before == after for before, after in keys)
    assert len(set(keys)) == rt.metrics(Obedient).runs == 20
