"""Three nodes edit one stored task in any order. The mirror plays the store."""

from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tasc.cluster import edits
from tasc.cluster.mirror import Mirror
from tasc.cluster.records import ChangeEvent, Progress
from tasc.store import Write
from tasc.store.task_log import session_key

pytestmark = pytest.mark.usefixtures("no_threads")

KEY, NODES = '"job"\t"a"', "abc"
PROGRESS = Progress(1, "1.0", 5.0, 1.0, (), 0)
EDITS = {
    "enrol": lambda node: partial(edits.enrol, "a", {}, None),
    "leave": lambda node: partial(edits.leave, 60),
    "run": lambda node: partial(edits.advance, node, PROGRESS, ChangeEvent("ran")),
    "pause": lambda node: partial(edits.pause, True),
    "stop": lambda node: edits.stop,
    "tidy": lambda node: edits.tidy,
}
steps = st.tuples(st.sampled_from(NODES), st.sampled_from([*EDITS, "enrol", "run"]))


class Store:
    def __init__(self, history=()):
        self.mirror, self.rev = Mirror(Write(session_key(node), 1, node) for node in NODES), 1
        for step in history:
            assert self.commit(self.writes(*step))

    @property
    def members(self):
        return self.mirror.members(self.mirror.find(KEY))

    def writes(self, node, name, now=0.0):
        return EDITS[name](node)(self.mirror.find(KEY), edits.EditContext(self.mirror, node, now))

    def commit(self, writes):
        if not all(map(self.mirror.would_accept, writes)):
            return False
        self.rev += 1
        list(self.mirror.apply(writes, self.rev))
        return True


@given(st.lists(steps))
def test_nodes_stand_in_the_order_that_they_came_and_only_the_first_commits(history):
    store, line = Store(), []
    for node, name in history:
        writes = store.writes(node, name)
        assert store.commit(writes)
        if name == "run":
            assert bool(writes) == (line[:1] == [node])
        elif name == "enrol" and node not in line:
            line.append(node)
        elif name in ("leave", "stop"):
            line = [each for each in line if each != node and name == "leave"]
        assert store.members == line


@given(st.lists(steps), steps, steps)
def test_of_two_racing_changes_to_the_members_neither_overwrites_the_other(history, first, second):
    raced, in_turn = Store(history), Store([*history, first, second])
    stale = raced.writes(*second)
    assert raced.commit(raced.writes(*first))
    if stale and raced.commit(stale):
        assert raced.members == in_turn.members


@given(st.lists(steps), st.floats(0, 1e7))
def test_a_task_is_forgotten_only_when_nobody_holds_it_and_its_time_has_come(history, now):
    store = Store(history)
    stored, members = store.mirror.find(KEY), store.members
    had_state = stored.progress is not None
    store.commit(store.writes("a", "tidy", now))
    assert bool(store.mirror.find(KEY).versions) == bool(members or (had_state and now < 60))
