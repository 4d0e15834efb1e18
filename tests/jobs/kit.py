"""Functions for jobs to run. Those at the top level can go to a worker process."""

import os
import threading
from datetime import UTC, datetime

import tasc
from supervisors.lowlevel import log_queue
from tests.waiting import PATIENCE

START = datetime(2025, 1, 1, tzinfo=UTC)


class Gate:
    """A job that blocks in real time until the test opens it."""

    def __init__(self):
        self._entered, self._opened = threading.Semaphore(0), threading.Event()

    def __call__(self, value=None):
        self._entered.release()
        assert self._opened.wait(PATIENCE)
        return value

    def await_entry(self):
        assert self._entered.acquire(timeout=PATIENCE)

    def open(self):
        self._opened.set()


def echo(value=None):
    return value


async def aecho(value=None):
    return value


def fail(*_):
    raise ValueError("out of stock")


async def afail(*_):
    fail()


def work(seconds, value=None):
    """Takes this long on the pool's clock, or less if it is cancelled."""
    tasc.current().wait(seconds)
    return value


def fail_after(seconds, *_):
    work(seconds)
    fail()


def succeed_on(attempt, *_):
    if tasc.current().attempt < attempt:
        fail()
    return attempt


def put_off_until(seconds):
    """Asks to be run again each second, until the pool's clock has come so far."""
    if tasc.current()._env.system.clock.monotonic() < seconds:
        raise tasc.Reschedule("1s")


def exit_with(status, tally):
    with open(tally, "a") as file:
        file.write("x")
    os._exit(status)


def announce_and_wait(path):
    path.write_text(str(os.getpid()))
    return tasc.current().wait()


def lists_what_it_is_given(pool):
    """Adds each function to a durable pool's handlers as it is queued, lambdas too."""
    handlers = pool._backend.store.terms(pool.name).handlers
    name_of = handlers.name_of

    def add_and_name(function):
        if callable(function) and function not in handlers.functions():
            handlers.add(
                f"{getattr(function, '__name__', '')} {len(handlers.functions())}", function
            )
        return name_of(function)

    handlers.name_of = add_and_name
    return pool


def kind_of(error):
    """The name of its class, or of the class that it had before it went through a store."""
    return getattr(error, "type_name", type(error).__name__)


def is_the_same(error, other):
    """Each read from a store makes a new error."""
    return error is other or (isinstance(error, tasc.RemoteError) and error.args == other.args)


def path_of(job):
    return " ".join(step.status for step in job.history)


def times_of(job, status):
    """When the job took this status, in seconds on the manual clock."""
    return [(step.at - START).total_seconds() for step in job.history if step.status == status]


def events(logs, name):
    log_queue.flush(PATIENCE)
    return [entry for entry in list(logs) if entry["event"] == name]
