"""A node to run as a process. Its options are JSON, in its first argument.

It takes commands from stdin, reports on stdout, and stops in order at the end of its input.
"""

import contextlib
import ctypes
import itertools
import json
import os
import resource
import sys
import threading
import time
import warnings
from datetime import datetime

import tasc
from supervisors import Clock
from tests.cluster import bank
from tests.cluster.sabotage import Sabotage

is_stopping = threading.Event()
# From 3.12 Python warns of a fork beside threads, which is the very misuse that is tested here.
warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)


def report(kind, **fields):
    # One short write, so that neither another thread nor a kill can split the line.
    os.write(1, json.dumps({"kind": kind, **fields}, default=str).encode() + b"\n")


def new_mark():
    return os.urandom(6).hex()


class Counter(tasc.TascBehaviour):
    """No two runs make the same mark, so a mark stands for a whole history."""

    def init(self, task_id, args, state, interval):
        count, mark = state or (0, new_mark())
        report("init", task=task_id, count=count, joiner=args)
        return ("ok", (count, mark))

    def run(self, task_id, state):
        step = {"count": state[0] + 1, "mark": new_mark(), "follows": state[1]}
        report("ran", task=task_id, due=tasc.current().due, key=tasc.current().key, **step)
        return ("continue", step, (step["count"], step["mark"]))

    def terminate(self, task_id, state, reason):
        if str(task_id).startswith("unwatched") and not is_stopping.is_set():
            report("unloaded", task=task_id)


class OffsetClock(Clock):
    def __init__(self, now):
        self._offset = datetime.fromisoformat(now).timestamp() - time.time()

    def time(self):
        return time.time() + self._offset


def listen(task_id, subscription):
    for event in subscription:
        match event:
            case tasc.Emitted(seq=seq, message=step):
                report("heard", task=task_id, seq=seq, **step)
            case tasc.Lagged(missed):
                report("lagged", task=task_id, missed=missed)
            case _ if not is_stopping.is_set():
                report("notice", task=task_id, event=repr(event))


def block_for_ever():
    report("blocked")
    threading.Event().wait()


async def block_the_loop():
    block_for_ever()


def hold_the_gil(seconds):
    """As a big sort or regex does, but with no need of the CPU."""
    report("holding")
    ctypes.PyDLL(None).sleep(seconds)


class Commands(Sabotage):
    def __init__(self, rt):
        super().__init__(report)
        self._rt = rt
        self.orders_end = threading.Event()

    def look(self):
        fields = ("status", "state", "owner", "nodes", "next_due")
        return {
            task.task_id: {name: getattr(task, name) for name in fields}
            for task in self._rt.tasks(Counter)
        }

    def keep_editing(self, task_ids):
        """As a web process would, through the client."""

        def edit():
            for count, task_id in enumerate(itertools.cycle(task_ids)):
                if is_stopping.wait(0.1):
                    return
                with contextlib.suppress(tasc.StoreError, tasc.UnknownTask):
                    self._rt.client.reschedule(Counter, task_id, interval=f"{30 + count % 40}ms")
                    report("edited", task=task_id)

        threading.Thread(target=edit, daemon=True).start()

    def open_bank(self, identity, placement):
        """However often a message is lost with its node, it is not to blame."""
        self._rt.start_scheduler(bank.Account, timeout="1m", placement=placement, max_lost=1000)
        args = self._rt.client, identity, report, self.orders_end
        self._customer = threading.Thread(target=bank.keep_ordering, args=args, daemon=True)
        self._customer.start()

    def end_orders(self):
        self.orders_end.set()
        self._customer.join()

    def serve_jobs(self):
        self._rt.start_pool("p", durable=True, handlers=[hold_the_gil])

    def limit_files(self, size):
        _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (most if size is None else size, most))

    def block_everything(self, calls):
        settings = {"interval": "1h", "timeout": "never", "immediate": True, "shared": False}
        for function, count in ((block_for_ever, calls), (block_the_loop, 1)):
            name = self._rt.start_scheduler(
                tasc.periodic(function), max_concurrency=count, **settings
            )
            for task_id in range(count):
                self._rt.schedule(name, task_id, detached=True)

    def fork_and_schedule(self):
        """Returns the child's exit status."""
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        try:
            self._rt.schedule(Counter, "in the child")
        except tasc.TascError as error:
            report("refused", error=str(error))
        sys.exit()  # Through the `with` block and the exit handlers.

    def fork_and_linger(self):
        if child := os.fork():
            return child
        os.read(0, 1)
        os._exit(0)


def serve(url, identity, tasks=(), detached=(), schedule=None, now=None, **options):
    before_start, forks_first = options.pop("first", ()), options.pop("forks_first", False)
    unwatched = options.pop("unwatched", ())
    rt = tasc.Runtime(url, clock=now and OffsetClock(now), **options)
    if forks_first and (child := os.fork()):
        os.waitpid(child, 0)
        return
    commands = Commands(rt)
    for name, *args in before_start:
        getattr(commands, name)(*args)
    with rt:
        rt.start_scheduler(Counter, timeout="1m", **(schedule or {"interval": "25ms"}))
        heard = {each: rt.schedule(Counter, each, identity, events=True) for each in tasks}
        heard |= {each: rt.subscribe(Counter, each, events=True) for each in detached}
        heard |= {each: rt.subscribe(Counter, each, events=True) for each in unwatched}
        declared = [rt.schedule(Counter, each, detached=True) for each in detached]
        declared += [
            rt.schedule(Counter, each, detached=True, interval="300ms") for each in unwatched
        ]
        for each in heard.items():
            threading.Thread(target=listen, args=each, daemon=True).start()
        joins = [heard[each] for each in tasks] + declared
        threading.Thread(target=report_when_ready, args=(joins,), daemon=True).start()
        for line in sys.stdin:
            name, *args = json.loads(line)
            report("answer", value=getattr(commands, name)(*args))
        is_stopping.set()
        commands.orders_end.set()


def report_when_ready(joins):
    with contextlib.suppress(tasc.TaskEnded):  # The node was stopped first.
        for each in joins:
            each.ready()
        report("ready")


if __name__ == "__main__":
    serve(**json.loads(sys.argv[1]))
