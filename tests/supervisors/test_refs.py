import pykka
import pytest

from supervisors import GaveUp, SupervisorRef, kill, monitor, sibling
from tests.supervisors.stage import Boom, boom, incarnation, itself, leave
from tests.waiting import PATIENCE


def test_a_childs_ref_and_its_proxy_follow_it_across_restarts(stage):
    root = stage.supervise("a")
    ref = root.child("a")
    proxy, first = ref.proxy(), ref.ask(itself)
    proxy.name = "renamed"
    stage.tell(root, "a", boom)
    assert isinstance(ref, pykka.ActorRef)
    assert ref.ask(itself) is not first
    assert (proxy.name.get(), proxy.double(4).get()) == ("a", 8)
    assert {ref} == {root.child("a")}


def test_messages_sent_while_a_child_restarts_are_held_in_order(stage):
    root = stage.supervise(stage.child("a", backoff=1))
    ref = root.child("a")
    for message in (1, boom, 2):
        ref.tell(message)
    stage.settle()
    ref.tell(3)
    reply = ref.ask(4, block=False)
    assert ref.is_alive()
    stage.advance(1)
    assert reply.get(timeout=0) == 4
    assert stage.heard["a"] == [1, 2, 3, 4]


def test_held_messages_outlast_a_failed_start(stage):
    root = stage.supervise("a")
    stage.script("start", "a", boom)
    root.child("a").tell(boom)
    assert root.child("a").ask("held", timeout=PATIENCE) == "held"


def test_messages_to_one_incarnation_end_with_it(stage):
    root = stage.supervise("a")
    raw, gate = incarnation(root, "a"), stage.gate()
    for message in (gate, boom, "for the old one"):
        raw.tell(message)
    root.child("a").tell("for whoever")
    reply = raw.ask("asked of the old one", block=False)
    gate.open()
    with pytest.raises(pykka.ActorDeadError):
        reply.get(timeout=PATIENCE)
    stage.settle()
    assert stage.heard["a"] == ["for whoever"]
    with pytest.raises(pykka.ActorDeadError):
        raw.tell("more")


@pytest.mark.parametrize("ending", [lambda root: root.terminate_child("a"), SupervisorRef.stop])
def test_a_held_ask_fails_when_the_child_is_not_coming_back(stage, ending):
    root = stage.supervise(stage.child("a", backoff=1))
    ref = root.child("a")
    stage.tell(root, "a", boom)
    reply = ref.ask("held", block=False)
    ending(root)
    with pytest.raises(pykka.ActorDeadError):
        reply.get(timeout=0)
    with pytest.raises(pykka.ActorDeadError):
        ref.tell("more")


def test_a_ref_works_again_after_restart_child(stage):
    root = stage.supervise("a")
    ref = root.child("a")
    root.terminate_child("a")
    assert not ref.is_alive()
    root.restart_child("a")
    assert ref.ask("back") == "back"


def test_stop_on_a_childs_ref_ends_one_incarnation_only(stage):
    root = stage.supervise(stage.child("a", backoff=1))
    assert root.child("a").stop()
    assert not root.child("a").stop()
    assert stage.advance(1) == ["stop a", "start a"]


def test_a_ref_follows_a_grandchild_across_the_restart_of_its_supervisor(stage):
    inner = stage.branch("inner", "a", max_restarts=0, child_options={"backoff": 1})
    root = stage.supervise(inner)
    ref = root.child("inner").child("a")
    ref.tell(boom)
    stage.settle()
    reply = root.child("inner").child("a").ask("held", block=False)
    stage.advance(1)
    assert (reply.get(timeout=0), ref.ask("later")) == ("held", "later")


def test_a_sibling_in_args_or_kwargs_follows_that_child(stage):
    root = stage.supervise("a", stage.child("b", sibling("a"), kwargs={"peer": sibling("a")}))
    stage.tell(root, "a", boom)
    assert root.child("b").ask(lambda b: (b.args[0].ask(1), b.kwargs["peer"].ask(2))) == (1, 2)
    assert stage.heard["a"] == [1, 2]


def test_a_later_sibling_can_be_told_and_proxied_before_it_has_started(stage):
    replies = []
    stage.script("start", "a", lambda a: a.args[0].tell("early"))
    stage.script("init", "a", lambda a: replies.append(a.args[0].proxy().double(2)))
    stage.supervise(stage.child("a", sibling("b")), "b")
    assert (stage.heard["b"], replies[0].get(timeout=0)) == (["early"], 4)


def test_a_sibling_that_has_not_started_is_no_process_to_stop_kill_or_monitor(stage):
    stopped = []

    def meddle(a):
        stopped.append(a.args[0].stop())
        kill(a.args[0])
        monitor(a.actor_ref, a.args[0])

    stage.script("start", "a", meddle)
    root = stage.supervise(stage.child("a", sibling("b")), "b")
    assert (stopped, stage.heard["a"][0].reason) == ([False], "noproc")
    assert root.child("b").ask("alive") == "alive"


def test_wait_says_whether_the_supervisor_has_ended(stage):
    root = stage.supervise("a")
    assert not root.wait(0.001)
    root.stop(block=False)
    assert root.wait()
    assert stage.events == ["stop a"]


def test_wait_raises_if_the_supervisor_gave_up(stage):
    root = stage.supervise("a", max_restarts=0)
    root.child("a").tell(boom)
    with pytest.raises(GaveUp, match="child 'a' ended with Boom") as caught:
        root.wait(PATIENCE)
    assert isinstance(caught.value.__cause__, Boom)


def test_a_broadcast_reaches_the_children_and_does_not_upset_the_supervisor(stage):
    root = stage.supervise("a")
    pykka.ActorRegistry.broadcast("news")
    stage.settle()
    assert (stage.heard["a"], root.is_alive()) == (["news"], True)


def test_a_message_that_a_child_sends_itself_in_its_constructor_arrives(stage):
    stage.script("init", "a", lambda a: a.actor_ref.tell("first"))
    stage.supervise("a")
    assert stage.heard["a"] == ["first"]


def test_the_tree_shows_each_childs_status_restarts_backlog_and_last_error(stage):
    inner = stage.branch("inner", stage.child("b", backoff=1), strategy="one_for_all")
    root = stage.supervise("a", inner, stage.child("c", restart="transient"))
    stage.tell(root, "a", boom)
    stage.tell(root, "c", leave)
    stage.tell(root.child("inner"), "b", boom)
    stage.tell(root.child("inner"), "b", "held")
    tree = root.tree()
    assert str(tree).splitlines() == [
        "Supervisor  running  one_for_one",
        "├── a  running  restarts=1  Boom: on purpose",
        "├── inner  running  one_for_all",
        "│   └── b  restarting  mailbox=1  Boom: on purpose",
        "└── c  stopped",
    ]
    assert [node.id for node in tree.walk()] == ["Supervisor", "a", "inner", "b", "c"]
    assert (tree["inner"].kind, tree["a"].kind) == ("supervisor", "worker")
    assert root.child("inner").tree() == tree["inner"]
    stage.advance(1)
    assert tree["inner"]["b"].status == "restarting"


def test_the_tree_can_be_read_while_the_supervisor_is_blocked(stage):
    root = stage.supervise("a")
    stage.script("start", "a", gate := stage.gate())
    root.child("a").tell(boom)
    gate.reached()
    assert root.tree()["a"].restarts == 1


def test_a_limited_tree_shows_the_troubled_children_and_counts_the_rest(stage):
    root = stage.dynamic(*"abcde")
    stage.tell(root, "d", boom)
    tree = root.tree(limit=1)
    assert [node.id for node in tree] == ["d"]
    assert str(tree).endswith("… 4 more (5 running in all)")


def test_the_tree_spells_out_control_characters_in_an_id(pooled):
    assert str(pooled.supervise("a\x1b[2J\nb").tree()).endswith(r"a\x1b[2J\nb  running")
