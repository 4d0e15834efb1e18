import os

import pytest
from hypothesis import HealthCheck, settings

from tests.postgres import Postgres, find_binaries

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--chaos", type=float, default=6, help="seconds of each chaos run")
    parser.addoption("--chaos-seed", type=int, default=1, help="the seed of its mishaps")


@pytest.fixture(scope="session")
def postgres():
    if find_binaries() is None:
        report = pytest.fail if os.environ.get("TASC_REQUIRE_POSTGRES") else pytest.skip
        report("PostgreSQL's initdb was not found; install the postgresql package")
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """One database for all tests, so each needs a namespace of its own."""
    return postgres.url()


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/tasc.db"
