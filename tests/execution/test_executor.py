import asyncio
import collections
import random
import sys
import threading
import time

import pytest

from supervisors import ActorSystem
from tasc.execution.call import Call
from tasc.execution.env import ExecutionEnv
from tasc.execution.executor import Executor
from tests.waiting import PATIENCE, eventually


class Noted(Call):
    def __init__(self, *args):
        super().__init__(*args)
        self.hooks = []

    def on_end(self):
        self.hooks.append("end")

    def on_abandon(self, timeout):
        self.hooks.append("cancel" if timeout is None else "timeout")

    def on_late_return(self):
        self.hooks.append("late")


@pytest.fixture
def env():
    env = ExecutionEnv(ActorSystem())
    yield env
    env.loop.close()
    env.system.close()


def test_calls_beyond_the_limit_wait_first_in_first_out(env):
    executor, release, order = Executor(env, 1), threading.Event(), []
    executor.submit(Noted(executor, release.wait, (), PATIENCE))
    for number in range(200):
        executor.submit(Noted(executor, order.append, (number,), PATIENCE))
    assert not executor.wait_until_idle(time.monotonic() + 0.01)
    assert order == []
    release.set()
    assert executor.wait_until_idle(time.monotonic() + PATIENCE)
    assert order == list(range(200))


def test_each_call_has_one_fate_however_returns_timeouts_and_cancellations_race(env):
    executor, chance, calls = Executor(env, 4), random.Random(1), []
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        for _ in range(1500):
            function = chance.choice([abs, time.sleep, asyncio.sleep])
            timeout = chance.choice([0.0005, PATIENCE])
            calls.append(Noted(executor, function, (chance.random() / 500,), timeout))
            executor.submit(calls[-1])
            if chance.random() < 0.3:
                executor.cancel(chance.choice([*executor.running, calls[-1]]))
        assert executor.wait_until_idle(time.monotonic() + PATIENCE)
        eventually(lambda: not executor.abandoned and not env.system.workers.holds())
    finally:
        sys.setswitchinterval(before)
    fates = collections.Counter(" ".join(call.hooks) for call in calls)
    assert set(fates) <= {"end", "timeout late", "cancel late"}
    assert len(fates) > 1
    assert executor.is_idle()
