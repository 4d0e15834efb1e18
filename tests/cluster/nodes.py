"""The tests' side of `node.py`."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

import tasc
from tests.waiting import PATIENCE, eventually

on_postgres = pytest.mark.parametrize("cluster", ["postgres"], indirect=True)
on_sqlite = pytest.mark.parametrize("cluster", ["sqlite"], indirect=True)


class Node:
    """One process. Its output comes through pipes, which a limit on files does not touch."""

    def __init__(self, options):
        self.name, self.identity = options["node"], options["identity"]
        self.reports, self._log, self.control = [], [], options.get("control")
        self.process = subprocess.Popen(
            [
                sys.executable,
                "-m",
                options.get("module", "tests.cluster.node"),
                json.dumps(options),
            ],
            cwd=Path(__file__).parents[2],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )
        reports = (SimpleNamespace(**json.loads(line)) for line in self.process.stdout)
        self._readers = [
            threading.Thread(target=_collect, args=each, daemon=True)
            for each in ((reports, self.reports), (self.process.stderr, self._log))
        ]
        for reader in self._readers:
            reader.start()

    @property
    def stderr(self):
        return "".join(self._log)

    def said(self, kind, task=None):
        found = [each for each in self.reports if each.kind == kind]
        return found if task is None else [each for each in found if each.task == task]

    def says(self, kind, task=None, more_than=0):
        """Wait for such a report, and return the latest."""
        eventually(lambda: len(self.said(kind, task)) > more_than or not self.is_alive)
        assert self.is_alive
        return self.said(kind, task)[-1]

    def says_again(self, kind, task=None, times=3):
        return self.says(kind, task, len(self.said(kind, task)) + times - 1)

    def hears_past(self, count, task="t"):
        eventually(lambda: self.says("heard", task).count > count)

    def leads(self):
        """Wait until runs of its own have been committed."""
        self.hears_past(self.says_again("ran").count)

    def performs(self, operation, times):
        earlier = self.ask("calls", operation)
        eventually(lambda: self.ask("calls", operation) >= earlier + times)

    def looks_for_the_dead(self):
        """Wait until it has had its chance to find a peer dead, and to act on that."""
        self.performs("look", times=3)

    def ready(self):
        self.says("ready")
        return self

    def tell(self, *command):
        print(json.dumps(command), file=self.process.stdin, flush=True)

    def ask(self, *command):
        earlier = len(self.said("answer"))
        self.tell(*command)
        return self.says("answer", more_than=earlier).value

    def task(self, task_id):
        return SimpleNamespace(**self.ask("look")[task_id])

    @property
    def is_alive(self):
        return self.process.poll() is None

    def pause(self):
        self.process.send_signal(signal.SIGSTOP)

    def await_freeze(self):
        eventually(lambda: os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOHANG))

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait(PATIENCE)

    def begin_stop(self):
        self.process.stdin.close()

    def stop(self):
        self.begin_stop()
        assert self.process.wait(PATIENCE) == 0
        self.close()

    def close(self):
        """On return all its output has been read, so any child that it forked has ended too."""
        self.kill()
        with contextlib.suppress(BrokenPipeError):
            self.process.stdin.close()
        for reader in self._readers:
            reader.join(PATIENCE)
            assert not reader.is_alive()
        self.process.stdout.close()
        self.process.stderr.close()


class Cluster:
    """Every node that a test has started, in a namespace of their own."""

    def __init__(self, url):
        self.url, self.nodes, self.namespace = url, [], os.urandom(6).hex()
        self.is_postgres = url.startswith("postgresql:")

    def start(self, name, **options):
        defaults = {"url": self.url, "namespace": self.namespace, "tasks": ["t"], "lease": "1h"}
        identity = f"{name}#{len(self.nodes)}"
        self.nodes.append(Node(defaults | options | {"node": name, "identity": identity}))
        return self.nodes[-1]

    def close(self):
        with contextlib.ExitStack() as closing:
            for node in self.nodes:
                closing.callback(node.close)

    def wind_up(self):
        """Kill every node. Returns their reports, and the states that a new node then finds."""
        self.close()
        with tasc.Runtime(self.url, namespace=self.namespace) as rt:
            rt.start_scheduler(tasc.periodic(print), name="Counter", cron="@yearly", timeout="1m")
            states = {task.task_id: task.state for task in rt.tasks("Counter")}
        return {node.identity: node.reports for node in self.nodes}, states


def _collect(source, into):
    for each in source:
        into.append(each)
