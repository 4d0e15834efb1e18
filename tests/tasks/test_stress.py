"""Real threads on the real clock, switching as often as the interpreter will."""

import contextlib
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import tasc
from supervisors import SupervisorError, kill
from tests.tasks.kit import Inbox
from tests.waiting import PATIENCE, eventually

pytestmark = pytest.mark.slow

ROUNDS = 150


@pytest.fixture(autouse=True)
def _hasty_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    yield
    sys.setswitchinterval(interval)


class Erratic(tasc.TascBehaviour):
    """Counts, and now and then crashes or stops."""

    def __init__(self, opened, faults):
        self.opened, self.faults, self.is_busy = opened, faults, False
        self.random = random.Random(id(self))

    @contextlib.contextmanager
    def alone(self):
        if self.is_busy or self not in self.opened:
            self.faults.append("a callback overlapped another, or ran on a closed instance")
        self.is_busy = True
        try:
            yield self.random.random()
        finally:
            self.is_busy = False

    def setup(self, task_id):
        self.opened.add(self)

    def init(self, task_id, args, state, interval):
        with self.alone() as luck:
            if luck < 0.05:
                raise ValueError
            return ("ok", state or 0)

    def run(self, task_id, state):
        with self.alone() as luck:
            if luck < 0.2:
                raise ValueError
            return "stop" if luck < 0.3 else ("continue", state + 1, state + 1)

    def terminate(self, task_id, state, reason):
        with self.alone():
            self.opened.remove(self)


def read_a_few(rt, task_id):
    events = []
    ended = contextlib.suppress(tasc.TaskEnded, tasc.TaskEvicted, tasc.InitFailed)
    with ended, rt.schedule(Erratic, task_id, events=True) as subscription:
        while len(events) < 3:
            events.append(subscription.get(PATIENCE))
    emitted = [event for event in events if isinstance(event, tasc.Emitted)]
    assert all(event.message == event.seq for event in emitted)
    assert all(event.seq == emitted[0].seq + n for n, event in enumerate(emitted))


def meddle(rt, seed, kills):
    dice, ref = random.Random(seed), Inbox().start().ref
    for _ in range(ROUNDS):
        task_id, luck = dice.randrange(3), dice.random()
        with contextlib.suppress(tasc.UnknownTask):
            if luck < 0.45:
                read_a_few(rt, task_id)
            elif luck < 0.75:
                rt.schedule(Erratic, task_id, subscriber=ref)
                rt.unschedule(Erratic, task_id, ref)
            elif luck < 0.8:
                rt.subscribe(Erratic, replay=True).close()
            elif luck < 0.95:
                dice.choice([rt.stop_task, rt.trigger, rt.task])(Erratic, task_id)
            elif kills:
                branch = rt._started_engine.tree.root.child("schedulers")
                kill(dice.choice([branch, branch.child("Erratic")]))


@pytest.mark.parametrize("kills", [False, True], ids=["unharmed", "with kills"])
@pytest.mark.parametrize("linger", ["0s", "1ms"])
def test_joins_leaves_stops_and_crashes_from_many_threads(logs, new_runtime, kills, linger):
    opened, faults = set(), []
    with new_runtime() as rt:
        rt.start_scheduler(
            Erratic,
            factory=lambda: Erratic(opened, faults),
            interval=0,
            timeout="1m",
            backoff="1ms",
            evict_after=2,
            linger=linger,
        )
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda seed: meddle(rt, seed, kills), range(4)))
        eventually(lambda: rt.metrics(Erratic).count == 0 and not opened)
        eventually(lambda: not rt._started_engine.scheduler(Erratic).held_ids.holders)
        assert rt.metrics(Erratic).runs > 0
    assert faults == []
    expected = ValueError | tasc.TascError | (SupervisorError if kills else None) | None
    surprises = [entry for entry in logs if not isinstance(entry.get("exc_info"), expected)]
    assert surprises == []
