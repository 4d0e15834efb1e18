"""Names and groups, under crashes and restarts."""

import contextlib
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pykka
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from supervisors import (
    Actor,
    ActorSystem,
    AlreadyRegistered,
    Child,
    Registry,
    kill,
    monitor,
    send_interval,
    start_link,
)
from tests.supervisors.stage import Boom, Pooled, Stage, boom, incarnation, itself, logged
from tests.supervisors.test_calls import Bounded
from tests.waiting import PATIENCE, HeldCall

IDS, KEYS = st.sampled_from("abc"), st.sampled_from(["x", ("y", 1)])


class Model(RuleBasedStateMachine):
    """A holder is a child's id, and whether its ref follows the child."""

    def __init__(self):
        super().__init__()
        self.stage, self.registry = Stage(Pooled), Registry()
        self.root = self.stage.supervise(*"abc", max_restarts=1000)
        self.names, self.groups, self.stopped = {}, {"x": {}, ("y", 1): {}}, set()

    def teardown(self):
        self.stage.close()
        assert self.registry._tables == {}

    def ref(self, id, follows):
        return self.root.child(id) if follows else incarnation(self.root, id)

    def forget(self, *holders):
        self.names = {name: each for name, each in self.names.items() if each not in holders}
        for members in self.groups.values():
            for holder in holders:
                members.pop(holder, None)

    @rule(name=KEYS, id=IDS, follows=st.booleans())
    def register(self, name, id, follows):
        if id not in self.stopped:
            is_taken = name in self.names
            with pytest.raises(AlreadyRegistered) if is_taken else contextlib.nullcontext():
                self.registry.register(name, self.ref(id, follows))
            self.names.setdefault(name, (id, follows))

    @rule(name=KEYS)
    def unregister(self, name):
        self.registry.unregister(name)
        self.names.pop(name, None)

    @rule(group=KEYS, id=IDS, follows=st.booleans(), joins=st.booleans())
    def join_or_leave(self, group, id, follows, joins):
        if id not in self.stopped and joins:
            self.registry.join(group, self.ref(id, follows))
            self.groups[group][id, follows] = None
        elif id not in self.stopped:
            self.registry.leave(group, self.ref(id, follows))
            self.groups[group].pop((id, follows), None)

    @rule(id=IDS, end=st.sampled_from([kill, lambda ref: ref.tell(boom)]))
    def crash(self, id, end):
        if id not in self.stopped:
            end(self.root.child(id))
            self.stage.settle()
            self.forget((id, False))

    @rule(id=IDS)
    def stop_or_start(self, id):
        (self.root.restart_child if id in self.stopped else self.root.terminate_child)(id)
        self.stopped ^= {id}
        self.forget((id, False), (id, True))

    @invariant()
    def agrees(self):
        for key, members in self.groups.items():
            holder = self.names.get(key)
            assert self.registry.whereis(key) == (holder and self.ref(*holder))
            assert self.registry.members(key) == [self.ref(*each) for each in members]
            self.stage.heard.clear()
            assert self.registry.publish(key, "news") == len(members)
            self.stage.settle()
            heard = [id for id, messages in self.stage.heard.items() for _ in messages]
            assert sorted(heard) == sorted(id for id, _ in members)


TestModel = Model.TestCase
TestModel.settings = settings(max_examples=30, stateful_step_count=25)


def test_an_actor_takes_its_name_again_at_each_restart(stage, hasty_switching):
    registry = Registry()
    stage.script("start", "a", *[lambda actor: registry.register("a", actor.actor_ref)] * 51)
    root, named = stage.supervise("a", max_restarts=50), registry.ref("a")
    ticks = send_interval(1, named, "tick")
    for _ in range(50):
        named.tell(boom)
        assert stage.take() == ["fail a", "start a"]
    stage.advance(1)
    assert (named.proxy().double(2).get(), stage.heard["a"]) == (4, ["tick"])
    monitor(stage.alone("watcher"), named)
    root.stop()
    assert ticks.cancel()
    assert stage.hears("watcher")[0].reason == "shutdown"
    for send in (named.tell, named.ask):
        with pytest.raises(pykka.ActorDeadError, match="no actor has the name 'a'"):
            send("anyone?")


def test_a_constructor_that_raises_leaves_no_name_taken(stage):
    registry = Registry()

    def register(actor):
        registry.register("a", actor.actor_ref)

    stage.script("init", "a", register, lambda actor: register(actor) or boom(), register)
    root = stage.supervise("a")
    stage.tell(root, "a", boom)
    assert registry.ref("a").ask("there", timeout=20) == "there"


@pytest.mark.parametrize("way", ["start", "system", "link"])
def test_nor_does_one_that_has_no_supervisor(pooled, way):
    registry = Registry()

    class Broken(Actor):
        def __init__(self):
            super().__init__()
            registry.register("a", self.actor_ref)
            boom()

    starts = {
        "start": Broken.start,
        "system": lambda: ActorSystem.default().start(Broken),
        "link": lambda: start_link(pooled.alone("parent"), Broken),
    }
    with pytest.raises(Boom):
        starts[way]()
    assert registry.whereis("a") is None


def test_a_full_or_dead_member_keeps_no_message_from_the_rest(pooled, caplog):
    registry, root = Registry(), pooled.supervise(Child("full", Bounded, (pooled, "full")), "last")
    for ref in (dead := pooled.alone("dead"), root.child("full"), root.child("last")):
        registry.join("all", ref)
    root.child("full").tell(gate := pooled.gate())
    gate.reached()
    dead.stop()
    assert [registry.publish("all", n) for n in range(3)] == [2, 2, 1]
    assert pooled.hears("last", 3) == [0, 1, 2]
    assert len(logged(caplog, "mailbox_full")) == 1
    with pytest.raises(pykka.ActorDeadError):
        registry.register("name", dead)


def test_a_registry_with_no_entries_is_not_held_by_its_former_members(pooled):
    registry, ref = Registry(), pooled.alone("a")
    registry.register("name", ref)
    registry.join("group", ref)
    registry.unregister("name")
    registry.leave("group", ref)
    gone, registry = weakref.ref(registry), None
    gc.collect()
    assert gone() is None
    assert ref.ask(itself)


def test_a_name_taken_while_restart_child_constructs_the_child_is_kept(pooled, monkeypatch):
    class Slow(Actor):
        pass

    registry, root = Registry(), pooled.supervise(Child("a", Slow))
    child = root.child("a")
    root.terminate_child("a")
    call = HeldCall(monkeypatch, Slow, "__init__")
    with ThreadPoolExecutor() as threads:
        restart = threads.submit(root.restart_child, "a")
        call.wait()
        registry.register("name", child)
        registry.join("group", child)
        call.finish()
        restart.result(PATIENCE)
    assert registry.whereis("name") == child
    assert registry.members("group") == [child]
