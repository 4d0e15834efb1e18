"""Reading and checking settings, whether they come from code or from TOML.

A schema is a dataclass whose fields are made by `option`. A reader turns the user's value into
the stored one, or raises `ValueError` with the remedy. After the plain readers come those of
durations, rates and stores, and last the schema of a `Runtime`.
"""

import contextlib
import dataclasses
import enum
import functools
import importlib.util
import math
import os
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, TypeVar
from urllib.parse import quote, unquote

from supervisors import Backoff, Clock
from tasc.errors import InvalidSetting, suggest

T = TypeVar("T")
Reader = Callable[[Any], Any]


def option(reader: Reader, default: Any = None) -> Any:
    """A field that `reader` fills. Where the default is `None`, so may the value be."""
    return field(default=default, metadata={"reader": reader})


def read(schema: type[T], values: Mapping[str, object]) -> T:
    """Check `values` against a schema. Raises `InvalidSetting` for the first that is wrong."""
    fields = _fields_of(schema)  # type: ignore[arg-type]
    if not values.keys() <= fields.keys():
        check_names(values, fields)
    checked = {}
    for name, value in values.items():
        setting = fields[name]
        if value is not None or setting.default is not None:
            checked[name] = read_one(name, value, setting.metadata["reader"])
    return schema(**checked)


def check_names(values: Mapping[str, object], known: Collection[str]) -> None:
    for name, value in values.items():
        if name not in known:
            remedy = suggest(name, known, "settings")
            raise InvalidSetting(name, value, f"there is no such setting; {remedy}")


def read_one(name: str, value: object, reader: Callable[[Any], T]) -> T:
    try:
        return reader(value)
    except InvalidSetting:
        raise
    except ValueError as error:
        raise InvalidSetting(name, value, str(error)) from None


@functools.cache
def _fields_of(schema: type[Any]) -> dict[str, dataclasses.Field[Any]]:
    return {each.name: each for each in dataclasses.fields(schema)}


def check_timeout(timeout: object) -> None:
    if timeout is not None and not isinstance(timeout, (int, float)):
        raise InvalidSetting("timeout", timeout, "pass a number of seconds, or None for no limit")


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        hint = ", without quotes" if isinstance(value, str) else ""
        raise ValueError(f"use true or false{hint}")
    return value


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or len(value) > 200:
        raise ValueError("use text of 1 to 200 characters")
    return value


def iso_time(value: str) -> datetime:
    try:
        return datetime.fromisoformat(value.strip())
    except ValueError:
        raise ValueError("write an ISO 8601 time, such as 2025-03-30T06:00+02:00") from None


def moment(value: object) -> float:
    if not isinstance(value, datetime) or value.utcoffset() is None:
        raise ValueError("pass a datetime with a time zone")
    return value.timestamp()


def function(value: object) -> object:
    if not callable(value):
        raise ValueError("pass a function, without calling it")
    return value


def hashable(value: object) -> object:
    try:
        hash(value)
    except TypeError:
        raise ValueError("it is not hashable; use text, a number or a tuple") from None
    return value


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def address(value: object) -> Address:
    parts = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]{1,253})):([0-9]{1,5})", str(value).strip())
    if parts is None or int(parts[3]) > 65535:
        raise ValueError('write HOST:PORT, such as "127.0.0.1:9100", or "0.0.0.0:9100" for all')
    return Address(parts[1] or parts[2], int(parts[3]))


def need_extra(extra: str, *modules: str) -> None:
    for module in modules:
        if importlib.util.find_spec(module) is None:
            raise ValueError(missing_extra(extra, module))


def missing_extra(extra: str, module: str | None) -> str:
    return f'it needs {module}, of the extra {extra}; in the clone, run pip install ".[{extra}]"'


def storable_types(value: object) -> tuple[type, ...]:
    def is_storable(kind: object) -> bool:
        if not isinstance(kind, type):
            return False
        has_fields = hasattr(kind, "_fields" if issubclass(kind, tuple) else "model_fields")
        return has_fields or dataclasses.is_dataclass(kind) or issubclass(kind, enum.Enum)

    if not isinstance(value, list | tuple) or not all(map(is_storable, value)):
        raise ValueError("pass a list of dataclasses and enums, named tuples or pydantic models")
    if len({(each.__module__, each.__qualname__) for each in value}) < len(set(value)):
        raise ValueError("two of them have one name in one module; rename one")
    return tuple(value)


def plain_name(value: object) -> str:
    """A name that a store keeps as it is."""
    name = text(value)
    if not name.isprintable():
        raise ValueError("it holds a character that cannot be printed; take that out")
    return name


def count(least: int, most: int = 10**9) -> Reader:
    def reader(value: object) -> int:
        if type(value) is not int or not least <= value <= most:
            hint = ", without quotes" if isinstance(value, str) else ""
            raise ValueError(f"use a whole number from {least:,} to {most:,}{hint}")
        return value

    return reader


def choice(*choices: str) -> Reader:
    def reader(value: object) -> object:
        if value not in choices:
            raise ValueError(f"it is not a choice; {suggest(value, choices, 'choices')}")
        return value

    return reader


def or_never(inner: Reader, never: object = math.inf) -> Reader:
    def reader(value: object) -> object:
        if isinstance(value, str) and value.strip().lower() == "never":
            return never
        try:
            return inner(value)
        except ValueError as error:
            raise ValueError(f'{error}; "never" is allowed too') from None

    return reader


# Reading and writing lengths of time. Inside tasc they are seconds.

Duration = timedelta | str | Literal[0]
"""A `timedelta`, or text with a unit, such as `"30s"` or `"1h 30m"`."""

MAX_SECONDS = 100 * 365 * 86400
_MAX_TEXT = 100
_UNITS = {
    name: microseconds
    for microseconds, names in {
        1: "us μs microsecond microseconds",
        10**3: "ms msec msecs millisecond milliseconds",
        10**6: "s sec secs second seconds",
        60 * 10**6: "m min mins minute minutes",
        3600 * 10**6: "h hr hrs hour hours",
        86400 * 10**6: "d day days",
        7 * 86400 * 10**6: "w week weeks",
    }.items()
    for name in names.split()
}
_PART = re.compile(r"\s*(\d+(?:\.\d+)?|\.\d+)\s*([^\W\d_]+)(?:,(?=\s))?\s*")
_DURATION_FORMS = (
    'write a duration such as "250ms", "1.5s", "1h 30m" or "2 days", or pass a timedelta'
)


class AmbiguousUnit(ValueError):
    """A capital M, which other tools read as months."""


def to_seconds(value: object) -> float:
    """Read a `timedelta`, text with units, or 0. Raises `ValueError` with the remedy."""
    if isinstance(value, timedelta):
        return _in_range(value.total_seconds())
    if isinstance(value, str):
        return _in_range(_read_text(value))
    if isinstance(value, int | float) and not isinstance(value, bool) and 0 <= value <= MAX_SECONDS:
        return _read_bare(value)
    raise ValueError(_DURATION_FORMS)


def milliseconds_to_seconds(value: object) -> float:
    """Like `to_seconds`, where a whole number stands for milliseconds, as in a behaviour."""
    if type(value) is not int:
        return to_seconds(value)
    seconds = _in_range(min(max(value, -1), MAX_SECONDS * 2000) / 1000)
    if _looks_like_seconds(value):
        raise ValueError(f"it would be milliseconds, but looks like seconds; {_with_units(value)}")
    return seconds


def format_duration(seconds: float) -> str:
    """A short form that `to_seconds` reads, such as `1h 30m`."""
    if seconds < 1:
        return f"{round(seconds * 1000, 3):g}ms" if seconds > 0 else "0s"
    minutes, rest = divmod(round(seconds, 3), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    parts = zip((days, hours, minutes, round(rest, 3)), "dhms", strict=True)
    return " ".join(f"{count:g}{unit}" for count, unit in parts if count)


def _read_text(text: str) -> float:
    if len(text) > _MAX_TEXT:
        raise ValueError(f"it is longer than {_MAX_TEXT} characters; {_DURATION_FORMS}")
    text = unicodedata.normalize("NFKC", text).strip()
    if re.fullmatch(r"\d+(\.\d+)?", text):
        return _read_bare(text)
    if re.search(r"\d,\d", text):
        raise ValueError('a comma in a number is ambiguous; write "1.5s" or "1500ms"')
    if text.startswith("-"):
        return -1
    position, microseconds, units = 0, 0.0, []
    while part := _PART.match(text, position):
        count, unit = part.groups()
        if unit.lower() not in _UNITS:
            raise ValueError(f"{unit.lower()!r} is not a unit; use ms, s, m, h, d or w")
        microseconds += float(count) * _UNITS[unit.lower()]
        units.append(unit)
        position = part.end()
    if not text or position < len(text):
        raise ValueError(_DURATION_FORMS)
    if _may_mean_months(units):
        raise AmbiguousUnit(
            'M may mean minutes or months; write m for minutes, and for a month "30d" or, '
            'in a schedule, cron = "@monthly"'
        )
    return round(microseconds) / 10**6


def _may_mean_months(units: list[str]) -> bool:
    """Units run from long to short, so an M after hours or before seconds is minutes."""
    if "M" not in units:
        return False
    at = units.index("M")
    sizes = [_UNITS[unit.lower()] for unit in units]
    follows_longer = at > 0 and sizes[at - 1] > sizes[at]
    precedes_shorter = at + 1 < len(units) and sizes[at + 1] < sizes[at]
    return not (follows_longer or precedes_shorter)


def _read_bare(number: float | str) -> float:
    if float(number) != 0:
        raise ValueError(f"it needs a unit; {_with_units(number)}")
    return 0.0


def _with_units(number: object) -> str:
    choices = [f'"{number}s" for seconds', f'"{number}ms" for milliseconds']
    if str(number).endswith("000"):  # Most likely it was meant as milliseconds.
        choices.reverse()
    return f"write {' or '.join(choices)}"


def _looks_like_seconds(number: int) -> bool:
    """Too few for milliseconds, or whole minutes as seconds but no round figure as those."""
    return 0 < number < 100 or (number % 60 == 0 and number % 500 != 0)


def _in_range(seconds: float) -> float:
    if seconds < 0:
        raise ValueError("a duration cannot be negative; use 0 or more")
    if seconds > MAX_SECONDS:
        raise ValueError("it is over 100 years; use a shorter duration")
    return seconds


def above_zero(inner: Reader = to_seconds) -> Reader:
    def reader(value: object) -> float:
        seconds: float = inner(value)
        if seconds <= 0:
            raise ValueError("use a duration above 0")
        return seconds

    return reader


def backoff_between(first: float, longest: float | None, usual_longest: float = 30.0) -> Backoff:
    """The backoff that the `backoff` and `max_backoff` settings describe."""
    if longest is None:  # However long the first wait is, it doubles three times.
        return Backoff(first, max(usual_longest, 8 * first))
    if longest < first:
        problem = f"it is shorter than backoff, which is {format_duration(first)}"
        remedy = "raise it or omit it"
        raise InvalidSetting("max_backoff", format_duration(longest), f"{problem}; {remedy}")
    return Backoff(first, longest)


# Reading a rate, such as `"100/s"` or `"1000/1h"`.

_RATE = re.compile(r"\s*([0-9]{1,9})\s*/\s*(\S.{0,99})")
_RATE_FORMS = 'write a count and a period, such as "100/s", "30/minute" or "1000/12h"'


class Rate(NamedTuple):
    starts: int
    seconds: float

    def __str__(self) -> str:
        return f"{self.starts}/{format_duration(self.seconds)}"

    @property
    def per_second(self) -> float:
        return self.starts / self.seconds

    @property
    def burst(self) -> int:
        """How many may start at once by default: those of a tenth of a second."""
        return math.ceil(self.per_second / 10)


def read_rate(value: object) -> Rate:
    if not isinstance(value, str) or (parts := _RATE.fullmatch(value)) is None:
        raise ValueError(_RATE_FORMS)
    starts, period = parts.groups()
    try:
        rate = Rate(int(starts), to_seconds(f"1{period}" if period[0].isalpha() else period))
    except AmbiguousUnit:
        remedy = f'write "{starts}/minute" or "{starts}/30d"'
        raise ValueError(f"M may mean minutes or months; {remedy}") from None
    except ValueError:
        raise ValueError(_RATE_FORMS) from None
    if not rate.starts or not rate.seconds:
        raise ValueError("use a count and a period above 0")
    return rate


# Where a store is. Its password and other secrets are kept out of all that is shown.

_URL_FORMS = (
    'write "sqlite:///tasc.db", "sqlite:////absolute/tasc.db" or "postgresql://user@host/name"'
)
# libpq decodes the names of options, so one with an escape in it may be any of these.
_SECRET = r"(?:password|secret|_key|token|[?&][^=&]*%[^=&]*)\s*="
_LEASE_ONLY = re.compile(r"\?liveness=lease$|&liveness=lease\b|(?<=\?)liveness=lease&")
_POSTGRES_SCHEME = re.compile(r"(postgresql|postgres|postgis|pgsql)(\+\w+)?")

# What the DATABASE_URL of an application may hold, and libpq does not know.
_OTHER_NAMES = {
    "currentSchema": "schema",
    "database": "dbname",
    "ssl": "sslmode",
    "timeout": "connect_timeout",
}
_SSL_MODES = {"true": "require", "1": "require", "no-verify": "require"}
_SSL_MODES |= {"false": "disable", "0": "disable"}
_TRANSLATED = ("liveness", "pgbouncer", "schema", "sslaccept")
_FOR_OTHER_CLIENTS = (
    *("connection_limit", "pool_timeout", "socket_timeout", "statement_cache_size"),  # Prisma
    *("max_connection_lifetime", "max_idle_connection_lifetime"),
    *("command_timeout", "max_cached_statement_lifetime"),  # asyncpg
    "max_cacheable_statement_size",
    *("prepared_statement_cache_size", "prepare_threshold", "async_fallback"),  # SQLAlchemy
    *("conn_max_age", "conn_health_checks"),  # Django
    *("pool", "encoding", "reconnect", "prepared_statements"),  # Rails
    *("supa", "workaround", "uselibpqcompat"),  # Supabase, Vercel and node-postgres
)


@dataclass(frozen=True, slots=True)
class StoreUrl:
    shown: str
    file: Path | None
    """SQLite's file, or `None` for PostgreSQL."""
    lease_only: bool
    """If true, peers judge this node by its lease alone."""
    secret: str = field(repr=False)
    """PostgreSQL's whole URL, in one spelling. Two that differ may name different stores."""
    schema: str | None = None

    def __str__(self) -> str:
        return self.shown

    def for_libpq(self) -> str:
        return self.secret if self.schema is None else self.secret.rpartition("schema=")[0][:-1]

    def starting_at(self, folder: Path) -> Self:
        return self if self.file is None else dataclasses.replace(self, file=folder / self.file)

    def pinned(self) -> Self:
        """It names the same file after a change of directory."""
        return self if self.file is None else dataclasses.replace(self, file=self.file.absolute())


def read_url(value: object) -> StoreUrl:
    if not isinstance(value, str):
        raise InvalidSetting("store", value if isinstance(value, os.PathLike) else ..., _URL_FORMS)
    shown = _without_password(value)
    url, lease_only = _LEASE_ONLY.subn("", value.strip())
    scheme, _, rest = url.partition("://")
    try:
        if not url.isprintable():  # A NUL would silently cut it short.
            raise ValueError("it holds a character that cannot be printed; take that out")
        if scheme == "sqlite":
            return StoreUrl(shown, _read_file(rest), bool(lease_only), "")
        if not _POSTGRES_SCHEME.fullmatch(scheme):
            raise ValueError(f"it names no store; {_URL_FORMS}")
        return _read_postgres(shown, rest, bool(lease_only))
    except ValueError as error:
        raise InvalidSetting("store", shown, str(error)) from None


def _without_password(url: str) -> str:
    """It errs toward hiding too much, since the URL may be malformed."""
    up_to_colon = r"^((?:[^:]*://)?+[^:]*:)(?=.*@)"
    url = re.sub(rf"(?is){up_to_colon}(?:.*{_SECRET}.*|.*(?=@))", r"\1***", url)
    return re.sub(rf"(?is)({_SECRET}).*", r"\1***", url)


def _read_file(rest: str) -> Path:
    if not rest.startswith("/") or rest in ("/", "/:memory:"):
        raise ValueError(f"it names no file; {_URL_FORMS}")
    if "?" in rest:
        raise ValueError("its only option is ?liveness=lease")
    return Path(rest[1:])


def _read_postgres(shown: str, rest: str, lease_only: bool) -> StoreUrl:
    if importlib.util.find_spec("psycopg") is None:
        raise ValueError("PostgreSQL needs psycopg; install tasc-otp with its extra [postgres]")
    # Else libpq would take a part of the password for the host, and quote it in its errors.
    if re.search(r"[@/?].*@", rest, re.DOTALL):
        raise ValueError("percent-encode each @, / and ? in its user and password: %40, %2F, %3F")
    address, _, query = rest.partition("?")
    options = _read_query(query)
    lease_only |= options.pop("pgbouncer", "").lower() in ("true", "1")
    schema = options.pop("schema", "")
    _check_with_libpq(_spelt(address, options), options)
    if schema:
        options["schema"] = schema  # Last, where `for_libpq` finds it.
    return StoreUrl(shown, None, lease_only, _spelt(address, options), unquote(schema) or None)


def _read_query(query: str) -> dict[str, str]:
    """The options under libpq's names, with `schema` and `pgbouncer`. Values stay encoded."""
    pairs = [each.partition("=") for each in query.split("&") if each]
    if not all(sign for _, sign, _ in pairs):
        raise ValueError("PostgreSQL cannot read it; check its options, which are each name=value")
    options = {name: value for name, _, value in pairs if name not in _FOR_OTHER_CLIENTS}
    if "currentSchema" in options:  # JDBC takes a whole search path.
        options["currentSchema"] = re.split("(?i),|%2C", options["currentSchema"])[0]
    if "options" in options and "%20" not in options["options"]:  # SQLAlchemy's space is a +.
        options["options"] = options["options"].replace("+", "%20")
    for other_name, name in _OTHER_NAMES.items():
        if other_name in options:
            options.setdefault(name, options.pop(other_name))
    if mode := options.get("sslmode", "").lower():
        options["sslmode"] = _SSL_MODES.get(mode, mode)
    if options.pop("sslaccept", None) == "strict" and options.get("sslmode") != "disable":
        options["sslmode"] = "verify-full"
        is_of_the_server = "sslcert" in options and "sslkey" not in options  # As Prisma has it.
        options.setdefault("sslrootcert", options.pop("sslcert") if is_of_the_server else "system")
    hosts = [unquote(value) for name, _, value in pairs if name == "host"]
    return options | _hosts_and_ports(hosts)


def _hosts_and_ports(hosts: list[str]) -> dict[str, str]:
    """SQLAlchemy writes several hosts as `host=a:5432&host=b:5432`."""
    found = [re.fullmatch(r"([^/:,]+):(\d+)", host) for host in hosts]
    if len(hosts) < 2 and not any(found):
        return {}
    names = [match[1] if match else host for host, match in zip(hosts, found, strict=True)]
    ports = [match[2] if match else "" for match in found]
    options = {"host": quote(",".join(names), safe=",")}
    return options | {"port": ",".join(ports)} if any(ports) else options


def _spelt(address: str, options: dict[str, str]) -> str:
    query = "&".join(f"{name}={value}" for name, value in options.items())
    return f"postgresql://{address}?{query}" if query else f"postgresql://{address}"


def _check_with_libpq(url: str, options: dict[str, str]) -> None:
    import difflib

    import psycopg.conninfo

    try:
        psycopg.conninfo.conninfo_to_dict(url)
    except psycopg.ProgrammingError:  # Its text may quote the password.
        problem = "PostgreSQL cannot read it; check its options, and write % as %25"
        known = [each.keyword.decode() for each in psycopg.pq.Conninfo.get_defaults()]
        if unknown := [name for name in options if name not in known]:
            known += [*_OTHER_NAMES, *_TRANSLATED, *_FOR_OTHER_CLIENTS]
            problem = "PostgreSQL cannot read it; check its options, since one is unknown"
            # It is not quoted, since it may be the rest of a password that has a `&` in it.
            if nearest := difflib.get_close_matches(unknown[0], set(known) - {unknown[0]}, n=1):
                problem += f": did you mean {nearest[0]!r}?"
        raise ValueError(problem) from None


# The arguments of a `Runtime`, which are also the keys of `[runtime]`.

VARIABLES = {"store": "TASC_STORE", "node": "TASC_NODE"}


def _flag_or_path(value: object) -> bool | Path:
    if isinstance(value, bool):
        return value
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise ValueError("use true, false, or the path of a socket")
    if isinstance(value, str) and value.lower() in ("true", "false"):
        raise ValueError(f"it would name a socket; write {value.lower()} without quotes")
    return Path(value)


def _lease(value: object) -> float:
    # An idle node wakes every 100 ms, so it would let a shorter lease run out.
    if (seconds := to_seconds(value)) < 0.2:
        raise ValueError('it cannot be renewed in time; use "200ms" or more')
    return seconds


def _hooks(value: object) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple) or not all(map(callable, value)):
        raise ValueError("pass a list of functions, each of which returns a context manager")
    return tuple(value)


def _metrics(value: object) -> Address:
    need_extra("prometheus", "prometheus_client")
    return address(value)


@dataclass(frozen=True, slots=True, kw_only=True)
class RuntimeSettings:
    """Durations are seconds."""

    store: StoreUrl | None = option(read_url)
    node: str | None = option(text)
    namespace: str = option(text, "tasc")
    lease: float = option(_lease, 5.0)
    stop_timeout: float = option(to_seconds, 10.0)
    control: bool | Path | None = option(_flag_or_path)
    setup: Callable[[], object] | None = option(function)
    around: tuple[Any, ...] = option(_hooks, ())
    metrics: Address | None = option(_metrics)


def from_environment(has_own_store: bool = False) -> dict[str, str]:
    """The settings that variables override. Raises `InvalidSetting`."""
    values = {}
    for key, variable in VARIABLES.items():
        value = os.environ.get(variable)
        if value and not (key == "store" and has_own_store):
            try:
                read(RuntimeSettings, {key: value})
            except InvalidSetting as error:
                raise InvalidSetting(f"the variable {variable}", ..., str(error)) from None
            values[key] = value
    return values


class StandIn(NamedTuple):
    """A store that takes the place of the one that the code names, for the whole process."""

    url: StoreUrl
    clock: Clock | None = None


_stand_ins: dict[str, StandIn] = {}


def store_for(url: StoreUrl) -> StandIn:
    """The store to use in place of this one, which is most often itself."""
    return (_stand_ins and _stand_ins.get(_place_of(url))) or StandIn(url)


def replace_store(url: StoreUrl, stand_in: StandIn) -> None:
    _stand_ins[_place_of(url)] = stand_in


@contextlib.contextmanager
def replacing_store(url: StoreUrl, stand_in: StandIn) -> Iterator[None]:
    place = _place_of(url)
    before = _stand_ins.get(place)
    _stand_ins[place] = stand_in
    try:
        yield
    finally:
        if before is not None:
            _stand_ins[place] = before
        else:
            del _stand_ins[place]


def _place_of(url: StoreUrl) -> str:
    return url.secret if url.file is None else os.path.abspath(url.file)
