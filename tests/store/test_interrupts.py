"""A signal that lands in a client's call costs no connection, and leaves no lock held."""

import itertools
import signal
import sys

import pytest

import tasc
from tasc.store import connections
from tasc.store.sqlite import SqliteDatabase


def interrupted(call, step):
    """Raise at the call's nth point at which a signal handler could run. Did it have that many?"""
    steps = itertools.count()

    def interrupt(_frame, event, function):
        if event in ("call", "c_return") and function is not sys.setprofile and next(steps) == step:
            raise KeyboardInterrupt

    try:
        sys.setprofile(interrupt)
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


@pytest.fixture(params=["sqlite", "postgres"])
def url(request):
    return request.getfixturevalue(f"{request.param}_url")


# Python reports and drops what is raised as it closes a generator that nobody holds.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("call", ["nodes", "pause"])
def test_an_interrupt_at_any_step_loses_no_permit_and_holds_up_no_other(url, call, monkeypatch):
    # As when no thread can be started, so that SQLite's calls are interrupted too.
    monkeypatch.setattr(connections, "run_shielded", lambda change: change())
    monkeypatch.setattr(connections, "_everyone", set())
    with tasc.Client(url) as client, tasc.Client(url) as other:
        make_call = client.nodes if call == "nodes" else client.pool("p").pause
        for step in itertools.count():
            make_call()
            if not interrupted(make_call, step):
                break
            other.pool("p").resume()
            permits = {each._permits.qsize() for each in connections._everyone}
            assert permits == {connections.MAX_CONNECTIONS}
    assert step > 10


def test_a_signal_handler_may_use_a_sqlite_store_in_the_midst_of_a_call(sqlite_url, monkeypatch):
    commit, signals = SqliteDatabase._commit, [signal.SIGUSR1]

    def signal_and_commit(database, statements):
        if signals:
            signal.raise_signal(signals.pop())
        return commit(database, statements)

    with tasc.Client(sqlite_url) as client:
        client.pool("p").resume()
        monkeypatch.setattr(SqliteDatabase, "_commit", signal_and_commit)
        before = signal.signal(signal.SIGUSR1, lambda *_: client.schedule("s", "from a handler"))
        try:
            client.schedule("s", "first")
        finally:
            signal.signal(signal.SIGUSR1, before)
        assert {task.task_id for task in client.tasks("s")} == {"first", "from a handler"}
