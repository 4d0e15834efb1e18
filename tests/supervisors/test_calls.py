"""Deferred replies, exits, crashes on calls, bounded mailboxes and intervals."""

import pykka
import pytest

import tasc
from supervisors import (
    Actor,
    Child,
    Down,
    Exit,
    MailboxFull,
    kill,
    link,
    monitor,
    send_after,
    send_interval,
)
from tasc.testing import ManualClock
from tests.supervisors.stage import Boom, Pooled, boom, logged
from tests.waiting import PATIENCE, eventually


class Fragile(Pooled):
    crash_on_call = True


class Bounded(Pooled):
    max_mailbox, trap_exits = 2, True


def test_a_deferred_reply_comes_later_while_the_actor_goes_on(pooled):
    ref, kept = pooled.alone("a"), []
    asks = [ref.ask(lambda actor: kept.append(actor.defer_reply()), block=False) for _ in range(3)]
    ref.tell(lambda actor: actor.defer_reply().set("to nobody"))
    assert ref.ask("meanwhile") == "meanwhile"
    kept[1].set_exception(Boom())
    kept[0].set("first")
    kept[0].set("second")
    ref.stop()
    assert asks[0].get(timeout=0) == "first"
    for ask, error in zip(asks[1:], (Boom, pykka.ActorDeadError), strict=True):
        with pytest.raises(error):
            ask.get(timeout=PATIENCE)


@pytest.mark.parametrize(
    ("reason", "restarts"), [("normal", False), ("shutdown", False), ("bad", True), (Boom(), True)]
)
def test_an_exit_follows_this_message_and_has_its_reason(pooled, reason, restarts):
    root = pooled.supervise(pooled.child("a", restart="transient"), "watcher")
    monitor(root.child("watcher"), root.child("a"))
    assert root.child("a").ask(lambda actor: actor.exit(reason) or "answered") == "answered"
    assert pooled.take() == ["stop a", *["start a"] * restarts]
    assert pooled.hears("watcher")[0].reason == reason


def test_an_unclean_exit_with_no_supervisor_is_logged(pooled, caplog):
    pooled.alone("a").ask(lambda actor: actor.exit("out of paper"))
    assert "out of paper" in logged(caplog, "actor_crashed")[0].getMessage()


def test_with_crash_on_call_the_caller_gets_the_error_and_the_actor_starts_afresh(pooled):
    root = pooled.supervise(Child("a", Fragile, (pooled, "a")))
    with pytest.raises(Boom):
        root.child("a").ask(boom)
    with pytest.raises(TypeError):
        root.child("a").proxy().double(None).get()
    assert pooled.take() == ["fail a", "start a"] * 2


@pytest.mark.parametrize("is_child", [False, True])
def test_a_full_mailbox_refuses_messages_but_no_signal_timer_or_stop(pooled, is_child):
    child = Child("a", Bounded, (pooled, "a"), restart="temporary")
    ref = pooled.dynamic().start_child(child) if is_child else None
    ref = ref or pooled.system.start(Bounded, pooled, "a")
    ref.tell(gate := pooled.gate())
    gate.reached()
    ref.tell(1)
    ref.tell(2)
    for send in (ref.tell, ref.ask, ref.proxy().double):
        with pytest.raises(MailboxFull, match="2 messages waiting"):
            send(3)
    monitor(ref, other := pooled.alone("b"))
    link(ref, other)
    kill(other)
    send_after(0, ref, "later")
    pooled.system.timers.fire_due()
    stopped = ref.stop(block=False)
    gate.open()
    assert stopped.get(timeout=PATIENCE)
    assert pooled.heard["a"] == [1, 2, Down(other, "killed"), Exit(other, "killed"), "later"]


def test_an_attribute_of_that_name_which_is_no_limit_draws_a_warning(pooled, caplog):
    assert pooled.system.start(type("Own", (Actor,), {"max_mailbox": 0})).proxy().actor_urn.get()
    assert logged(caplog, "max_mailbox_ignored")


def test_deferring_twice_gives_one_reply_and_an_error_after_it_leaves_nothing(pooled):
    ref = pooled.alone("a")
    assert ref.ask(lambda actor: actor.defer_reply() and actor.defer_reply().set("once")) == "once"
    with pytest.raises(Boom):
        ref.ask(lambda actor: actor.defer_reply() and boom())
    pooled.settle()
    assert not ref.actor_inbox._watchers


def test_a_full_subscriber_loses_messages_and_harms_no_task(pooled):
    clock = ManualClock()
    with tasc.Runtime(clock=clock) as rt:
        ref = pooled.system.start(Bounded, pooled, "a")
        ref.tell(gate := pooled.gate())
        gate.reached()
        name = rt.start_scheduler(tasc.periodic(lambda: "hi"), interval="1s", timeout="1m")
        subscription = rt.schedule(name, "t", subscriber=ref)
        clock.advance("5s")
        assert (subscription.dropped, rt.task(name, "t").crashes) == (3, 0)


def test_an_interval_keeps_its_rate_across_restarts_until_it_is_cancelled(stage):
    root = stage.supervise("a")
    ticks = send_interval(2, root.child("a"), "tick")
    for seconds, count in [(1, 0), (1.5, 1), (1.5, 2), (7, 3), (1, 4)]:
        stage.advance(seconds)
        assert len(stage.heard["a"]) == count
        if count == 1:
            stage.tell(root, "a", boom)
    assert (ticks.cancel(), ticks.cancel()) == (True, False)
    stage.advance(10)
    assert len(stage.heard["a"]) == 4


def test_an_interval_ends_with_its_actor(stage):
    send_interval(1, ref := stage.alone("a"), "tick")
    ref.stop()
    eventually(lambda: stage.system.timers.earliest()[0] == float("inf"))
