"""A program that fires real signals into one public call: `python -m ... NAME [STORE]`.

After each signal the caller must have seen its exception, the same call must work again, and a
bystander's run must still be in progress.
"""

import contextlib
import gc
import itertools
import logging
import os
import random
import signal
import sys
import threading
import time
import traceback

import supervisors
import tasc
from tasc.jobs.job import JobFuture
from tasc.testing import ManualClock
from tests.waiting import PATIENCE

TRIALS = 25
numbers = itertools.count()


class Interrupt(Exception):
    pass


class Echo(supervisors.Actor):
    use_daemon_thread = True

    def on_receive(self, message):
        return message


class Stage:
    def __init__(self, store):
        self.rt = rt = tasc.Runtime(store, lease="1m").start()
        self.began, self.cancelled = threading.Event(), []
        rt.start_scheduler(tasc.periodic(self.work), name="s", interval="1h", timeout="never")
        rt.schedule("s", "bystander", [True], detached=True).ready(PATIENCE)
        rt.trigger("s", "bystander")
        rt.schedule("s", "old", detached=True).ready(PATIENCE)
        self.pool, self.echo = rt.start_pool("p", 2), Echo.start()
        self.supervisor = supervisors.DynamicSupervisor.start()
        self.child = rt.start_child(supervisors.Child("echo", Echo))
        self.client = store and tasc.Client(store)
        self.clock = ManualClock()
        self.timed = tasc.Runtime(clock=self.clock).start()
        self.timed.start_scheduler(tasc.periodic(int), interval="1s", timeout="1s")
        self.ticks = self.timed.schedule("int", "a")
        assert self.began.wait(PATIENCE)

    def work(self, waits=False):
        if waits:
            self.began.set()
            self.cancelled.append(tasc.current().wait())
        return "ran"

    def check(self):
        rt = self.rt
        for task_id in "old", "new":
            with rt.schedule("s", task_id) as heard:
                heard.ready(PATIENCE)
                rt.trigger("s", task_id)
                assert heard.get(PATIENCE) == "ran"
        assert self.pool.submit(abs, -1).result(PATIENCE) == 1
        assert self.echo.ask(1, timeout=PATIENCE) == self.child.ask(1, timeout=PATIENCE) == 1
        self.clock.advance("1s")
        assert self.ticks.get(0) == 0
        assert not self.cancelled

    def finish(self):
        assert self.pool.stop(PATIENCE) == []
        self.supervisor.stop(timeout=PATIENCE)
        self.rt.stop(0)
        assert self.rt.wait(0)


def stop_task(s):
    s.rt.schedule("s", "new", detached=True)
    with contextlib.suppress(tasc.UnknownTask):  # An earlier stop may still be on its way.
        s.rt.stop_task("s", "new")


def reload(s):
    with contextlib.suppress(tasc.UnknownScheduler):
        s.rt.stop_scheduler("other")
    s.rt.start_scheduler(tasc.periodic(int), name="other", interval=0, timeout="1m")
    s.rt.schedule("other", "a").get(PATIENCE)


def group(s):
    with s.pool.group("undo") as jobs:
        jobs.queue(int, ("x",), after=jobs.queue(int, undo=str))
    assert jobs.wait(PATIENCE)


def cancel(s):
    first = s.pool.queue(int, delay="1h")
    s.pool.queue(int, after=first)
    first.cancel()
    s.pool.queue(int, after=first)


def start_and_stop(_):
    rt = tasc.Runtime()
    try:
        rt.start().stop()
    finally:
        rt.stop()


def children(s):
    s.supervisor.start_child(supervisors.Child(id := next(numbers), Echo))
    s.supervisor.which_children()
    s.supervisor.terminate_child(id)


def link_and_kill(s):
    ref = Echo.start()
    supervisors.link(ref, other := Echo.start())
    supervisors.monitor(s.echo, ref)
    supervisors.unlink(ref, other)
    supervisors.kill(ref)
    other.stop()


def cancel_futures(s):
    pool = tasc.Pool(1)
    try:
        pool.queue(int, delay="1h").add_done_callback(id)
        pool.shutdown(cancel_futures=True)
    finally:
        pool.stop(0)


def get(s):
    with s.rt.subscribe("s", "old") as heard, contextlib.suppress(TimeoutError):
        heard.get(0.0005)


class Quiet(supervisors.Supervisor):
    use_daemon_thread = True


CALLS = {
    "link, monitor and kill": link_and_kill,
    "add_done_callback and cancel_futures": cancel_futures,
    "get": get,
    "start a supervisor": lambda s: Quiet.start([supervisors.Child("a", Echo)]).stop(),
    "schedule": lambda s: s.rt.schedule("s", next(numbers), detached=True),
    "schedule and close": lambda s: s.rt.schedule("s", ("new", next(numbers) % 2)).close(),
    "join and unschedule": lambda s: s.rt.unschedule("s", "old", s.rt.schedule("s", "old")),
    "subscribe": lambda s: s.rt.subscribe("s", "old", replay=True).close(),
    "pause and resume": lambda s: (s.rt.pause("s", "old"), s.rt.resume("s", "old")),
    "trigger": lambda s: s.rt.trigger("s", "old"),
    "stop_task": stop_task,
    "looking": lambda s: (s.rt.task("s", "old"), s.rt.tasks("s"), s.rt.metrics("s"), s.rt.tree()),
    "start and stop a scheduler": reload,
    "start_child": lambda s: s.rt.start_child(supervisors.Child(next(numbers), Echo)),
    "start_pool and shutdown": lambda s: s.rt.start_pool(f"p{next(numbers)}").shutdown(),
    "a standalone pool": lambda s: tasc.Pool().stop(),
    "submit and result": lambda s: s.pool.submit(int).result(PATIENCE),
    "queue": lambda s: s.pool.queue(str, (s.pool.queue(int, key=next(numbers), priority=1),)),
    "cancel": cancel,
    "abort": lambda s: s.pool.submit(time.sleep, 0.0002).abort(),
    "group": group,
    "start and stop a runtime": start_and_stop,
    "advance": lambda s: s.clock.advance("3s"),
    "tell and ask": lambda s: (s.echo.tell(1), s.child.tell(1), s.child.ask(1), s.echo.ask(1)),
    "send_after": lambda s: supervisors.send_after(0, s.echo, 1).cancel(),
    "start and stop an actor": lambda s: Echo.start().stop(),
    "children": children,
}

CLIENT_CALLS = {
    "a client's tasks": lambda s: (s.client.schedule("far", next(numbers)), s.client.nodes()),
    "a client's jobs": lambda s: (s.client.pool("far").queue("job").cancel(), s.client.pools()),
}


def exceptions_that_pass(frame):
    """In a done-callback, an `Exception` counts as its own and is logged, as with any future."""
    codes = {each.f_code for each, _ in traceback.walk_stack(frame)}
    is_in_callback = JobFuture._call_back.__code__ in codes
    return [KeyboardInterrupt] if is_in_callback else [KeyboardInterrupt, Interrupt]


def repeat_until(raised, call, stage):
    """Written inside the `try`, this loop could let the exception pass it, from Python 3.13."""
    while not raised:
        call(stage)


def main(name, store=None):
    logging.disable(logging.CRITICAL)
    stage, chance, raised = Stage(store), random.Random(name), []
    call = (CALLS | CLIENT_CALLS)[name]

    def interrupt(_number, frame):
        raised.append(1)
        raise chance.choice(exceptions_that_pass(frame))

    swallowed = []  # By Python itself, if the signal lands in a finalizer.
    sys.unraisablehook = swallowed.append
    signal.signal(signal.SIGALRM, interrupt)
    gc.disable()
    for _ in range(TRIALS):
        raised.clear()
        swallowed.clear()
        try:
            signal.setitimer(signal.ITIMER_REAL, chance.uniform(0.00002, 0.002))
            repeat_until(raised, call, stage)
        except (KeyboardInterrupt, Interrupt):
            pass
        else:
            assert swallowed, "the caller never saw the exception"
        call(stage)
        stage.check()
    stage.finish()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except BaseException:
        traceback.print_exc()
        os._exit(1)  # A plain exit would wait for the bystander's run.
