import pytest

import tasc


@pytest.fixture
def rt():
    with tasc.Runtime(stop_timeout="0s") as runtime:
        yield runtime
