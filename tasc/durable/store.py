"""The jobs of one namespace in a store, for any thread. Each call may raise `StoreError`."""

import functools
import itertools
import logging
import math
import time
from collections.abc import Iterable, Sequence

from supervisors import Clock
from tasc.durable import ids
from tasc.durable.drafts import Draft, PoolTerms
from tasc.durable.drivers import Driver, Home, driver_for
from tasc.durable.rows import JobRow
from tasc.durable.sql import queueing, reading, settling, steering
from tasc.errors import InvalidSetting
from tasc.execution.blocking import off_the_loop
from tasc.jobs.handlers import Handlers
from tasc.jobs.lifecycle import JobStatus
from tasc.jobs.settings import PoolSpec
from tasc.jobs.transaction import NO_TRANSACTIONS, Transactions
from tasc.log import log
from tasc.settings.store_url import StoreUrl
from tasc.store import migrations, news, opening
from tasc.store.connections import TIMEOUT, Connections
from tasc.store.database import Database, Lock, Rows, Statement, Values
from tasc.values.annotations import classes_in
from tasc.values.codec import Codec, to_text
from tasc.values.keys import key_part

CHANNEL = "tasc_jobs"
NOTIFY_EVERY_SECONDS = 0.02
"""A commit that notifies waits for all others that do. A node that was woken polls as often."""

Holders = dict[str, str]
"""For each job or group that wanted a key, the one that has it."""

_ANY_HANDLER = Handlers(None)
_NOT_ON_SQLITE = (
    "on SQLite an open write would hold up every node; "
    "leave it out, and queue after your transaction has committed"
)


class JobStore:
    def __init__(
        self,
        url: StoreUrl,
        namespace: str,
        types: Iterable[type] = (),
        clock: Clock | None = None,
        transactions: Transactions = NO_TRANSACTIONS,
    ) -> None:
        self.url, self.clock, self.transactions = url.pinned(), clock, transactions
        self.topic = self.url.file or self.url.secret, key_part(namespace)
        """Equal for all who use these same jobs."""
        self._pools: dict[str, PoolTerms] = {}
        # For the pools of other programs, whose nodes may know any class.
        more = functools.partial(_classes_of_pools, self._pools)
        self._codec = Codec(types, "the client's types", more, takes_any=True)
        self._notified_at = -math.inf
        self._has_taken_namespace = False
        self._home: Home | None = None
        # It must not refer to `self`, or the connections would outlast the last use of that.
        self.connect = functools.partial(
            opening.open_database, self.url, self.topic[1], clock=clock
        )
        borrowable = functools.partial(self.connect, timeout=TIMEOUT, waits_its_turn=False)
        self._connections = Connections(str(url), borrowable, is_local=url.file is not None)

    def close(self) -> None:
        self._connections.close()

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
        return {"namespace": self.topic[1], "now": now, "channel": CHANNEL, **values}

    def lock(self, is_shared: bool = False) -> Lock:
        return Lock(f"jobs {self.topic[1]}", is_shared)

    # Queueing

    def add(self, draft: Draft, may_be_there: bool = False) -> Holders:
        first = queueing.ADD_JOBS if may_be_there else queueing.ADD_JOBS_FIRST_TIME
        adding = itertools.chain([first], itertools.repeat(queueing.ADD_JOBS))

        def write(database: Database) -> Rows:
            return database.write(self._statements(draft, next(adding)), None)[-1]

        self._take_namespace()
        holders = None
        while holders is None:
            rows = self._connections.use(write)
            holders = _holders(rows if draft.keys else [])
        news.announce(self.topic)
        return holders

    def _statements(self, draft: Draft, add_jobs: str) -> list[Statement]:
        parts: list[Statement] = [
            (add_jobs, self.values(jobs=to_text(jobs))) for jobs in draft.job_batches()
        ]
        if draft.edges:
            parts.append((queueing.ADD_EDGES, self.values(edges=to_text(draft.edges))))
        if self._should_notify():
            parts.append((queueing.NOTIFY, self.values()))
        if not draft.keys:
            return parts
        keys = self._keys_of(draft)
        taking = [(queueing.FREE_KEYS, keys), (queueing.TAKE_KEYS, keys)]
        return [*taking, *parts, (queueing.KEY_HOLDERS, keys)]

    def driver(self, connection: object, is_async: bool) -> Driver:
        """Raises `InvalidSetting`."""
        if self.url.file is not None:
            raise InvalidSetting("connection", ..., _NOT_ON_SQLITE)
        if (driver := driver_for(connection)).is_async != is_async:
            remedy = "`await aqueue` or `async with`" if driver.is_async else "`queue` or `with`"
            kind = "an async" if driver.is_async else "a blocking"
            raise InvalidSetting("connection", ..., f"it is {kind} one, so use {remedy}")
        return driver

    def add_through(self, driver: Driver, draft: Draft) -> Holders:
        home = self._find_home()
        if not home.is_at(address := driver.address()):
            self._check_leads_home(address, driver.run(home.identifying, {}))
        holders = None
        while holders is None:
            rows = [driver.run(*each) for each in self._for_caller(draft, home)][-1]
            holders = _holders(rows if draft.keys else [])
        return holders

    async def aadd_through(self, driver: Driver, draft: Draft) -> Holders:
        home = self._home or await off_the_loop(self._find_home)
        if not home.is_at(address := await driver.address()):
            identity = await driver.run(home.identifying, {})
            await off_the_loop(functools.partial(self._check_leads_home, address, identity))
        holders = None
        while holders is None:
            rows = [await driver.run(*each) for each in self._for_caller(draft, home)][-1]
            holders = _holders(rows if draft.keys else [])
        return holders

    def _for_caller(self, draft: Draft, home: Home) -> list[Statement]:
        values = self._keys_of(draft) | {"notifies": int(self._should_notify())}
        values |= {"jobs": to_text(draft.jobs), "edges": to_text(draft.edges)}
        with_keys = f"{queueing.FREE_KEYS} RETURNING 1", queueing.ADD_AT_ONCE, queueing.KEY_HOLDERS
        statements = with_keys if draft.keys else [queueing.ADD_AT_ONCE]
        return [(home.qualified(each), values) for each in statements]

    def _find_home(self) -> Home:
        if self._home is None:
            self._take_namespace()
            self._home = self._connections.use(Home)
        return self._home

    def _check_leads_home(self, address: object, identity: Rows) -> None:
        """Raises `InvalidSetting`."""
        home = self._find_home()
        if identity != self.read(home.identifying):
            raise InvalidSetting(
                "connection",
                ...,
                f"it leads to another database or server than the store, {self.url}; pass a "
                "connection to that, or leave it out and queue after your commit",
            )
        home.note_address(address)

    def _take_namespace(self) -> None:
        if not self._has_taken_namespace:
            namespace, clock = self.topic[1], self.clock
            self._connections.use(lambda db: opening.take_namespace(db, namespace, clock, False))
            self._has_taken_namespace = True

    def _keys_of(self, draft: Draft) -> dict[str, object]:
        return self.values(keys=to_text(draft.key_rows()))

    def _should_notify(self) -> bool:
        if self.url.file is not None or time.monotonic() < self._notified_at + NOTIFY_EVERY_SECONDS:
            return False
        self._notified_at = time.monotonic()
        return True

    # Reading

    def read(self, statement: str, **values: object) -> Rows:
        return self._connections.use(lambda db: db.read(statement, self.values(**values)))

    def rows(self, statement: str, **values: object) -> list[JobRow]:
        return [JobRow(*row) for row in self.read(statement, **values)]

    def find(self, id: object) -> JobRow | None:
        found = None if (id := ids.read_id(id)) is None else self.rows(reading.JOB, id=id)
        return found[0] if found else None

    def overview(
        self, pool: str | None, status: JobStatus | None, limit: int, before: str = ids.HIGHEST
    ) -> list[JobRow]:
        """The newest jobs and groups, without their arguments and results."""
        page = {"limit": limit, "start": before}
        rows = self.rows(reading.glance(pool is not None, status), pool=pool, **page)
        if len(rows) < limit:
            pools = self.pools() if pool is None else [pool]
            pages = (self.rows(reading.overview(status), pool=each, **page) for each in pools)
            rows = sorted(itertools.chain(*pages), key=lambda row: row.id, reverse=True)
        return rows[:limit]

    def pools(self) -> list[str]:
        names = [""]
        while name := self.read(reading.NEXT_POOL, after=names[-1])[0][0]:
            names.append(name)
        return sorted(names[1:])

    def tally(self, pool: str) -> dict[JobStatus, int]:
        """How many jobs and groups have each status, up to `MOST_COUNTED`."""
        counts: dict[str, int] = dict(self.read(reading.TALLY, pool=pool))
        counts["doing"] += counts.pop("open")
        return {JobStatus(status): count for status, count in counts.items()}

    def count_waiting(self) -> int:
        return int(self.read(reading.COUNT_WAITING)[0][0])

    def is_paused(self, pool: str) -> bool:
        return bool(self.read(reading.IS_PAUSED, pool=pool))

    # Steering

    def set_paused(self, pool: str, is_paused: bool) -> None:
        self.steer([steering.SET_PAUSED], pool=pool, paused=int(is_paused))

    def abort(self, row: JobRow, reason: str) -> None:
        """A job, or the members of a group."""
        rows = self.rows(reading.MEMBERS, id=row.id) if row.handler is None else [row]
        waits = (each.late_return_timeout(self.terms(each.pool).defaults) for each in rows)
        self.steer(steering.ABORT, id=row.id, reason=reason, wait=max(waits, default=0.0))

    def steer(self, statements: Sequence[str], **values: object) -> bool:
        """Run them and settle what follows. Says whether the last one returned a row."""
        if tuple(statements) in steering.REVIVABLE:
            return self._revive(tuple(statements), [self.values(**values)])
        return self._commit([(each, self.values(**values)) for each in statements])

    def steer_each(self, statements: Sequence[str], ids: Sequence[str], **values: object) -> None:
        """For several jobs in one commit."""
        jobs = [self.values(id=id, **values) for id in ids]
        if tuple(statements) in steering.REVIVABLE:
            self._revive(tuple(statements), jobs)
        else:
            self._commit([(each, job) for job in jobs for each in statements])

    def _commit(self, statements: list[Statement]) -> bool:
        return self._connections.use(lambda database: self._write(database, statements))

    def _revive(self, statements: tuple[str, ...], jobs: Sequence[Values]) -> bool:
        """Retry or resume them, each only once. Says whether the last one was.

        A connection may drop before or after the commit. Only a job's history can tell which.
        """
        checks = [(steering.REVIVABLE[statements], job) for job in jobs]
        histories = self._connections.use(lambda database: database.write(checks, None))
        ended = [(job, history) for job, history in zip(jobs, histories, strict=True) if history]
        was_sent = False

        def has_moved_on(database: Database, job: Values, history: Rows) -> bool:
            # Under the lock, which a first try that is still under way holds.
            [now] = database.write([(steering.HISTORY, job)], self.lock())
            return bool(now) and now != history

        def write(database: Database) -> bool:
            nonlocal was_sent
            left = [
                job for job, then in ended if not (was_sent and has_moved_on(database, job, then))
            ]
            if not left:
                news.announce(self.topic)
                return True
            was_sent = True
            return self._write(database, [(each, job) for job in left for each in statements])

        return bool(ended) and self._connections.use(write)

    def _write(self, database: Database, statements: list[Statement]) -> bool:
        settle = [(each, self.values()) for each in (*settling.SETTLE, queueing.NOTIFY)]
        results = database.write([*statements, *settle], self.lock())
        log_unknown(results[len(statements) + settling.UNKNOWN_MEMBERS])
        news.announce(self.topic)
        return bool(results[len(statements) - 1])


def _classes_of_pools(pools: dict[str, PoolTerms]) -> list[type]:
    subjects: list[object] = []
    for pool in list(pools.values()):
        subjects += [*pool.codec.types.values(), *pool.handlers.functions()]
    return classes_in(*subjects)


def schema_for_postgres() -> str:
    return migrations.script_for_postgres()


def log_unknown(members: Rows) -> None:
    for id, handler, pool in members:
        log.emit(logging.ERROR, "job_outcome_unknown", pool=pool, job=id, function=handler)


def _holders(rows: Rows) -> Holders | None:
    """`None` if a key's holder went just before it was read, so that all must be tried again."""
    return None if any(holder is None for _, holder in rows) else dict(rows)
