"""Opening a store: who may use it, and bringing its tables up to date.

A manual clock would run and purge real work early, so `tasc_clock` says whose each namespace is.
The first to store a task or a job takes it, and reading takes nothing. A real-time client may join
a manual clock's live node, as a test's own clients and worker processes do. At any other time it
takes the namespace for good, as a real-time node always does.
"""

import math
import time
from typing import NamedTuple

from supervisors import Clock
from tasc.errors import StoreError
from tasc.options import StoreUrl
from tasc.store import migrations
from tasc.store.database import IS_ALIVE, LIVE_NAMESPACES, READ_FORMAT, Database, LostDeadlock

# Once the store has been migrated, no node is an older one.
OLDER_SESSIONS = f"""
    SELECT id, NAME, expires, expires - {{now}}, holds_lock
    FROM tasc_session WHERE {IS_ALIVE} AND ({READ_FORMAT}) < :format ORDER BY 2"""

READ_CLOCK = "SELECT kind FROM tasc_clock WHERE namespace = :namespace"
SET_CLOCK_IF_FIRST = "INSERT INTO tasc_clock VALUES (:namespace, :kind) ON CONFLICT DO NOTHING"
SET_CLOCK = """INSERT INTO tasc_clock VALUES (:namespace, :kind)
    ON CONFLICT (namespace) DO UPDATE SET kind = :kind"""

GRACE_SECONDS = 1.0
"""For the server to notice that a node has just been killed."""
MAX_LEASE_WAIT = 30.0
_POLL_SECONDS = 0.05


class _OlderNode(NamedTuple):
    """A row of `OLDER_SESSIONS`."""

    session: str
    name: str
    lease_ends: float
    lease_left: float
    holds_lock: bool


def open_database(
    url: StoreUrl, namespace: str, timeout: float, clock: Clock | None, waits_its_turn: bool
) -> Database:
    """Raises `StoreError` for what only a person can mend, and `OSError` for the rest.

    With `waits_its_turn`, the wait for other users of a SQLite file is fair and has no timeout.
    """
    database = _connect(url, timeout, waits_its_turn)
    try:
        if _is_manual(clock):
            _refuse_if_real(database, namespace)
        _migrate(database)
        database.begin_work()
    except BaseException:
        database.close()
        raise
    return database


def _connect(url: StoreUrl, timeout: float, waits_its_turn: bool) -> Database:
    if url.file is not None:
        from tasc.store.sqlite import SqliteDatabase

        return SqliteDatabase(url, timeout, waits_its_turn)
    from tasc.store.postgres import PostgresDatabase

    return PostgresDatabase(url, timeout)


# Migrating


def _migrate(database: Database) -> None:
    while migrations.read_format(database) < migrations.latest_format():
        if database.has_table("tasc_session"):
            _await_end_of_older_nodes(database)
        database.migrate()


def _await_end_of_older_nodes(database: Database) -> None:
    """A node that was killed may look alive until its lease ends. One that renews it is alive."""
    began = time.monotonic()
    first_seen: dict[str, float] = {}
    while nodes := _older_nodes(database):
        is_past_grace = time.monotonic() - began > GRACE_SECONDS
        for node in nodes:
            has_renewed = first_seen.setdefault(node.session, node.lease_ends) != node.lease_ends
            is_frozen = node.holds_lock and node.lease_left <= 0
            will_not_end_soon = is_frozen or node.lease_left > MAX_LEASE_WAIT
            if has_renewed or (is_past_grace and will_not_end_soon):
                raise _refusal_beside(node, database.url, is_certain=has_renewed or node.holds_lock)
        time.sleep(_POLL_SECONDS)


def _older_nodes(database: Database) -> list[_OlderNode]:
    has_records = database.has_table("tasc_record")
    statement = OLDER_SESSIONS.replace("NAME", migrations.RECORDED_NAME if has_records else "name")
    try:
        rows = database.read(statement, {"format": migrations.latest_format()})
    except OSError as error:
        if not isinstance(error, LostDeadlock) and has_records == database.has_table("tasc_record"):
            raise
        return []  # Another process is migrating it, or just has. A migration checks again.
    return [_OlderNode(*row) for row in rows]


def _refusal_beside(node: _OlderNode, url: StoreUrl, is_certain: bool) -> StoreError:
    remedy = "stop it and every other older node, and then start this one"
    if not is_certain:
        remedy += f". If it was killed, its lease ends in {math.ceil(node.lease_left)}s"
    return StoreError(
        f"{url} must be migrated to format {migrations.latest_format()}, but node {node.name} "
        f"of an older tasc is using it; {remedy}"
    )


# Whose time it is


def take_namespace(database: Database, namespace: str, clock: Clock | None, is_node: bool) -> None:
    """Before storing anything in it. Raises `StoreError`."""
    values = {"namespace": namespace, "kind": "manual" if _is_manual(clock) else "real"}
    found = database.read(READ_CLOCK, values)
    if not found:
        database.write([(SET_CLOCK_IF_FIRST, values)], None)
        found = database.read(READ_CLOCK, values)
    if _is_manual(clock):
        _refuse_if_real(database, namespace)
    elif found != [("real",)] and (is_node or not _has_live_node(database, namespace)):
        database.write([(SET_CLOCK, values)], None)


def _has_live_node(database: Database, namespace: str) -> bool:
    return (namespace,) in database.read(LIVE_NAMESPACES, {})


def _is_manual(clock: Clock | None) -> bool:
    # A clock that is only set off from real time leaves its timers to the system.
    return clock is not None and type(clock).drives is not Clock.drives


def _refuse_if_real(database: Database, namespace: str) -> None:
    found_format = migrations.read_format(database)
    if found_format == migrations.latest_format():
        is_real = database.read(READ_CLOCK, {"namespace": namespace}) == [("real",)]
    else:
        is_real = found_format > 0  # An older tasc wrote it, and a test must not migrate that.
    if is_real:
        raise StoreError(
            f"{database.url} has been used in real time, and a manual clock would run and purge "
            "its work early; use `with tasc.testing.running(rt)`, store=None, or a new store, "
            "and let a test queue through `rt.client`"
        )
