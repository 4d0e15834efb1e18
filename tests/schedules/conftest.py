import pytest

import tasc
from tasc.testing import ManualClock
from tests.schedules.stage import START


@pytest.fixture
def clock():
    return ManualClock(START)


@pytest.fixture
def rt(clock):
    with tasc.Runtime(clock=clock, stop_timeout="0s") as runtime:
        yield runtime
