"""Tasks that share worker processes, and the warnings about limits."""

import gc
import os
import sys
import threading
import time
from pathlib import Path

import pytest

import tasc
from tasc.engine import applying as collector
from tasc.execution.executor import CORES, ProcessTimeouts
from tasc.testing import ManualClock
from tests.cli.programs import TASC, is_running, run
from tests.execution.stage import Driver, Obedient, hang, throw_later
from tests.supervisors.stage import logged
from tests.waiting import PATIENCE, eventually


class Noting(tasc.TascBehaviour):
    def init(self, task_id, args, state, interval):
        return ("ok", args[0])

    async def setup(self, task_id):
        self.is_set_up = True

    async def run(self, task_id, path):
        return ("reschedule", self.is_set_up, f"{path}.new", "1h")

    def terminate(self, task_id, path, reason):
        Path(path).write_text(f"{task_id} {reason}")
        raise OSError("it must not undo the run")


def leak_a_thread():
    threading.Thread(target=time.sleep, args=(100,)).start()
    return "done"


def test_tasks_share_as_many_processes_as_there_are_cores_which_end_with_the_scheduler(rt):
    settings = {"interval": "1h", "immediate": True, "timeout": "1m", "isolation": "process_pool"}
    results = rt.subscribe(name := rt.start_scheduler(tasc.periodic(os.getpid), **settings))
    for n in range(CORES * 20):
        rt.schedule(name, n, detached=True)
    pids = {results.get(PATIENCE) for _ in range(CORES * 20)}
    assert len(pids - {os.getpid()}) == len(pids) <= CORES
    rt.stop_scheduler(name)
    assert not any(map(is_running, pids))


def test_an_instance_is_set_up_and_closed_around_each_call(rt, tmp_path, caplog):
    rt.start_scheduler(Noting, interval=0, timeout="1m", isolation="process_pool")
    assert rt.schedule(Noting, "a", [str(tmp_path / "note")]).get(PATIENCE) is True
    assert (tmp_path / "note.new").read_text() == "a normal"
    assert logged(caplog, "terminate_failed")


def test_a_timeout_counts_from_having_a_process_and_its_kill_costs_no_other_run(tmp_path):
    with tasc.Runtime(clock=(clock := ManualClock(patience=0.1))) as rt:
        driver = Driver(rt, isolation="process_pool", max_concurrency=1, timeout="1m")
        rt.schedule(Obedient, "b", (os.getpid,), detached=True).ready(PATIENCE)
        driver.begin(hang, str(path := tmp_path / "pids"))
        eventually(path.exists)
        rt.trigger(Obedient, "b")
        clock.advance("1m")
        events = {each.task_id: each for each in (driver.events.get(PATIENCE) for _ in "ab")}
        assert type(events["a"].reason) is tasc.TimedOut
        assert events["b"].message != int(path.read_text().split()[0])
        assert type(driver.run(throw_later, KeyError, task_id="b")) is KeyError


def test_a_process_is_replaced_after_max_calls(rt):
    with tasc.Pool(1, isolation="process", max_calls=2) as pool:
        pids = [pool.submit(os.getpid).result(PATIENCE) for _ in range(3)]
        assert pids[0] == pids[1] != pids[2]
        assert not is_running(pids[0])
    driver = Driver(rt, isolation="process_pool", max_calls=1)
    assert driver.run(os.getpid) != driver.run(os.getpid)
    with tasc.Pool(1, isolation="process", max_calls=1, timeout="900ms") as pool:
        assert pool.submit(leak_a_thread).result(PATIENCE) == "done"  # Its exit takes a second.
    with pytest.raises(tasc.InvalidSetting, match="it needs isolation"):
        tasc.Pool(max_calls=2)


def test_running_out_of_descriptors_fails_that_call_with_the_cause_and_no_other(tmp_path):
    (tmp_path / "app.py").write_text("""
import os, pathlib, resource, tasc
if __name__ == "__main__":
    with tasc.Pool(2, isolation="process") as pool:
        pool.submit(int).result()
        busy = pool.submit(pathlib.Path("gate").read_text)
        gate = open("gate", "w")  # It blocks until the worker has opened the other end.
        before = len(os.listdir("/proc/self/fd"))
        limits = resource.getrlimit(resource.RLIMIT_NOFILE)
        for spare in range(4):
            resource.setrlimit(resource.RLIMIT_NOFILE, (before + spare - 1, limits[1]))
            print(pool.submit(int).exception())
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        gate.close()
        print(len(busy.result()))
""")
    os.mkfifo(tmp_path / "gate")
    done = run(sys.executable, "app.py", cwd=tmp_path)
    *failures, last = done.stdout.splitlines()
    assert ["(Too many open files); raise `ulimit" in each for each in failures] == [True] * 4
    assert (last, done.returncode) == ("0", 0)


@pytest.mark.parametrize(("tasks", "warnings"), [(2, 0), (30, 1)])
@pytest.mark.parametrize("store", [None, "sqlite"])
def test_runs_that_stay_late_behind_the_limit_draw_one_warning(
    caplog, sqlite_url, store, tasks, warnings
):
    with tasc.Runtime(store and sqlite_url, clock=(clock := ManualClock())) as rt:
        slow = tasc.periodic(lambda: tasc.current().wait(1))
        name = rt.start_scheduler(slow, interval="10s", timeout="1m", max_concurrency=1)
        for n in range(tasks):
            rt.schedule(name, n, detached=True)
        clock.advance("1m")
        rt.stop(0)
    assert len(logged(caplog, "runs_wait_for_max_concurrency")) == warnings


def test_more_process_calls_than_cores_that_time_out_together_draw_one_warning(caplog):
    timeouts = ProcessTimeouts()
    for n in range(CORES * 3):
        timeouts.note(n * 10, 1, {"scheduler": "apart"})
    assert not logged(caplog, "process_calls_timed_out_together")
    if CORES <= 8:
        with tasc.Pool(CORES + 2, isolation="process", timeout="2s") as pool:
            jobs = [pool.submit(os.system, "sleep 100") for _ in range(CORES + 2)]
            assert {type(job.exception(PATIENCE)) for job in jobs} == {tasc.TimedOut}
        assert len(logged(caplog, "process_calls_timed_out_together")) == 1


@pytest.mark.parametrize(
    ("command", "own", "seen"),
    [
        ((*TASC, "run", "app:rt"), "", 50_000),
        ((sys.executable, "app.py"), "", 50_000),
        ((sys.executable, "app.py"), "gc.set_threshold(1234)", 1234),
    ],
)
def test_a_process_that_exists_to_run_it_has_its_collector_tuned(tmp_path, command, own, seen):
    (tmp_path / "app.py").write_text(f"""
import gc, tasc
{own}
rt = tasc.Runtime()
rt.every("1h", immediate=True, name="look")(lambda: print(gc.get_threshold()[0]) or rt.stop())
if __name__ == "__main__":
    rt.run()
""")
    assert run(*command, cwd=tmp_path).stdout.splitlines()[0] == str(seen)


def test_an_embedded_runtime_leaves_the_collector_alone(rt):
    assert gc.get_threshold() != collector.THRESHOLDS
