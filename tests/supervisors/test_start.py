import math

import pykka
import pytest

from supervisors import (
    Actor,
    Backoff,
    Child,
    Deadlock,
    DynamicSupervisor,
    InvalidSpec,
    StartFailed,
    Supervisor,
    sibling,
)
from tests.supervisors.stage import Boom, boom, exit_thread, run_python


def test_by_default_a_supervisor_restarts_one_for_one_three_times_in_five_seconds(stage):
    root = stage.supervise("a", "b")
    for _ in range(3):
        assert stage.tell(root, "a", boom) == ["fail a", "start a"]
    stage.advance(5.25)
    for _ in range(3):
        assert stage.tell(root, "a", boom) == ["fail a", "start a"]
    stage.advance(5)
    assert stage.tell(root, "a", boom) == ["fail a", "stop b"]


def test_by_default_a_child_is_a_permanent_worker_with_five_seconds_to_stop(stage):
    child = stage.child("a")
    assert (child.restart, child.shutdown_seconds) == ("permanent", 5)
    assert stage.supervise(child).which_children()[0].type == "worker"


def test_a_child_that_is_a_supervisor_has_no_limit_on_its_shutdown():
    assert Child("a", Supervisor).shutdown_seconds is None
    assert Child("a", DynamicSupervisor).shutdown_seconds is None


BAD_OPTIONS = [
    {"strategy": "one_for_none"},
    {"max_restarts": -1},
    {"max_restarts": 1.5},
    {"max_restarts": True},
    {"max_seconds": 0},
    {"max_seconds": math.nan},
    {"max_seconds": "5"},
]


@pytest.mark.parametrize("options", BAD_OPTIONS, ids=str)
def test_a_bad_option_is_refused_by_name_before_any_child_starts(stage, options):
    with pytest.raises(InvalidSpec, match=next(iter(options))):
        stage.supervise("a", **options)
    with pytest.raises(InvalidSpec, match=f"child 'inner': {next(iter(options))}"):
        stage.supervise("a", stage.branch("inner", "b", **options))
    assert stage.take() == []


@pytest.mark.parametrize(
    "options",
    [
        {"restart": "always"},
        {"shutdown_seconds": -1},
        {"shutdown_seconds": "soon"},
        {"evict_after": 0},
        {"evict_after": "sometimes"},
        {"backoff": -1},
        {"args": "text"},
        {"kwargs": [1]},
        {"actor_class": object},
        {"id": []},
    ],
    ids=str,
)
def test_a_bad_child_is_refused_by_name_when_it_is_declared(options):
    with pytest.raises(InvalidSpec, match=f"^child .*{next(iter(options))}"):
        Child(**{"id": "a", "actor_class": Actor, **options})


def test_other_bad_arguments_are_refused():
    with pytest.raises(InvalidSpec, match="max_children"):
        DynamicSupervisor.start(max_children=-1)
    with pytest.raises(InvalidSpec, match="max_seconds"):
        Backoff(1, max_seconds=-1)
    with pytest.raises(InvalidSpec, match="pass a list"):
        Supervisor.start(Child("a", Actor))
    with pytest.raises(InvalidSpec, match="is not a Child"):
        Supervisor.start([Actor])


def test_a_duplicate_id_is_refused_before_any_child_starts(stage):
    with pytest.raises(InvalidSpec, match="two children have the id 'a'"):
        stage.supervise("a", "b", "a")
    assert stage.take() == []


def test_a_sibling_that_names_nobody_is_refused_before_any_child_starts(stage):
    with pytest.raises(InvalidSpec, match=r"sibling\('c'\) names no child"):
        stage.supervise("a", stage.child("b", sibling("c")))
    assert stage.take() == []


def test_a_nested_supervisor_refuses_children_that_can_be_read_only_once(stage):
    children = (stage.child(name) for name in "ab")
    with pytest.raises(InvalidSpec, match="iterator"):
        stage.supervise(Child("inner", Supervisor, (children,)))


def test_children_start_one_at_a_time_in_order_before_start_returns(stage):
    for name in "abc":
        stage.script("init", name, lambda actor: stage.events.append(f"init {actor.name}"))
        stage.script("start", name, lambda actor: stage.events.append(f"ready {actor.name}"))
    Supervisor.start(
        [stage.child("a"), stage.branch("inner", "b"), stage.child("c")], system=stage.system
    )
    assert stage.events == [f"{step} {n}" for n in "abc" for step in ("init", "start", "ready")]


@pytest.mark.parametrize("hook", ["init", "start"])
@pytest.mark.parametrize(("failure", "cause"), [(boom, Boom), (exit_thread, SystemExit)])
def test_a_failed_first_start_stops_the_earlier_children_and_names_the_cause(
    stage, hook, failure, cause
):
    stage.script(hook, "c", failure)
    with pytest.raises(StartFailed, match=f"child 'c' failed to start: {cause.__name__}") as caught:
        stage.supervise("a", "b", "c", "d")
    assert caught.value.child_id == "c"
    assert isinstance(caught.value.__cause__, cause)
    attempt = ["start c"] if hook == "start" else []
    assert stage.events == ["start a", "start b", *attempt, "stop b", "stop a"]


def test_a_failed_first_start_unwinds_every_level_of_the_tree(stage):
    stage.script("start", "c", boom)
    with pytest.raises(StartFailed, match=r"'inner'.*'c'.*Boom"):
        stage.supervise("a", stage.branch("inner", "b", "c"), "d")
    assert stage.events == ["start a", "start b", "start c", "stop b", "stop a"]


def test_a_failed_first_start_is_raised_and_not_also_printed():
    result = run_python("""
        from supervisors import *
        class Broken(Actor):
            def on_start(self): raise ValueError("no")
        try:
            Supervisor.start([Child("a", Broken)])
        except StartFailed as error:
            print(error)
    """)
    assert (result.stdout, result.stderr) == ("child 'a' failed to start: ValueError: no\n", "")


def test_a_child_may_ask_an_earlier_sibling_as_it_starts(stage):
    stage.script("start", "b", lambda actor: actor.args[0].ask("hello"))
    stage.supervise("a", stage.child("b", sibling("a")))
    assert stage.heard["a"] == ["hello"]


def test_a_child_that_asks_a_later_sibling_as_it_starts_gets_an_error_not_a_hang(stage):
    stage.script("start", "a", lambda actor: actor.args[0].ask("hello"))
    with pytest.raises(StartFailed) as caught:
        stage.supervise(stage.child("a", sibling("b")), "b")
    assert isinstance(caught.value.__cause__, Deadlock)


def test_a_child_that_asks_an_ancestor_as_it_starts_gets_an_error_not_a_hang(stage):
    root = stage.supervise()
    stage.script("start", "a", lambda _actor: root.which_children())
    with pytest.raises(StartFailed, match="Deadlock"):
        root.start_child(stage.branch("inner", "a"))


def test_a_child_may_ask_a_later_sibling_in_its_first_message(stage):
    stage.script("start", "a", lambda a: a.actor_ref.tell(lambda _: a.args[0].ask("hello")))
    stage.supervise(stage.child("a", sibling("b")), "b")
    assert stage.heard["b"] == ["hello"]


def test_an_actor_that_forgets_its_base_constructor_fails_to_start():
    class Forgetful(Actor):
        def __init__(self):
            pass

    with pytest.raises(StartFailed, match=r"super\(\).__init__"):
        Supervisor.start([Child("a", Forgetful)])
    assert pykka.ActorRegistry.get_by_class(Forgetful) == []
