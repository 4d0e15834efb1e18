import _thread
import compileall
import functools
import io
import os
import subprocess
import tarfile
import threading
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.postgres import PgBouncer, Postgres, find_binaries

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--chaos", type=float, default=6, help="seconds of each chaos run")
    parser.addoption("--chaos-seed", type=int, default=1, help="the seed of its mishaps")


def pytest_configure(config):
    # Under PYTHONDONTWRITEBYTECODE, each of the many processes of the tests would compile it all.
    if not hasattr(config, "workerinput"):
        for package in ("supervisors", "tasc"):
            compileall.compile_dir(config.rootpath / package, quiet=1)


@pytest.hookimpl(tryfirst=True)  # Before `-m` chooses.
def pytest_collection_modifyitems(items):
    for item in items:
        is_django = item.path.parent.name == "django"  # Each starts a project's commands.
        if "postgres" in item.fixturenames or "postgres" in item.name or is_django:
            item.add_marker(pytest.mark.slow)


def report_missing(reason):
    (pytest.fail if os.environ.get("TASC_REQUIRE_POSTGRES") else pytest.skip)(reason)


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """`release(commit)` is a folder with its source. `python -c` imports that, if run there."""

    @functools.cache
    def unpack(commit):
        command = ["git", "archive", commit, "tasc", "supervisors"]
        archive = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True)
        if archive.returncode:
            pytest.skip(f"the release {commit} is not in this copy's git history")
        folder = tmp_path_factory.mktemp(commit)
        with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
            files.extractall(folder, filter="data")
        return folder

    return unpack


@pytest.fixture
def pgbouncer(postgres):
    if PgBouncer.PROGRAM is None:
        report_missing("PgBouncer was not found; install the pgbouncer package")
    with PgBouncer(postgres) as pooler:
        yield pooler


@pytest.fixture(scope="session")
def postgres():
    if find_binaries() is None:
        report_missing("PostgreSQL's initdb was not found; install the postgresql package")
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """One database for all tests, so each needs a namespace of its own."""
    return postgres.url()


@pytest.fixture
def sqlite_url(tmp_path):
    return f"sqlite:///{tmp_path}/tasc.db"


@pytest.fixture
def no_threads(monkeypatch):
    """For the code that only decides."""

    def refuse(*_):
        pytest.fail("a decision started a thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    monkeypatch.setattr(_thread, "start_new_thread", refuse)
