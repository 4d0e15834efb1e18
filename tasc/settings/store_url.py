"""Where a store is. Its password and other secrets are kept out of all that is shown."""

from __future__ import annotations

import dataclasses
import importlib.util
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import quote, unquote

from tasc.errors import InvalidSetting

_FORMS = 'write "sqlite:///tasc.db", "sqlite:////absolute/tasc.db" or "postgresql://user@host/name"'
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
    *(
        "command_timeout",
        "max_cached_statement_lifetime",
        "max_cacheable_statement_size",
    ),  # asyncpg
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

    def starting_at(self, folder: Path) -> StoreUrl:
        return self if self.file is None else dataclasses.replace(self, file=folder / self.file)

    def pinned(self) -> StoreUrl:
        """It names the same file after a change of directory."""
        return self if self.file is None else dataclasses.replace(self, file=self.file.absolute())


def read_url(value: object) -> StoreUrl:
    if not isinstance(value, str):
        raise InvalidSetting("store", value if isinstance(value, os.PathLike) else ..., _FORMS)
    shown = _without_password(value)
    url, lease_only = _LEASE_ONLY.subn("", value.strip())
    scheme, _, rest = url.partition("://")
    try:
        if not url.isprintable():  # A NUL would silently cut it short.
            raise ValueError("it holds a character that cannot be printed; take that out")
        if scheme == "sqlite":
            return StoreUrl(shown, _read_file(rest), bool(lease_only), "")
        if not _POSTGRES_SCHEME.fullmatch(scheme):
            raise ValueError(f"it names no store; {_FORMS}")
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
        raise ValueError(f"it names no file; {_FORMS}")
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
    return options | _hosts_and_ports(
        [unquote(value) for name, _, value in pairs if name == "host"]
    )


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
