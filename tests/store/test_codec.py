import collections
import dataclasses
import enum
import math
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tasc.values.codec import MAX_BYTES, MAX_DEPTH, Codec
from tasc.values.keys import key_part
from tests.store.stage import Colour, Point, with_types


class Level(enum.IntEnum):
    ONE = 1


@dataclasses.dataclass(frozen=True)
class Labelled:
    id: int
    label: str = dataclasses.field(compare=False)


class Homemade(tzinfo):
    def utcoffset(self, _):
        return timedelta(0)


codec = Codec([Colour, Point, Level, Labelled])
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
    st.timedeltas(),
    st.decimals(allow_nan=False),
    st.uuids(),
    st.sampled_from([*Colour, *Level]),
)
hashables = scalars | st.tuples(scalars, scalars) | st.builds(Point, scalars)
values = st.recursive(
    scalars | st.sets(hashables, max_size=3),
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.dictionaries(hashables | st.sampled_from(["dict", "int", "tuple"]), inner),
        st.builds(Point, inner, inner),
    ),
    max_leaves=10,
)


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
        ([frozenset()], "type frozenset"),
        (collections.OrderedDict(), "type OrderedDict"),
        (collections.namedtuple("Point", "x")(1), "type Point"),
        (enum.Enum("Unlisted", "A").A, "type Unlisted; add it to the scheduler's types"),
        (datetime(2025, 1, 1, tzinfo=Homemade()), "zone of type Homemade"),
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
    ids += ["x" * 999 + "a", "x" * 999 + "b", Colour.RED, "red"]
    keys = set(map(key, ids))
    assert len(keys) == len(ids)
    assert all(each.isascii() and each.isprintable() and len(each) <= 400 for each in keys)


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
