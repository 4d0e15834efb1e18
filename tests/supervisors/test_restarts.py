import pykka
import pytest

from supervisors import Child, DynamicSupervisor, GaveUp, kill, monitor
from tests.supervisors.stage import (
    Boom,
    boom,
    exit_thread,
    incarnation,
    itself,
    leave,
    logged,
    statuses,
)
from tests.waiting import PATIENCE, eventually

STRATEGIES = ["one_for_one", "one_for_all", "rest_for_one"]


def be_killed(actor):
    kill(actor.actor_ref)


# Restart types


@pytest.mark.parametrize("ending", [boom, leave, be_killed, exit_thread])
def test_a_permanent_child_is_restarted_after_any_exit_at_the_cost_of_a_restart(stage, ending):
    root = stage.supervise("a", max_restarts=1)
    assert "start a" in stage.tell(root, "a", ending)
    assert "start a" not in stage.tell(root, "a", ending)
    assert not root.is_alive()


@pytest.mark.parametrize("ending", [boom, be_killed, exit_thread])
def test_a_transient_child_is_restarted_after_a_crash(stage, ending):
    root = stage.supervise(stage.child("a", restart="transient"))
    assert "start a" in stage.tell(root, "a", ending)


def test_a_transient_child_that_ends_cleanly_is_kept_as_stopped(stage):
    root = stage.supervise(stage.child("a", restart="transient"))
    assert stage.tell(root, "a", leave) == ["stop a"]
    assert statuses(root) == {"a": "stopped"}


@pytest.mark.parametrize("ending", [boom, leave, be_killed])
def test_a_temporary_child_is_never_restarted_and_frees_its_id(stage, ending):
    root = stage.supervise(stage.child("a", restart="temporary"))
    assert "start a" not in stage.tell(root, "a", ending)
    assert statuses(root) == {}
    assert root.start_child(stage.child("a")).ask("again") == "again"


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_an_exit_that_needs_no_restart_costs_nothing_and_spares_the_siblings(stage, strategy):
    children = stage.child("a", restart="temporary"), stage.child("b", restart="transient"), "c"
    root = stage.supervise(*children, strategy=strategy, max_restarts=0)
    assert stage.tell(root, "a", boom) == ["fail a"]
    assert stage.tell(root, "b", leave) == ["stop b"]
    assert statuses(root) == {"b": "stopped", "c": "running"}


def test_sys_exit_in_a_child_is_one_crash_and_harms_nobody_else(stage):
    bystander = stage.alone("bystander")
    bystander.ask(itself)
    root = stage.supervise("a", "b")
    with pytest.raises(pykka.ActorDeadError):
        root.child("a").ask(exit_thread, timeout=PATIENCE)
    assert stage.take() == ["fail a", "start a"]
    assert bystander.is_alive()


def test_an_exception_under_ask_goes_to_the_caller_and_restarts_nobody(stage):
    root = stage.supervise("a")
    with pytest.raises(Boom):
        root.child("a").ask(boom)
    assert stage.take() == []


def test_a_child_whose_on_failure_raises_is_still_restarted_once(stage):
    root = stage.supervise("a")
    stage.script("fail", "a", exit_thread)
    assert stage.tell(root, "a", boom) == ["fail a", "start a"]


# Strategies


def test_one_for_one_restarts_only_the_dead_child_with_its_arguments_in_its_place(stage):
    root = stage.supervise("a", stage.child("b", 1, kwargs={"key": 2}), "c")
    root.child("b").proxy().args = "changed"
    assert stage.tell(root, "b", boom) == ["fail b", "start b"]
    assert root.child("b").ask(lambda b: (b.args, b.kwargs)) == ((1,), {"key": 2})
    root.stop()
    assert stage.take() == ["stop c", "stop b", "stop a"]


def test_one_for_all_stops_the_others_in_reverse_and_starts_all_in_order(stage):
    root = stage.supervise(*"abcd", strategy="one_for_all")
    assert stage.tell(root, "b", boom) == [
        *("fail b", "stop d", "stop c", "stop a"),
        *("start a", "start b", "start c", "start d"),
    ]


def test_rest_for_one_restarts_the_later_children_and_spares_the_earlier(stage):
    root = stage.supervise(*"abcd", strategy="rest_for_one")
    events = stage.tell(root, "b", boom)
    assert events == ["fail b", "stop d", "stop c", "start b", "start c", "start d"]


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
def test_a_temporary_sibling_in_a_group_restart_is_stopped_and_removed(stage, strategy):
    root = stage.supervise("a", stage.child("b", restart="temporary"), strategy=strategy)
    assert stage.tell(root, "a", boom) == ["fail a", "stop b", "start a"]
    assert statuses(root) == {"a": "running"}


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
def test_a_group_restart_also_starts_the_children_that_were_stopped(stage, strategy):
    root = stage.supervise("a", stage.child("b", restart="transient"), "c", strategy=strategy)
    root.terminate_child("c")
    stage.tell(root, "b", leave)
    assert stage.tell(root, "a", boom) == ["fail a", "start a", "start b", "start c"]


def test_the_exit_of_a_child_that_has_been_replaced_triggers_nothing(stage):
    root = stage.supervise("a", "b", strategy="one_for_all", max_restarts=1)
    stage.script("start", "c", gate := stage.gate())
    root.proxy().start_child(stage.child("c", restart="temporary"))
    gate.reached()
    for name in "ab":
        root.child(name).tell(boom)
    eventually(lambda: root.tree().mailbox == 2)
    gate.open()
    assert stage.take()[-3:] == ["stop c", "start a", "start b"]
    assert statuses(root) == {"a": "running", "b": "running"}


# Intensity and escalation


def test_one_budget_covers_all_the_children(stage):
    root = stage.supervise(*"abc", max_restarts=2)
    stage.tell(root, "a", boom)
    stage.tell(root, "b", boom)
    assert stage.tell(root, "c", boom) == ["fail c", "stop b", "stop a"]


def test_a_budget_of_zero_gives_up_at_the_first_crash(stage):
    root = stage.supervise("a", max_restarts=0)
    assert stage.tell(root, "a", boom) == ["fail a"]
    assert not root.is_alive()


@pytest.mark.parametrize(("later", "survives"), [(10, False), (10.001, True)])
def test_the_window_slides_and_includes_its_end(stage, later, survives):
    root = stage.supervise("a", max_restarts=2, max_seconds=10)
    stage.tell(root, "a", boom)
    stage.advance(6)
    stage.tell(root, "a", boom)
    stage.advance(later - 6)
    stage.tell(root, "a", boom)
    assert root.is_alive() is survives


def test_a_group_restart_costs_one_and_managing_children_costs_nothing(stage):
    root = stage.supervise(*"abc", strategy="one_for_all", max_restarts=1)
    root.start_child(stage.child("d"))
    root.terminate_child("a")
    root.restart_child("a")
    stage.tell(root, "b", boom)
    assert statuses(root) == dict.fromkeys("abcd", "running")


@pytest.mark.parametrize(("budget", "survives"), [(3, True), (2, False)])
@pytest.mark.parametrize("hook", ["init", "start"])
def test_a_failed_restart_is_retried_at_once_and_each_try_costs_one(stage, hook, budget, survives):
    root = stage.supervise("a", max_restarts=budget)
    stage.script(hook, "a", boom, boom)
    stage.tell(root, "a", boom)
    assert stage.scripts[hook, "a"] == []
    assert root.is_alive() is survives


def test_a_retry_under_one_for_all_stops_the_fresh_siblings_again(stage):
    root = stage.supervise(*"abc", strategy="one_for_all")
    stage.script("start", "b", boom)
    assert stage.tell(root, "c", boom) == [
        *("fail c", "stop b", "stop a", "start a", "start b"),
        *("stop a", "start a", "start b", "start c"),
    ]


def test_a_retry_under_rest_for_one_resumes_at_the_child_that_failed(stage):
    root = stage.supervise(*"abc", strategy="rest_for_one")
    stage.script("start", "b", boom)
    events = stage.tell(root, "a", boom)
    assert events == ["fail a", "stop c", "stop b", "start a", "start b", "start b", "start c"]


@pytest.mark.parametrize("ending", ["terminate_child", "stop"])
def test_between_tries_a_child_shows_as_restarting_and_the_loop_can_be_ended(stage, ending):
    root, gate = stage.supervise("a", max_restarts=100), stage.gate()
    stage.script("start", "a", lambda _actor: (gate(), boom()), *[boom] * 200)
    proxy = root.proxy()
    root.child("a").tell(boom)
    gate.reached()
    children = proxy.which_children()
    ended = root.stop(block=False) if ending == "stop" else proxy.terminate_child("a")
    gate.open()
    ended.get(timeout=PATIENCE)
    assert [(child.status, child.ref) for child in children.get()] == [("restarting", None)]
    assert stage.take() == ["fail a", "start a"]


def test_a_supervisor_that_gives_up_stops_its_children_and_exits_with_shutdown(stage, caplog):
    root = stage.supervise(*"abc", max_restarts=0)
    monitor(stage.alone("watcher"), root)
    events = stage.tell(root, "b", boom)
    assert [each for each in events if "watcher" not in each] == ["fail b", "stop c", "stop a"]
    assert stage.hears("watcher")[0].reason == "shutdown"
    assert "Boom: on purpose" in logged(caplog, "supervisor_gave_up")[0].getMessage()


@pytest.mark.parametrize(("restart", "then"), [("permanent", "running"), ("transient", "stopped")])
def test_a_supervisor_that_gave_up_is_restarted_only_if_permanent(stage, restart, then):
    root = stage.supervise(stage.branch("inner", "a", max_restarts=0, restart=restart))
    stage.tell(root.child("inner"), "a", boom)
    assert statuses(root) == {"inner": then}


def test_escalation_reaches_the_root_with_the_first_cause(stage):
    root = stage.supervise("a", stage.branch("inner", "b", max_restarts=0), max_restarts=0)
    assert stage.tell(root.child("inner"), "b", boom) == ["fail b", "stop a"]
    with pytest.raises(GaveUp, match="Boom: on purpose") as caught:
        root.wait(PATIENCE)
    assert caught.value.child_id == "inner"
    assert isinstance(caught.value.__cause__.__cause__, Boom)


def test_a_restarted_supervisor_has_its_original_children_and_a_fresh_budget(stage):
    root = stage.supervise(stage.branch("inner", "a", "b", max_restarts=1))
    inner = root.child("inner")
    added = inner.start_child(stage.child("added"))
    inner.terminate_child("b")
    inner.delete_child("b")
    stage.tell(inner, "a", boom)
    stage.tell(inner, "a", boom)
    successor = incarnation(root, "inner")
    assert statuses(inner) == {"a": "running", "b": "running"}
    assert not added.is_alive()
    assert stage.tell(inner, "a", boom) == ["fail a", "start a"]
    assert successor.is_alive()


def test_a_restarted_dynamic_supervisor_is_empty(stage):
    root = stage.supervise(Child("pool", DynamicSupervisor, kwargs={"max_restarts": 0}))
    root.child("pool").start_child(stage.child("a"))
    stage.tell(root.child("pool"), "a", boom)
    assert statuses(root.child("pool")) == {}
