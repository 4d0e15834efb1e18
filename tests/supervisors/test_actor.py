"""`Actor` as a drop-in. A test that takes `stage` also runs on pykka's own actor, as the oracle."""

import asyncio
import logging
import queue
import threading

import pykka
import pytest

from supervisors import Actor, Deadlock
from supervisors.actors.mailbox import Future
from tests.supervisors.stage import Boom, Pooled, boom, exit_thread, itself, leave, run_python
from tests.waiting import PATIENCE, eventually


def test_messages_are_handled_in_order_between_on_start_and_on_stop(stage):
    stage.script("start", "a", gate := stage.gate())
    ref = stage.alone("a")
    assert isinstance(ref, pykka.ActorRef)
    for number in range(100):
        ref.tell(number)
    stopping = ref.stop(block=False)
    assert stage.heard["a"] == []
    gate.open()
    assert stopping.get(timeout=PATIENCE) is True
    assert (stage.heard["a"], stage.events) == (list(range(100)), ["start a", "stop a"])


def test_a_stopped_actor_refuses_everything(stage):
    ref = stage.alone("a")
    ref.stop()
    assert (ref.is_alive(), ref.actor_stopped.is_set(), ref.stop()) == (False, True, False)
    reply = ref.ask("more", block=False)
    for attempt in (lambda: ref.tell("more"), reply.get, ref.proxy):
        with pytest.raises(pykka.ActorDeadError, match="not found"):
            attempt()


def test_an_ask_times_out_and_can_still_be_answered(stage):
    reply = stage.alone("a").ask(gate := stage.gate(), block=False)
    with pytest.raises(pykka.Timeout):
        reply.get(timeout=0.001)
    gate.open()
    assert reply.get(timeout=PATIENCE) is None


def test_an_exception_under_ask_goes_to_the_caller_and_the_actor_lives(stage):
    ref = stage.alone("a")
    with pytest.raises(Boom):
        ref.ask(boom)
    assert ref.ask("alive") == "alive"


def test_an_exception_under_tell_calls_on_failure_and_fails_the_backlog(stage):
    ref = stage.alone("a")
    ref.tell(gate := stage.gate())
    ref.tell(boom)
    reply, stopping = ref.ask("backlog", block=False), ref.stop(block=False)
    gate.open()
    with pytest.raises(pykka.ActorDeadError, match="stopped before handling"):
        reply.get(timeout=PATIENCE)
    assert stopping.get(timeout=PATIENCE)
    assert stage.events == ["start a", "fail a"]


def test_a_failure_in_on_start_calls_no_other_hook(stage):
    gate = stage.gate()
    stage.script("start", "a", lambda _actor: (gate(), boom()))
    reply = stage.alone("a").ask("backlog", block=False)
    gate.open()
    with pytest.raises(pykka.ActorDeadError):
        reply.get(timeout=PATIENCE)
    assert stage.events == ["start a"]


def test_a_failure_in_on_stop_still_counts_as_stopped(stage):
    stage.script("stop", "a", boom)
    assert stage.alone("a").stop() is True
    assert stage.events == ["start a", "stop a"]


def test_an_actor_that_stops_itself_first_handles_what_was_queued(stage):
    ref = stage.alone("a")
    for message in (gate := stage.gate(), leave, "queued"):
        ref.tell(message)
    gate.open()
    assert ref.actor_stopped.wait(PATIENCE)
    assert stage.heard["a"] == ["queued"]


def test_a_proxy_calls_reads_writes_defers_and_traverses(stage):
    class Part:
        def name(self):
            return "part"

    ref = stage.alone("a")
    ref.ask(lambda actor: setattr(actor, "part", pykka.traversable(Part())))
    proxy = ref.proxy()
    proxy.name = "b"
    proxy.on_receive.defer("deferred")
    assert pykka.get_all([proxy.double(2), proxy.name, proxy.part.name()]) == [4, "b", "part"]
    assert stage.heard["b"] == ["deferred"]
    assert proxy == ref.proxy()


def test_replies_can_be_mapped_filtered_joined_and_reduced(stage):
    ref = stage.alone("a")
    joined = ref.ask(1, block=False).join(ref.ask(2, block=False), ref.ask(3, block=False))
    total = joined.filter(lambda n: n % 2).reduce(lambda a, b: a + b).map(str)
    assert total.get(timeout=PATIENCE) == "4"


@pytest.mark.parametrize("kind", [Future, pykka.ThreadingFuture])
def test_a_future_is_set_once_and_read_any_number_of_times(kind):
    future, failed = kind(), kind()
    future.set(1)
    failed.set_exception((Boom, None, None))
    with pytest.raises(queue.Full):
        future.set(2)
    assert [future.get(), future.get()] == [1, 1]
    with pytest.raises(Boom):
        failed.get()


def test_the_registry_finds_an_actor_until_it_stops(stage):
    ref, registry = stage.alone("a"), pykka.ActorRegistry
    assert registry.get_by_class(stage.kind) == registry.get_by_class_name(stage.kind.__name__)
    assert registry.get_by_urn(ref.ask(itself).actor_urn) is ref
    assert repr(ref) == f"<ActorRef for {stage.kind.__name__} ({ref.actor_urn})>"
    registry.broadcast("news", stage.kind)
    ref.stop()
    assert (stage.heard["a"], registry.get_by_class(stage.kind)) == (["news"], [])


def test_a_class_can_stay_out_of_the_registry():
    class Hidden(Actor):
        registered = False

    ref = Hidden.start()
    found = pykka.ActorRegistry.get_by_class(Hidden)
    assert (ref.stop(), found) == (True, [])


def test_pykkas_log_records_are_the_same(stage, caplog):
    caplog.set_level(logging.DEBUG, "pykka")
    ref = stage.alone("a")
    with pytest.raises(Boom):
        ref.ask(boom)
    ref.ask(lambda actor: pykka.Actor.on_receive(actor, "odd"))
    stage.script("stop", "a", boom)
    ref.stop()
    records = [(r.levelname, r.getMessage().replace(str(ref), "A")) for r in caplog.records]
    assert records[:7] == [
        ("DEBUG", "Registered A"),
        ("DEBUG", "Starting A"),
        ("INFO", "Exception returned from A to caller:"),
        ("WARNING", "Unexpected message received by A: odd"),
        ("DEBUG", "Unregistered A"),
        ("DEBUG", "Stopped A"),
        ("ERROR", "Unhandled exception in A:"),
    ]
    assert caplog.records[6].exc_info[0] is Boom


@pytest.mark.parametrize("base", ["Actor", "pykka.ThreadingActor"])
def test_a_live_actor_holds_the_process_open_unless_it_is_a_daemon(base):
    result = run_python(f"""
        import threading, pykka
        from supervisors import Actor
        class Daemon({base}):
            use_daemon_thread = True
        class Late({base}):
            def on_start(self):
                threading.main_thread().join()
                print("outlived the main thread")
                self.stop()
        Daemon.start()
        Late.start()
    """)
    assert (result.returncode, result.stdout) == (0, "outlived the main thread\n")


def test_sys_exit_in_a_pooled_actor_ends_only_that_actor(pooled):
    a, b = pooled.alone("a"), pooled.alone("b")
    with pytest.raises(pykka.ActorDeadError):
        a.ask(exit_thread, timeout=PATIENCE)
    assert b.ask("alive") == "alive"


def test_idle_actors_own_no_threads(pooled):
    for number in range(300):
        pooled.alone(number).ask("hello")
    assert len(pooled.system.workers) < 30


def test_the_pool_grows_while_handlers_block_and_shrinks_afterwards(pooled, monkeypatch):
    monkeypatch.setattr("supervisors.actors.system.IDLE_SECONDS", 0.01)
    together = threading.Barrier(50)
    replies = [
        pooled.alone(number).ask(lambda _actor: together.wait(PATIENCE), block=False)
        for number in range(50)
    ]
    assert sorted(pykka.get_all(replies, timeout=PATIENCE)) == list(range(50))
    eventually(lambda: len(pooled.system.workers) <= 5)


def test_a_chain_of_asks_hundreds_deep_is_answered(pooled):
    chain = [pooled.alone(number) for number in range(400)]

    def ask_the_next(actor):
        return 1 if actor.name == 399 else 1 + chain[actor.name + 1].ask(ask_the_next)

    assert chain[0].ask(ask_the_next, timeout=PATIENCE) == 400


def test_an_actor_that_never_runs_out_of_messages_starves_nobody(pooled):
    def again(actor):
        actor.actor_ref.tell(again)

    pooled.alone("busy").tell(again)
    assert pooled.alone("other").ask("hello", timeout=PATIENCE) == "hello"


@pytest.mark.parametrize("mapped", [False, True])
def test_awaiting_a_reply_leaves_the_event_loop_running(stage, mapped):
    ref, gate = stage.supervise("a").child("a"), stage.gate()

    async def main():
        ref.tell(gate)
        reply = ref.ask(21, block=False)
        asyncio.get_running_loop().call_later(0.005, gate.open)
        return await (reply.map(lambda n: 2 * n) if mapped else reply)

    assert asyncio.run(main()) == (42 if mapped else 21)


def test_an_awaited_reply_raises_and_a_cancelled_wait_leaves_nothing_behind(pooled):
    ref, gate = pooled.alone("a"), pooled.gate()
    ref.tell(gate)
    reply = ref.ask(boom, block=False)

    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(reply, 0.001)
        assert reply._waiters == []
        gate.open()
        await reply

    with pytest.raises(Boom):
        asyncio.run(main())


def test_an_actor_that_waits_for_its_own_reply_gets_an_error(stage):
    ref = stage.supervise("a").child("a")
    for wait in (
        lambda actor: actor.actor_ref.ask("self"),
        lambda actor: actor.actor_ref.proxy().double(1).get(),
        lambda _actor: ref.ask("self"),
    ):
        with pytest.raises(Deadlock, match="Use tell"):
            ref.ask(wait, timeout=PATIENCE)


def test_an_actor_may_ask_itself_if_it_passes_the_future_on(pooled):
    reply = pooled.system.start(Pooled, pooled, "a").ask(lambda a: a.actor_ref.ask(1, block=False))
    assert reply.get(timeout=PATIENCE) == 1
