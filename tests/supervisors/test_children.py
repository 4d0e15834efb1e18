import dataclasses

import pytest

from supervisors import (
    AlreadyPresent,
    AlreadyStarted,
    ChildNotFound,
    ChildRestarting,
    ChildRunning,
    InvalidSpec,
    StartFailed,
    SupervisorError,
    TooManyChildren,
)
from tests.supervisors.stage import boom, itself, leave, statuses


def test_start_child_adds_at_the_end_of_the_order(stage):
    root = stage.supervise("b", "c")
    root.start_child(stage.child("a"))
    root.stop()
    assert stage.take() == ["start a", "stop a", "stop c", "stop b"]


def test_start_child_refuses_a_taken_id_and_says_whether_it_is_running(stage):
    root = stage.supervise("a")
    with pytest.raises(AlreadyStarted) as caught:
        root.start_child(stage.child("a"))
    assert caught.value.ref == root.child("a")
    root.terminate_child("a")
    with pytest.raises(AlreadyPresent):
        root.start_child(stage.child("a"))


@pytest.mark.parametrize("hook", ["init", "start"])
def test_a_failed_start_child_raises_and_keeps_nothing(stage, hook):
    root = stage.supervise(max_restarts=0)
    stage.script(hook, "a", boom)
    with pytest.raises(StartFailed, match="Boom"):
        root.start_child(stage.child("a"))
    assert statuses(root) == {}


def test_start_child_refuses_what_is_not_a_child(stage):
    with pytest.raises(InvalidSpec, match="is not a Child"):
        stage.dynamic().start_child(stage.kind)


def test_terminate_child_stops_one_child_keeps_its_spec_and_can_be_repeated(stage):
    root = stage.supervise("a", "b", strategy="one_for_all", max_restarts=0)
    root.terminate_child("a")
    root.terminate_child("a")
    assert stage.take() == ["stop a"]
    assert statuses(root) == {"a": "stopped", "b": "running"}


def test_terminate_child_forgets_a_temporary_child(stage):
    root = stage.supervise(stage.child("a", restart="temporary"))
    root.terminate_child("a")
    assert statuses(root) == {}


@pytest.mark.parametrize("call", ["terminate_child", "restart_child", "delete_child", "child"])
def test_an_unknown_id_is_not_found_and_the_known_ones_are_named(stage, call):
    with pytest.raises(ChildNotFound, match="no child 'b'; the children are: 'a'"):
        getattr(stage.supervise("a"), call)("b")


@pytest.mark.parametrize("call", ["restart_child", "delete_child"])
def test_only_a_stopped_child_can_be_restarted_or_deleted(stage, call):
    root = stage.supervise(stage.child("a", backoff=1))
    with pytest.raises(ChildRunning):
        getattr(root, call)("a")
    stage.tell(root, "a", boom)
    with pytest.raises(ChildRestarting):
        getattr(root, call)("a")
    root.terminate_child("a")
    getattr(root, call)("a")
    assert statuses(root) == ({"a": "running"} if call == "restart_child" else {})


def test_a_failed_restart_child_raises_and_is_not_retried(stage):
    root = stage.supervise("a", max_restarts=0)
    root.terminate_child("a")
    stage.script("start", "a", boom)
    with pytest.raises(StartFailed):
        root.restart_child("a")
    assert stage.take() == ["stop a", "start a"]
    assert statuses(root) == {"a": "stopped"}


def test_children_are_listed_and_counted_whether_they_run_or_not(stage):
    root = stage.supervise("a", stage.child("b", backoff=1), stage.branch("c"))
    stage.tell(root, "b", boom)
    root.terminate_child("c")
    assert [(c.id, c.status, c.ref, c.type) for c in root.which_children()] == [
        ("a", "running", root.child("a").ask(itself).actor_ref, "worker"),
        ("b", "restarting", None, "worker"),
        ("c", "stopped", None, "supervisor"),
    ]
    counts = dataclasses.asdict(root.count_children())
    assert counts == {"specs": 3, "active": 1, "workers": 2, "supervisors": 1}


def test_a_dynamic_supervisor_starts_empty_and_restarts_each_child_by_itself(stage):
    assert statuses(stage.dynamic()) == {}
    root = stage.dynamic(stage.child("a", 1), stage.child("b", 2))
    assert stage.tell(root, "a", boom) == ["fail a", "start a"]
    assert [root.child(name).proxy().args.get() for name in "ab"] == [(1,), (2,)]


def test_a_dynamic_supervisor_forgets_any_child_that_it_does_not_restart(stage):
    root = stage.dynamic(stage.child("a", restart="transient"), "b")
    stage.tell(root, "a", leave)
    root.terminate_child("b")
    assert statuses(root) == {}


@pytest.mark.parametrize("call", ["restart_child", "delete_child"])
def test_a_dynamic_supervisor_refuses_to_restart_or_delete_a_child(stage, call):
    with pytest.raises(SupervisorError, match="keeps no stopped children"):
        getattr(stage.dynamic("a"), call)("a")


def test_a_dynamic_supervisor_holds_at_most_max_children(stage):
    root = stage.dynamic("a", max_children=1)
    with pytest.raises(TooManyChildren):
        root.start_child(stage.child("b"))
    root.terminate_child("a")
    assert root.start_child(stage.child("b")).is_alive()
