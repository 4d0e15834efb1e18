"""Which classes a store knows, which one a stored name means, and the fields that one lacks."""

import collections
import copy
import dataclasses
import enum
import functools
import pickle
import sys
import textwrap
import types

import msgspec
import pydantic
import pytest

import tasc
from tasc.values.classes import classes_in
from tasc.values.codec import Codec, to_text
from tests.store.stage import Colour, Point


def carry(value, writer, reader=None):
    return (reader or writer).unpack(msgspec.json.decode(to_text(writer.pack(value))))


@pytest.fixture
def module(monkeypatch):
    def load(name, source):
        made = types.ModuleType(name)
        monkeypatch.setitem(sys.modules, name, made)
        exec(PRELUDE + textwrap.dedent(source), vars(made))
        return made

    return load


PRELUDE = """
import dataclasses, enum, functools, pydantic, tasc
from typing import *
from typing_extensions import TypeAliasType
"""
CLASSES = """
T = TypeVar("T")
class Size(enum.Enum): BIG = 1
@dataclasses.dataclass
class Item: size: "Size"
class Pair(NamedTuple): item: "Item"
class Order(pydantic.BaseModel): items: list[Item]
class Page(pydantic.BaseModel, Generic[T]): items: list[T]
class Form(TypedDict): item: NotRequired["Item"]
@dataclasses.dataclass
class Tree:
    children: "list[Tree]"
    usual: ClassVar[Item]
Items = TypeAliasType("Items", list[Item])
Nest = Union[Size, list["Nest"]]
Bound = TypeVar("Bound", bound="Size")
"""
ITEM = "@dataclasses.dataclass(frozen=True)\nclass Item: n: int"


def names_in(*subjects):
    return " ".join(sorted(kind.__name__ for kind in classes_in(*subjects)))


@pytest.mark.parametrize("quote", [str, repr])
@pytest.mark.parametrize(
    ("hint", "names"),
    [
        ("int", ""),
        ("Item | None", "Item Size"),
        ("dict[str, list['Pair']]", "Item Pair Size"),
        ("Annotated[Size, Tree]", "Size"),
        ("Literal[Size.BIG, 'Tree']", "Size"),
        ("Order", "Item Order Size"),
        ("Page[Size]", "Page Page[Size] Size"),
        ("Form", "Item Size"),
        ("Tree", "Tree"),
        ("Items", "Item Size"),
        ("Nest", "Size"),
        ("Bound", "Size"),
        ("NewType('Own', Tree)", "Tree"),
    ],
)
def test_the_classes_of_an_annotation_are_found(module, quote, hint, names):
    app = module("app", f"{CLASSES}\ndef f(a: {quote(hint)}): ...\ndef g() -> {quote(hint)}: ...")
    assert names_in(app.f) == names_in(app.g) == names


def test_a_name_that_cannot_be_resolved_hides_no_other(module):
    source = "def f(a: 'Gone', b: 'dict[gone.Key, Size | Gone]', c: 'not python !', d: 'Tree'): ..."
    assert names_in(module("app", CLASSES + source).f) == "Size Tree"


def test_wrappers_partials_methods_and_callable_objects_are_seen_through(module):
    source = "def f(a: 'Size'): ...\nclass C:\n def __call__(self, a: 'Size'): ..."
    app = module("app", CLASSES + source)
    wrapper = functools.wraps(app.f)(lambda *args: None)
    for each in wrapper, functools.partial(wrapper), functools.cache(app.f), app.C():
        assert names_in(each) == "Size"
    assert names_in(app.C().__call__, print, None) == "Size"


def test_a_behaviour_names_classes_in_its_parameters_and_its_callbacks(module):
    source = """
class Base(tasc.TascBehaviour["Tree", Size]):
    def helper(self, order: Order): ...
class Own(Base):
    def init(self, task_id, args: "Item", state, interval): ...
def f(a: Size): ...
"""
    app = module("app", CLASSES + source)
    assert (names_in(app.Own), names_in(tasc.periodic(app.f))) == ("Item Size Tree", "Size")


def test_a_class_may_be_defined_after_the_function_that_names_it(module):
    app = module("app", "def f(a: 'Item'): ...")
    writer, reader = (Codec(more=lambda: classes_in(app.f)) for _ in "wr")
    with pytest.raises(ValueError, match="add that class"):
        reader.unpack({"dataclass": ["Item", {"n": 1}]})
    exec(ITEM, vars(app))
    assert carry(app.Item(1), writer, reader) == app.Item(1)


def test_a_class_that_is_known_costs_no_second_search():
    asked = []
    codec = Codec(more=lambda: asked.append(1) or [Point])
    for _ in range(3):
        carry([Point(1)] * 3, codec)
    assert asked == [1]


def test_a_scheduler_needs_no_types_for_what_its_behaviour_names(nodes, clock):
    seen = []

    class Walk(tasc.TascBehaviour[Point, Colour]):
        def run(self, task_id, state):
            seen.append(state)
            return ("continue", Colour.RED, Point(len(seen)))

    for name in "ab":
        rt = nodes.bare(name)
        rt.start_scheduler(Walk, interval="1s", timeout="5s")
        if name == "a":
            rt.schedule(Walk, "t", detached=True)
        clock.advance("1s")
        nodes.stop(rt)
    assert seen == [None, Point(1)]


# Names.


@pytest.fixture
def items(module):
    return module("billing", ITEM).Item, module("users", ITEM).Item


def test_two_classes_with_one_name_are_each_read_as_itself(items):
    both = Codec(more=lambda: items)
    for kind in items:
        assert carry(kind(1), both) == carry(kind(1), Codec([kind]), both) == kind(1)


def test_generic_models_that_differ_only_in_their_parameters_module_are_told_apart(module, items):
    page = module("app", CLASSES).Page
    pages = [page[kind](items=[]) for kind in items]
    codec = Codec(more=lambda: map(type, pages))
    assert [*map(type, carry(pages, codec))] == [*map(type, pages)]


def test_a_reader_that_knows_only_the_other_class_refuses(items):
    billing, users = items
    with pytest.raises(ValueError, match=r"Item that is not users\.Item; add that class"):
        carry(billing(1), Codec([billing]), Codec([users]))
    plain = Codec(items).pack(billing(1))
    del sys.modules["billing"].Item
    with pytest.raises(ValueError, match=r"Item that is not users\.Item"):
        Codec([users]).unpack(plain)


def test_a_class_that_has_moved_keeps_its_stored_values(items):
    old, new = items
    plain = Codec([old]).pack(old(1))
    sys.modules["billing"].Item = new
    assert Codec([new]).unpack(plain) == new(1)
    assert "billing" not in to_text(plain)


def test_a_scripts_class_is_the_same_when_the_script_is_imported(module, items):
    script = module("__mp_main__", f"__file__ = '/srv/billing.py'\n{ITEM}").Item
    assert carry(script(1), Codec([script]), Codec(items)) == items[0](1)


def test_a_bare_name_means_the_listed_class_or_the_only_one(items):
    bare, (billing, users) = {"dataclass": ["Item", {"n": 1}]}, items
    assert Codec([users], more=lambda: items).unpack(bare) == users(1)
    assert Codec(more=lambda: [billing]).unpack(bare) == billing(1)
    with pytest.raises(ValueError, match=r"billing\.Item or users\.Item; list only the right one"):
        Codec(more=lambda: items).unpack(bare)


def test_two_classes_with_one_name_never_share_a_key(items):
    codec = Codec(items[:1], more=lambda: items)
    assert codec.identify(items[0](1)) == {"dataclass": ["Item", {"n": 1}]}
    with pytest.raises(ValueError, match="several classes are named Item"):
        codec.identify(items[1](1))


def test_two_classes_that_nothing_tells_apart_are_refused():
    twins = [dataclasses.make_dataclass("Twin", ["n"]) for _ in "ab"]
    with pytest.raises(ValueError, match=r"two classes are both .*Twin; rename one"):
        Codec(more=lambda: twins).pack(twins[0](1))


def test_a_named_tuple_is_not_read_as_a_dataclass_of_its_name():
    pair = collections.namedtuple("Point", "x y")(1, 2)
    assert carry(pair, Codec(), Codec([Point])) == (1, 2)


def test_a_writer_that_knows_no_class_writes_for_readers_that_do():
    plan = enum.StrEnum("Plan", "free")
    value, client = [Point(Colour.RED), plan.free], Codec(takes_any=True)
    back = carry(value, client, Codec([Point, Colour, plan]))
    assert (back, type(back[1])) == (value, plan)
    assert (carry(value, client), type(carry(plan.free, client, Codec()))) == (value, str)
    with pytest.raises(ValueError, match="holds a Point; add that class"):
        carry(value, client, Codec())


def test_a_result_of_an_unknown_class_is_kept_but_makes_no_argument_of_it_acceptable():
    codec = Codec()
    assert codec.unpack(codec.pack(Point(1), takes_any=True)) == Point(1)
    with pytest.raises(ValueError, match="type Point; add it to"):
        codec.pack(Point(1))


# Fields that this code lacks.

RELEASES = {
    "plain": "@dataclasses.dataclass(order=True)\nclass Item:",
    "frozen": "@dataclasses.dataclass(frozen=True)\nclass Item:",
    "slots": "@dataclasses.dataclass(frozen=True, slots=True)\nclass Item:",
    "checked": "@pydantic.dataclasses.dataclass\nclass Item:",
    "model": "class Item(pydantic.BaseModel, extra='forbid'):",
    "open model": "class Item(pydantic.BaseModel, extra='allow'):",
}


def changed(item, **changes):
    if isinstance(item, pydantic.BaseModel):
        return item.model_copy(update=changes)
    return dataclasses.replace(item, **changes)


@pytest.fixture(params=RELEASES)
def releases(request, module):
    head = RELEASES[request.param]
    new = module("app", f"{head}\n n: int\n owner: Any = None").Item
    return new, module("app", f"{head}\n n: int").Item


def test_a_lacking_field_follows_its_own_object_and_no_other(releases):
    new, old = releases
    newer, older = Codec([new, Point]), Codec([old], carries=True)
    a, b, c, d = carry([new(n=n, owner=Point(n)) for n in range(4)], newer, older)
    moved = {
        "list": [old(n=9), changed(changed(b, n=5), n=6), copy.copy(a)],
        "piped": pickle.loads(pickle.dumps(c)),
        "copied": copy.deepcopy(d),
    }
    assert carry(moved, older, newer) == {
        "list": [new(n=9), new(n=6, owner=Point(1)), new(n=0, owner=Point(0))],
        "piped": new(n=2, owner=Point(2)),
        "copied": new(n=3, owner=Point(3)),
    }


def test_an_object_that_carries_a_field_behaves_as_one_that_does_not(releases):
    new, old = releases
    item, twin = carry(new(n=1, owner="ann"), Codec([new]), Codec([old], carries=True)), old(n=1)
    assert (item == twin, twin == item, item != twin, item == old(n=2)) == (
        True,
        True,
        False,
        False,
    )
    assert (isinstance(item, old), repr(item)) == (True, repr(twin))
    assert pydantic.TypeAdapter(old).dump_python(item) == {"n": 1}
    if dataclasses.is_dataclass(old):
        assert dataclasses.asdict(item) == {"n": 1}
        assert old.__hash__ is None or {item} == {twin}
        assert not old.__dataclass_params__.order or old(0) < item <= twin


def test_a_codec_for_jobs_refuses_a_lacking_field(releases):
    new, old = releases
    with pytest.raises(ValueError, match="no longer has the field owner"):
        carry(new(n=1), Codec([new]), Codec([old]))


def test_a_lacking_field_goes_to_no_job_and_no_other_task(releases):
    new, old = releases
    of_tasks, of_jobs = Codec([old], carries=True), Codec([old])
    state = carry(new(n=1, owner="ann"), Codec([new]), of_tasks)
    assert carry(state, of_jobs) == of_jobs.unpack(of_tasks.pack_args(state)) == old(n=1)


def test_a_lacking_field_is_dropped_once_the_state_is_of_another_class(releases):
    new, old = releases
    codec, stored = Codec([old, Point], carries=True), Codec([new]).pack(new(n=1, owner="ann"))
    moved = Point(codec.unpack(stored).n)
    assert codec.pack_state(moved, lambda: stored) == Codec([Point]).pack(moved)


def test_a_state_keeps_a_lacking_field_through_a_rollback_however_it_is_rebuilt(
    nodes, clock, releases
):
    new, old = releases
    steps = [
        (new, lambda state: new(n=0, owner="ann")),
        (old, lambda state: changed(state, n=state.n + 1)),
        (old, lambda state: old(n=state.n + 1)),
        (new, lambda state: state),
    ]
    for name, (kind, step) in zip("abcd", steps, strict=True):
        [rt] = nodes.start(name, lambda _, state, f=step: ("continue", f(state)), types=[kind])
        if name == "a":
            nodes.schedule([rt], detached=True)
        clock.advance("2s")
        last = rt.task("job", "t").state
        nodes.stop(rt)
    assert last == new(n=4, owner="ann")
