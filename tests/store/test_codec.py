import collections
import dataclasses
import enum
import itertools
import math
import re
import uuid
from datetime import UTC, datetime, time, timedelta, timezone
from decimal import Decimal
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pydantic
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tasc
from tasc.values.codec import _READERS, CLASS_TAGS, MAX_BYTES, MAX_DEPTH, Codec
from tasc.values.showing import key_part
from tests.store.stage import Colour, Nodes, Point
from tests.store.test_format import EVERYTHING
from tests.waiting import PATIENCE


class Level(enum.IntEnum):
    ONE = 1


@dataclasses.dataclass(frozen=True)
class Labelled:
    id: int
    label: str = dataclasses.field(compare=False)


class Pair(NamedTuple):
    left: object
    right: object = 0


class Parcel(pydantic.BaseModel, frozen=True):
    content: object
    weight: int = 1


TYPES = [Colour, Point, Level, Labelled, Pair, Parcel]
codec = Codec(TYPES)
ZONES = [None, UTC, timezone(timedelta(hours=-3, seconds=1)), ZoneInfo("Europe/Berlin")]
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.integers(-(2**200), 2**200),
    st.floats(),
    st.text(st.characters(exclude_categories=())),
    st.binary(),
    st.datetimes(timezones=st.sampled_from(ZONES)),
    st.dates(),
    st.times(timezones=st.sampled_from(ZONES)),
    *(st.text("a/.é\udc80").map(kind) for kind in (Path, PurePosixPath, PureWindowsPath)),
    st.text().map(pydantic.SecretStr),
    st.timedeltas(),
    st.decimals(allow_nan=False),
    st.uuids(),
    st.sampled_from([*Colour, *Level]),
)
hashables = scalars | st.tuples(scalars, scalars) | st.builds(Point, scalars)
values = st.recursive(
    scalars | st.sets(hashables, max_size=3) | st.frozensets(hashables, max_size=1),
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.dictionaries(hashables | st.sampled_from(["dict", "int", "tuple"]), inner),
        st.builds(Point, inner, inner),
        st.builds(Pair, inner, inner),
        st.builds(Parcel, content=inner),
    ),
    max_leaves=10,
)


def with_types(value):
    """Also of what a `repr` leaves out."""
    if isinstance(value, Parcel):
        return Parcel, with_types(vars(value)), value.model_fields_set
    if isinstance(value, pydantic.SecretStr | pydantic.SecretBytes):
        return type(value), value.get_secret_value()
    if isinstance(value, Point):
        return Point, with_types(vars(value))
    if isinstance(value, dict):
        factory = getattr(value, "default_factory", None)
        return type(value), factory, with_types(list(value.items()))
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(with_types(each)) for each in value)
    if isinstance(value, list | tuple):
        return type(value), [with_types(each) for each in value]
    return type(value), repr(value)


def there_and_back(value):
    return codec.unpack(msgspec.json.decode(msgspec.json.encode(codec.pack(value))))


def key(task_id):
    return key_part(codec.identify(task_id))


def nested(depth):
    return [] if depth == 1 else [nested(depth - 1)]


@given(values)
def test_a_value_comes_back_equal_and_of_the_same_types(value):
    assert with_types(there_and_back(value)) == with_types(value)


@pytest.mark.parametrize(
    "value",
    [
        *(-0.0, math.nan, -math.inf, 2**63, -(2**63), 1e300, 2.0, "\0", "\ud83d\ude00"),
        {"tuple": [1]},
        {"é\udc80": 1},
        Decimal("1.10"),
        datetime(2025, 10, 26, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Berlin")),
        nested(MAX_DEPTH),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_awkward_values_come_back_too(value):
    assert with_types(there_and_back(value)) == with_types(value)


@pytest.mark.parametrize(
    ("value", "words"),
    [
        (object(), "type object; use plain values"),
        ([collections.deque()], "type deque"),
        (dataclasses.make_dataclass("Point", ["x"])(1), "type Point; add it"),
        (dataclasses.make_dataclass("Cart", [], bases=(list,))(), "Cart extends list.*in a field"),
        (dataclasses.make_dataclass("Late", [], bases=(OSError,))(), "Late extends OSError"),
        (enum.Enum("Unlisted", "A").A, "type Unlisted; add it to the scheduler's types"),
        (nested(MAX_DEPTH + 1), "over 100 levels deep"),
    ],
)
def test_any_other_value_is_refused_with_its_type_named(value, words):
    with pytest.raises(ValueError, match=words):
        codec.pack(value)


def test_a_value_that_holds_itself_is_refused():
    (loop := []).append(loop)
    with pytest.raises(ValueError, match="holds itself"):
        codec.pack(loop)


@pytest.mark.parametrize(
    "make",
    [
        lambda size: "x" * size,
        lambda size: "é" * (size // 2),
        bytes,
        lambda size: ["x" * 1024] * (size // 1024),
        lambda size: 1 << size * 8,
        lambda size: Decimal("1" * size),
    ],
)
def test_the_limit_is_one_mebibyte(make):
    fits = make(MAX_BYTES - 1024)
    assert there_and_back(fits) == fits
    with pytest.raises(ValueError, match=r"at least 1,0\d\d,\d+ bytes.*at most 1 MiB"):
        codec.pack(make(MAX_BYTES + 1024))


@pytest.mark.parametrize(
    ("value", "count"), [(1 / 3, 200_000), (datetime(2025, 1, 1), 100_000), (UUID(int=1), 50_000)]
)
def test_many_small_values_count_for_their_size(value, count):
    codec.pack([value] * (count // 4))
    with pytest.raises(ValueError, match="at most 1 MiB"):
        codec.pack([value] * count)


@pytest.mark.parametrize(
    "equals",
    [
        [1, 1.0, True, Decimal("1.00"), Level.ONE],
        [0, -0.0, False],
        [0.5, Decimal("0.50")],
        [(1, "a"), (True, "a")],
        [Point(2), Point(2.0)],
        [(1, 2), Pair(1, 2.0), collections.namedtuple("Unlisted", "a b")(True, 2)],
        [frozenset([0, 8, 16]), frozenset([16, 8.0, 0])],
        [Parcel(content=1), Parcel(content=1.0, weight=1)],
        [time(1, tzinfo=timezone(timedelta(hours=1))), time(0, tzinfo=UTC)],
        [time(1), time(1, fold=1)],
        [Path("a/b"), Path("a", "b")],
        [Labelled(1, "one"), Labelled(1, "uno")],
        [datetime(2025, 1, 1, 1, tzinfo=ZONES[3]), datetime(2025, 1, 1, tzinfo=UTC)],
        [datetime(2025, 1, 1), datetime(2025, 1, 1, fold=1)],
    ],
)
def test_equal_ids_give_one_key(equals):
    assert len(set(equals)) == 1
    assert len(set(map(key, equals))) == 1


def test_ids_that_differ_give_keys_that_differ_and_are_short_printable_ascii():
    ids = [1, "1", b"1", (1,), None, "null", 0.1, Decimal("0.1"), "a\tb", "\0", "é", Point(1)]
    ids += ["x" * 999 + "a", "x" * 999 + "b", Colour.RED, "red", Path("1"), frozenset([1])]
    ids += [time(1), time(1, tzinfo=UTC), Parcel(content=1), Parcel(content=2)]
    keys = set(map(key, ids))
    assert len(keys) == len(ids)
    assert all(each.isascii() and each.isprintable() and len(each) <= 400 for each in keys)


def test_a_counter_or_a_defaultdict_has_the_key_of_the_dict_that_it_equals():
    assert key(collections.Counter("a")) == key(collections.defaultdict(int, a=1)) == key({"a": 1})


def test_the_key_of_a_class_is_the_one_that_stores_already_hold():
    assert key(Point(1, Colour.RED)) == (
        '{"dataclass":["Point",{"x":1,"y":{"enum":["Colour","red"]}}]}'
    )


def test_nan_is_no_id():
    with pytest.raises(ValueError, match="NaN"):
        key(math.nan)


@pytest.mark.parametrize(
    ("plain", "words"),
    [
        ({"dataclass": ["os.system", {}]}, "holds a os.system; add that class"),
        ({"dataclass": ["Point", {"x": 1, "z": 2}]}, "no longer has the field z"),
        ({"dataclass": ["Point", {"y": 1}]}, "new field x; give it a default"),
        ({"enum": ["Colour", "mauve"]}, "not a valid Colour"),
        ({"pickle": "x"}, "damaged"),
        ({"set": [[]]}, "damaged"),
        ({"datetime": ["2025-01-01T00:00", "No/Where", 0]}, "damaged"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_cause(plain, words):
    with pytest.raises(ValueError, match=words):
        codec.unpack(plain)


def test_a_field_that_was_added_since_takes_its_default():
    assert codec.unpack({"dataclass": ["Point", {"x": 1}]}) == Point(1, 0)


NEWER = [
    *(frozenset([1]), time(7, 30, fold=1, tzinfo=ZONES[3]), Path("/a/é"), PurePosixPath("b")),
    *(PureWindowsPath("C:\\c"), pydantic.HttpUrl("https://a.example/b"), Pair(1, 2)),
    *(Parcel(content=Colour.RED), Point(1), collections.Counter("aab")),
    *(collections.defaultdict(list, a=[1]), collections.defaultdict(int, {1: 2})),
    *(collections.defaultdict(set), collections.defaultdict(dict)),
]
NEWER_AS_STORED = """[
{"frozenset":[1]},
{"time":["07:30:00","Europe/Berlin",1]},
{"Path":"/a/é"},
{"PurePosixPath":"b"},
{"PureWindowsPath":"C:/c"},
{"pydantic":["HttpUrl","https://a.example/b"]},
{"namedtuple":["Pair",{"left":1,"right":2},
    {"mark":"a3136d86"}]},
{"model":["Parcel",{"content":{"enum":["Colour","red",
    {"mark":"8e902d62"}]},"weight":1},
    {"mark":"7dd73e3b","unset":["weight"]}]},
{"dataclass":["Point",{"x":1,"y":0},
    {"mark":"00e1020d"}]},
{"Counter":{"dict":{"a":2,"b":1}}},
{"defaultdict":["list",{"dict":{"a":[1]}}]},
{"defaultdict":["int",{"pairs":[[1,2]]}]},
{"defaultdict":["set",{"dict":{}}]},
{"defaultdict":["dict",{"dict":{}}]}
]"""


def test_what_this_release_stores_is_read_and_written_the_same_ever_after():
    plain = msgspec.json.decode(NEWER_AS_STORED)
    assert with_types(codec.unpack(plain)) == with_types(NEWER)
    assert codec.pack(NEWER) == plain


def test_every_tag_is_in_a_store_or_a_text_that_is_kept():
    kept = NEWER_AS_STORED + Path(__file__).with_name("format_1.sql").read_text()
    assert {*_READERS, *CLASS_TAGS, "dict"} <= set(re.findall(r'\{"(\w+)":', kept))


ONE_OF_EACH = [*NEWER, EVERYTHING, pydantic.SecretBytes(b"\xff")]


def echo(value):
    return value


def test_a_value_comes_back_from_a_store_as_a_jobs_argument_and_result(url):
    namespace, pools = uuid.uuid4().hex, {"default": {"types": TYPES, "handlers": [echo]}}
    with (
        tasc.Runtime(url, namespace=namespace, pools=pools),
        tasc.Client(url, namespace=namespace, types=TYPES) as client,
    ):

        @settings(max_examples=25)
        @example(ONE_OF_EACH)
        @given(st.lists(values, max_size=4))
        def check(value):
            job = client.pool("default").submit("echo", value)
            assert with_types(job.result(PATIENCE)) == with_types(value)

        check()


def test_a_value_comes_back_from_a_store_as_a_tasks_state(nodes, clock):
    seen, numbers = [], itertools.count()

    @settings(max_examples=12)
    @example(ONE_OF_EACH)
    @given(st.lists(values, max_size=4))
    def check(value):
        def run(task_id, state):
            seen.append(state)
            return ("continue", value) if state is None else "stop"

        seen.clear()
        with Nodes(nodes.url, clock, f"{nodes.namespace}{next(numbers)}") as own:
            [first] = own.start("a", run, types=TYPES)
            own.schedule([first], detached=True)
            clock.advance("1s")
            own.stop(first)
            own.start("b", run, types=TYPES)
            clock.advance("1s")
        assert with_types(seen) == with_types([None, value])
        assert seen[1] is not value

    check()
