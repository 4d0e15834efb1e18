"""A call that fails leaves the state as it was."""

import copy
import dataclasses
import enum
import socket
import threading
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tasc
from tasc.tasks import checkpoint
from tasc.tasks.checkpoint import Checkpoints
from tests.store.test_codec import ONE_OF_EACH
from tests.tasks.kit import Spy, fail, hung, play, slow, start
from tests.values.test_foreign_values import BASES

Pair = namedtuple("Pair", "left right")
Colour = enum.Enum("Colour", "RED")

either_way = pytest.mark.parametrize("is_in_use", [False, True], ids=["in place", "as a copy"])


@dataclasses.dataclass
class Cursor:
    seen: list


@dataclasses.dataclass(slots=True)
class Slotted:
    seen: list
    later: int = dataclasses.field(init=False, compare=False, repr=False)


@dataclasses.dataclass(frozen=True)
class Key:
    name: str


@dataclasses.dataclass(eq=False)
class Session:
    seen: list


class Stack(list):
    pass


class Client:
    pass


def with_todo(_id, _args, _state, _interval):
    return ("ok", {"todo": [1, 2, 3]})


def popping(then):
    def run(task_id, state):
        state["todo"].pop(0)
        return then(task_id, state)

    return run


def goes_on(_id, state):
    return ("continue", state)


def take(value):
    return Checkpoints(lambda: 0.0, gets_only_parts=False).take(value)


@pytest.mark.parametrize("isolation", ["pool", "thread"])
@pytest.mark.parametrize("failure", [fail, Spy("no such result")])
def test_a_failed_run_changes_nothing_and_its_retry_starts_afresh(rt, clock, failure, isolation):
    run = popping(play(goes_on, failure, failure, goes_on))
    start(rt, run, init=with_todo, retries=2, isolation=isolation)
    rt.schedule("job", "a")
    clock.advance("2050ms")
    assert rt.task("job", "a").state == {"todo": [2, 3]}
    clock.advance("500ms")
    assert rt.task("job", "a").state == {"todo": [3]}


def test_an_abandoned_run_goes_on_with_an_object_that_is_no_longer_the_state(rt, clock):
    start(rt, hung(clock, 5, popping(goes_on)), init=with_todo, interval="1m", timeout="1s")
    rt.schedule("job", "a")
    clock.advance("70s")
    task = rt.task("job", "a")
    assert (task.timeouts, task.abandoned, task.state) == (1, 0, {"todo": [1, 2, 3]})


def test_a_failed_init_changes_nothing(rt, clock):
    def spoil(task_id, _args, state, _interval):
        return popping(fail)(task_id, state)

    start(rt, init=play(with_todo, spoil))
    rt.schedule("job", "a")
    second = rt.schedule("job", "a")
    clock.advance()
    with pytest.raises(tasc.InitFailed):
        second.ready(0)
    assert rt.task("job", "a").state == {"todo": [1, 2, 3]}


def test_a_run_that_is_cancelled_as_its_task_lingers_changes_nothing(rt, clock):
    start(rt, popping(slow(60, goes_on)), init=with_todo, linger="1h")
    with rt.schedule("job", "a"):
        clock.advance("2s")
        assert rt.task("job", "a").status == "running"
    clock.advance()
    assert rt.task("job", "a").state == {"todo": [1, 2, 3]}


def test_a_function_that_crashes_leaves_its_args_as_they_were(rt, clock):
    def pay(todo):
        raise ConnectionError(todo.pop())

    rt.start_scheduler(tasc.periodic(pay), name="job", interval="1s", timeout="1s")
    rt.schedule("job", "a", [[1, 2]])
    clock.advance("5s")
    assert rt.task("job", "a").state == [[1, 2]]


@pytest.mark.in_memory
def test_a_function_still_shares_the_programs_list_after_a_crash(rt, clock):
    box, numbers = [], iter(range(1, 9))

    def note(into):
        into.append(next(numbers))
        if into[-1] == 2:
            raise ConnectionError

    rt.start_scheduler(tasc.periodic(note), name="job", interval="1s", timeout="1s")
    rt.schedule("job", "a", [box])
    clock.advance("4500ms")
    assert box == [1, 3, 4]


@pytest.mark.in_memory
def test_a_state_that_a_crash_did_not_change_stays_the_same_object(rt, clock):
    settings = {"hosts": ["a"], "buffer": bytearray(3), "cursor": Cursor([])}
    start(rt, play(goes_on, fail), init=Spy(("ok", settings)))
    rt.schedule("job", "a")
    clock.advance("2s")
    assert rt.task("job", "a").crashes == 1
    assert rt.task("job", "a").state is settings


@pytest.mark.in_memory
@pytest.mark.parametrize("extra", [threading.Lock(), "x" * 2**20], ids=["live", "large"])
def test_a_live_or_large_state_is_passed_by_reference(rt, clock, extra):
    state = {"todo": [1, 2, 3], "extra": extra}
    start(rt, popping(fail), init=Spy(("ok", state)))
    rt.schedule("job", "a")
    clock.advance("1s")
    assert rt.task("job", "a").state is state
    assert state["todo"] == [2, 3]


@pytest.mark.parametrize(
    "make",
    [
        lambda inner: Cursor(inner),
        lambda inner: Slotted(inner),
        lambda inner: Pair(inner, (inner,)),
        lambda inner: SimpleNamespace(seen=inner),
        lambda inner: Stack([inner]),
        lambda inner: deque([inner], maxlen=2),
        lambda inner: defaultdict(list, a=inner),
        lambda inner: OrderedDict(b=inner, a=Counter("aab")),
        lambda inner: {Key("a"): inner, frozenset({Key("b")}): bytearray(b"ab"), 1: {Key("c")}},
        lambda inner: [inner, datetime.now(UTC), date.min, timedelta(1), Decimal("1.10")],
        lambda inner: [inner, UUID(int=1), Path("a"), Colour.RED, 1j, True],
    ],
)
@either_way
def test_plain_data_comes_back_with_its_own_types(make, is_in_use):
    state = make(inner := [1])
    before, shown, kept = copy.deepcopy(state), repr(state), take(state)
    inner.append(2)
    restored = kept.restored(is_in_use)
    assert (type(restored), restored, repr(restored)) == (type(state), before, shown)


@either_way
def test_a_state_is_put_back_whichever_storable_value_it_holds(is_in_use):
    for value in *ONE_OF_EACH, *(each for each, _ in BASES):
        kept = take(state := {"n": 0, "value": value})
        state["n"] = 1
        assert kept is not None, type(value)
        restored = kept.restored(is_in_use)
        assert (restored["n"], type(restored["value"])) == (0, type(value))
        assert repr(restored["value"]) == repr(value)


@either_way
def test_a_dataclass_that_is_equal_only_to_itself_is_put_back(is_in_use):
    session = Session([1])
    kept = take({session: session})
    session.seen = None
    [(key, restored)] = kept.restored(is_in_use).items()
    assert (restored.seen, restored is key, restored is session) == ([1], True, not is_in_use)


def test_each_kind_of_container_is_put_back_in_place():
    state = [[1], {1}, deque([1], 2), bytearray(b"a"), OrderedDict(a=1, b=2), Counter("aa")]
    state += [defaultdict(list, a=[1]), slotted := Slotted([1]), cursor := Cursor([1])]
    parts, shown, kept = list(state), repr(state), take(state)
    for each in state[:7]:
        each.clear()
    slotted.later = cursor.added = cursor.seen = 1
    state.reverse()
    assert kept.restored(is_in_use=False) is state
    assert (repr(state), [*map(id, state)]) == (shown, [*map(id, parts)])
    assert not hasattr(slotted, "later")
    assert not hasattr(cursor, "added")


@either_way
def test_a_pydantic_model_comes_back_with_what_was_set(is_in_use):
    pydantic = pytest.importorskip("pydantic")
    model = pydantic.create_model("Order", items=(list[int], ...), note=(str, ""))
    kept = take(order := model(items=[1]))
    order.items.append(2)
    order.note = "late"
    restored = kept.restored(is_in_use)
    assert (restored, restored.model_fields_set) == (model(items=[1]), {"items"})


def test_what_is_shared_within_a_state_stays_shared_however_deep():
    shared, chain = [], []
    shared.append(ring := (shared,))
    for _ in range(5000):
        chain = [chain]
    state = {"ring": ring, "a": shared, "b": Cursor(shared), "chain": chain}
    restored = take(state).restored(is_in_use=True)
    assert restored["a"] is restored["b"].seen is restored["ring"][0] is not shared
    assert restored["a"][0] is restored["ring"]


def test_anything_with_an_identity_makes_a_state_live():
    tagged = Stack()
    tagged.owner = "a"
    with socket.socket() as connection:
        for live in (
            connection,
            Client(),
            Session([print]),
            print,
            iter([]),
            memoryview(b""),
            tagged,
        ):
            assert take({"todo": [], "deep": [Cursor([live])]}) is None
        assert take([{connection}]) is None


def test_what_cannot_change_needs_no_checkpoint():
    assert take((1, "a", (Decimal(1), frozenset({2})))) is None
    of_a_function = Checkpoints(lambda: 0.0, gets_only_parts=True)
    assert of_a_function.take(args := [1, "a"]) is None
    assert of_a_function.constant is args


def test_a_large_state_is_looked_at_again_only_after_a_pause(monkeypatch):
    now, state = 0.0, list(range(300_000))
    monkeypatch.setattr(checkpoint, "_note_all", looks := Spy(checkpoint._note_all))
    checkpoints = Checkpoints(lambda: now, gets_only_parts=False)
    assert [checkpoints.take(state) for _ in range(3)] == [None] * 3
    assert len(looks.calls) == 1
    del state[250_000:]
    now = 10.0
    assert checkpoints.take(state) is not None


SCALARS = st.none() | st.booleans() | st.integers() | st.text(max_size=3) | st.dates()
STATES = st.recursive(
    SCALARS | st.sets(SCALARS),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(SCALARS, inner)
        | st.builds(Cursor, st.lists(inner))
    ),
    max_leaves=15,
)


def wreck(value):
    if isinstance(value, Cursor):
        value = vars(value)
    if isinstance(value, list | tuple | dict):
        for each in value.values() if isinstance(value, dict) else value:
            wreck(each)
    if isinstance(value, list | dict | set):
        value.clear()


@given(st.lists(STATES, min_size=1), st.booleans())
def test_any_plain_state_outlasts_any_change(state, is_in_use):
    before, kept = copy.deepcopy(state), take(state)
    wreck(state)
    assert kept.restored(is_in_use) == before
