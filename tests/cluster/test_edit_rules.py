"""Three nodes edit one stored task in any order, with no store."""

from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tasc.cluster import edits
from tasc.cluster.records import Columns, Event, Progress, Row, StoredRequest, to_raw

pytestmark = pytest.mark.usefixtures("no_threads")

KEY, NODES = '"job"\t"a"', "abc"
PROGRESS = Progress(1, "1.0", 5.0, 1.0, (), to_raw(0))


def enrol(row, context):
    edits.join("a", {}, None, None, row, context)
    edits.hold(row, context)


def run(row, context):
    edits.take(row, context)
    if row.owner == context.session:
        row.progress = PROGRESS


EDITS = {
    "enrol": enrol,
    "leave": partial(edits.leave, 60),
    "run": run,
    "pause": edits.pause,
    "stop": edits.stop,
    "take": edits.take,
}
steps = st.tuples(st.sampled_from(NODES), st.sampled_from([*EDITS, "enrol", "run"]))


class Store:
    def __init__(self, history=()):
        self.row = Row.read(Columns(KEY), {})
        for node, name in history:
            self.edit(node, EDITS[name])

    def edit(self, node, edit, now=0.0, live=NODES):
        self.row.edition += 1
        edits.apply(edit, self.row, edits.Context(node, set(live), now))
        if self.row.is_erased:
            self.row = Row.read(Columns(KEY), {})


@given(st.lists(steps))
def test_nodes_stand_in_the_order_that_they_came_and_only_the_first_owns(history):
    store, line = Store(), []
    for node, name in history:
        store.edit(node, EDITS[name])
        if name == "enrol" and node not in line:
            line.append(node)
        elif name in ("leave", "stop"):
            line = [each for each in line if each != node and name == "leave"]
        assert (list(store.row.holders), store.row.owner) == (line, "".join(line[:1]))


@given(st.lists(steps))
def test_no_two_spells_of_owning_have_the_same_claim(history):
    store, claims, holder = Store(), set(), None
    for node, name in history:
        store.edit(node, EDITS[name])
        before, holder = holder, store.row.owner if store.row.wake is None else None
        if holder and holder != before:
            assert store.row.claim not in claims
            claims.add(store.row.claim)


@given(st.lists(steps), st.floats(0, 1e7))
def test_a_task_is_forgotten_only_when_nobody_holds_it_and_its_time_has_come(history, now):
    store = Store(history)
    holders, had_state = store.row.holders, store.row.progress is not None
    store.edit("a", edits.take, now)
    assert store.row.exists == bool(holders or (had_state and round(now, 3) < 60))


@given(st.lists(steps), st.sets(st.sampled_from(NODES)))
def test_a_detached_task_always_has_a_live_owner_or_a_time_to_wake(history, live):
    store = Store()
    store.edit("client", partial(edits.join, "a", {"1": StoredRequest((), True)}, None, None))
    for node, name in history:
        if name != "stop":
            store.edit(node, EDITS[name])
    store.edit("client", edits.pause, live=live)
    assert store.row.owner in live or (store.row.owner, store.row.wake) == ("", 0)


@pytest.mark.parametrize("is_taken", [False, True])
def test_a_claim_is_regained_until_another_node_has_taken_the_task(is_taken):
    store = Store([("a", "enrol"), ("b", "enrol"), ("a", "run")])
    claim = store.row.claim
    store.edit("b" if is_taken else "c", edits.take, live="bc")
    store.edit("A", partial(edits.regain, claim), live="Abc")
    assert store.row.holders == (("b",) if is_taken else ("A", "b"))


def test_an_end_under_an_earlier_claim_counts_for_nothing():
    store = Store([("a", "enrol"), ("a", "run")])
    claim = store.row.claim
    store.edit("a", EDITS["leave"])
    store.edit("a", enrol)
    store.edit("a", partial(edits.end, claim, PROGRESS, Event(KEY, "a", "stopped")))
    assert store.row.exists


def test_a_node_that_only_stood_by_cannot_put_a_task_to_rest():
    store = Store([("a", "enrol"), ("b", "enrol"), ("a", "run")])
    store.row.progress = replace(PROGRESS, detached=True)
    store.edit("a", partial(edits.leave, None))
    store.edit("b", partial(edits.unload, 0, store.row.roster, None, "plan"))
    assert (store.row.owner, store.row.wake) == ("", 0)
