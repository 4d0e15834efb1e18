"""Each parser gives a value or an error of our own, whatever it is given."""

import contextlib

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import tasc
from tasc import options
from tasc.admin.commands import COMMANDS, AdminRequest, perform
from tasc.options import milliseconds_to_seconds, read_rate, read_url, to_seconds
from tasc.testing import ManualClock
from tasc.values.codec import Codec

QUICK = settings(max_examples=300)
NUMBERS = ["0", "1", "7", "60", "-1", "1.5", "1e400", "9" * 30, "9" * 5000, "\u0663", "\u00b2"]
ODD = [" ", "\t", "\n", "\0", "\ud800", "%", "'", '"', "\\", "é"]


def made_of(*pieces):
    return st.text(max_size=20) | st.lists(
        st.sampled_from([*pieces, *NUMBERS, *ODD]), max_size=9
    ).map("".join)


def plain_json():
    tags = "int float text bytes tuple set pairs dict datetime date timedelta Decimal UUID enum"
    leaves = st.none() | st.booleans() | st.integers() | st.floats() | made_of("2025-01-01", "ff")
    keys = st.sampled_from([*tags.split(), "dataclass"])
    return st.recursive(
        leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=2)
    )


@QUICK
@given(plain_json())
def test_the_codec(plain):
    with contextlib.suppress(ValueError):
        codec = Codec()
        assert repr(codec.unpack(codec.pack(value := codec.unpack(plain)))) == repr(value)


@QUICK
@given(
    st.lists(made_of(*"*/,-?LW#", "mon", "feb", "@daily", "cron("), min_size=1, max_size=7)
    | st.lists(st.sampled_from(["*", "?", "0", "31", "2", "5L", "1#5", "*/7", "LW"]), max_size=7)
)
def test_cron_lines(fields):
    with contextlib.suppress(tasc.InvalidSetting):
        cron = tasc.Cron(" ".join(fields))
        assert cron.describe()
        assert (times := cron.next(count=2)) == sorted(times)


@pytest.mark.parametrize("read", [to_seconds, milliseconds_to_seconds, read_rate])
@QUICK
@given(made_of("ms", "s", "m", "M", "h", "days", "/", ".", ",", "e", "inf", "nan"))
def test_durations_and_rates(read, text):
    with contextlib.suppress(tasc.InvalidSetting):
        value = options.read_one("setting", text, read)
        assert 0 <= getattr(value, "per_second", value) < float("inf")


@QUICK
@given(
    st.sampled_from(["", "sqlite://", "sqlite:///", "postgresql://", "postgres:"]),
    made_of(*"/:@?=&[]#~", "password=", "host", ":memory:"),
)
def test_store_urls(start, rest):
    with contextlib.suppress(tasc.InvalidSetting):
        assert str(read_url(start + rest))


@pytest.fixture(scope="module", params=["node", "store"])
def source(request, tmp_path_factory):
    store = f"sqlite:///{tmp_path_factory.mktemp('fuzz')}/tasc.db"
    with tasc.Runtime(store, clock=ManualClock()) as rt:
        rt.start_scheduler(tasc.periodic(int), name="s", interval="1h", timeout="1m")
        rt.schedule("s", "a", detached=True).ready(20)
        rt.start_pool("p")
        yield rt._engine if request.param == "node" else rt._engine.stored()


@QUICK
@given(
    st.sampled_from(sorted(COMMANDS.keys() - {"tail", "reload", "kill", "restart", "stop"})),
    made_of(
        *("s ", "s/a ", "pools/p", "-n ", "--failed ", "error ", "(", ")", "[", "]", "{", "}"),
        *('{"cron": ', '{"start": ', '"@daily"}', "null", "2025-01-01T00:00Z", "9999-12-31T23:59Z"),
    ),
)
@example("jobs", "\ud800")
def test_repl_lines(source, command, argument):
    with contextlib.suppress(tasc.TascError):
        assert perform(source, AdminRequest.typed(f"{command} {argument}"))
