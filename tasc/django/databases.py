"""The runtime's arguments from a project's settings, and the database connections of its calls.

A worker process imports this before Django is set up, so it must not import the project's runtime.
"""

import contextlib
import dataclasses
import functools
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import django
from asgiref.sync import SyncToAsync
from django.conf import settings
from django.db import connection, connections
from django.utils.module_loading import import_string

from supervisors.lowlevel import guarded
from tasc import options
from tasc.errors import InvalidSetting
from tasc.execution.env import is_on_a_loop
from tasc.options import RuntimeSettings, StoreUrl, from_environment, read_url

MAX_CONCURRENCY = 10
"""Each run may well take a database connection, of which PostgreSQL has 100."""

_KEYS = [*(field.name for field in dataclasses.fields(RuntimeSettings)), "pools"]
_LIBPQ_NAMES = {"NAME": "dbname", "USER": "user", "HOST": "host", "PORT": "port"}
_NOT_FOR_LIBPQ = {
    *("assume_role", "autocommit", "context", "cursor_factory", "isolation_level", "pool"),
    *("prepare_threshold", "row_factory", "server_side_binding"),
}


def runtime_arguments() -> dict[str, Any]:
    """Raises `InvalidSetting`."""
    given = getattr(settings, "TASC", {})
    if not isinstance(given, Mapping):
        raise InvalidSetting("TASC", ..., 'make it a dict, such as {"lease": "10s"}')
    options.check_names(given, _KEYS)
    given = {**given, **from_environment()}
    around = given.get("around", ())
    if isinstance(around, list | tuple):
        around = [with_fresh_connections, *map(_imported_at_need, around)]
    return {
        **given,
        "store": given["store"] if "store" in given else _default_store(),
        "setup": _Setup(_imported_at_need(given.get("setup")), {}),
        "around": around,
    }


def scheduler_defaults(given: Mapping[str, object]) -> dict[str, object]:
    defaults: dict[str, object] = {"timezone": settings.TIME_ZONE or "UTC"}
    if given.get("isolation") != "process_pool":  # Its default is the number of cores.
        defaults["max_concurrency"] = MAX_CONCURRENCY
    return defaults


def _default_store() -> str:
    if connection.vendor == "postgresql":
        return _url_of(connection)
    if connection.vendor not in ("sqlite", "unknown"):  # The latter is a project with no database.
        problem = f"tasc cannot keep jobs in {connection.vendor}, and the hosts must share a store"
        remedy = 'name one, as in TASC = {"store": "postgresql://…"}, or a SQLite file for one host'
        raise InvalidSetting("store", ..., f"{problem}; {remedy}")
    name = str(connection.settings_dict["NAME"])
    if connection.vendor == "sqlite" and name != ":memory:" and not name.startswith("file:"):
        return f"sqlite:///{Path(name).absolute().with_suffix('.tasc.sqlite3')}"
    return f"sqlite:///{Path(getattr(settings, 'BASE_DIR', '.')).absolute() / 'tasc.sqlite3'}"


def is_the_store(database: Any, store: StoreUrl) -> bool:
    if database.vendor != "postgresql" or store.file is not None:
        return False
    return _read_url(_url_of(database)).secret == store.secret


_read_url = functools.lru_cache(read_url)


def _url_of(postgres: Any) -> str:
    database = postgres.settings_dict
    parts = {name: database.get(key) for key, name in _LIBPQ_NAMES.items()}
    parts |= {k: v for k, v in database["OPTIONS"].items() if k not in _NOT_FOR_LIBPQ}
    parts["password"] = parts.pop("password", None) or database.get("PASSWORD")
    if role := database["OPTIONS"].get("assume_role"):  # Or it could not use our tables.
        escaped = re.sub(r"([\\\s])", r"\\\1", role)
        parts["options"] = f"{parts.get('options', '')} -c role={escaped}".lstrip()
    query = urlencode({k: v for k, v in parts.items() if v not in (None, "")}, quote_via=quote)
    return f"postgresql://?{query}"


def _imported_at_need(function: Any) -> Any:
    """Its module may import models, which cannot be done yet."""
    return functools.partial(_call_by_name, function) if isinstance(function, str) else function


def _call_by_name(name: str, *args: object) -> Any:
    return import_string(name.replace(":", "."))(*args)


def is_under_test() -> bool:
    # Django has no public sign of it. `setup_test_environment` sets this, under pytest too.
    state = getattr(sys.modules.get("django.test.utils"), "_TestState", None)
    return hasattr(state, "saved_data")


def _keep_mail_in_memory() -> None:
    """As Django's test runner does in its own process."""
    backend = "django.core.mail.backends.locmem.EmailBackend"
    if django.VERSION >= (6, 1) and hasattr(settings, "MAILERS"):  # It overrules `EMAIL_BACKEND`.
        settings.MAILERS = {alias: {"BACKEND": backend} for alias in settings.MAILERS}
    else:
        settings.EMAIL_BACKEND = backend


@dataclasses.dataclass(frozen=True, eq=False)
class _Setup:
    """Sets Django up, and then calls the project's own `setup`."""

    own: Callable[[], object] | None
    test_databases: dict[str, str]
    """Their names, by alias."""

    def __reduce__(self) -> tuple[Any, ...]:
        """It is pickled as a worker process starts. By then a test has made its databases."""
        in_use = connections.all() if is_under_test() else []
        return _Setup, (self.own, {each.alias: each.settings_dict["NAME"] for each in in_use})

    def __call__(self) -> None:
        from django.apps import apps

        for alias, name in self.test_databases.items():
            settings.DATABASES[alias]["NAME"] = name
        if self.test_databases:
            _keep_mail_in_memory()
        if not apps.ready:  # As in a worker process.
            django.setup()
        if self.own is not None:
            self.own()


# The connections of calls: tidied as around a request, or else borrowed from a test.

_lent: list[Any] = []
"""The connections of a test, which its calls must use to see what it has not committed."""
_TURN_SECONDS = 1.0
_borrower: object = None
_turn_changed = threading.Condition()

_coroutines = 0
# Loops on other threads must queue their tidying in counted order.
_counting = guarded(threading.Lock())


def with_fresh_connections(_current: object) -> contextlib.AbstractContextManager[None]:
    if is_on_a_loop():
        return _tidying_for_a_coroutine()
    return _borrowing() if _lent else _tidying()


@contextlib.contextmanager
def lending_to_calls() -> Iterator[None]:
    _lent[:] = connections.all()
    for each in _lent:
        each.inc_thread_sharing()
    try:
        yield
    finally:
        while _lent:
            _lent.pop().dec_thread_sharing()


@contextlib.contextmanager
def _borrowing() -> Iterator[None]:
    borrowed = list(_lent)
    for each in borrowed:
        connections[each.alias] = each
    try:
        with _taking_a_turn():
            yield
    finally:
        for each in borrowed:
            del connections[each.alias]


@contextlib.contextmanager
def _taking_a_turn() -> Iterator[None]:
    """Two calls in `atomic()` on one connection would release each other's savepoints."""
    global _borrower
    with _turn_changed:
        # Not for ever, since the call whose turn it is may be waiting for this one.
        while _borrower is not None and _turn_changed.wait(_TURN_SECONDS):
            pass
        _borrower = own = object()
    try:
        yield
    finally:
        with _turn_changed:
            if _borrower is own:
                _borrower = None
                _turn_changed.notify_all()


@contextlib.contextmanager
def _tidying() -> Iterator[None]:
    _tidy(is_idle=True)
    try:
        yield
    finally:
        _tidy(is_idle=True)


@contextlib.contextmanager
def _tidying_for_a_coroutine() -> Iterator[None]:
    """The queries of all coroutines take turns on one thread, and share its connections."""
    global _coroutines
    with _counting:
        SyncToAsync.single_thread_executor.submit(_tidy, is_idle=not _coroutines)
        _coroutines += 1
    try:
        yield
    finally:
        with _counting:
            _coroutines -= 1
            SyncToAsync.single_thread_executor.submit(_tidy, is_idle=not _coroutines)


def _tidy(is_idle: bool) -> None:
    """Close the connections that are broken, and if no call is using them those that are old."""
    for each in connections.all(initialized_only=True):
        if is_idle:
            each.close_if_unusable_or_obsolete()
        if each.connection is not None and not each.is_usable():
            each.close()
