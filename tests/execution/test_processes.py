import importlib
import os
import signal
import sys
import threading
from multiprocessing import resource_tracker, spawn, util

import pytest

import tasc
from tasc.testing import ManualClock
from tests.cli.programs import is_running
from tests.execution import stage
from tests.execution.stage import Driver, Obedient
from tests.waiting import PATIENCE, eventually

SLOW_TO_IMPORT = """
from pathlib import Path

if (gate := Path(__file__).with_name("gate")).exists():
    gate.read_text()

def work(): ...
"""


@pytest.fixture(scope="module")
def shared():
    with tasc.Runtime() as rt:
        yield Driver(rt, isolation="process")


@pytest.fixture
def failing_python(tmp_path):
    """Makes the next spawns exit at once. Gives a function that counts the spawns since."""
    real, script, spawns = spawn.get_executable(), tmp_path / "python", tmp_path / "spawns"

    def fail(times, status):
        script.write_text(
            f'#!/bin/sh\necho >> "{spawns}"\n'
            f'[ $(wc -l < "{spawns}") -le {times} ] && exit {status}\n'
            f'exec "{os.fsdecode(real)}" "$@"\n'
        )
        script.chmod(0o755)
        resource_tracker.ensure_running()  # It would be the first spawn.
        spawn.set_executable(script)
        return lambda: len(spawns.read_text())

    yield fail
    spawn.set_executable(real)


def pids_in(path):
    eventually(path.exists)
    return [int(word) for word in path.read_text().split()]


def test_at_its_timeout_a_process_is_killed_with_its_children_though_it_ignores_sigterm(tmp_path):
    clock = ManualClock(patience=0.01)
    with tasc.Runtime(clock=clock) as rt:
        driver = Driver(rt, isolation="process", timeout="1m")
        driver.begin(stage.hang, tmp_path / "pids")
        pids = pids_in(tmp_path / "pids")
        assert all(map(is_running, pids))
        eventually(lambda: clock.advance("1m") or rt.metrics(Obedient).timeouts)
        assert type(driver.outcome()) is tasc.TimedOut
        eventually(lambda: not any(map(is_running, pids)))
        assert driver.run(os.getpid) not in [*pids, os.getpid()]
        eventually(lambda: rt.metrics(Obedient).abandoned == 0)


def test_booting_and_importing_do_not_count_against_the_timeout(tmp_path, monkeypatch):
    gate, clock = tmp_path / "gate", ManualClock(patience=0.01)
    (tmp_path / "slow_to_import.py").write_text(SLOW_TO_IMPORT)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "slow_to_import", raising=False)
    behaviour = tasc.periodic(importlib.import_module("slow_to_import").work)
    with tasc.Runtime(clock=clock) as rt:
        rt.start_scheduler(behaviour, interval="1d", timeout="1s", isolation="process")
        os.mkfifo(gate)
        subscription = rt.schedule(behaviour, "a")
        with gate.open("w"):  # Opens once the worker is in the middle of the import.
            clock.advance("30s")
        assert subscription.ready(PATIENCE)


@pytest.mark.parametrize(
    ("order", "text"),
    [
        ((os._exit, 0), "exited with status 0"),
        ((stage.segfault,), "was killed by SIGSEGV (exit status -11)"),
    ],
)
def test_a_process_that_dies_is_an_ordinary_crash_that_shows_its_exit_status(shared, order, text):
    error = shared.run(*order)
    assert (type(error), str(error)) == (tasc.WorkerDied, f"the worker process {text}")


def test_processes_that_die_together_each_show_their_status_and_spare_their_neighbour(shared):
    neighbour = shared.run(os.getpid)
    for status in (1, 2, 3):
        shared.rt.schedule(Obedient, status, (os._exit, status), detached=True)
        shared.rt.trigger(Obedient, status)
    assert sorted(str(shared.outcome())[-1] for _ in range(3)) == ["1", "2", "3"]
    assert shared.run(os.getpid) == neighbour
    for status in (1, 2, 3):
        shared.rt.stop_task(Obedient, status)
        assert shared.events.get(PATIENCE) == tasc.Stopped("Obedient", status)


def test_a_process_that_dies_leaves_no_child_behind(shared, tmp_path):
    assert type(shared.run(stage.exit_and_leave_a_child, tmp_path / "pids")) is tasc.WorkerDied
    [child] = pids_in(tmp_path / "pids")
    eventually(lambda: not is_running(child))


def test_a_process_that_was_killed_while_idle_is_replaced_after_one_crash(shared):
    shared.begin(os.getpid)
    first = shared.outcome()
    os.kill(first, signal.SIGKILL)
    eventually(lambda: not is_running(first))
    shared.rt.trigger(Obedient, "a")
    assert "SIGKILL" in str(shared.outcome())
    assert shared.run(os.getpid) != first


def test_a_process_whose_exec_fails_is_spawned_again_without_a_crash(rt, failing_python):
    driver = Driver(rt, isolation="process")
    spawns = failing_python(times=2, status=255)
    assert is_running(driver.run(os.getpid))
    assert (spawns(), rt.metrics(Obedient).crashes) == (3, 0)


def test_a_failed_exec_does_not_refuse_the_behaviour(rt, failing_python):
    spawns = failing_python(times=1, status=255)
    Driver(rt, isolation="process")
    assert spawns() == 2


@pytest.mark.parametrize(("status", "tries"), [(255, 6), (1, 1)])
def test_a_process_that_never_boots_is_reported_with_its_status(rt, failing_python, status, tries):
    spawns = failing_python(times=100, status=status)
    with pytest.raises(tasc.InvalidSetting, match=f"exited with status {status}"):
        Driver(rt, isolation="process")
    assert spawns() == tries


def test_a_process_that_is_gone_before_it_is_sent_anything_is_reported_too(
    rt, failing_python, monkeypatch
):
    def spawn_and_outlast(*arguments, real=util.spawnv_passfds):
        os.waitid(os.P_PID, pid := real(*arguments), os.WEXITED | os.WNOWAIT)
        return pid

    spawns = failing_python(times=100, status=255)
    monkeypatch.setattr(util, "spawnv_passfds", spawn_and_outlast)
    with pytest.raises(tasc.InvalidSetting, match="exited with status 255"):
        Driver(rt, isolation="process")
    assert spawns() == 6


def test_an_exception_keeps_its_type_and_shows_the_traceback_of_its_process(shared):
    error = shared.run(stage.throw, KeyError, "price")
    assert (type(error), error.args) == (KeyError, ("price",))
    traceback = shared.rt.task(Obedient, "a").traceback
    assert "in throw\n    raise kind(*args)" in traceback
    assert "worker.py" not in traceback


@pytest.mark.parametrize(
    ("order", "text"),
    [((stage.NeedsTwo, 1, 2), "NeedsTwo: 1 and 2"), ((stage.HoldsLock,), "HoldsLock: locked")],
)
def test_an_exception_that_cannot_be_copied_comes_as_a_remote_error(shared, order, text):
    error = shared.run(stage.throw, *order)
    assert (type(error), str(error)) == (tasc.RemoteError, text)
    assert "in throw" in error.traceback


@pytest.mark.parametrize("order", [(stage.HoldsLock,), (stage.NeedsTwo, 1, 2)])
def test_a_result_that_cannot_be_copied_is_a_crash_with_the_remedy(shared, order):
    error = shared.run(*order)
    assert type(error) is tasc.TascError
    assert "return values that pickle" in str(error)


def test_args_that_cannot_be_copied_fail_only_their_schedule(shared):
    worker = shared.run(os.getpid)
    with pytest.raises(tasc.InitFailed, match="cannot be copied to a worker process"):
        shared.begin(threading.Lock())
    assert shared.events.get(PATIENCE).phase == "init"
    assert shared.run(os.getpid) == worker


def test_the_state_is_copied_to_the_process(shared):
    items = [1]
    assert shared.run(list.pop, items) == 1
    assert (items, shared.rt.task(Obedient, "a").state) == ([1], (list.pop, []))


def test_a_large_value_crosses_both_ways(shared):
    value = os.urandom(5_000_000)
    assert shared.run(bytes, value) == value


def test_a_program_that_a_call_starts_can_be_interrupted(shared):
    assert shared.run(stage.child_ignores_ctrl_c) == "False"


def test_a_worker_has_no_runtime_to_reach(shared):
    assert "has no runtime to reach" in str(shared.run(stage.reach_runtime))


def test_a_behaviour_that_does_not_pickle_is_refused_at_the_start(rt):
    class Local(Obedient):
        pass

    for behaviour in (Local, tasc.periodic(lambda: None)):
        with pytest.raises(tasc.InvalidSetting, match="at the top level of an importable module"):
            rt.start_scheduler(behaviour, interval="1s", timeout="1s", isolation="process")


def test_a_behaviour_that_only_this_process_can_import_is_refused_at_the_start(rt, monkeypatch):
    module = type(sys)("only_in_memory")
    module.Ghost = type("Ghost", (Obedient,), {"__module__": module.__name__})
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with pytest.raises(tasc.InvalidSetting, match="No module named 'only_in_memory'"):
        rt.start_scheduler(module.Ghost, interval="1s", timeout="1s", isolation="process")
