import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import tasc
from tests.engine.interrupted import CALLS, CLIENT_CALLS
from tests.waiting import PATIENCE, eventually

pytestmark = pytest.mark.slow

STORED = [
    "pause and resume",
    "schedule",
    "schedule and close",
    "subscribe",
    "stop_task",
    "start and stop a scheduler",
]


def interrupt(*arguments):
    command = [sys.executable, "-m", "tests.engine.interrupted", *arguments]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=3 * PATIENCE)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("call", CALLS)
def test_a_signal_at_any_moment_reaches_the_caller_and_disturbs_nothing(call):
    interrupt(call)


@pytest.mark.parametrize("call", STORED)
def test_the_same_holds_with_a_store(call, sqlite_url):
    interrupt(call, sqlite_url)


@pytest.mark.parametrize("store", ["sqlite", "postgres"])
@pytest.mark.parametrize("call", CLIENT_CALLS)
def test_the_same_holds_for_a_client(call, store, request):
    interrupt(call, request.getfixturevalue(f"{store}_url"))


def wait_for_file(folder):
    (folder / "new").write_text(str(os.getpid()))
    (folder / "new").rename(folder / "pid")
    return eventually((folder / "go on").exists)


def test_a_worker_process_outlasts_a_sigterm_until_its_parent_stops_it(tmp_path):
    with tasc.Pool(1, isolation="process") as pool:
        job = pool.submit(wait_for_file, tmp_path)
        eventually((tmp_path / "pid").exists)
        os.kill(pid := int((tmp_path / "pid").read_text()), signal.SIGTERM)
        (tmp_path / "go on").touch()
        assert job.result(PATIENCE) is True
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)
