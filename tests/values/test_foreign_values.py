"""The values of Django, pydantic, numpy and the like."""

import collections
import dataclasses
import enum
import ipaddress
import subprocess
import sys
from collections.abc import Hashable
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Generic, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import asyncpg.pgproto.pgproto
import dateutil.tz
import markupsafe
import numpy
import pydantic
import pytest
import pytz
import sqlalchemy.orm
import werkzeug.datastructures
from django.db import models
from django.utils.datastructures import MultiValueDict
from django.utils.functional import SimpleLazyObject, lazy
from django.utils.safestring import SafeString
from pydantic import BaseModel, Field

from tasc.values.codec import Codec
from tests.store.stage import with_types
from tests.values.test_classes import carry

T = TypeVar("T")
BERLIN = ZoneInfo("Europe/Berlin")


class State(models.TextChoices):
    PAID = "paid"


class Level(models.IntegerChoices):
    HIGH = 3


def liar(base):
    """A subclass that prints and converts as something else."""
    lies = dict.fromkeys(("__str__", "__repr__", "isoformat"), lambda self: "lie")
    return type("Liar", (base,), lies | {"__int__": lambda self: 0, "__bytes__": lambda self: b""})


def reordered():
    (ordered := collections.OrderedDict(a=1, b=2)).move_to_end("a")
    return ordered


BASES = [
    (SafeString("<b>"), "<b>"),
    (markupsafe.Markup("<b>"), "<b>"),
    (lazy(lambda: SafeString("Your order"), str)(), "Your order"),
    (State.PAID, "paid"),
    (Level.HIGH, 3),
    (enum.Enum("Mixed", {"A": "a"}, type=str).A, "a"),
    (reordered(), {"b": 2, "a": 1}),
    (collections.defaultdict(tuple, a=[State.PAID]), {"a": ["paid"]}),
    (liar(collections.Counter)([State.PAID] * 2), {"paid": 2}),
    (MultiValueDict({"a": ["1"]}), {"a": "1"}),
    (werkzeug.datastructures.ImmutableMultiDict([("a", "1")]), {"a": "1"}),
    (asyncpg.pgproto.pgproto.UUID(str(UUID(int=7))), UUID(int=7)),
    (numpy.bool_(False), False),
    (numpy.uint64(2**64 - 1), 2**64 - 1),
    (numpy.int8(0), 0),
    (numpy.float32(0.5), 0.5),
    (numpy.float64(0.1), 0.1),
    (numpy.str_("a"), "a"),
    (collections.namedtuple("Unknown", "x y")(1, 2), (1, 2)),
    *((liar(type(each))(each), each) for each in ("a", 1, 1.5, b"a", [1], (1,), {1}, {"a": 1})),
    (liar(frozenset)([1]), frozenset([1])),
    (liar(Decimal)("1.10"), Decimal("1.10")),
    (liar(UUID)(int=7), UUID(int=7)),
    (liar(date)(2030, 1, 2), date(2030, 1, 2)),
    (liar(time)(7, 30, tzinfo=UTC), time(7, 30, tzinfo=UTC)),
    (liar(timedelta)(1, 2, 3), timedelta(1, 2, 3)),
    (
        liar(datetime)(2030, 10, 27, 2, 30, fold=1, tzinfo=liar(ZoneInfo)("Europe/Berlin")),
        datetime(2030, 10, 27, 2, 30, fold=1, tzinfo=BERLIN),
    ),
    (type("Own", (type(Path()),), {})("a/b"), Path("a/b")),
]


@pytest.mark.parametrize(("value", "base"), BASES, ids=[type(each).__name__ for each, _ in BASES])
def test_a_subclass_is_stored_as_its_base_and_is_the_same_id(value, base):
    assert with_types(carry([value], Codec())) == with_types([base])
    if isinstance(base, Hashable):
        assert Codec().identify(value) == Codec().identify(base)


class Row(sqlalchemy.orm.MappedAsDataclass, sqlalchemy.orm.DeclarativeBase):
    pass


class User(Row):
    __tablename__ = "users"
    id: sqlalchemy.orm.Mapped[int] = sqlalchemy.orm.mapped_column(primary_key=True)


REFUSED = [
    (MultiValueDict({"tag": ["a", "b"]}), r"2 values for 'tag'; pass dict\(it.lists\(\)\)"),
    (werkzeug.datastructures.MultiDict([("tag", "a"), ("tag", "b")]), "2 values for 'tag'"),
    (lazy(lambda: [1], list)(), "type __proxy__"),
    (SimpleLazyObject(lambda: "a"), "type SimpleLazyObject"),
    (numpy.timedelta64(1, "ns"), "type timedelta64"),
    (numpy.zeros(2), "type ndarray"),
    (type("Timestamp", (datetime,), {"nanosecond": 1})(2030, 1, 2), "Timestamp has some; round"),
    (User(1), "User belongs to a session of SQLAlchemy; pass its id"),
]


@pytest.mark.parametrize(("value", "words"), REFUSED, ids=[words[:20] for _, words in REFUSED])
def test_what_would_be_altered_is_refused(value, words):
    with pytest.raises(ValueError, match=words):
        Codec([User]).pack(value)


class Homemade(tzinfo):
    def utcoffset(self, _):
        return timedelta(hours=3)


TWICE = datetime(2030, 10, 27, 2, 30)


@pytest.mark.parametrize(
    ("moment", "zone"),
    [
        (pytz.timezone("Europe/Berlin").localize(TWICE, is_dst=True), BERLIN),
        (pytz.timezone("Europe/Berlin").localize(TWICE, is_dst=False), BERLIN),
        (TWICE.replace(tzinfo=pytz.timezone("Europe/Berlin")), timezone(timedelta(minutes=53))),
        (TWICE.replace(tzinfo=dateutil.tz.gettz("Europe/Berlin"), fold=1), BERLIN),
        (TWICE.replace(tzinfo=dateutil.tz.tzoffset(None, 3600)), timezone(timedelta(hours=1))),
        (pydantic.TypeAdapter(datetime).validate_python("2030-01-02T03:04:05Z"), UTC),
        (pydantic.TypeAdapter(time).validate_python("03:04:05Z"), UTC),
        (TWICE.replace(tzinfo=Homemade()), timezone(timedelta(hours=3))),
    ],
)
def test_any_aware_moment_keeps_its_clock_its_offset_and_its_named_zone(moment, zone):
    back = carry(moment, Codec())
    assert (back.isoformat(), back.tzinfo) == (moment.isoformat(), zone)
    assert Codec().identify(back) == Codec().identify(moment)


class Line(BaseModel):
    cents: Annotated[int, pydantic.AfterValidator(lambda euros: euros * 100)]


class Order(BaseModel, extra="allow"):
    number: int = Field(alias="orderNumber")
    lines: list[Line] = []
    state: State = State.PAID
    note: str = Field("none", exclude=True)
    key: pydantic.SecretStr | None = None
    hook: pydantic.HttpUrl | None = None
    database: pydantic.PostgresDsn | None = None
    _seen: list[int] = pydantic.PrivateAttr(default_factory=list)


class Page(BaseModel, Generic[T]):
    items: list[T]


class Lines(pydantic.RootModel[list[Line]]):
    pass


@pydantic.dataclasses.dataclass
class Checked:
    line: Line


def full_order():
    order = Order(
        orderNumber=7,
        number="an extra",
        lines=[{"cents": 2}],
        note="fragile",
        key="k",
        hook="https://a.example",
        database="postgres://u:p@a,b/db",
    )
    order._seen.append(1)
    return order


@pytest.mark.parametrize(
    "model",
    [
        *(full_order(), Order(orderNumber=1), Page[Line](items=[{"cents": 1}]), Page(items=[1])),
        *(Lines([{"cents": 1}]), pydantic.RootModel[int](1), Checked({"cents": 1})),
    ],
    ids=lambda model: type(model).__name__,
)
def test_a_model_comes_back_as_it_was_and_is_not_validated_twice(model):
    back = carry(model, Codec([type(model)]))
    assert (type(back), back, repr(back), vars(back)) == (
        *(type(model), model, repr(model), vars(model)),
    )
    if isinstance(model, BaseModel):
        assert back.model_dump(exclude_unset=True) == model.model_dump(exclude_unset=True)
        assert back.model_copy(deep=True) == model


@pytest.mark.parametrize(
    ("hint", "value", "words"),
    [
        (ipaddress.IPv4Address, "192.0.2.1", "type IPv4Address"),
        (pydantic.ByteSize, "1kb", "Holder declares a ByteSize, .* back as a int"),
        (collections.OrderedDict[str, int], {"a": 1}, "Holder declares a OrderedDict"),
        (pydantic.Secret[int], 1, "type Secret"),
    ],
)
def test_a_field_that_would_not_come_back_as_declared_is_refused_by_name(hint, value, words):
    holder = pydantic.create_model("Holder", field=(hint, ...))
    with pytest.raises(ValueError, match=words):
        Codec([holder]).pack(holder(field=value))


@pytest.mark.parametrize("value", [reordered(), collections.defaultdict(str), SafeString("a")])
def test_so_is_that_of_a_dataclass_but_not_where_it_declares_the_base(value):
    exact, loose = (
        dataclasses.make_dataclass("Holder", [("field", hint)], bases=(Generic[T],))
        for hint in (type(value), dict | str)
    )
    with pytest.raises(ValueError, match=f"Holder declares a {type(value).__name__}"):
        Codec([exact]).pack(exact(value))
    assert carry(loose(value), Codec([loose])) == loose(value)


def test_a_field_that_a_model_has_gained_takes_its_default_or_is_named():
    old = pydantic.create_model("Item", a=(int, ...))
    new = pydantic.create_model("Item", a=(int, ...), b=(list, Field(default_factory=list)))
    back = carry(old(a=1), Codec([old]), Codec([new]))
    assert (back, back.model_fields_set) == (new(a=1), {"a"})
    with pytest.raises(ValueError, match="new field b; give it a default"):
        carry(old(a=1), Codec([old]), Codec([pydantic.create_model("Item", a=int, b=int)]))


def test_a_field_that_a_pydantic_dataclass_has_gained_takes_its_default():
    old = dataclasses.make_dataclass("Item", [("a", int)])
    new = dataclasses.make_dataclass("Item", [("a", int), ("b", int, Field(default=2))])
    new = pydantic.dataclasses.dataclass(new)
    assert carry(old(1), Codec([old]), Codec([new])).b == 2


def test_no_library_is_imported_for_a_program_that_does_not_use_it():
    program = """if True:
        import collections, sys, tasc
        from tasc.values.showing import ShowingCodec
        codec = ShowingCodec()
        codec.pack(collections.OrderedDict(a=collections.namedtuple("A", "a")(1)))
        print(codec.unpack({"pydantic": ["SecretStr", "hush"]}))
        try:
            codec.pack(object())
        except ValueError:
            print({"django", "numpy", "pydantic", "pytz", "dateutil"} & {*sys.modules})
    """
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == "SecretStr('**********')\nset()\n"
