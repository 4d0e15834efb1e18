import sys
import threading

import pytest
import structlog

import tasc
from supervisors import ActorSystem
from tasc.testing import ManualClock
from tests.jobs.kit import START, Gate
from tests.waiting import PATIENCE, eventually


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
def new_pool(clock):
    """Makes pools on the manual clock, or with `clock=None` on the real one."""
    pools = []

    def make(size=4, **settings):
        pools.append(tasc.Pool(size, **{"clock": clock, **settings}))
        return pools[-1]

    yield make
    for pool in pools:
        pool.stop(0)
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
