"""Small behaviours and subscribers for the tests of tasks."""

import subprocess
import sys
import textwrap
import threading
from datetime import UTC, datetime, timedelta

import pytest

import tasc
from supervisors import Actor
from supervisors.lowlevel import log_queue
from tests.waiting import PATIENCE

START = datetime(2025, 1, 1, tzinfo=UTC)


def at(seconds):
    return START + timedelta(seconds=seconds)


def count(task_id, state):
    """Emits 1, 2, 3 and so on."""
    n = (state or 0) + 1
    return ("continue", n, n)


def fail(*_args):
    raise ValueError("boom")


def play(*steps, then=count):
    """A callback that takes one step a call: a function to call, or a result to return."""
    left = list(steps)

    def callback(*args):
        step = left.pop(0) if left else then
        return step(*args) if callable(step) else step

    return callback


def slow(seconds, then=count):
    """A callback that takes this long, or ends as soon as it is cancelled."""

    def callback(*args):
        tasc.current().wait(seconds)
        return then(*args)

    return callback


def hung(clock, seconds, then=count):
    """A callback that takes this long, cancelled or not."""

    def callback(*args):
        clock.sleep(seconds)
        return then(*args)

    return callback


class Spy:
    """A callback that records its arguments, and the time if it has a clock."""

    def __init__(self, then=None, clock=None):
        self.calls, self.times = [], []
        self._then, self._clock = then, clock

    def __call__(self, *args):
        self.calls.append(args)
        if self._clock is not None:
            self.times.append(round(self._clock.monotonic(), 3))
        return self._then(*args) if callable(self._then) else self._then


def start(rt, run=count, *, name="job", **options):
    """Start a scheduler from callbacks that take no `self`, and from settings."""
    callbacks = {key: options.pop(key) for key in ("init", "setup", "terminate") if key in options}
    body = {key: staticmethod(each) for key, each in {"run": run, **callbacks}.items()}
    behaviour = type("Job", (tasc.TascBehaviour,), body)
    rt.start_scheduler(behaviour, name=name, **{"interval": "1s", "timeout": "1h", **options})
    return behaviour


def unread(subscription):
    """What waits in a subscription that is still open."""
    messages = []
    while True:
        try:
            messages.append(subscription.get(0))
        except TimeoutError:
            return messages


def last_words(subscription, ending=tasc.TaskEnded):
    """What waits in a subscription that has ended in this way."""
    messages = []

    def read():
        while True:
            messages.append(subscription.get(0))

    with pytest.raises(ending):
        read()
    return messages


def ids(rt, scheduler="job"):
    return [info.task_id for info in rt.tasks(scheduler)]


def named(logs, event):
    log_queue.flush(PATIENCE)
    return [entry for entry in list(logs) if entry["event"] == event]


def run_program(source):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=True)


class Inbox:
    """An actor that keeps what it is told, across restarts, and crashes on `"poison"`."""

    def __init__(self, base=Actor):
        self.ref = None
        self.messages = messages = []

        class Recorder(base):
            def on_receive(self, message):
                if callable(message):
                    return message(self)
                messages.append(message)
                if message == "poison":
                    raise ValueError("poisoned")
                return None

        self.actor_class = Recorder

    def start(self):
        self.ref = self.actor_class.start()
        return self

    def do(self, function):
        """Call `function(actor)` in the actor, after all that it has been told."""
        return self.ref.ask(function, timeout=PATIENCE)

    def received(self):
        self.do(id)
        return list(self.messages)

    def stall(self, clock):
        """Stop reading, without keeping `clock` waiting, until the returned event is set."""
        stalled, go_on = threading.Event(), threading.Event()

        def wait(_actor):
            if (workers := getattr(threading.current_thread(), "workers", None)) is not None:
                workers.release(threading.get_ident())
            stalled.set()
            go_on.wait(PATIENCE)

        clock.advance()
        self.ref.tell(wait)
        assert stalled.wait(PATIENCE)
        return go_on
