import sys
import threading
import uuid

import pytest
import structlog

import tasc
from supervisors import ActorSystem
from tasc.jobs.settings import DurableSettings
from tasc.testing import ManualClock
from tests.jobs.kit import START, Gate, lists_what_it_is_given
from tests.waiting import PATIENCE, eventually


def pytest_generate_tests(metafunc):
    marks = {mark.name for mark in metafunc.definition.iter_markers()}
    if "url" in metafunc.fixturenames and "every_store" in marks and "in_memory" not in marks:
        metafunc.parametrize("url", ["memory", "sqlite", "postgres"], indirect=True)


@pytest.fixture
def url(request):
    """`None` in memory, which is where a test runs unless it is marked `every_store`."""
    kind = getattr(request, "param", "memory")
    return None if kind == "memory" else request.getfixturevalue(f"{kind}_url")


@pytest.fixture(autouse=True)
def _no_thread_is_left():
    before, shared = set(threading.enumerate()), ActorSystem.default().workers
    yield
    eventually(
        lambda: all(
            thread in before
            or thread.name == "actor-timers"
            or getattr(thread, "workers", None) is shared
            for thread in threading.enumerate()
        )
    )


@pytest.fixture
def clock():
    return ManualClock(START, patience=PATIENCE)


@pytest.fixture
def new_pool(clock, url):
    """Makes pools on the manual clock, or with `clock=None` on the real one."""
    pools, runtimes, namespace = [], {}, uuid.uuid4().hex

    def make(size=4, *, clock=clock, **settings):
        if url is None:
            pools.append(tasc.Pool(size, clock=clock, **settings))
            return pools[-1]
        if clock not in runtimes:
            runtimes[clock] = tasc.Runtime(url, namespace=namespace, clock=clock).start()
        name = f"pool {len(pools)}"
        pool = runtimes[clock].start_pool(name, size, durable=True, handlers=[], **settings)
        pools.append(lists_what_it_is_given(pool))
        return pool

    yield make
    for pool in pools:
        pool.stop(0)
    for runtime in runtimes.values():
        runtime.stop(0)
    clock.advance("1000d")  # Lets the calls that play hung return.


@pytest.fixture
def pool(new_pool):
    return new_pool()


@pytest.fixture
def gate(new_pool):
    gate = Gate()
    yield gate
    gate.open()


@pytest.fixture
def logs():
    with structlog.testing.capture_logs() as entries:
        yield entries
    structlog.reset_defaults()


@pytest.fixture
def hasty_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


@pytest.fixture(autouse=True)
def _exact_backoff(monkeypatch):
    """So that a test can say when a durable job's retry comes."""
    monkeypatch.setattr(DurableSettings, "JITTER", 0)
