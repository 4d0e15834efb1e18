import threading
import uuid

import pytest
import structlog

from tasc.testing import ManualClock
from tests.store.stage import Nodes
from tests.tasks.kit import START
from tests.waiting import PATIENCE, eventually


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def clock():
    return ManualClock(START, patience=PATIENCE)


@pytest.fixture
def nodes(url, clock):
    with Nodes(url, clock, uuid.uuid4().hex) as nodes:
        yield nodes
    eventually(lambda: all(thread.name != "tasc-store" for thread in threading.enumerate()))


@pytest.fixture
def logs():
    with structlog.testing.capture_logs() as entries:
        yield entries
    structlog.reset_defaults()
