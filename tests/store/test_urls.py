"""The DATABASE_URL that an application already has."""

import psycopg
import pytest
from psycopg.conninfo import conninfo_to_dict

import tasc
from tasc.options import read_url
from tests.postgres import Postgres
from tests.waiting import PATIENCE


def jobs_in(url, table="tasc_job"):
    with psycopg.connect(url) as connection:
        return connection.execute(f"SELECT count(*) FROM {table}").fetchone()[0]


def test_each_form_reaches_the_same_store(postgres):
    url = postgres.new_database()
    rest = url.partition("://")[2]
    forms = [
        f"postgres://{rest}?sslmode=prefer&supa=base-pooler.x",
        f"postgresql+psycopg://{rest}",
        f"postgresql+psycopg2://{rest}?",
        f"postgresql+asyncpg://{rest}?ssl=prefer&prepared_statement_cache_size=0&timeout=9",
        f"postgresql://{rest}?schema=public&pgbouncer=true&connection_limit=1&pool_timeout=0",
    ]
    for form in forms:
        with tasc.Client(form) as client:
            client.pool("p").queue("send")
    assert jobs_in(url) == len(forms)


@pytest.mark.parametrize(
    ("query", "options"),
    [
        ("ssl=true", {"sslmode": "require"}),
        ("ssl=False", {"sslmode": "disable"}),
        ("ssl=verify-full", {"sslmode": "verify-full"}),
        ("ssl=true&sslmode=verify-ca", {"sslmode": "verify-ca"}),
        ("sslmode=no-verify", {"sslmode": "require"}),
        ("sslaccept=strict", {"sslmode": "verify-full", "sslrootcert": "system"}),
        ("sslcert=ca.pem&sslaccept=strict", {"sslmode": "verify-full", "sslrootcert": "ca.pem"}),
        (
            "timeout=3&schema=a&application_name=b%20c",
            {"connect_timeout": "3", "application_name": "b c"},
        ),
        ("options=-c+search_path%3Dapp", {"options": "-c search_path=app"}),
        ("options=-c%20timezone%3DUTC+3", {"options": "-c timezone=UTC+3"}),
        ("host=a:1&host=b:2", {"host": "a,b", "port": "1,2"}),
        ("host=a&host=b&port=3", {"host": "a,b", "port": "3"}),
        ("host=/cloudsql/project:region:1", {"host": "/cloudsql/project:region:1"}),
    ],
)
def test_an_option_with_a_meaning_reaches_libpq(query, options):
    url = read_url(f"postgresql:///db?{query}")
    assert conninfo_to_dict(url.for_libpq()) == {"dbname": "db", **options}


@pytest.mark.parametrize(("key", "meant"), [("sslmod", "sslmode"), ("shema", "schema")])
def test_a_misspelt_option_is_refused_with_the_nearest(key, meant):
    with pytest.raises(tasc.InvalidSetting, match=f"did you mean '{meant}'"):
        tasc.Client(f"postgresql://127.0.0.1/db?{key}=require")


@pytest.mark.parametrize("path", ["app", "app,public", "app%2Cpublic"])
def test_the_first_name_of_a_current_schema_is_taken(path):
    assert read_url(f"postgresql:///db?currentSchema={path}").schema == "app"


def test_a_declared_pooler_takes_no_lock():
    assert read_url("postgresql:///db?pgbouncer=true").lease_only
    assert not read_url("postgresql:///db?pgbouncer=false").lease_only


def test_a_schema_holds_behind_a_pooler_and_must_exist(pgbouncer):
    url = f"{pgbouncer.url}?schema=jobs&pgbouncer=true"
    with pytest.raises(tasc.StoreError, match="create the schema"):
        tasc.Runtime(url).start()
    with psycopg.connect(pgbouncer.direct_url) as connection:
        connection.execute("CREATE SCHEMA jobs")
    with tasc.Runtime(url) as rt:
        pool = rt.start_pool("p", durable=True, handlers={"abs": abs})
        assert pool.queue("abs", (-1,)).result(PATIENCE) == 1
    assert jobs_in(pgbouncer.direct_url, "jobs.tasc_job") == 1


@pytest.mark.parametrize("query", ["", "?target_session_attrs=any"])
def test_of_several_hosts_the_writable_one_is_chosen(postgres, query):
    url = postgres.new_database()
    name = url.rpartition("/")[2]
    with Postgres() as standby:
        with psycopg.connect(standby.url(), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
            connection.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
        with tasc.Client(url.replace("@", f"@127.0.0.1:{standby.port},") + query) as client:
            client.pool("p").queue("send")
    assert jobs_in(url) == 1
