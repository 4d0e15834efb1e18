import sys

import pytest

from tests.supervisors.stage import Pooled, Stage, Threaded


def _staged(kind):
    stage = Stage(kind)
    yield stage
    stage.close()


@pytest.fixture(params=[Pooled, Threaded], ids=["pooled", "threaded"])
def stage(request):
    yield from _staged(request.param)


@pytest.fixture
def pooled():
    yield from _staged(Pooled)


@pytest.fixture
def threaded():
    yield from _staged(Threaded)


@pytest.fixture
def hasty_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)
