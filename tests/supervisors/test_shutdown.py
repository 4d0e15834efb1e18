import threading

import pykka
import pytest

from supervisors import Supervisor, kill, monitor, send_after, sibling, start_link, unlink
from tests.supervisors.stage import (
    Boom,
    boom,
    incarnation,
    itself,
    leave,
    logged,
    run_python,
    statuses,
)
from tests.waiting import PATIENCE, eventually


def watch(stage, *targets):
    watcher = stage.alone("watcher")
    watcher.ask(itself)
    stage.take()
    for target in targets:
        monitor(watcher, target)


def reasons(stage, count=1):
    return [down.reason for down in stage.hears("watcher", count)]


def block(stage, ref):
    gate = stage.gate()
    ref.tell(gate)
    gate.reached()
    return gate


def test_children_stop_one_at_a_time_in_reverse_order_and_the_supervisor_ends_last(stage):
    root = stage.supervise("a", stage.branch("inner", "b", "c"), "d")
    stage.script("stop", "c", gate := stage.gate())
    stopping = root.stop(block=False)
    gate.reached()
    assert stage.events == ["stop d", "stop c"]
    assert not root.wait(0)
    gate.open()
    assert stopping.get(timeout=PATIENCE)
    assert stage.events == ["stop d", "stop c", "stop b", "stop a"]


def test_a_child_is_stopped_with_reason_shutdown_ahead_of_its_backlog(stage):
    root = stage.supervise("a")
    ref = incarnation(root, "a")
    watch(stage, ref)
    gate = block(stage, ref)
    unanswered = root.child("a").ask("backlog", block=False)
    root.stop(block=False)
    eventually(lambda: ref.actor_inbox.leaving)
    gate.open()
    assert reasons(stage) == ["shutdown"]
    with pytest.raises(pykka.ActorDeadError):
        unanswered.get(timeout=PATIENCE)
    assert stage.heard["a"] == []


def test_a_child_that_overruns_its_limit_is_killed_and_the_next_gets_its_own(stage):
    root = stage.supervise("a", stage.child("b", shutdown_seconds=0.01))
    watch(stage, root.child("a"), root.child("b"))
    block(stage, root.child("b"))
    root.stop()
    assert reasons(stage, 2) == ["killed", "shutdown"]
    assert stage.events == ["stop a"]


def test_a_child_that_hangs_in_its_clean_up_is_killed(stage):
    root = stage.supervise(stage.child("a", shutdown_seconds=0.01))
    watch(stage, root.child("a"))
    stage.script("stop", "a", stage.gate())
    root.stop()
    assert reasons(stage) == ["killed"]


@pytest.mark.parametrize("limit", [None, 1e300])
def test_a_child_with_no_limit_is_waited_for(stage, limit):
    root = stage.supervise(stage.child("a", shutdown_seconds=limit))
    watch(stage, root.child("a"))
    gate = block(stage, root.child("a"))
    root.stop(block=False)
    stage.clock.now += 1e6
    assert not root.wait(0.06)
    gate.open()
    assert reasons(stage) == ["shutdown"]


def test_a_child_with_a_limit_of_zero_is_killed_with_no_clean_up(stage):
    root = stage.supervise(stage.child("a", shutdown_seconds=0))
    watch(stage, root.child("a"))
    root.stop()
    assert reasons(stage) == ["killed"]
    assert stage.take() == []


def test_a_child_that_dies_or_unlinks_during_a_shutdown_does_not_upset_it(stage, caplog):
    root = stage.supervise("a", "b", "c", "d")
    a, b = incarnation(root, "a"), incarnation(root, "b")
    unlink(root, a)
    stage.script("stop", "d", gate := stage.gate())
    stage.script("stop", "c", boom)
    root.stop(block=False)
    gate.reached()
    b.tell(boom)
    eventually(lambda: "fail b" in stage.events)
    gate.open()
    assert root.wait(PATIENCE)
    assert stage.take() == ["stop d", "fail b", "stop c", "stop a"]
    assert len(logged(caplog, "child_shutdown_failed")) == 2


@pytest.mark.parametrize("ending", [leave, boom])
def test_a_supervisor_shuts_down_when_its_parent_ends_even_normally(stage, ending):
    parent = stage.alone("parent")
    root = start_link(parent, Supervisor, [stage.child("a")])
    parent.tell(ending)
    assert root.wait(PATIENCE)
    assert "stop a" in stage.events


def test_a_dynamic_supervisor_asks_all_its_children_to_stop_at_once(stage):
    root = stage.dynamic(*"abc")
    together, met = threading.Barrier(3), []
    for name in "abc":
        stage.script("stop", name, lambda _actor: met.append(together.wait(PATIENCE)))
    root.stop()
    assert sorted(met) == [0, 1, 2]


def test_the_limits_of_a_dynamic_supervisors_children_run_side_by_side(stage):
    root = stage.dynamic(
        stage.child("patient", shutdown_seconds=None),
        *(stage.child(name, shutdown_seconds=0.01) for name in "ab"),
    )
    watch(stage, root.child("a"), root.child("b"))
    gates = [block(stage, root.child(name)) for name in ("patient", "a", "b")]
    root.stop(block=False)
    assert reasons(stage, 2) == ["killed", "killed"]
    gates[0].open()
    assert root.wait(PATIENCE)


@pytest.mark.parametrize("blocking", [True, False])
def test_stop_all_ends_a_tree_for_good(stage, blocking):
    root = stage.supervise("a", stage.branch("inner", "b"))
    stage.tell(root.child("inner"), "b", boom)
    pykka.ActorRegistry.stop_all(block=blocking)
    assert root.wait(PATIENCE)
    assert sorted(stage.take()) == ["stop a", "stop b"]


def test_a_stopping_child_does_not_wait_for_a_sibling_that_is_down(stage):
    root = stage.supervise(
        "cache",
        stage.child("web", sibling("cache"), shutdown_seconds=None),
        strategy="rest_for_one",
    )
    stage.script("fail", "cache", gate := stage.gate())
    root.child("cache").tell(boom)
    gate.reached()
    reply = root.child("web").ask(lambda web: web.args[0].ask("get"), block=False)
    eventually(lambda: root.tree()["cache"].mailbox)
    gate.open()
    with pytest.raises(pykka.ActorDeadError, match="is down until"):
        reply.get(timeout=PATIENCE)
    assert stage.take() == ["fail cache", "stop web", "start cache", "start web"]
    assert stage.heard["cache"] == []


def test_a_stopping_grandchild_does_not_wait_for_an_actor_that_has_stopped_already(stage):
    root = stage.supervise(stage.branch("inner", stage.child("a", shutdown_seconds=None)), "b")
    b = root.child("b")
    stage.script("stop", "a", lambda _actor: b.ask("goodbye"))
    assert root.stop(timeout=PATIENCE)
    assert stage.heard["b"] == []


# What "killed" means for a thread


def test_a_killed_actor_ends_once_whatever_its_thread_does_later(stage):
    root = stage.supervise("a")
    ref = incarnation(root, "a")
    watch(stage, ref)
    gate = stage.gate()
    ref.tell(lambda actor: (gate(), boom()))
    gate.reached()
    kill(ref)
    kill(ref)
    gate.open()
    assert stage.take() == ["start a"]
    assert reasons(stage) == ["killed"]


def test_a_kill_closes_the_mailbox_fails_its_calls_and_cancels_its_timers(stage):
    root = stage.supervise("a")
    ref, gate = incarnation(root, "a"), stage.gate()
    replies = [ref.ask(gate, block=False), ref.ask("queued", block=False)]
    delayed = send_after(1, ref, "late")
    gate.reached()
    kill(ref)
    for reply in replies:
        with pytest.raises(pykka.ActorDeadError):
            reply.get(timeout=0)
    with pytest.raises(pykka.ActorDeadError):
        ref.tell("more")
    assert not delayed.cancel()


def test_long_work_can_see_that_it_was_killed_and_its_reply_is_discarded(stage):
    root, began, seen = stage.supervise("a"), threading.Event(), []

    def work(actor):
        began.set()
        seen.append(actor.actor_stopped.wait(PATIENCE))
        return "too late"

    reply = root.child("a").ask(work, block=False)
    assert began.wait(PATIENCE)
    kill(root.child("a"))
    stage.settle()
    assert seen == [True]
    with pytest.raises(pykka.ActorDeadError):
        reply.get(timeout=0)


def test_an_abandoned_handler_is_logged_and_counted_until_it_really_ends(stage, caplog):
    root = stage.supervise("a")
    gate = block(stage, root.child("a"))
    kill(root.child("a"))
    assert root.child("a").ask("replaced", timeout=PATIENCE) == "replaced"
    assert (stage.system.abandoned, len(logged(caplog, "actor_abandoned"))) == (1, 1)
    gate.open()
    eventually(lambda: stage.system.abandoned == 0)


@pytest.mark.parametrize("base", ["Actor", "pykka.ThreadingActor"])
def test_an_abandoned_handler_does_not_hold_up_the_interpreters_exit(base):
    result = run_python(f"""
        import threading, pykka
        from supervisors import *
        hung = threading.Event()
        class Hangs({base}):
            def on_receive(self, message):
                hung.set()
                threading.Event().wait()
        root = Supervisor.start([Child("a", Hangs, shutdown_seconds=0.01)])
        root.child("a").tell("hang")
        hung.wait()
        root.stop()
    """)
    assert result.returncode == 0
    assert "actor_abandoned" in result.stderr


def test_messages_to_a_child_that_was_killed_while_idle_leave_the_system_idle(stage):
    root = stage.supervise(stage.child("a", backoff=1))
    kill(root.child("a"))
    assert stage.tell(root, "a", "held") == []
    assert stage.advance(1) == ["start a"]
    assert stage.heard["a"] == ["held"]


def test_the_children_of_a_killed_supervisor_are_stopped_before_it_is_replaced(stage):
    root = stage.supervise(stage.branch("inner", "a", "b"))
    kill(root.child("inner"))
    assert stage.take() == ["stop b", "stop a", "start a", "start b"]


def test_a_supervisor_killed_as_it_waits_for_a_child_to_stop_takes_that_child_along(stage):
    root = stage.supervise("a", stage.child("b", shutdown_seconds=None))
    watch(stage, root.child("b"))
    stage.script("stop", "b", gate := stage.gate())
    reply = root.proxy().terminate_child("b")
    gate.reached()
    kill(root)
    assert root.wait(PATIENCE)
    assert reasons(stage) == ["killed"]
    assert stage.events == ["stop b", "stop a"]
    with pytest.raises(pykka.ActorDeadError):
        reply.get(timeout=PATIENCE)


def test_a_supervisor_killed_in_its_shutdown_leaves_its_successors_children_alone(stage):
    root = stage.supervise(stage.branch("inner", "a", stage.child("b", shutdown_seconds=None)))
    inner = incarnation(root, "inner")
    watch(stage, inner)
    stage.script("stop", "b", gate := stage.gate())
    inner.stop(block=False)
    gate.reached()
    kill(inner)
    eventually(lambda: "start b" in stage.events)
    gate.open()
    assert stage.take() == ["stop b", "stop a", "start a", "start b"]
    assert statuses(root.child("inner")) == {"a": "running", "b": "running"}
    assert reasons(stage) == ["killed"]


@pytest.mark.parametrize("hook", ["init", "start"])
@pytest.mark.parametrize("then", [itself, boom])
def test_a_supervisor_killed_as_it_restarts_a_child_leaves_no_orphan(stage, hook, then):
    root = stage.supervise(stage.branch("inner", stage.child("a", shutdown_seconds=None)))
    inner, gate = root.child("inner"), stage.gate()
    stage.script(hook, "a", lambda actor: (gate(), then(actor)))
    inner.child("a").tell(boom)
    gate.reached()
    kill(inner)
    eventually(lambda: root.tree()["inner"].restarts)
    assert inner.child("a").ask("alive", timeout=PATIENCE) == "alive"
    gate.open()
    stage.settle()
    assert pykka.ActorRegistry.get_by_class(stage.kind) == [incarnation(inner, "a")]


def test_a_supervisor_with_a_limit_is_not_held_up_by_a_child_that_has_none(stage):
    stubborn = stage.child("a", shutdown_seconds=None)
    root = stage.supervise(
        stage.branch("inner", stubborn, child_options={"shutdown_seconds": 0.01})
    )
    stage.script("stop", "a", gate := stage.gate())
    root.child("inner").stop(block=False)
    gate.reached()
    assert root.stop(timeout=PATIENCE)


def test_killing_a_threading_actor_that_hangs_as_it_starts_frees_its_supervisor(threaded):
    root = threaded.supervise("a")
    threaded.script("start", "a", gate := threaded.gate())
    root.child("a").tell(boom)
    gate.reached()
    kill(root.child("a"))
    assert root.child("a").ask("alive", timeout=PATIENCE) == "alive"


def test_a_crash_in_clean_up_becomes_the_exit_reason(stage):
    root = stage.supervise(stage.child("a", restart="transient"))
    watch(stage, root.child("a"))
    stage.script("stop", "a", boom)
    assert stage.tell(root, "a", leave) == ["stop a", "start a"]
    assert isinstance(reasons(stage)[0], Boom)
