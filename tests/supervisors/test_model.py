"""Random trees, and random things done to them, against a model that has no threads."""

import dataclasses
import itertools

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from supervisors import Child, DynamicSupervisor, StartFailed, Supervisor, kill
from tests.supervisors.stage import Pooled, Stage, Threaded, boom, leave

WINDOW = 5


@dataclasses.dataclass(eq=False)
class Model:
    """A worker if it has no strategy, and else a supervisor."""

    restart: str
    kind: type | None = None
    strategy: str | None = None
    budget: int = 0
    original: tuple = ()
    name: int = 0
    parent: "Model | None" = None
    running: bool = False
    failing_starts: int = 0
    children: list = dataclasses.field(default_factory=list)
    restarts: list = dataclasses.field(default_factory=list)

    def walk(self):
        yield self
        for child in self.children:
            yield from child.walk()

    def shape(self):
        status = "running" if self.running else "stopped"
        return status, [(child.name, *child.shape()) for child in self.children]


class World:
    def __init__(self):
        self.now = 0
        self.events = []
        self.stopped_several_at_once = False

    def start(self, node):
        if node.strategy is None:
            self.events.append(f"start {node.name}")
            node.running = not node.failing_starts
            node.failing_starts -= not node.running
            return node.running
        node.children, node.restarts, node.running = list(node.original), [], True
        if not all(self.start(child) for child in node.children):
            self.stop(node)
        return node.running

    def stop(self, node):
        if node.running and node.strategy is None:
            self.events.append(f"stop {node.name}")
        self.stopped_several_at_once |= node.strategy == "dynamic" and len(node.children) > 1
        for child in reversed(node.children):
            self.stop(child)
        node.running, node.children = False, []

    def leave_stopped(self, node):
        if node.restart == "temporary" or node.parent.strategy == "dynamic":
            node.parent.children.remove(node)

    def exited(self, node, crashed):
        boss, node.running = node.parent, False
        if boss is None:
            return
        if node.restart == "temporary" or (node.restart == "transient" and not crashed):
            self.leave_stopped(node)
            return
        boss.restarts = [then for then in boss.restarts if self.now - then <= WINDOW] + [self.now]
        if len(boss.restarts) > boss.budget:
            self.stop(boss)
            self.exited(boss, crashed=False)
            return
        rest = boss.children[boss.children.index(node) :]
        group = {"one_for_all": boss.children[:], "rest_for_one": rest}.get(boss.strategy, [node])
        for each in reversed(group):
            self.stop(each)
            if each.restart == "temporary":
                boss.children.remove(each)
        for each in group:
            if each in boss.children and not self.start(each):
                self.exited(each, crashed=True)
                return


RESTARTS = st.sampled_from(["permanent", "permanent", "transient", "temporary"])
WORKERS = st.builds(Model, RESTARTS, st.sampled_from([Pooled, Threaded]))
PICKS = st.integers(0, 30)


def supervisors_of(children, budgets):
    strategies = st.sampled_from(["one_for_one", "one_for_all", "rest_for_one"])
    originals = st.lists(children, min_size=1, max_size=3).map(tuple)
    return st.builds(Model, RESTARTS, strategy=strategies, budget=budgets, original=originals)


DYNAMIC = st.builds(Model, RESTARTS, strategy=st.just("dynamic"), budget=st.integers(0, 2))
TWIGS = WORKERS | DYNAMIC | supervisors_of(WORKERS, st.integers(0, 2))
BRANCHES = TWIGS | supervisors_of(TWIGS, st.integers(0, 2))


class Trees(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.stage, self.world, self.names = Stage(Pooled), World(), itertools.count()

    def teardown(self):
        self.stage.close()

    def declare(self, node, parent):
        node.name, node.parent = next(self.names), parent
        if node.strategy is None:
            return Child(node.name, node.kind, (self.stage, node.name), restart=node.restart)
        options = {"max_restarts": node.budget, "max_seconds": WINDOW}
        if node.strategy == "dynamic":
            return Child(node.name, DynamicSupervisor, (), options, restart=node.restart)
        children = [self.declare(child, node) for child in node.original]
        options["strategy"] = node.strategy
        return Child(node.name, Supervisor, (children,), options, restart=node.restart)

    def ref(self, node):
        return self.root if node.parent is None else self.ref(node.parent).child(node.name)

    def pick(self, index, wanted):
        nodes = [node for node in self.model.walk() if wanted(node)]
        return nodes[index % len(nodes)] if nodes else None

    def start_by_hand(self, node, call, argument):
        if self.world.start(node):
            call(argument)
        else:
            with pytest.raises(StartFailed):
                call(argument)
        return node.running

    @initialize(model=supervisors_of(BRANCHES, st.integers(2, 5)))
    def plant(self, model):
        self.model, self.spec = model, self.declare(model, None)
        self.root = Supervisor.start(*self.spec.args, system=self.stage.system, **self.spec.kwargs)
        self.world.start(model)

    @precondition(lambda self: not self.model.running)
    @rule()
    def replant(self):
        def start(spec):
            self.root = Supervisor.start(*spec.args, system=self.stage.system, **spec.kwargs)

        self.start_by_hand(self.model, start, self.spec)

    @rule(index=PICKS, failing_starts=st.sampled_from([0, 0, 1, 2]))
    def crash(self, index, failing_starts):
        if node := self.pick(index, lambda node: node.running and node.kind):
            node.failing_starts += failing_starts
            self.stage.script("start", node.name, *[boom] * failing_starts)
            self.ref(node).tell(boom)
            self.world.events.append(f"fail {node.name}")
            self.world.exited(node, crashed=True)

    @rule(index=PICKS)
    def finish(self, index):
        if node := self.pick(index, lambda node: node.running and node.parent):
            self.ref(node).tell(leave) if node.kind else self.ref(node).stop()
            self.world.stop(node)
            self.world.exited(node, crashed=False)

    @rule(index=PICKS)
    def be_killed(self, index):
        if node := self.pick(index, lambda node: node.running and node.parent):
            kill(self.ref(node))
            node.running = False
            self.world.stop(node)
            self.world.exited(node, crashed=True)

    @rule(index=PICKS, node=TWIGS)
    def add(self, index, node):
        if boss := self.pick(index, lambda node: node.running and node.strategy):
            self.start_by_hand(node, self.ref(boss).start_child, self.declare(node, boss))
            boss.children.append(node)

    @rule(index=PICKS)
    def terminate(self, index):
        if node := self.pick(index, lambda node: node.parent):
            self.ref(node.parent).terminate_child(node.name)
            self.world.stop(node)
            self.world.leave_stopped(node)

    @rule(index=PICKS, delete=st.booleans())
    def restart_or_delete(self, index, delete):
        node = self.pick(index, lambda node: node.parent and not node.running)
        if node and delete:
            self.ref(node.parent).delete_child(node.name)
            node.parent.children.remove(node)
        elif node:
            self.start_by_hand(node, self.ref(node.parent).restart_child, node.name)

    @rule(seconds=st.sampled_from([1, WINDOW, WINDOW + 1]))
    def let_time_pass(self, seconds):
        self.world.now += seconds
        self.stage.clock.now += seconds

    @invariant()
    def the_tree_agrees_with_the_model(self):
        def shape(node):
            return node.status, [(child.id, *shape(child)) for child in node]

        events, expected, self.world.events = self.stage.take(), self.world.events, []
        assert shape(self.root.tree()) == self.model.shape()
        assert sorted(events) == sorted(expected)
        # Only a dynamic supervisor promises no order, and only when it stops its children.
        assert [e for e in events if "stop" not in e] == [e for e in expected if "stop" not in e]
        if not self.world.stopped_several_at_once:
            assert events == expected
        self.world.stopped_several_at_once = False


def test_random_trees_behave_as_the_model_does():
    run_state_machine_as_test(Trees, settings=settings(max_examples=60, stateful_step_count=30))
