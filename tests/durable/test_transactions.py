"""Queueing in the caller's own transaction, through each library that it may come from."""

import asyncio
import contextlib
import sys
from concurrent.futures import ThreadPoolExecutor

import asyncpg
import psycopg
import psycopg.rows
import psycopg2
import psycopg2.extras
import pytest
import sqlalchemy
import sqlalchemy.ext.asyncio
import sqlalchemy.orm

import tasc
from tests.cli.programs import run
from tests.durable.stage import Order, on_postgres
from tests.jobs.kit import echo
from tests.waiting import PATIENCE, eventually

pytestmark = on_postgres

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


@pytest.mark.parametrize("kind", ["psycopg", "psycopg2", "connection", "session"])
def test_jobs_exist_if_and_only_if_the_caller_commits(client, node, url, kind):
    pool = client.pool("p")
    with blocking(kind, url) as connection:
        for end in (connection.rollback, connection.commit):
            job = pool.queue(echo, (TEXT,), key=TEXT, connection=connection)
            assert pool.queue(echo, key=TEXT, connection=connection) == job
            with pool.group(key=TEXT, connection=connection) as group:
                group.queue(echo, (group.queue(echo, (job,)),))
            with pool.batch(connection):
                last = pool.submit(echo, Order(1))
            assert (pool.jobs(), job.status, job.done()) == ([], "queued", False)
            end()
    node(clock=None)
    assert (group.result(PATIENCE), last.result(PATIENCE)) == ([TEXT, TEXT], Order(1))
    assert len(pool.jobs()) == 4


@pytest.mark.parametrize("kind", ["asyncpg", "psycopg", "session"])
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
            return await pool.aqueue(echo, key="k", connection=connection)

    with psycopg.connect(url) as connection, connection.pipeline():
        job = pool.queue(echo, key="k", connection=connection)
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
        assert pool.queue(echo, key="held", connection=connection) == held
        child = pool.queue(echo, ("child",), after_done=held, connection=connection, retention="1h")
        pool.resume()
        eventually(lambda: pool.jobs() == [])
        assert pool.queue(echo, (1,), retention="1h").result(PATIENCE) == 1
    assert child.result(PATIENCE) == "child"


@pytest.mark.parametrize("commits", [False, True])
def test_a_repeat_waits_for_the_transaction_that_has_its_key(client, url, sql, commits):
    pool = client.pool("p")
    with psycopg.connect(url) as connection, ThreadPoolExecutor() as threads:
        first = pool.queue(echo, key="k", connection=connection)
        repeat = threads.submit(pool.queue, echo, key="k")
        eventually(lambda: sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
        (connection.commit if commits else connection.rollback)()
        assert (repeat.result() == first, pool.jobs()) == (commits, [repeat.result()])


def test_what_is_no_connection_is_refused(client, url):
    for thing in (url, sqlalchemy.create_engine("sqlite://")):
        with pytest.raises(tasc.InvalidSetting, match="pass a psycopg") as caught:
            client.pool("p").queue(echo, connection=thing)
        assert "hunter2" not in str(caught.value)
