"""Makes queued jobs part of Django's open transactions.

In the store's own database they are simply inserted. Anywhere else they go into the outbox table.
The process that queued them hands them over after its commit, and if it cannot, a node does.
Each job has its id already, so a second hand-over changes nothing.
"""

import functools
import json
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from asgiref.sync import sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, DatabaseError, OperationalError, connections, transaction

from supervisors import Actor, Child
from tasc.django.databases import is_the_store
from tasc.durable.job_store import JobStore
from tasc.durable.rows import Draft, NewJob, made_at
from tasc.engine.engine import Engine
from tasc.errors import StoreError
from tasc.jobs.settings import Parcel, Transactions
from tasc.log import log
from tasc.options import StoreUrl

ROUND_SECONDS = 1.0
ROLLED_BACK_AFTER_SECONDS = 86400
"""Of transactions on several databases, one that has not committed by then never will."""
_MOST_IN_A_ROUND = 10_000
_IS_READ_ONLY = {
    "postgresql": "SELECT current_setting('transaction_read_only') = 'on'",
    "mysql": "SELECT @@read_only",
}
_UNCOMMITTED_JOB = "SELECT pool, handler, args, priority FROM tasc_job WHERE id = %s"

_migrated: set[object] = set()
_unreadable: set[str] = set()
"""The rows that have been logged as such."""
chores: list[Callable[[], object]] = []
"""What a node does in each round, besides emptying the outboxes."""


class DjangoTransactions(Transactions):
    def __init__(self, namespace: str) -> None:
        self._namespace = namespace

    def depth(self) -> int:
        return sum(map(_depth_of, _open_connections()))

    def connection_to(self, store: StoreUrl) -> object:
        match _open_connections():
            case [only] if is_the_store(only, store):
                return only
        return None

    def on_commit(self, callback: Callable[[], None]) -> None:
        _after_commits(_open_connections(), callback)

    def post(self, parcel: Parcel) -> None:
        holders = _open_connections()
        aliases = [each.alias for each in holders]
        row = {"namespace": self._namespace, "databases": json.dumps(aliases), "body": parcel.body}
        try:
            for each in holders:
                _insert(each, id=parcel.id, **row)
        except _OnlyReading:
            if not _after_commits(holders, parcel.deliver):
                raise
            return
        if not _after_commits(holders, functools.partial(_hand_over, parcel, aliases)):
            parcel.leave()

    async def call_inside(self, function: Callable[[], bool]) -> bool:
        return await sync_to_async(function, thread_sensitive=True)()


def _connections_in_use() -> list[Any]:
    in_use = connections.all(initialized_only=True)
    manual = (alias for alias, each in connections.settings.items() if not each["AUTOCOMMIT"])
    return list(dict.fromkeys([*in_use, *(connections[alias] for alias in manual)]))


def _depth_of(connection: Any) -> int:
    if connection.in_atomic_block:
        # Those of a `TestCase` only serve its clean-up, and would hold back every job.
        return sum(not block._from_testcase for block in connection.atomic_blocks)
    if connection.connection is None:
        return int(not connection.settings_dict["AUTOCOMMIT"])
    return int(not connection.autocommit)


def _open_connections() -> list[Any]:
    """Those whose transactions count: one for each database, and none for a replica."""
    holders = [each for each in _connections_in_use() if _depth_of(each) and not _is_mirror(each)]
    if len(holders) < 2:
        return holders
    # Of two on one database, the second would wait for the first one's row.
    by_place: dict[object, Any] = {}
    for each in sorted(holders, key=lambda each: each.alias != DEFAULT_DB_ALIAS):
        if not _is_read_only(each.alias):
            place = tuple(str(each.settings_dict[key]) for key in ("HOST", "PORT", "NAME"))
            by_place.setdefault(place, each)
    return list(by_place.values())


def _is_mirror(connection: Any) -> bool:
    return connection.settings_dict["TEST"]["MIRROR"] is not None


@functools.cache
def _is_read_only(alias: str) -> bool:
    question = _IS_READ_ONLY.get(connections[alias].vendor)
    if question is None:
        return False
    with connections[alias].cursor() as cursor:
        cursor.execute(question)
        [answer] = cursor.fetchone()
        return bool(answer)


class _OnlyReading(OperationalError):
    """A transaction on SQLite that has only read cannot write while another does.

    Then it has nothing that its job could outlive or be lost beside, and must not fail for that.
    """


def _insert(connection: Any, **row: str) -> None:
    alias = connection.alias
    if not _has_table(alias):
        remedy = f"run manage.py migrate --database {alias}"
        raise ImproperlyConfigured(f"the database {alias!r} lacks tasc's outbox table; {remedy}")
    # Where SQLite has begun no transaction yet, the savepoint below would commit the row.
    if connection.vendor != "sqlite" or not connection.connection.in_transaction:
        _rows_in(alias).create(**row)
        return
    try:
        with transaction.atomic(alias):  # So that a failure leaves the caller's usable.
            _rows_in(alias).create(**row)
    except OperationalError as error:
        if "database is locked" not in str(error):
            raise
        raise _OnlyReading(*error.args) from error


def _after_commits(holders: list[Any], callback: Callable[[], None]) -> bool:
    """Call it once all have committed. False if Django does not tell of that."""
    if not all(each.in_atomic_block and each.commit_on_exit for each in holders):
        return False
    uncommitted = len(holders)

    def count_commit() -> None:
        nonlocal uncommitted
        uncommitted -= 1
        if not uncommitted:
            callback()

    for each in holders:
        each.on_commit(count_commit)
    return True


def _hand_over(parcel: Parcel, aliases: list[str]) -> None:
    is_delivered = False
    try:
        # If a node has moved them long ago, they may have been run and purged.
        if _rows_in(aliases[0]).filter(id=parcel.id).exists():
            parcel.deliver()
            is_delivered = True
            _remove(parcel.id, aliases)
    except (StoreError, DatabaseError) as error:  # The commit stands, so its caller must go on.
        log.warning("job_left_in_outbox", job=parcel.id, error=error, remark="a node will move it")
    if not is_delivered:
        parcel.leave()


def _rows_in(alias: str) -> Any:
    from tasc.django.models import Outbox  # Django may be loading its apps when it imports us.

    return Outbox.objects.using(alias)


def _remove(id: str, aliases: list[str]) -> None:
    for alias in aliases:
        _rows_in(alias).filter(id=id).delete()


def find(id: str, store: JobStore) -> NewJob | None:
    """A job that the store's own connections cannot see yet, but this thread's can."""
    for connection in _open_connections():
        if is_the_store(connection, store.url):
            with connection.cursor() as cursor:
                cursor.execute(_UNCOMMITTED_JOB, [id])
                for pool, handler, args, priority in cursor.fetchall():
                    return NewJob(None, id, pool, handler, args, priority=priority)
    for alias in _aliases_with_outbox(store.url):
        if _has_table(alias):
            for row in _rows_in(alias).filter(id=id):
                return next(iter(Draft.from_text(store.topic, row.body).jobs), None)
    return None


def _aliases_with_outbox(store: StoreUrl) -> Iterator[str]:
    """Those in which it may be used, whether or not they have been migrated."""
    every = connections.all()
    for connection in every:
        is_never_used = len(every) == 1 and is_the_store(connection, store)
        if not (_is_mirror(connection) or is_never_used or connection.vendor == "unknown"):
            yield connection.alias


def _has_table(alias: str) -> bool:
    connection = connections[alias]
    place = alias, connection.settings_dict["NAME"]  # A test changes the name.
    if place not in _migrated and "tasc_outbox" in connection.introspection.table_names():
        _migrated.add(place)
    return place in _migrated


class Courier:
    """A node's thread, with connections of its own, that moves what is left in the outboxes."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._is_closed = threading.Event()
        self._failing: set[object] = set()
        self._overdue: dict[str, set[str]] = {}
        self._has_found_jobs = True
        """In its last round. It moves them in the next."""
        engine.job_sources.append(lambda: self._has_found_jobs)
        self._thread = threading.Thread(target=self._serve, name="tasc-outbox", daemon=True)

    def child_spec(self) -> Child:
        self._thread.start()
        return Child("outbox", CourierNode)

    def close(self) -> None:
        self._is_closed.set()

    def _serve(self) -> None:
        while not self._is_closed.is_set() and not self._engine.is_stopping:
            self._make_round()
            self._is_closed.wait(ROUND_SECONDS)
        connections.close_all()

    def _make_round(self) -> None:
        earlier = set[str]().union(*self._overdue.values())
        for alias in _aliases_with_outbox(self._engine.stored().jobs.url):
            self._try(alias, functools.partial(self._move_jobs, alias))
        for chore in chores:
            self._try(chore, chore)
        self._has_found_jobs = not all(ids <= earlier for ids in self._overdue.values())

    def _move_jobs(self, alias: str) -> None:
        """A new row is left for a round to the process that wrote it, to learn who has its keys."""
        if not _has_table(alias) or _is_read_only(alias):
            return
        rows = _rows_in(alias).filter(namespace=self._engine.settings.namespace).order_by("id")
        waiting = set(rows.values_list("id", flat=True)[:_MOST_IN_A_ROUND])
        for id in sorted(waiting & self._overdue.get(alias, set())):
            for row in rows.filter(id=id):
                _move(row, alias, self._engine.stored().jobs)
        self._overdue[alias] = waiting

    def _try(self, subject: object, work: Callable[[], object]) -> None:
        """It logs only the first failure of an outage."""
        try:
            work()
            self._failing.discard(subject)
        except Exception as error:
            if subject not in self._failing:
                log.error("outbox_failed", error=error, exc_info=error)
            self._failing.add(subject)
            connections.close_all()


class CourierNode(Actor):
    """Its place in the tree."""

    registered = False


def _move(row: Any, alias: str, store: JobStore) -> None:
    aliases = json.loads(row.databases)
    others = [each for each in aliases if each != alias]
    if all(_rows_in(each).filter(id=row.id).exists() for each in others):
        try:
            draft = Draft.from_text(store.topic, row.body)
        except ValueError as error:
            if row.id not in _unreadable:
                _unreadable.add(row.id)
                log.error("outbox_unreadable", job=row.id, database=alias, error=str(error))
            return
        store.add(draft, may_be_there=True)
        _remove(row.id, aliases)
    elif time.time() - made_at(row.id) > ROLLED_BACK_AFTER_SECONDS:
        _remove(row.id, [alias])
