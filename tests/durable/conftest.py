import contextlib
import sqlite3
import threading

import psycopg
import pytest
import structlog

import tasc
from tasc.jobs.settings import DurableSettings
from tasc.testing import ManualClock
from tests.cluster.nodes import Cluster
from tests.durable.stage import HANDLERS, Order, calls
from tests.jobs.kit import START
from tests.store.stage import leave_to_manual_clock
from tests.waiting import PATIENCE, eventually


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    """A store of the test's own."""
    if request.param == "sqlite":
        return request.getfixturevalue("sqlite_url")
    return request.getfixturevalue("postgres").new_database()


@pytest.fixture
def clock():
    return ManualClock(START, patience=PATIENCE)


@pytest.fixture
def node(url, clock):
    """Starts a runtime on the manual clock, and returns its durable pool."""
    runtimes, store = [], url

    def start(size=4, name="p", clock=clock, lease="5s", url=url, **settings):
        if isinstance(clock, ManualClock):  # The test's client may have come first.
            leave_to_manual_clock(store)
        runtimes.append(rt := tasc.Runtime(url, clock=clock, lease=lease).start())
        settings = {"handlers": HANDLERS, "types": [Order], **settings}
        pool = rt.start_pool(name, size, durable=True, **settings)
        pool.runtime = rt
        return pool

    calls.clear()
    yield start
    for runtime in runtimes:
        runtime.stop(0)
    clock.advance("1000d")
    eventually(lambda: all(thread.name != "tasc-jobs" for thread in threading.enumerate()))


@pytest.fixture
def client(url):
    with tasc.Client(url, types=[Order]) as client:
        yield client


@pytest.fixture
def sql(url):
    """Runs a statement behind tasc's back, and returns its rows."""

    def run(statement):
        if url.startswith("sqlite"):
            connection = sqlite3.connect(url.removeprefix("sqlite:///"), timeout=PATIENCE)
        else:
            connection = psycopg.connect(url, autocommit=True)
        with contextlib.closing(connection):
            cursor = connection.execute(statement)
            rows = cursor.fetchall() if cursor.description else []
            connection.commit()
            return rows

    return run


@pytest.fixture
def workers(url, tmp_path):
    """Nodes that are processes. See `worker.py`."""
    cluster = Cluster(url)
    cluster.namespace, start = "tasc", cluster.start
    defaults = {"module": "tests.durable.worker", "folder": str(tmp_path), "lease": "500ms"}
    cluster.start = lambda name, **options: start(name, **defaults | options)
    with contextlib.closing(cluster):
        yield cluster


@pytest.fixture
def logs():
    with structlog.testing.capture_logs() as entries:
        yield entries
    structlog.reset_defaults()


@pytest.fixture(autouse=True)
def _exact_backoff(monkeypatch):
    """So that a test can say when a durable job's retry comes."""
    monkeypatch.setattr(DurableSettings, "JITTER", 0)
