import uuid

import pytest

import tasc
from tasc.testing import ManualClock
from tests.console.stage import START
from tests.waiting import PATIENCE


@pytest.fixture(params=["sqlite_url", "postgres_url"])
def url(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def clock():
    return ManualClock(START, patience=PATIENCE)


@pytest.fixture
def new_node(url, clock):
    """Starts runtimes that share a namespace and the manual clock."""
    namespace, nodes = uuid.uuid4().hex, []

    def start(name):
        nodes.append(tasc.Runtime(url, namespace=namespace, node=name, clock=clock, lease="1h"))
        return nodes[-1].start()

    yield start
    for each in nodes:
        each.stop(0)
