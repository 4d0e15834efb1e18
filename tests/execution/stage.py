"""A task that calls whatever function it is handed. A worker process can import this module."""

import asyncio
import ctypes
import faulthandler
import os
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import tasc

PATIENCE = 20


class Obedient(tasc.TascBehaviour):
    """Each `schedule` gives it a function and its arguments, for the next triggered run."""

    def init(self, task_id, args, state, interval):
        return ("ok", args)

    def run(self, task_id, state):
        function, *args = state
        result = function(*args)
        return (
            self.finish(result, state) if asyncio.iscoroutine(result) else self.emit(result, state)
        )

    async def finish(self, coroutine, state):
        return self.emit(await coroutine, state)

    def emit(self, result, state):
        return ("continue", result, state)


class Driver:
    def __init__(self, rt, **settings):
        self.rt = rt
        rt.start_scheduler(
            Obedient, **{"interval": "1d", "timeout": "never", "backoff": "0s", **settings}
        )
        self.events = rt.subscribe(Obedient, events=True)

    def begin(self, *order, task_id="a"):
        self.rt.schedule(Obedient, task_id, order, detached=True).ready(PATIENCE)
        self.rt.trigger(Obedient, task_id)

    def outcome(self):
        """What the run returned, or the exception that it crashed with."""
        event = self.events.get(PATIENCE)
        return event.reason if isinstance(event, tasc.TaskFailed) else event.message

    def run(self, *order, task_id="a"):
        self.begin(*order, task_id=task_id)
        return self.outcome()


def throw(kind, *args):
    raise kind(*args)


async def throw_later(kind, *args):
    await asyncio.sleep(0)
    raise kind(*args)


def write_pids(path, *pids):
    Path(f"{path}.new").write_text(" ".join(map(str, pids)))
    os.replace(f"{path}.new", path)


def start_sleeper():
    return os.posix_spawn(
        sys.executable, [sys.executable, "-c", "import time; time.sleep(100)"], {}
    )


def hang(path):
    """Deaf to SIGTERM, with a child of its own, and holding the GIL."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    write_pids(path, os.getpid(), start_sleeper())
    ctypes.PyDLL(None).sleep(100)


def exit_and_leave_a_child(path):
    write_pids(path, start_sleeper())
    os._exit(1)


def segfault():
    faulthandler.disable()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def child_ignores_ctrl_c():
    code = "import signal; print(signal.getsignal(signal.SIGINT) == signal.SIG_IGN)"
    return subprocess.check_output([sys.executable, "-c", code], text=True).strip()


class NeedsTwo(Exception):
    """Pickles, and then does not load."""

    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


class HoldsLock(Exception):
    def __init__(self):
        super().__init__("locked")
        self.lock = threading.Lock()


def describe_call():
    call = tasc.current()
    call.log.warning("from_the_call", size=3)
    return call.attempt, call.key.partition(":")[0], call.node, str(call.due.tzinfo), call.cancelled


def reach_runtime():
    return tasc.current().runtime


class Diary(tasc.TascBehaviour):
    """Writes where each callback ran into the file that is its task's id."""

    def write(self, path, word):
        with open(path, "a") as diary:
            print(word, os.getpid(), threading.get_ident(), file=diary)

    def setup(self, task_id):
        self.write(task_id, "setup")

    async def init(self, task_id, args, state, interval):
        self.write(task_id, "init")
        return ("ok", args)

    def run(self, task_id, state):
        self.write(task_id, "run")
        return "stop"

    async def terminate(self, task_id, state, reason):
        self.write(task_id, f"terminate:{reason}")
