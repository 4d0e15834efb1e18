"""The jobs of one namespace in a store: queueing, reading and steering them, from any thread.

Jobs can also be queued on a caller's own connection to PostgreSQL, and so in its transaction.
"""

import contextlib
import functools
import importlib
import itertools
import logging
import math
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from supervisors import Clock
from tasc.durable import client_sql, node_sql
from tasc.durable.rows import (
    HIGHEST_ID,
    LOWEST_ID,
    Draft,
    JobRow,
    PoolTerms,
    partitions_of,
    read_job_id,
)
from tasc.errors import InvalidSetting, StoreError
from tasc.execution.env import off_the_loop
from tasc.jobs.lifecycle import JobStatus
from tasc.jobs.request import JobFilter
from tasc.jobs.settings import NO_TRANSACTIONS, Handlers, PoolSpec, Transactions
from tasc.log import log
from tasc.options import StoreUrl
from tasc.store import mail, migrations, opening
from tasc.store.connections import TIMEOUT, Connections, announce
from tasc.store.database import (
    NOTIFY,
    Database,
    Lock,
    Rows,
    Statement,
    TooSlow,
    Values,
    lock_number,
)
from tasc.values.classes import classes_in
from tasc.values.codec import Codec, to_text
from tasc.values.showing import key_part

CHANNEL = "tasc_jobs"
NOTIFY_EVERY_SECONDS = 0.02
"""A commit that notifies waits for all others that do. A node that was woken polls as often."""
AWAKE_SECONDS = 1.0
"""How long a node goes on polling after a notice, for the jobs that come without one."""
RECEIPT_SECONDS = 600.0
POSTED_RECEIPT_SECONDS = 7 * 86400.0
"""What waits in an outbox may be handed over again long afterwards."""
SEARCHED_AT_ONCE = 20_000

Holders = dict[str, str]
"""For each job or group that wanted a key, the one that has it."""

_ANY_HANDLER = Handlers(None)
_TABLE = re.compile(r"\btasc_\w+\b(?!\.)")
_NOT_ON_SQLITE = (
    "on SQLite an open write would hold up every node; "
    "leave it out, and queue after your transaction has committed. "
    "In a test, give running() a PostgreSQL store"
)
_KINDS = (
    "pass a psycopg, psycopg2 or asyncpg connection, one of SQLAlchemy or Django, or a session, "
    "to the store's PostgreSQL database"
)
_QUEUE_LATER = "leave it out and queue after your commit"
_A_POOL = "it is a pool or an engine, which would store the job outside your transaction"


class JobStore:
    """Each call may raise `StoreError`."""

    def __init__(
        self,
        url: StoreUrl,
        namespace: str,
        types: Iterable[type] = (),
        clock: Clock | None = None,
        transactions: Transactions = NO_TRANSACTIONS,
    ) -> None:
        self.url, self.clock, self.transactions = url.pinned(), clock, transactions
        self.namespace = key_part(namespace)
        self.topic = self.url.file or self.url.secret, self.namespace
        """Equal for all who use these same jobs."""
        self._pools: dict[str, PoolTerms] = {}
        # For the pools of other programs, whose nodes may know any class.
        more = functools.partial(_classes_of_pools, self._pools)
        self._codec = Codec(types, "the client's types", more, takes_any=True)
        self._notified_at = self._roused_at = -math.inf
        self._has_taken_namespace = False
        self._home: _Home | None = None
        # It must not refer to `self`, or the connections would outlast the last use of that.
        self.connect = functools.partial(
            opening.open_database, self.url, self.namespace, clock=clock
        )
        borrowable = functools.partial(self.connect, timeout=TIMEOUT, waits_its_turn=False)
        self.connections = Connections(str(url), borrowable, is_local=url.file is not None)

    def close(self) -> None:
        self.connections.close()

    def learn(self, spec: PoolSpec) -> None:
        """Check what is queued on this pool against its handlers and types."""
        settings = spec.settings
        handlers = settings.handlers or _ANY_HANDLER
        codec = Codec(
            settings.types or (), "the pool's types", lambda: classes_in(*handlers.functions())
        )
        self._pools[spec.name] = PoolTerms(spec.name, codec, handlers, spec.job_defaults)

    def terms(self, pool: str) -> PoolTerms:
        return self._pools.get(pool) or PoolTerms(pool, self._codec, _ANY_HANDLER, {})

    def values(self, **values: object) -> dict[str, object]:
        now = None if self.clock is None else self.clock.time()
        return {"namespace": self.namespace, "now": now, "channel": CHANNEL, **values}

    def lock(self, is_shared: bool = False) -> Lock:
        return Lock(f"jobs {self.namespace}", is_shared)

    def wake_nodes(self) -> None:
        """Those in this process."""
        announce(self.topic)

    # Queueing

    def add(
        self,
        draft: Draft,
        may_be_there: bool = False,
        along: Callable[[Sequence[Statement]], Rows | None] | None = None,
    ) -> Holders:
        """`along` commits the statements with more, and returns the last one's rows if it can."""

        kept = POSTED_RECEIPT_SECONDS if may_be_there else RECEIPT_SECONDS
        may_be_late = may_be_there

        def statements(add_jobs: str) -> list[Statement]:
            adding = self._adding(draft, add_jobs, notifies)
            return self._sending(draft, kept) + self._with_keys(draft, adding, may_be_late)

        def write(database: Database) -> Rows:
            nonlocal may_be_there
            add_jobs = client_sql.ADD_JOBS if may_be_there else client_sql.ADD_JOBS_FIRST_TIME
            may_be_there = True  # A try that fails may have been committed all the same.
            *_, held = database.write(statements(add_jobs), None)
            return held

        self._take_namespace()
        holders, notifies = None, bool(draft.jobs) and self._should_notify()
        if along is not None:
            held, may_be_there = along(statements(client_sql.ADD_JOBS)), True
            holders = None if held is None and draft.keys else _holders(draft, held or [])
        while holders is None:
            holders = _holders(draft, self.connections.use(write))
        if draft.mail:
            announce(mail.topic_of(self.url, self.namespace))
        if draft.jobs:
            if not notifies and self._may_nodes_doze():
                self._rouse_nodes()
            announce(self.topic)
        return holders

    async def aadd_one(self, draft: Draft) -> Holders:
        """One small job goes to PostgreSQL from the event loop, which spares it a thread."""
        if self.url.file is None and os.name == "posix":
            try:
                if await self._add_on_the_loop(draft):
                    return {}
            except TimeoutError:
                raise StoreError(f"the store {self.url} fails: it has not answered") from None
            except TooSlow as error:
                raise StoreError(f"the store {self.url} gave up ({error})") from None
            except OSError:  # It may have been committed all the same.
                return await off_the_loop(functools.partial(self.add, draft, may_be_there=True))
        return await off_the_loop(functools.partial(self.add, draft))

    async def _add_on_the_loop(self, draft: Draft) -> bool:
        """False if that would need a new connection."""
        database: Any
        with self.connections.idle_one() as database:
            if database is None or not self._has_taken_namespace:
                return False
            notifies = self._should_notify()
            await database.awrite(self._adding(draft, client_sql.ADD_JOBS_FIRST_TIME, notifies))
        if not notifies and self._may_nodes_doze():
            await off_the_loop(self._rouse_nodes)
        announce(self.topic)
        return True

    def _sending(self, draft: Draft, kept: float) -> list[Statement]:
        if not draft.mail:
            return []
        now = time.time() if self.clock is None else self.clock.time()
        return mail.sending(self.namespace, draft.mail, draft.receipt, now + kept)

    def _adding(self, draft: Draft, add_jobs: str, notifies: bool) -> list[Statement]:
        parts: list[Statement] = []
        for jobs in draft.job_batches():
            # A knock for each part, so that its places are above those of the part before.
            if partitions := partitions_of(jobs):
                parts.append((client_sql.KNOCK, self.values(partitions=to_text(partitions))))
            parts.append((add_jobs, self.values(jobs=to_text(jobs))))
        if draft.edges:
            parts.append((client_sql.ADD_EDGES, self.values(edges=to_text(draft.edges))))
        if notifies:
            parts.append((NOTIFY, self.values()))
        return parts

    def _with_keys(
        self, draft: Draft, adding: list[Statement], may_be_late: bool
    ) -> list[Statement]:
        if not draft.keys:
            return adding
        keys = self._keys_of(draft)
        parts = [(client_sql.FREE_KEYS, keys), (client_sql.TAKE_KEYS, keys), *adding]
        if debounced := draft.debounced_rows():
            repeats = self.values(keys=to_text(debounced), may_be_late=int(may_be_late))
            lock = client_sql.SHARE_LOCK, {"lock": lock_number(self.lock().name)}
            following = client_sql.FOLLOW_STARTED, keys
            parts = [lock, following, *parts, (client_sql.PUT_OFF, repeats)]
        return [*parts, (client_sql.KEY_HOLDERS, keys)]

    def driver(self, connection: object, is_async: bool) -> "Driver":
        """Raises `InvalidSetting`."""
        if self.url.file is not None:
            raise InvalidSetting("connection", ..., _NOT_ON_SQLITE)
        other_call = "`queue` or `with`" if is_async else "`await aqueue` or `async with`"
        return driver_for(connection, is_async, other_call)

    def add_through(self, driver: "Driver", draft: Draft) -> Holders:
        home, address = self.find_home(), driver.address()
        if address not in home.addresses:
            self.check_leads_home(address, driver.run(home.identifying, {}))
        notifies = self._should_notify()
        *_, held = [driver.run(*each) for each in self._for_caller(draft, home, notifies)]
        if not notifies and self._may_nodes_doze():
            self._rouse_nodes()
        return dict(held) if draft.keys else {}

    async def aadd_through(self, driver: "Driver", draft: Draft) -> Holders:
        home = self._home or await off_the_loop(self.find_home)
        address = await driver.address()
        if address not in home.addresses:
            identity = await driver.run(home.identifying, {})
            await off_the_loop(functools.partial(self.check_leads_home, address, identity))
        notifies = self._should_notify()
        *_, held = [await driver.run(*each) for each in self._for_caller(draft, home, notifies)]
        if not notifies and self._may_nodes_doze():
            await off_the_loop(self._rouse_nodes)
        return dict(held) if draft.keys else {}

    def _for_caller(self, draft: Draft, home: "_Home", notifies: bool) -> list[Statement]:
        values = self._keys_of(draft) | {"notifies": int(notifies)}
        values |= {"jobs": to_text(draft.jobs_as_wanting()), "edges": to_text(draft.edges)}
        values |= {"partitions": to_text(partitions_of(draft.jobs))}
        add = client_sql.ADD_WITH_WANTS if draft.keys else client_sql.ADD_AT_ONCE
        statements: list[Statement] = [(add, values)] if draft.jobs else []
        if draft.mail:
            statements.insert(0, (mail.SEND_FOR_CALLER, mail.values_of(self.namespace, draft.mail)))
        return [(in_schema(text, home.schema), given) for text, given in statements]

    def find_home(self) -> "_Home":
        if self._home is None:
            self._take_namespace()
            self._home = self.connections.use(_Home)
        return self._home

    def check_leads_home(
        self, address: object, identity: Rows, other_way: str = _QUEUE_LATER
    ) -> None:
        """Raises `InvalidSetting`."""
        home = self.find_home()
        if identity != self.read(home.identifying):
            raise InvalidSetting(
                "connection",
                ...,
                f"it leads to another database or server than the store, {self.url}; pass a "
                f"connection to that, or {other_way}",
            )
        if address is not None:
            home.addresses.add(address)

    def _take_namespace(self) -> None:
        if not self._has_taken_namespace:
            namespace, clock = self.namespace, self.clock
            self.connections.use(lambda db: opening.take_namespace(db, namespace, clock, False))
            self._has_taken_namespace = True

    def _keys_of(self, draft: Draft) -> dict[str, object]:
        return self.values(keys=to_text(draft.key_rows()))

    def _should_notify(self) -> bool:
        if self.url.file is not None or time.monotonic() < self._notified_at + NOTIFY_EVERY_SECONDS:
            return False
        self._notified_at = time.monotonic()
        return True

    def _may_nodes_doze(self) -> bool:
        return self.url.file is None and time.monotonic() > self._roused_at + AWAKE_SECONDS / 2

    def _rouse_nodes(self) -> None:
        """For jobs that went without a notice. The last notice may be old, or never committed."""
        self._roused_at = time.monotonic()
        with contextlib.suppress(StoreError):  # The jobs are stored, and a node still finds them.
            self.read(NOTIFY)

    # Reading

    def read(self, statement: str, **values: object) -> Rows:
        return self.connections.use(lambda db: db.read(statement, self.values(**values)))

    def rows(self, statement: str, **values: object) -> list[JobRow]:
        return [JobRow(*row) for row in self.read(statement, **values)]

    def find(self, id: object) -> JobRow | None:
        id = read_job_id(id)
        found = [] if id is None else self.rows(client_sql.JOB, id=id)
        if not found:
            return None
        return found[0] if found[0].same_as is None else self.find(found[0].same_as)

    def overview(
        self,
        pool: str | None,
        status: JobStatus | None,
        limit: int,
        before: str = HIGHEST_ID,
        kind: client_sql.Kind = "all",
    ) -> list[JobRow]:
        """The newest jobs and groups, without their arguments and results."""
        page = {"limit": limit, "start": before}
        rows = self.rows(client_sql.glance(pool is not None, status, kind), pool=pool, **page)
        if len(rows) < limit:
            pools = self.pools() if pool is None else [pool]
            pages = (
                self.rows(client_sql.overview(status, kind), pool=each, **page) for each in pools
            )
            rows = sorted(itertools.chain(*pages), key=lambda row: row.id, reverse=True)
        return rows[:limit]

    def search(
        self, search: "Search", limit: int, start: str, most_rows: float = math.inf
    ) -> tuple[list[JobRow], str | None]:
        """The first jobs beyond `start`, and if it gave up after `most_rows`, the last id read.

        No index helps. So it reads in stretches, none of which holds up the store for long.
        """
        found: list[JobRow] = []
        last = LOWEST_ID if search.newest_first else HIGHEST_ID
        finding_end = client_sql.stretch_end(search.newest_first)
        while most_rows > 0:
            [(end,)] = self.read(finding_end, start=start, rows=SEARCHED_AT_ONCE) or [(last,)]
            matching = self.search_between(search, start, end, limit)
            found += itertools.islice(matching, limit - len(found))
            if end == last or len(found) == limit:
                return found, None
            start, most_rows = end, most_rows - SEARCHED_AT_ONCE
        return found, start

    def search_between(self, search: "Search", start: str, end: str, step: int) -> Iterator[JobRow]:
        while rows := self._matching(search, start, end, step):
            yield from filter(search.accepts, rows)
            if len(rows) < step:
                return
            start = rows[-1].id

    def _matching(self, search: "Search", start: str, end: str, limit: int) -> list[JobRow]:
        text = search.wanted.search
        return self.rows(
            client_sql.searching(search.status, search.kind, search.newest_first),
            **search.wanted._asdict(),
            key=text and key_part(self._codec.identify(text)),
            quoted=text and to_text(text)[1:-1],
            pool=search.pool,
            start=start,
            end=end,
            limit=limit,
        )

    def pools(self) -> list[str]:
        names: list[str] = []
        name = ""
        while True:
            [(name,)] = self.read(client_sql.NEXT_POOL, after=name)
            if not name:
                return sorted(names)
            names.append(name)

    def tally(self, pool: str) -> "Tally":
        rows: dict[str, int] = dict(self.read(client_sql.TALLY, pool=pool))
        for stored, count in self.read(client_sql.TALLY_OF_UNDOS, pool=pool):
            rows["undoing"] += count
            if rows[stored] < client_sql.MOST_COUNTED:
                rows[stored] -= count
        tally = Tally(Counter(), Counter(), Counter())
        for stored, groups, given_up in self.read(client_sql.TALLY_OF_GROUPS, pool=pool):
            status = JobStatus(client_sql.SHOWN_AS.get(stored) or stored)
            is_whole = rows[stored] < client_sql.MOST_COUNTED
            tally.jobs[status] += max(rows[stored] - groups, 0) if is_whole else rows[stored]
            tally.groups[status] += groups - given_up
            tally.given_up[status] += given_up
        return tally

    def count_waiting(self) -> int:
        [(count,)] = self.read(client_sql.COUNT_WAITING)
        return int(count)

    def is_paused(self, pool: str) -> bool:
        return bool(self.read(client_sql.IS_PAUSED, pool=pool))

    def unserved(self) -> dict[str, list[str]]:
        """For each pool that is not paused, the functions of ready jobs that no live node has."""
        ready: dict[str, set[str]] = {pool: set() for pool in self.pools()}
        for pool, function, _ in self.read(node_sql.NEARLY_WAITING_FUNCTIONS):
            ready.setdefault(pool, set()).add(function)
        for pool, suspect in itertools.product(ready, (0, 1)):
            rows = self.read(node_sql.WAITING_FUNCTIONS, pool=pool, suspect=suspect, session="")
            ready[pool].update(function for function, *_ in rows)
        served = {name for (name,) in self.read(node_sql.SERVED_FUNCTIONS)}
        return {
            pool: sorted(each for each in functions if f"{pool}\t{each}" not in served)
            for pool, functions in ready.items()
            if not self.is_paused(pool)
        }

    def has_work(self, pool: str, can_run: Callable[[str], bool]) -> bool:
        """Does a job run, or is one ready that `can_run`? It reads in the order that jobs move."""
        nearly = self.read(node_sql.NEARLY_WAITING_FUNCTIONS)
        # A parked job counts through the one that has its seat, or a mark or a knock for that seat.
        ready = {name for its_pool, name, is_parked in nearly if its_pool == pool and not is_parked}
        [(*_, mark, mark_for_partition, want)] = self.read(node_sql.AGENDA)
        if mark or mark_for_partition or want or self.read(node_sql.HAS_KNOCK, pool=pool):
            return True
        for suspect in 0, 1:
            rows = self.read(node_sql.WAITING_FUNCTIONS, pool=pool, suspect=suspect, session="")
            ready.update(function for function, *_ in rows)
        if self.read(node_sql.OWNERS, pool=pool):
            return True
        return not self.is_paused(pool) and any(map(can_run, ready))

    # Steering

    def set_paused(self, pool: str, is_paused: bool) -> None:
        self.steer((client_sql.SET_PAUSED,), pool=pool, paused=int(is_paused))

    def abort(self, row: JobRow, reason: str) -> bool:
        """A job, or the members of a group. Says whether any was running."""
        rows = self.rows(client_sql.MEMBERS, id=row.id) if row.handler is None else [row]
        waits = (each.late_return_timeout(self.terms(each.pool).defaults) for each in rows)
        return self.steer(client_sql.ABORT, id=row.id, reason=reason, wait=max(waits, default=0.0))

    def steer(self, statements: tuple[str, ...], **values: object) -> bool:
        """Run them and settle what follows. Says whether the last one returned a row."""
        return bool(self._steer(statements, [values]))

    def steer_each(self, statements: tuple[str, ...], ids: Sequence[str], **values: object) -> int:
        """For several jobs in one commit. Returns for how many they applied."""
        return self._steer(statements, [{"id": id, **values} for id in ids])

    def _steer(self, statements: tuple[str, ...], jobs: Sequence[Values]) -> int:
        if statements in client_sql.REVIVABLE:
            return self._revive(statements, jobs)
        return self.connections.use(lambda database: self._write(database, statements, jobs))

    def _revive(self, statements: tuple[str, ...], jobs: Sequence[Values]) -> int:
        """Retry or resume them, each only once.

        A connection may drop before or after the commit. Only a job's history can tell which.
        """
        checks = [(client_sql.REVIVABLE[statements], self.values(**job)) for job in jobs]
        histories = self.connections.use(lambda database: database.write(checks, None))
        ended = [(job, history) for job, history in zip(jobs, histories, strict=True) if history]
        was_sent = False

        def has_moved_on(database: Database, job: Values, history: Rows) -> bool:
            # Under the lock, which a first try that is still under way holds.
            [now] = database.write([(client_sql.HISTORY, self.values(**job))], self.lock())
            return bool(now) and now != history

        def write(database: Database) -> int:
            nonlocal was_sent
            left = [
                job for job, then in ended if not (was_sent and has_moved_on(database, job, then))
            ]
            if not left:
                announce(self.topic)
                return len(ended)
            was_sent = True
            return len(ended) - len(left) + self._write(database, statements, left)

        return self.connections.use(write) if ended else 0

    def _write(self, database: Database, statements: Sequence[str], jobs: Sequence[Values]) -> int:
        transaction = Transaction(self)
        answers = [[transaction.add(each, **job) for each in statements] for job in jobs]
        settled = transaction.settle()
        transaction.commit(database, self.lock())
        settled.log_unknown()
        announce(self.topic)
        return sum(bool(last) for *_, last in answers)


class Tally(NamedTuple):
    """How many of each kind have each status, up to `MOST_COUNTED`."""

    jobs: Counter[JobStatus]
    groups: Counter[JobStatus]
    given_up: Counter[JobStatus]


class Search(NamedTuple):
    wanted: JobFilter
    pool: str | None
    status: JobStatus | None
    kind: client_sql.Kind
    newest_first: bool
    accepts: Callable[[JobRow], bool] = lambda _: True
    """It has the last word on each job that matches."""


class Settled(NamedTuple):
    unknown_members: Rows
    marks_left: Rows

    def log_unknown(self) -> None:
        for id, handler, pool in self.unknown_members:
            log.emit(logging.ERROR, "job_outcome_unknown", pool=pool, job=id, function=handler)


class Transaction:
    """The statements of one commit. Each has a list, which is empty until the commit fills it."""

    def __init__(self, store: JobStore) -> None:
        self.statements: list[Statement] = []
        self._answers: list[Rows] = []
        self._values = store.values()

    def add(self, statement: str, **values: object) -> Rows:
        answer: Rows = []
        self.statements.append((statement, self._values | values))
        self._answers.append(answer)
        return answer

    def settle(self) -> Settled:
        """Have the dependants and the groups of the marked jobs hear of them."""
        answers = {statement: self.add(statement) for statement in node_sql.SETTLE}
        self.add(NOTIFY)
        return Settled(answers[node_sql.FIND_UNKNOWN], answers[node_sql.ANY_MARK])

    def commit(self, database: Database, lock: Lock | None) -> None:
        if self.statements:
            results = database.write(self.statements, lock)
            for answer, rows in zip(self._answers, results, strict=True):
                answer += rows


def _classes_of_pools(pools: dict[str, PoolTerms]) -> list[type]:
    subjects: list[object] = []
    for pool in list(pools.values()):
        subjects += [*pool.codec.types.values(), *pool.handlers.functions()]
    return classes_in(*subjects)


def schema_for_postgres() -> str:
    return migrations.script_for_postgres()


def _holders(draft: Draft, held: Rows) -> Holders | None:
    """`None` if a key's holder went or started just before it was read: all must be tried again."""
    holders: Holders = dict(held) if draft.keys else {}
    return None if None in holders.values() else holders


# A caller's own connection, whichever library it is from.
#
# Nothing here commits, and the library's errors reach the caller as they are. Each statement must
# return rows, since in psycopg's pipeline mode a cursor cannot tell beforehand whether it has any.


class Driver(NamedTuple):
    """If `is_async`, both functions return an awaitable."""

    run: Callable[[str, Values], Any]
    """It returns the rows."""
    address: Callable[[], Any]
    """It returns what the connection was made to, without asking the server, or else `None`."""
    is_async: bool


class _Home:
    """Where a store's tables are, for statements on connections that are not its own.

    On another database such a statement would misplace the job, or fail and so spoil the caller's
    transaction. So the first connection to each new address is asked where it leads.
    """

    def __init__(self, database: Database) -> None:
        from tasc.store.postgres import IDENTITY, PostgresDatabase

        assert isinstance(database, PostgresDatabase)
        self.identifying = IDENTITY
        self.schema = database.schema
        self.addresses = {_address_in(database.info)}


@functools.cache
def in_schema(statement: str, schema: str) -> str:
    """With the schema before each table, since the caller's `search_path` may be any."""
    return _TABLE.sub(lambda table: f"{schema}.{table[0]}", statement)


def driver_for(connection: object, is_async: bool, other_call: str) -> Driver:
    """Raises `InvalidSetting`. `other_call` is what takes a connection of the other kind."""
    driver = _driver_for(connection)
    if driver.is_async != is_async:
        kind = "an async" if driver.is_async else "a blocking"
        raise InvalidSetting("connection", ..., f"it is {kind} one, so use {other_call}")
    return driver


def _driver_for(connection: Any) -> Driver:
    kinds = connection.__class__.__mro__  # Not `type`, which for a tracer's proxy is the proxy's.
    packages = {kind.__module__.partition(".")[0] for kind in kinds}
    is_async = any(kind.__name__.startswith(("Async", "async_")) for kind in kinds)
    run: Callable[..., Any]
    address: Callable[..., Any]
    if "sqlalchemy" in packages and hasattr(connection, "execute"):
        run = _with_async_sqlalchemy if is_async else _with_sqlalchemy
        address = _address_of_async_sqlalchemy if is_async else _address_of_sqlalchemy
    elif "asyncpg" in packages and hasattr(connection, "is_in_transaction"):
        run, address, is_async = _with_asyncpg, _address_when_awaited, True
    elif "psycopg" in packages and hasattr(connection, "cursor"):
        run = _with_async_psycopg if is_async else _with_psycopg
        address = _address_when_awaited if is_async else _address_of
    elif "psycopg2" in packages and hasattr(connection, "cursor"):
        run, address = _with_psycopg2, _address_of
    elif getattr(connection, "vendor", None) == "postgresql":
        run, address = _with_django, _address_of_django
    elif any(kind.__name__.endswith(("Pool", "Engine")) for kind in kinds):
        raise InvalidSetting("connection", ..., f"{_A_POOL}; {_KINDS}")
    else:
        raise InvalidSetting("connection", ..., _KINDS)
    return Driver(
        functools.partial(run, connection), functools.partial(address, connection), is_async
    )


# Where a connection was made to


def _address_in(info: Any) -> object:
    # A hosted service may choose the database by the user or by the options.
    return info.host, info.port, info.dbname, info.user, info.options or ""


def _address_of(connection: Any) -> object:
    """That of a connection of psycopg, psycopg2 or asyncpg. The last has no public way to tell."""
    try:
        if hasattr(connection, "info"):
            return _address_in(connection.info)
        place, given = connection._addr, connection._params
        host, port = place if isinstance(place, tuple) else (place, None)
        options = (given.server_settings or {}).get("options", "")
        return host, port, given.database, given.user, options
    except AttributeError:
        return None


async def _address_when_awaited(connection: Any) -> object:
    return _address_of(connection)


def _address_of_django(connection: Any) -> object:
    connection.ensure_connection()
    return _address_of(connection.connection)


def _address_of_sqlalchemy(given: Any) -> object:
    """Raises `InvalidSetting`."""
    connection = given if hasattr(given, "dialect") else given.connection()  # Else a session.
    if connection.dialect.name != "postgresql":
        raise InvalidSetting("connection", ..., f"it is to {connection.dialect.name}; {_KINDS}")
    return _address_of(connection.connection.driver_connection) or connection.engine.url


async def _address_of_async_sqlalchemy(given: Any) -> object:
    connection = given if hasattr(given, "dialect") else await given.connection()
    return await connection.run_sync(_address_of_sqlalchemy)


# Running a statement on it


def _spelt(statement: str, values: Values, style: str) -> tuple[str, dict[str, object]]:
    from tasc.store.postgres import in_dialect

    template, names = in_dialect(statement)
    marks = {name: style.format(name=name, number=n) for n, name in enumerate(names, 1)}
    return template.format_map(marks), {name: values[name] for name in names}


def _numbered(statement: str, values: Values) -> tuple[str, list[object]]:
    text, parameters = _spelt(statement, values, "${number}")
    return text, list(parameters.values())


def _for_cursor(cursor: Any, statement: str, values: Values) -> tuple[str, object]:
    import psycopg

    if isinstance(cursor, psycopg.RawCursor | psycopg.AsyncRawCursor):
        return _numbered(statement, values)
    return _spelt(statement, values, "%({name})s")


def _as_tuples(rows: Any) -> Rows:
    return [tuple(row.values() if isinstance(row, Mapping) else row) for row in rows]


def _with_cursor(cursor: Any, statement: str, values: Values) -> Rows:
    with cursor:
        cursor.execute(*_for_cursor(cursor, statement, values))
        return _as_tuples(cursor.fetchall())


def _with_psycopg(connection: Any, statement: str, values: Values) -> Rows:
    from psycopg.rows import tuple_row

    # The caller's kind of cursor stays, since it may be what works behind their pooler.
    return _with_cursor(connection.cursor(row_factory=tuple_row), statement, values)


async def _with_async_psycopg(connection: Any, statement: str, values: Values) -> Rows:
    from psycopg.rows import tuple_row

    async with connection.cursor(row_factory=tuple_row) as cursor:
        await cursor.execute(*_for_cursor(cursor, statement, values))
        return _as_tuples(await cursor.fetchall())


def _with_psycopg2(connection: Any, statement: str, values: Values) -> Rows:
    plain = importlib.import_module("psycopg2.extensions").cursor
    return _with_cursor(connection.cursor(cursor_factory=plain), statement, values)


def _with_django(connection: Any, statement: str, values: Values) -> Rows:
    return _with_cursor(connection.cursor(), statement, values)


async def _with_asyncpg(connection: Any, statement: str, values: Values) -> Rows:
    text, parameters = _numbered(statement, values)
    return _as_tuples(await connection.fetch(text, *parameters))


def _execute(connection: Any, statement: str, values: Values) -> Any:
    import sqlalchemy

    text, parameters = _spelt(statement, values, ":{name}")
    return connection.execute(sqlalchemy.text(text), parameters)


def _with_sqlalchemy(connection: Any, statement: str, values: Values) -> Rows:
    return _as_tuples(_execute(connection, statement, values))


async def _with_async_sqlalchemy(connection: Any, statement: str, values: Values) -> Rows:
    return _as_tuples(await _execute(connection, statement, values))
