"""Queueing in the caller's own transaction, through each library that it may come from."""

import asyncio
import contextlib
import functools
import sys
import urllib.parse

import asyncpg
import psycopg
import psycopg.rows
import psycopg.sql
import psycopg2
import psycopg2.extras
import psycopg2.pool
import pytest
import sqlalchemy
import sqlalchemy.ext.asyncio
import sqlalchemy.orm

import tasc
from tests.cli.programs import run
from tests.cluster.proxy import Proxy
from tests.durable.stage import Order, calls, note, on_postgres
from tests.jobs.kit import echo, times_of, work
from tests.postgres import Postgres
from tests.waiting import PATIENCE, eventually

pytestmark = on_postgres

BLOCKING = ["psycopg", "psycopg2", "connection", "session"]
ASYNC = ["asyncpg", "psycopg", "session"]
TEXT = "100% :now $1 %s {id} ' \\ é"
DJANGO = """
import sys, urllib.parse, django, tasc
from django.conf import settings
url = urllib.parse.urlsplit(sys.argv[1])
parts = dict(NAME=url.path[1:], USER=url.username, PASSWORD=url.password, HOST=url.hostname)
engine = dict(ENGINE="django.db.backends.postgresql", PORT=url.port)
settings.configure(DATABASES={"default": parts | engine})
django.setup()
from django.db import connection, transaction
pool = tasc.Client(sys.argv[1]).pool("p")
for text in ("rolled back", "committed %s"):
    with transaction.atomic():
        pool.queue("echo", (text,), key="k", connection=connection)
        assert pool.jobs() == []
        transaction.set_rollback(text == "rolled back")
pool.queue("echo", ("no transaction",), connection=connection)
"""


@contextlib.contextmanager
def blocking(kind, url):
    if kind == "psycopg":
        connection = psycopg.connect(url, row_factory=psycopg.rows.dict_row)
    elif kind == "psycopg2":
        connection = psycopg2.connect(url, cursor_factory=psycopg2.extras.RealDictCursor)
    else:
        address = url.replace("postgresql:", "postgresql+psycopg:")
        engine = sqlalchemy.create_engine(address, poolclass=sqlalchemy.NullPool)
        connection = sqlalchemy.orm.Session(engine) if kind == "session" else engine.connect()
    with contextlib.closing(connection):
        yield connection


@contextlib.asynccontextmanager
async def in_transaction(kind, url):
    if kind == "asyncpg":
        connection = await asyncpg.connect(url)
        transaction = connection.transaction()
    elif kind == "psycopg":
        connection = await psycopg.AsyncConnection.connect(url)
        transaction = connection.transaction()
    else:
        address = url.replace("postgresql:", "postgresql+asyncpg:")
        engine = sqlalchemy.ext.asyncio.create_async_engine(address, poolclass=sqlalchemy.NullPool)
        connection = sqlalchemy.ext.asyncio.AsyncSession(engine)
        transaction = connection.begin()
    try:
        async with transaction:
            yield connection
    finally:
        await connection.close()


@pytest.mark.parametrize("kind", BLOCKING)
def test_jobs_exist_if_and_only_if_the_caller_commits(client, node, url, kind):
    pool = client.pool("p")
    with blocking(kind, url) as connection:
        for end in (connection.rollback, connection.commit):
            job = pool.queue(echo, (TEXT,), key=TEXT, connection=connection)
            repeat = pool.queue(echo, key=TEXT, connection=connection)
            with pool.group(key=TEXT, connection=connection) as group:
                group.queue(echo, (group.queue(echo, (job,)),))
            with pool.batch(connection):
                last = pool.submit(echo, Order(1))
            assert (pool.jobs(), job.status, job.done()) == ([], "queued", False)
            end()
    node(clock=None)
    assert (group.result(PATIENCE), last.result(PATIENCE)) == ([TEXT, TEXT], Order(1))
    assert (repeat.result(PATIENCE), repeat.id) == (TEXT, job.id)
    assert len(pool.jobs()) == 4


@pytest.mark.parametrize("kind", ASYNC)
def test_so_it_is_for_async_connections(client, node, url, kind):
    pool = client.pool("p")
    node(clock=None)

    async def main():
        for commits in (False, True):
            with contextlib.suppress(KeyError):
                async with in_transaction(kind, url) as connection:
                    job = await pool.aqueue(echo, (TEXT,), key=TEXT, connection=connection)
                    async with pool.group(connection=connection) as group:
                        group.queue(echo, (job,))
                    with pytest.raises(tasc.InvalidSetting, match="await aqueue"):
                        pool.queue(echo, connection=connection)
                    assert await pool.ajobs() == []
                    if not commits:
                        raise KeyError
        assert await group == [TEXT]

    asyncio.run(asyncio.wait_for(main(), PATIENCE))
    assert len(pool.jobs()) == 2


def test_a_key_is_taken_once_in_psycopgs_pipeline_mode(client, url):
    pool = client.pool("p")

    async def in_async_pipeline():
        async with await psycopg.AsyncConnection.connect(url) as connection, connection.pipeline():
            return await pool.aqueue(echo, once="k", connection=connection)

    with psycopg.connect(url) as connection, connection.pipeline():
        job = pool.queue(echo, once="k", connection=connection)
    assert pool.jobs() == [job] == [asyncio.run(in_async_pipeline())]


def test_so_it_is_under_django(client, url):
    done = run(sys.executable, "-c", DJANGO, url)
    assert done.stderr == ""
    assert [job.args for job in client.pool("p").jobs()] == [("committed %s",), ("no transaction",)]


def test_an_open_transaction_holds_up_no_node(client, node, url):
    client.pool("p").pause()  # Else the job could end, and free its key, before the repeat.
    pool = node(clock=None, keep="0s")
    held = pool.queue(echo, key="held")
    with psycopg.connect(url) as connection:
        connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        again = pool.queue(echo, ("again",), key="held", connection=connection, retention="1h")
        child = pool.queue(echo, ("child",), after_done=held, connection=connection, retention="1h")
        pool.resume()
        eventually(lambda: pool.jobs() == [])
        assert pool.queue(echo, (1,), retention="1h").result(PATIENCE) == 1
    assert (child.result(PATIENCE), again.result(PATIENCE)) == ("child", "again")


@pytest.mark.parametrize("commits", [False, True])
def test_an_open_transaction_holds_up_no_repeat_of_its_key(client, node, url, commits):
    pool = client.pool("p")
    with psycopg.connect(url) as connection:
        first = pool.queue(echo, ("first",), key="k", connection=connection)
        repeat = pool.queue(echo, ("repeat",), key="k")
        (connection.commit if commits else connection.rollback)()
    node(clock=None)
    assert repeat.result(PATIENCE) == "repeat"
    assert not commits or (first.result(PATIENCE), first.id) == ("repeat", repeat.id)
    assert pool.jobs() == [repeat]


def test_transactions_may_want_two_keys_in_opposite_orders(client, node, url, clock, sql):
    pool = node(keep="1m")
    with psycopg.connect(url) as one, psycopg.connect(url) as other:
        jobs = [
            pool.queue(note, (page,), key=page, connection=connection, delay="1s")
            for connection, page in [(one, "a"), (other, "b"), (one, "b"), (other, "a")]
        ]
        children = [pool.queue(echo, (job,), connection=other) for job in jobs]
    eventually(lambda: not sql("SELECT 1 FROM tasc_job_want"))
    clock.advance("1s")
    assert [job.result(PATIENCE) for job in jobs + children] == [*"abba"] * 2
    assert (sorted(calls), len({job.id for job in jobs}), len(pool.jobs())) == (["a", "b"], 2, 6)
    clock.advance("2h")
    tables = "tasc_job", "tasc_job_key", "tasc_job_edge"
    assert [sql(f"SELECT 1 FROM {table}") for table in tables] == [[]] * 3


def test_a_key_that_awaits_its_grant_is_found_by_a_later_queue(client, url):
    pool = client.pool("p")
    with psycopg.connect(url) as connection, pool.batch(connection):
        jobs = [pool.queue(echo, once="k") for _ in range(2)]
    assert jobs == [pool.queue(echo, once="k")] * 2
    assert pool.jobs("queued") == jobs[:1]


def test_a_repeat_from_a_transaction_steers_and_fails_as_its_holder(client, node, url, clock):
    pool = client.pool("p")
    with psycopg.connect(url) as connection:
        repeat = pool.queue(echo, key="k", connection=connection)
        child, own_id = pool.queue(echo, after=repeat, connection=connection), repeat.id
        holder = pool.queue(echo, key="k", delay="1h")
    node()
    clock.advance()
    assert pool.job(own_id) == holder
    assert repeat.cancel()
    clock.advance()  # The node tells the repeat's dependants.
    assert [pool.job(each.id).status for each in (holder, child)] == ["cancelled"] * 2


def test_of_two_groups_that_want_one_key_only_the_first_runs(client, node, url):
    pool, groups, members = client.pool("p"), [], []
    with psycopg.connect(url) as one, psycopg.connect(url) as other:
        for name, connection in ("one", one), ("other", other):
            with pool.group(key="k", connection=connection) as group:
                members.append(group.queue(note, (name,)))
            groups.append(group)
    node(clock=None)
    assert [group.result(PATIENCE) for group in groups] == [["one"], ["one"]]
    assert (calls, groups[0].id, members[1].status) == (["one"], groups[1].id, "cancelled")


def test_debounced_jobs_from_transactions_run_once_with_the_last_arguments(
    client, node, url, clock, sql
):
    pool = node()
    with psycopg.connect(url) as slow, psycopg.connect(url) as quick:
        jobs = [
            pool.queue(note, (n,), key="k", debounce="5s", connection=connection)
            for n, connection in enumerate([slow, quick, quick])
        ]
        quick.commit()
        eventually(lambda: not sql("SELECT 1 FROM tasc_job_want"))
    eventually(lambda: not sql("SELECT 1 FROM tasc_job_want"))
    clock.advance("5s")
    assert ([job.result(PATIENCE) for job in jobs], calls) == ([2, 2, 2], [2])


def test_a_debounced_job_from_a_transaction_follows_one_that_runs(client, node, url, clock, sql):
    pool = node()
    first = pool.queue(work, (10, "old"), key="k", debounce="1s")
    with psycopg.connect(url) as connection:
        second = pool.queue(work, (1, "new"), key="k", debounce="1s", connection=connection)
        clock.advance("2s")
    eventually(lambda: not sql("SELECT 1 FROM tasc_job_want"))
    clock.advance("1m")
    assert (first.result(0), second.result(0), times_of(second, "doing")) == ("old", "new", [11])


def test_a_partition_keeps_the_order_of_a_transaction_and_is_not_held_up_by_it(node, url):
    pool = node(clock=None)
    with psycopg.connect(url) as connection:
        pool.queue(note, (1,), partition="a", key="k", connection=connection)
        last = pool.queue(note, (2,), partition="a", connection=connection)
        pool.queue(note, (0,), partition="a").result(PATIENCE)
    last.result(PATIENCE)
    assert calls == [0, 1, 2]


def test_what_is_no_connection_is_refused(client, url):
    for thing in (url, sqlalchemy.create_engine("sqlite://")):
        with pytest.raises(tasc.InvalidSetting, match="pass a psycopg") as caught:
            client.pool("p").queue(echo, connection=thing)
        assert "hunter2" not in str(caught.value)


def execute(connection, statement):
    """On any connection. The result can be awaited if that is an async one."""
    if "sqlalchemy" in type(connection).__module__:
        return connection.execute(sqlalchemy.text(statement))
    if hasattr(connection, "execute"):
        return connection.execute(statement)
    return connection.cursor().execute(statement)


def test_a_pool_or_an_engine_is_refused(client, url):
    pool, address = client.pool("p"), url.replace("postgresql:", "postgresql+asyncpg:")

    async def main():
        async with asyncpg.create_pool(url, min_size=1) as connections:
            for thing in connections, sqlalchemy.ext.asyncio.create_async_engine(address):
                with pytest.raises(tasc.InvalidSetting, match="outside your transaction"):
                    await pool.aqueue(echo, connection=thing)
            async with connections.acquire() as connection:
                return await pool.aqueue(echo, connection=connection)

    with pytest.raises(tasc.InvalidSetting, match="outside your transaction"):
        pool.queue(echo, connection=psycopg2.pool.SimpleConnectionPool(0, 1, url))
    engine = sqlalchemy.create_engine("sqlite://", poolclass=sqlalchemy.NullPool)
    with engine.connect() as connection, pytest.raises(tasc.InvalidSetting, match="is to sqlite"):
        pool.queue(echo, connection=connection)
    job = asyncio.run(main())
    assert pool.jobs() == [job]


@pytest.fixture(params=["empty", "another store", "namesake"])
def elsewhere(request, postgres, url):
    if request.param == "namesake":
        with Postgres() as server:
            with psycopg.connect(server.url(), autocommit=True) as connection:
                connection.execute(f"CREATE DATABASE {(name := url.rpartition('/')[2])}")
            with tasc.Client(server.url(name)) as client:
                client.nodes()
            yield server.url(name)
        return
    other = postgres.new_database()
    if request.param == "another store":
        with tasc.Client(other) as client:
            client.nodes()
    yield other


def test_a_connection_to_another_database_is_refused_and_stays_usable(client, elsewhere):
    pool = client.pool("p")

    async def refuse_async(kind):
        async with in_transaction(kind, elsewhere) as connection:
            with pytest.raises(tasc.InvalidSetting, match="another database or server"):
                await pool.aqueue(echo, connection=connection)
            await execute(connection, "SELECT 1")

    for kind in BLOCKING:
        with blocking(kind, elsewhere) as connection:
            with pytest.raises(tasc.InvalidSetting, match="another database or server") as caught:
                pool.queue(echo, key="k", connection=connection)
            execute(connection, "SELECT 1")
            connection.commit()
    for kind in ASYNC:
        asyncio.run(refuse_async(kind))
    with tasc.Client(elsewhere) as other:
        assert pool.jobs() == other.pool("p").jobs() == []
    assert "hunter2" not in str(caught.value)


def test_another_way_to_the_store_is_asked_once_and_a_job_is_then_one_statement(
    client, postgres, url
):
    def statements_of(queue):
        proxy.sent.clear()
        queue()
        sent = b"".join(proxy.sent)
        return sent.count(b"pg_postmaster_start_time"), sent.count(b"tasc_job (")

    def through(kind, pool):
        with blocking(kind, proxy.url) as connection:
            pool.queue(echo, connection=connection)

    async def through_async(kind, pool):
        async with in_transaction(kind, proxy.url) as connection:
            await pool.aqueue(echo, connection=connection)

    with Proxy(postgres, url) as proxy:
        pool = client.pool("p")
        assert statements_of(lambda: through("psycopg", pool)) == (1, 1)
        for kind in BLOCKING:
            assert statements_of(functools.partial(through, kind, pool)) == (0, 1)
        for kind in ASYNC:
            queue = functools.partial(asyncio.run, through_async(kind, pool))
            assert statements_of(queue) == (0, 1)
        with tasc.Client(proxy.url) as same_way:
            same_way.pool("p").queue(echo)
            assert statements_of(lambda: through("psycopg", same_way.pool("p"))) == (0, 1)


@pytest.mark.parametrize("schema", ["jobs", 'Odd %s :x {y} "$1".'])
def test_the_callers_search_path_cannot_misroute_a_job(client, url, sql, schema):
    client.nodes()  # So there are tables in `public` too.
    with psycopg.connect(url) as connection:
        connection.execute(
            psycopg.sql.SQL("CREATE SCHEMA {}").format(psycopg.sql.Identifier(schema))
        )

    def add(connection, kind):
        with pool.group(key=kind, connection=connection) as group:
            group.queue(echo, (group.queue(echo),))

    async def add_async(kind):
        async with in_transaction(kind, url) as connection:
            await pool.aqueue(echo, key=kind, connection=connection)

    with tasc.Client(f"{url}?schema={urllib.parse.quote(schema)}") as apart:
        pool = apart.pool("p")
        for kind in BLOCKING:
            with blocking(kind, url) as connection:
                add(connection, kind)
                connection.commit()
        for kind in ASYNC:
            asyncio.run(add_async(kind))
        assert len(pool.jobs()) == 2 * len(BLOCKING) + len(ASYNC)
    assert sql("SELECT id FROM tasc_job UNION ALL SELECT job FROM tasc_job_key") == []


@pytest.mark.parametrize("cursor", ["Cursor", "ClientCursor", "RawCursor"])
@pytest.mark.parametrize("rows", [psycopg.rows.scalar_row, psycopg.rows.class_row(Order)])
def test_any_row_or_cursor_factory_will_do(client, url, cursor, rows):
    pool = client.pool("p")

    async def repeat():
        options = {"row_factory": rows, "cursor_factory": getattr(psycopg, f"Async{cursor}")}
        async with await psycopg.AsyncConnection.connect(url, **options) as connection:
            return await pool.aqueue(echo, once=TEXT, connection=connection)

    with psycopg.connect(url, row_factory=rows, cursor_factory=getattr(psycopg, cursor)) as db:
        job = pool.queue(echo, (TEXT,), once=TEXT, connection=db)
    assert pool.jobs() == [job] == [asyncio.run(repeat())]
