"""Tasks and actors to look at, and an operator who does so through the control socket."""

import queue
from datetime import UTC, datetime

import tasc
from supervisors import Actor
from tasc.admin.commands import AdminRequest
from tasc.console.control import over_socket
from tasc.console.render import draw
from tests.waiting import PATIENCE

START = datetime(2030, 1, 1, tzinfo=UTC)


class Counter(tasc.TascBehaviour):
    def init(self, task_id, args, state, interval):
        if args == ["refuse"]:
            raise ValueError("not with these args")
        return ("ok", args[0] if args else 0) if state is None else "nochange"

    def run(self, task_id, state):
        return ("continue", state, state + 1)


class Holder(tasc.TascBehaviour):
    """Keeps its args as its state, and emits them."""

    def init(self, task_id, args, state, interval):
        return ("ok", args)

    def run(self, task_id, state):
        return ("continue", state, state)


class Forwarder(Actor):
    def __init__(self, inbox: queue.SimpleQueue | None = None):
        super().__init__()
        self.inbox = inbox

    def on_receive(self, message):
        return message() if callable(message) else self.inbox.put(message)


def fail(text="bad price"):
    raise ValueError(text)


def start(rt, name, function, *args, **settings):
    """Start a scheduler that calls `function` each second, in its one task `x`."""
    settings = {"interval": "1s", "timeout": "1h", **settings}
    rt.start_scheduler(tasc.periodic(function), name=name, **settings)
    rt.schedule(name, "x", args, detached=True).ready(PATIENCE)


class Operator:
    def __init__(self, path):
        self.path = path
        self.ask = over_socket(path, PATIENCE)

    def reply(self, line):
        [reply] = self.ask(AdminRequest.typed(line))
        return reply

    def __call__(self, line):
        reply = self.reply(line)
        assert reply["ok"], reply
        return reply

    def error(self, line):
        reply = self.reply(line)
        assert not reply["ok"], reply
        return reply["error"]

    def sees(self, line, width=80):
        return [text.plain for text in draw(self(line), width)]

    def facts(self, path):
        return {line[:17].strip(): line[17:] for line in self.sees(f"inspect {path}")}

    def tail(self, argument):
        """The replies, once the runtime is listening."""
        replies = self.ask(AdminRequest("tail", argument))
        assert next(replies) is None
        return filter(None, replies)
