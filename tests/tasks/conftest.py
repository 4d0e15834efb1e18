import threading
import uuid

import pykka
import pytest
import structlog

import tasc
from supervisors import Actor, ActorSystem, Child
from tasc.testing import ManualClock
from tests.tasks.kit import START, Inbox
from tests.waiting import eventually


@pytest.fixture(autouse=True)
def _no_thread_is_left():
    before, shared = set(threading.enumerate()), ActorSystem.default().workers
    yield
    pykka.ActorRegistry.stop_all()
    eventually(
        lambda: all(
            thread in before or getattr(thread, "workers", None) is shared
            for thread in threading.enumerate()
        )
    )


def pytest_generate_tests(metafunc):
    if "new_runtime" in metafunc.fixturenames:
        in_memory = metafunc.definition.get_closest_marker("in_memory")
        homes = ["memory"] if in_memory else ["memory", "sqlite", "postgres"]
        metafunc.parametrize("new_runtime", homes, indirect=True)


@pytest.fixture
def new_runtime(request):
    """Makes a runtime that shares nothing with any other. It takes `Runtime`'s keywords."""
    if request.param == "memory":
        return tasc.Runtime
    url = request.getfixturevalue(f"{request.param}_url")
    # No test here is about leases, and some stall the whole process.
    return lambda **more: tasc.Runtime(url, namespace=uuid.uuid4().hex, lease="1m", **more)


@pytest.fixture
def clock():
    return ManualClock(START)


@pytest.fixture
def rt(new_runtime, clock):
    runtime = new_runtime(clock=clock).start()
    yield runtime
    runtime.stop(0)
    clock.advance("1000d")  # Lets the calls that play hung return.


@pytest.fixture
def logs():
    with structlog.testing.capture_logs() as entries:
        yield entries
    structlog.reset_defaults()


@pytest.fixture(params=["pooled", "threading", "supervised pooled", "supervised threading"])
def inbox(request, rt):
    """A subscriber of each kind in turn."""
    inbox = Inbox(Actor if "pooled" in request.param else pykka.ThreadingActor)
    if "supervised" in request.param:
        inbox.ref = rt.start_child(Child("inbox", inbox.actor_class, restart="transient"))
        yield inbox
    else:
        ref = inbox.start().ref
        yield inbox
        ref.stop()  # Or it would keep the process alive.
