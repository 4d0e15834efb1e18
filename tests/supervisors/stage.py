"""A system on a hand-driven clock, with scripted actors that write down what happens to them."""

import subprocess
import sys
import textwrap
import threading
from collections import defaultdict
from pathlib import Path

import pykka

from supervisors import Actor, ActorSystem, Child, Clock, DynamicSupervisor, Supervisor
from supervisors.lowlevel import log_queue
from tests.waiting import PATIENCE, eventually

ROOT = Path(__file__).parents[2]


class Boom(Exception):
    pass


def boom(_actor=None):
    raise Boom("on purpose")


def leave(actor):
    actor.stop()


def exit_thread(_actor=None):
    sys.exit(3)


def itself(actor):
    return actor


class HandClock(Clock):
    def __init__(self):
        self.now = 0.0

    def monotonic(self):
        return self.now

    def time(self):
        return self.now

    def drives(self, system):
        return True


class Gate:
    """A message or hook that blocks its actor until it is opened."""

    def __init__(self):
        self._entered, self._opened = threading.Event(), threading.Event()

    def __call__(self, _actor=None):
        self._entered.set()
        assert self._opened.wait(3 * PATIENCE)

    def reached(self):
        assert self._entered.wait(PATIENCE)

    def open(self):
        self._opened.set()


class Scripted:
    """Calls a callable message with itself, and writes down any other."""

    def __init__(self, stage, name, *args, **kwargs):
        super().__init__()
        self._stage, self.name, self.args, self.kwargs = stage, name, args, kwargs
        self._play("init")

    def on_start(self):
        self._stage.events.append(f"start {self.name}")
        return self._play("start")

    def on_stop(self):
        self._stage.events.append(f"stop {self.name}")
        return self._play("stop")

    def on_failure(self, exception_type, exception_value, traceback):
        self._stage.events.append(f"fail {self.name}")
        self._play("fail")

    def on_receive(self, message):
        if callable(message):
            return message(self)
        self._stage.heard[self.name].append(message)
        return message

    def double(self, number):
        return 2 * number

    def _play(self, hook):
        if steps := self._stage.scripts[hook, self.name]:
            return steps.pop(0)(self)
        return None


class Pooled(Scripted, Actor):
    pass


class Threaded(Scripted, pykka.ThreadingActor):
    pass


class Stage:
    def __init__(self, kind):
        self.kind = kind
        self.clock = HandClock()
        self.system = ActorSystem(self.clock)
        self.events = []
        self.heard = defaultdict(list)
        self.scripts = defaultdict(list)
        self._gates = []
        self._registered_before = set(pykka.ActorRegistry.get_all())
        self._threads_before = set(threading.enumerate())

    def child(self, name, *args, **options):
        return Child(name, self.kind, (self, name, *args), **options)

    def branch(self, name, *children, restart="permanent", child_options=None, **options):
        extra = child_options or {}
        return Child(name, Supervisor, (self._specs(children),), options, restart=restart, **extra)

    def supervise(self, *children, **options):
        """Start a supervisor, and forget the events of its start."""
        root = Supervisor.start(self._specs(children), system=self.system, **options)
        self.take()
        return root

    def dynamic(self, *children, **options):
        root = DynamicSupervisor.start(system=self.system, **options)
        for child in self._specs(children):
            root.start_child(child)
        self.take()
        return root

    def alone(self, name):
        """Start an actor that has no supervisor."""
        if self.kind is Pooled:
            return self.system.start(Pooled, self, name)
        return Threaded.start(self, name)

    def script(self, hook, name, *steps):
        """Have the next calls of this hook each take one of the steps."""
        self.scripts[hook, name] += steps

    def spare(self, thread):
        """It may outlast the test."""
        self._threads_before.add(thread)

    def gate(self):
        self._gates.append(gate := Gate())
        return gate

    def settle(self):
        eventually(lambda: not self.system.workers.holds())
        log_queue.flush(PATIENCE)

    def take(self):
        """The events since the last call, once all is quiet."""
        self.settle()
        events, self.events = self.events, []
        return events

    def tell(self, root, name, message):
        root.child(name).tell(message)
        return self.take()

    def advance(self, seconds):
        self.settle()
        self.clock.now += seconds
        self.system.timers.begin_step()
        self.system.timers.fire_due()
        return self.take()

    def hears(self, name, count=1):
        eventually(lambda: len(self.heard[name]) >= count)
        return self.heard[name]

    def close(self):
        """Stop everything, and fail if an actor or a thread is left over."""
        self.scripts.clear()
        for gate in self._gates:
            gate.open()
        for ref in reversed(pykka.ActorRegistry.get_all()):
            if ref not in self._registered_before:
                ref.stop(timeout=PATIENCE)
        self.settle()
        self.system.close()
        assert set(pykka.ActorRegistry.get_all()) <= self._registered_before
        assert self.system.abandoned == 0
        for thread in set(threading.enumerate()) - self._threads_before:
            ours = getattr(thread, "workers", self.system.workers) is self.system.workers
            if ours and thread.name not in ("actor-timers", "actor-keepalive"):
                eventually(lambda thread=thread: thread not in threading.enumerate())

    def _specs(self, children):
        return [self.child(each) if isinstance(each, str) else each for each in children]


def statuses(root):
    return {child.id: child.status for child in root.which_children()}


def incarnation(root, name):
    return next(child.ref for child in root.which_children() if child.id == name)


def logged(caplog, event):
    log_queue.flush(PATIENCE)
    return [record for record in caplog.records if record.getMessage().startswith(event)]


def run_python(source):
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(source)],
        cwd=ROOT,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
