import tempfile
import threading
from pathlib import Path

import pytest

import tasc
from tasc.testing import ManualClock
from tests.cli.programs import TASC, Program
from tests.console.served import write_config
from tests.console.stage import START, Counter, Operator
from tests.waiting import eventually


@pytest.fixture(autouse=True)
def folder(monkeypatch):
    """The only place where a test's runtimes are looked for. `tmp_path` is too long for sockets."""
    with tempfile.TemporaryDirectory() as name:
        monkeypatch.setattr(tempfile, "tempdir", name)
        for variable in ("TMPDIR", "XDG_STATE_HOME"):
            monkeypatch.setenv(variable, name)
        for variable in ("COLUMNS", "LINES", "NO_COLOR", "FORCE_COLOR", "TASC_STORE"):
            monkeypatch.delenv(variable, raising=False)
        yield Path(name)


@pytest.fixture
def clock():
    return ManualClock(START)


@pytest.fixture
def rt(clock, folder):
    """A runtime with the scheduler `counter`, and its task `a`."""
    before = set(threading.enumerate())
    runtime = tasc.Runtime(node="here", clock=clock, control=folder / "control").start()
    runtime.start_scheduler(Counter, name="counter", interval="1s", timeout="30s", evict_after=3)
    runtime.schedule("counter", "a", detached=True).ready()
    yield runtime
    runtime.stop(0)
    clock.advance("1000d")  # Lets the calls that play hung return.
    eventually(lambda: not {"tasc-control", "tasc-client"} & _names_of_threads_since(before))


@pytest.fixture
def operator(rt, folder):
    return Operator(folder / "control")


@pytest.fixture
def served(folder):
    """`tasc run --json` in a second process, once its task `feed/default` is evicted."""
    with Program(*TASC, "run", write_config(folder), "--json") as program:
        program.says("task_evicted")
        yield program


@pytest.fixture
def gate():
    """An event that is set at the end, for calls that must hang until then."""
    event = threading.Event()
    yield event
    event.set()


def _names_of_threads_since(before):
    return {thread.name for thread in set(threading.enumerate()) - before}
