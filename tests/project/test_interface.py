"""What is exported is promised for good, so a change to these lists must be meant."""

import asyncio
import importlib
import subprocess
import sys
from datetime import timedelta

import pytest

import tasc

EXPORTS = {
    "tasc": """
        ALL AlreadyScheduled BacklogFull BadResult ConfigError Current Duration Emitted Group
        GroupFailed InitFailed InitResult InvalidSetting Job JobStatus Lagged Metrics
        NotRunning Pool RemoteError RunResult Runtime Stopped StoreError Stuck
        Subscription TascBehaviour TascError TaskEnded TaskEvicted TaskFailed TaskInfo
        TimedOut Timing UnknownJob UnknownPool UnknownScheduler UnknownTask WorkerDied
        current periodic Step Client Cron NoRetry Reschedule Run DeadLetter ReceiveResult
        FailedAttempt gather
    """,
    "supervisors": """
        AlreadyRegistered MailboxFull Registry StateMachine send_interval
        ChildCounts ChildInfo Delayed Monitor
        Actor ActorSystem AlreadyPresent AlreadyStarted Backoff Child ChildNotFound
        ChildRestarting ChildRunning Clock Deadlock Down DynamicSupervisor Exit GaveUp
        InvalidSpec Node StartFailed Supervisor SupervisorError SupervisorRef
        TooManyChildren kill link monitor send_after sibling start_link unlink
    """,
    "tasc.testing": "ManualClock as_current running",
    "tasc.otel": "instrument",
    "tasc.web": "app",
    "tasc.prometheus": "Collector",
}
RUNTIME = """
        ahistory astop await_stop client cron every from_config history job metrics pause pool
        reschedule resume run schedule start
        start_child start_pool start_scheduler stop stop_scheduler stop_task subscribe
        task tasks tree trigger unschedule wait
        actor tell atell ask aask dead_letters adead_letters redeliver aredeliver discard adiscard
"""
A_SMALL_PROGRAM = """
import tasc
with tasc.Runtime() as rt:
    name = rt.start_scheduler(tasc.periodic(lambda: "ran"), interval="1ms", timeout="1m")
    print(rt.schedule(name, "a").get(20), rt.start_pool("p").submit(abs, -1).result())
"""


def run(source):
    return subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)


@pytest.mark.parametrize("name", EXPORTS)
def test_a_package_exports_these_names_and_no_others(name):
    package = importlib.import_module(name)
    assert sorted(package.__all__) == sorted(EXPORTS[name].split())
    assert all(hasattr(package, each) for each in package.__all__)


def test_the_module_that_tracebacks_name_is_there_after_a_bare_import():
    assert run("import tasc; print(tasc.errors.TascError is tasc.TascError)").stdout == "True\n"


def test_a_runtime_has_these_methods_and_no_others():
    assert [name for name in dir(tasc.Runtime()) if name[0] != "_"] == sorted(RUNTIME.split())


def test_importing_tasc_loads_no_library_of_the_command_line_or_the_stores():
    loaded = set(run("import sys; from tasc import *; print(*sys.modules)").stdout.split())
    assert "tasc" in loaded
    assert not loaded & {"typer", "rich", "prompt_toolkit", "psycopg", "sqlite3", "msgspec"}
    assert not loaded & {"django", "opentelemetry", "prometheus_client", "gevent", "starlette"}


@pytest.mark.parametrize(
    ("missing", "use", "extra"),
    [
        ("django", "import tasc.django", "django"),
        ("jinja2", "import tasc.web", "web"),
        ("opentelemetry", "import tasc.otel", "otel"),
        ("prometheus_client", "tasc.Runtime(metrics='127.0.0.1:0')", "prometheus"),
    ],
)
def test_a_missing_extra_names_what_to_install(missing, use, extra):
    done = run(f"import sys, tasc; sys.modules[{missing!r}] = None; {use}")
    assert f'pip install ".[{extra}]"' in done.stderr


def test_tasks_and_jobs_need_nothing_that_only_unix_has():
    strip = """
import concurrent.futures.thread, logging, os, random, signal, socket, sys, threading
del os.fork, os.register_at_fork, os.getuid, os.geteuid, signal.SIGKILL, socket.AF_UNIX
sys.modules.update(dict.fromkeys(["fcntl", "termios", "resource", "pwd", "grp"]))
"""
    done = run(strip + A_SMALL_PROGRAM)
    assert (done.stdout, done.stderr) == ("ran 1\n", "")


@pytest.mark.parametrize("timeout", ["5s", timedelta(seconds=5)])
def test_a_runtime_refuses_a_timeout_that_is_not_in_seconds_and_goes_on(timeout):
    with tasc.Runtime() as rt:
        for call in rt.wait, rt.stop, lambda timeout: asyncio.run(rt.astop(timeout)):
            with pytest.raises(tasc.InvalidSetting, match="a number of seconds"):
                call(timeout)
        assert rt.start_pool("p").submit(abs, -1).result() == 1
