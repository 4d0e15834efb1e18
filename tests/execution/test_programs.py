"""Whole programs: their signals, forks and exits."""

import os
import signal
import sys
import textwrap

import pytest

from tests.cli.programs import Program, is_running
from tests.waiting import eventually

PRELUDE = """\
import asyncio, ctypes, os, signal, sys, time, warnings
import tasc

def say(*words):
    os.write(1, " ".join(map(str, words)).encode() + b"\\n")

class Worker(tasc.TascBehaviour):
    def run(self, task_id, state):
        say("worker", os.getpid())
        if task_id == "holding the GIL":
            ctypes.PyDLL(None).sleep(100)
        return ("continue", os.getpid(), state)

    def terminate(self, task_id, state, reason):
        say("terminated", task_id, reason)

def start(rt, isolation="process"):
    rt.start_scheduler(Worker, interval="1d", timeout="never", immediate=True, isolation=isolation)

warnings.filterwarnings("ignore", ".*fork")
"""


@pytest.fixture
def program(tmp_path):
    def start(main, guard='if __name__ == "__main__":', everywhere=""):
        body = textwrap.indent(textwrap.dedent(main), "    ")
        (tmp_path / "main.py").write_text(f"{PRELUDE}\n{everywhere}\n{guard}\n{body}")
        return Program(sys.executable, tmp_path / "main.py", cwd=tmp_path)

    return start


def pids_of(running, word, count):
    def said():
        return [int(line.split()[1]) for line in running.lines if line.startswith(word)]

    eventually(lambda: len(said()) >= count)
    return said()


def test_ctrl_c_stops_the_workers_in_order_and_none_prints_a_traceback(program):
    main = """
    try:
        with tasc.Runtime() as rt:
            start(rt)
            for subscription in [rt.schedule(Worker, id) for id in "ab"]:
                subscription.get()
            open("gate", "w").close()
            rt.schedule(Worker, "booting")
            rt.wait()
    except KeyboardInterrupt:
        say("interrupted")
    """
    # The third worker is still importing the script when it sends the signal.
    booting = 'if os.path.exists("gate"): os.killpg(0, signal.SIGINT)'
    with program(main, everywhere=booting) as running:
        assert (running.wait(), running.stderr) == (0, "")
        lines = running.stdout.splitlines()
        assert {"terminated a shutdown", "terminated b shutdown"} <= set(lines)
        assert lines[-1] == "interrupted"
        assert not any(map(is_running, pids_of(running, "worker", 2)))


def test_ctrl_c_under_asyncio_stops_the_runtime_in_order(program):
    main = """
    async def main():
        async with tasc.Runtime() as rt:
            start(rt, "thread")
            await rt.schedule(Worker, "a").aget()
            say("ready")
            await rt.await_stop()
    try:
        asyncio.run(main())
    except KeyboardInterrupt:
        say("interrupted")
    """
    with program(main) as running:
        running.says("ready")
        running.signal(signal.SIGINT)
        assert (running.wait(), running.stderr) == (0, "")
        assert running.stdout.endswith("terminated a shutdown\ninterrupted\n")


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a worker needs the GIL to notice")
def test_no_worker_outlives_a_parent_that_is_killed(program):
    main = """
    with tasc.Runtime() as rt:
        start(rt)
        rt.schedule(Worker, "idle"), rt.schedule(Worker, "holding the GIL")
        rt.wait()
    """
    with program(main) as running:
        workers = pids_of(running, "worker", 2)
        assert all(map(is_running, workers))
        running.process.kill()
        eventually(lambda: not any(map(is_running, workers)))


def test_a_forked_child_does_not_keep_the_workers_of_a_killed_parent_alive(program):
    main = """
    with tasc.Runtime() as rt:
        start(rt)
        rt.schedule(Worker, "a").get()
        if os.fork() == 0:
            say("forked", os.getpid())
            time.sleep(100)
        rt.wait()
    """
    with program(main) as running:
        [worker], [forked] = pids_of(running, "worker", 1), pids_of(running, "forked", 1)
        try:
            running.process.kill()
            eventually(lambda: not is_running(worker))
        finally:
            os.kill(forked, signal.SIGKILL)


def test_a_runtime_built_before_a_fork_can_be_started_after_it(program):
    main = """
    rt = tasc.Runtime()
    with tasc.Runtime() as earlier:
        start(earlier, "pool")
        earlier.schedule(Worker, "a").get()
    if (child := os.fork()) == 0:
        with rt:
            start(rt, "pool")
            sys.exit(7 if rt.schedule(Worker, "a").get(20) == os.getpid() else 1)
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """
    with program(main) as running:
        assert (running.wait(), running.stderr) == (7, "")


def test_a_runtime_started_before_a_fork_raises_in_the_child_whose_exit_leaves_it_alone(program):
    main = """
    with tasc.Runtime() as rt:
        start(rt)
        pids = rt.schedule(Worker, "a", events=True)
        first = pids.get().message
        if (child := os.fork()) == 0:
            for use in (lambda: rt.schedule(Worker, "b"), pids.get, rt.wait):
                try:
                    use()
                except tasc.TascError as error:
                    say(error)
            sys.exit()
        os.waitpid(child, 0)
        rt.trigger(Worker, "a")
        assert pids.get().message == first
    """
    with program(main) as running:
        assert (running.wait(), running.stderr) == (0, "")
        assert running.stdout.count("started before the process forked") == 3
        assert running.stdout.count("terminated") == 1


def test_a_runtime_that_is_left_running_stops_its_workers_in_order_at_exit(program):
    main = """
    rt = tasc.Runtime().start()
    start(rt)
    rt.schedule(Worker, "a").get()
    """
    with program(main) as running:
        assert (running.wait(), running.stderr) == (0, "")
        assert running.stdout.endswith("terminated a shutdown\n")
        assert not is_running(*pids_of(running, "worker", 1))


def test_a_script_without_a_main_guard_is_told_to_add_one(program):
    with program("with tasc.Runtime() as rt: start(rt)", guard="if True:") as running:
        assert running.wait() == 1
        assert 'under `if __name__ == "__main__":`' in running.stderr.splitlines()[-1]
