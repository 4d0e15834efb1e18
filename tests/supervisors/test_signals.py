import threading

import pykka
import pytest

from supervisors import Down, Exit, kill, link, monitor, send_after, start_link, unlink
from supervisors.lowlevel import lifetime_of
from tests.supervisors.stage import Boom, Threaded, boom, exit_thread, incarnation, itself, leave
from tests.waiting import PATIENCE, eventually

# Python ignores a SystemExit that ends a thread, but pytest reports it.
pytestmark = pytest.mark.filterwarnings(
    r"ignore:(?s).*SystemExit:pytest.PytestUnhandledThreadExceptionWarning"
)


@pytest.fixture(params=["alone", "supervised"])
def spawn(request, stage):
    if request.param == "alone":
        return stage.alone
    root = stage.dynamic()

    def supervised(name):
        root.start_child(stage.child(name, restart="temporary"))
        return incarnation(root, name)

    return supervised


def trap_exits(actor):
    actor.trap_exits = True


def end(ref, ending):
    """End an actor, and return once all who watch it have been told."""
    told = threading.Event()
    lifetime_of(ref).watch(told, lambda _reason: told.set())
    ref.tell(ending)
    assert told.wait(PATIENCE)


def received(stage, ref, name):
    ref.ask(itself, timeout=PATIENCE)
    return stage.heard[name]


@pytest.mark.parametrize(
    ("ending", "reason"), [(leave, str), (boom, Boom), (exit_thread, SystemExit)]
)
def test_a_monitor_delivers_one_down_with_the_reason(stage, spawn, ending, reason):
    watcher, target = spawn("watcher"), spawn("target")
    monitor(watcher, target)
    end(target, ending)
    (down,) = received(stage, watcher, "watcher")
    assert down.ref is target
    assert down.reason == "normal" if reason is str else isinstance(down.reason, reason)


def test_two_monitors_deliver_two_downs(stage, spawn):
    watcher, target = spawn("watcher"), spawn("target")
    monitor(watcher, target)
    monitor(watcher, target)
    end(target, leave)
    assert received(stage, watcher, "watcher") == [Down(target, "normal")] * 2


def test_a_monitor_is_one_way_and_goes_with_its_watcher(stage, spawn):
    watcher, target = spawn("watcher"), spawn("target")
    monitor(watcher, target)
    end(watcher, boom)
    monitor(watcher, target)
    assert received(stage, target, "target") == []
    assert not lifetime_of(target)._watchers


def test_monitoring_a_dead_actor_delivers_noproc_at_once(stage, spawn):
    watcher, target = spawn("watcher"), spawn("target")
    target.stop()
    monitor(watcher, target)
    assert received(stage, watcher, "watcher") == [Down(target, "noproc")]


def test_monitoring_what_is_not_a_ref_is_refused(stage):
    with pytest.raises(TypeError, match="ActorRef"):
        monitor(stage.alone("watcher"), "target")


def test_no_down_arrives_after_a_monitor_is_cancelled_even_twice(stage, spawn):
    watcher, target = spawn("watcher"), spawn("target")
    watch = monitor(watcher, target)
    watch.cancel()
    watch.cancel(flush=True)
    end(target, leave)
    assert received(stage, watcher, "watcher") == []


@pytest.mark.parametrize(("flush", "downs"), [(False, 1), (True, 0)])
def test_a_queued_down_stays_unless_it_is_flushed(stage, spawn, flush, downs):
    watcher, target = spawn("watcher"), spawn("target")
    watcher.tell(gate := stage.gate())
    watch = monitor(watcher, target)
    end(target, leave)
    watch.cancel(flush=flush)
    gate.open()
    assert len(received(stage, watcher, "watcher")) == downs


def test_a_monitor_on_a_childs_ref_reports_one_incarnation(stage):
    root = stage.supervise("watcher", "a")
    monitor(root.child("watcher"), root.child("a"))
    stage.tell(root, "watcher", boom)
    stage.tell(root, "a", leave)
    stage.tell(root, "a", boom)
    assert stage.heard["watcher"] == [Down(root.child("a"), "normal")]


@pytest.mark.parametrize(("failure", "reason"), [(boom, Boom), (exit_thread, SystemExit)])
def test_a_monitor_sees_a_failure_in_on_start(stage, failure, reason):
    gate = stage.gate()
    stage.script("start", "target", lambda _actor: (gate(), failure()))
    watcher, target = stage.alone("watcher"), stage.alone("target")
    monitor(watcher, target)
    reply = target.ask("anyone?", block=False)
    gate.open()
    assert isinstance(stage.hears("watcher")[0].reason, reason)
    assert not target.is_alive()
    with pytest.raises(pykka.ActorDeadError):
        reply.get(timeout=PATIENCE)


def test_a_monitor_finds_a_threading_actor_that_lost_its_thread_earlier(threaded):
    threads = []
    threaded.script(
        "start", "target", lambda _: (threads.append(threading.current_thread()), exit_thread())
    )
    target = threaded.alone("target")
    eventually(lambda: threads)[0].join(PATIENCE)
    monitor(threaded.alone("watcher"), target)
    assert isinstance(threaded.hears("watcher")[0].reason, SystemExit)


def test_a_threading_actor_monitored_just_before_it_gets_its_thread_lives(threaded):
    watcher = threaded.alone("watcher")

    class Late(Threaded):
        def _start_actor_loop(self):
            monitor(watcher, self.actor_ref)
            super()._start_actor_loop()

    target = Late.start(threaded, "target")
    assert target.ask("alive", timeout=PATIENCE) == "alive"
    target.stop()
    assert threaded.hears("watcher") == [Down(target, "normal")]


def test_sys_exit_under_ask_in_a_monitored_actor_is_answered_and_spares_the_rest(stage, spawn):
    watcher, target = spawn("watcher"), spawn("target")
    monitor(watcher, target)
    with pytest.raises(pykka.ActorDeadError):
        target.ask(exit_thread, timeout=PATIENCE)
    stage.hears("watcher")
    assert watcher.ask("alive") == "alive"


@pytest.mark.parametrize(("dies", "follows"), ["ab", "ba"])
def test_a_link_passes_a_crash_either_way(stage, spawn, dies, follows):
    refs = {name: spawn(name) for name in "ab"}
    monitor(stage.alone("watcher"), refs[follows])
    link(refs["a"], refs["b"])
    refs[dies].tell(boom)
    assert isinstance(stage.hears("watcher")[0].reason, Boom)


def test_a_link_passes_on_a_shutdown(stage, spawn):
    root, partner = stage.supervise("a"), spawn("partner")
    monitor(stage.alone("watcher"), partner)
    link(root.child("a"), partner)
    root.stop()
    assert stage.hears("watcher") == [Down(partner, "shutdown")]


def test_a_link_does_not_pass_on_a_normal_exit(stage, spawn):
    a, b = spawn("a"), spawn("b")
    link(a, b)
    end(a, leave)
    assert received(stage, b, "b") == []


@pytest.mark.parametrize("ending", [leave, boom])
def test_an_actor_that_traps_exits_gets_one_message_however_often_it_linked(stage, spawn, ending):
    a, b = spawn("a"), spawn("b")
    b.ask(trap_exits)
    link(a, b)
    link(b, a)
    end(a, ending)
    assert received(stage, b, "b") == [Exit(a, lifetime_of(a).reason)]


def test_an_unlinked_actor_is_spared(stage, spawn):
    a, b = spawn("a"), spawn("b")
    link(a, b)
    unlink(b, a)
    end(a, boom)
    assert received(stage, b, "b") == []


def test_linking_to_a_dead_actor_gives_noproc(stage, spawn):
    a, b = spawn("a"), spawn("b")
    monitor(stage.alone("watcher"), b)
    a.stop()
    link(a, b)
    assert stage.hears("watcher") == [Down(b, "noproc")]


def test_a_linked_exit_waits_for_the_current_message_and_overtakes_the_rest(stage, spawn):
    a, b = spawn("a"), spawn("b")
    link(a, b)
    reply = b.ask(gate := stage.gate(), block=False)
    b.tell("backlog")
    gate.reached()
    end(a, boom)
    gate.open()
    assert reply.get(timeout=PATIENCE) is None
    assert lifetime_of(b).wait(PATIENCE)
    assert stage.heard["b"] == []


def test_a_child_linked_in_its_constructor_ends_with_its_partners_reason(stage):
    partner = stage.alone("partner")
    stage.script("init", "a", lambda a: link(a.actor_ref, partner))
    root = stage.supervise(stage.child("a", restart="transient"))
    end(partner, boom)
    stage.settle()
    assert root.tree()["a"].last_error == "Boom: on purpose"


def test_start_link_sees_a_failure_in_the_first_line(stage):
    parent = stage.alone("parent")
    parent.ask(trap_exits)
    stage.script("start", "child", boom)
    child = start_link(parent, stage.kind, stage, "child")
    (message,) = stage.hears("parent")
    assert message.ref is child
    assert isinstance(message.reason, Boom)


@pytest.mark.parametrize("ending", [leave, boom, lambda actor: kill(actor.actor_ref)])
def test_an_actor_has_left_the_registry_before_anyone_is_told(stage, spawn, ending):
    target, found = spawn("target"), []
    assert pykka.ActorRegistry.get_by_urn(target.actor_urn) is target
    lifetime_of(target).watch(0, lambda _: found.append(target in pykka.ActorRegistry.get_all()))
    end(target, ending)
    assert found == [False]


def test_send_after_delivers_on_the_systems_clock_across_a_restart(stage):
    root = stage.supervise("a")
    delayed = send_after(10, root.child("a"), "later")
    stage.tell(root, "a", boom)
    stage.advance(9)
    assert stage.heard["a"] == []
    stage.advance(1)
    assert stage.heard["a"] == ["later"]
    assert not delayed.cancel()


def test_a_cancelled_message_is_never_sent(stage):
    delayed = send_after(1, stage.supervise("a").child("a"), "never")
    assert [delayed.cancel(), delayed.cancel()] == [True, False]
    stage.advance(1)
    assert stage.heard["a"] == []


def test_send_after_reaches_a_threading_actor_that_has_no_supervisor(threaded):
    send_after(0.001, threaded.alone("a"), "soon")
    assert threaded.hears("a") == ["soon"]


def test_send_after_refuses_a_negative_delay(pooled):
    with pytest.raises(ValueError, match="seconds is -1"):
        send_after(-1, pooled.alone("a"), "never")
