"""A config file and its module, and two ways to try one."""

import pytest

import tasc
from tasc.testing import ManualClock

MODULE = """\
import tasc
from supervisors import Actor

heard, built = [], []

class Counter(tasc.TascBehaviour):
    def __init__(self, step=1):
        self.step = step
        built.append(self)

    def init(self, task_id, args, state, interval):
        return ("ok", args[0] if args else 0)

    def run(self, task_id, state):
        return ("continue", (task_id, state), state + self.step)

def in_tens():
    return Counter(10)

def greet(name="world"):
    return f"hello {name}"

class Listener(Actor):
    def __init__(self, label):
        super().__init__()
        self.label = label
        built.append(self)

    def on_receive(self, message):
        heard.append((self.label, message))
"""

CLEAN = """\
[runtime]
stop_timeout = "5s"

[schedulers.counter]
behaviour = "shop:Counter"
interval = "1m 30s"
timeout = 30000
tasks = [{ id = "a", args = [7] }, { id = "b" }]

[subscribers.log]
actor = "shop:Listener"
args = ["log"]
to = ["counter/a"]

[pools.mail]
size = 5
"""


def changed(old, new):
    assert old in CLEAN
    return CLEAN.replace(old, new)


def heard_within(duration, path):
    """What the file's subscribers are told."""
    clock = ManualClock("2025-01-01T00:00Z")
    with tasc.Runtime.from_config(path, clock=clock):
        clock.advance(duration)
    import shop

    return shop.heard


def refusal(path):
    """The error, less the file's name, which it must start with."""
    with pytest.raises(tasc.ConfigError) as caught:
        tasc.Runtime.from_config(path)
    assert str(caught.value).startswith(f"{path}: ")
    return str(caught.value).removeprefix(f"{path}: ")
