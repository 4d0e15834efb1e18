import pytest
import structlog

import tasc


@pytest.fixture(params=["memory", "sqlite"])
def rt(request, sqlite_url):
    runtime = tasc.Runtime(sqlite_url if request.param == "sqlite" else None)
    yield runtime
    runtime.stop(0)


@pytest.fixture
def logs():
    with structlog.testing.capture_logs() as entries:
        yield entries
    structlog.reset_defaults()
