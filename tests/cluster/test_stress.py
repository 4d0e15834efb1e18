"""Seeded commands on three nodes, which do not wait for the store or for each other."""

import itertools
import random
import time

import pytest

import tasc
from tests.store.stage import link_of
from tests.tasks.kit import count, ids, start

TASKS = "xy"


class Reader:
    def __init__(self, rt, task_id):
        self.rt, self.task_id, self.events, self.has_ended = rt, task_id, [], False
        self.subscription = rt.schedule("job", task_id, events=True)

    def read(self):
        """The number of new messages."""
        before = len(self.events)
        try:
            while True:
                self.events.append(self.subscription.get(0))
        except (TimeoutError, tasc.TaskEnded) as error:
            self.has_ended = isinstance(error, tasc.TaskEnded)
        return sum(isinstance(each, tasc.Emitted) for each in self.events[before:])


def disturb(rng, rt, readers):
    task_id = rng.choice(TASKS)
    match rng.choices(range(7), weights=[6, 5, 1, 1, 1, 2, 1])[0]:
        case 0:
            readers.append(Reader(rt, task_id))
        case 1 if readers:
            readers.pop(rng.randrange(len(readers))).subscription.close()
        case 2:
            rt.schedule("job", task_id, detached=True)
        case 3:
            rt.stop_task("job", task_id)
        case 4:
            rt.trigger("job", task_id)
        case 5:
            link_of(rt).reconnect("a test")
        case 6:
            rt.stop_scheduler("job")
            start(rt, count)


def settle(nodes, runtimes):
    nodes.settle()
    for rt in runtimes:
        nodes.await_new_session(rt, None)


@pytest.mark.parametrize("seed", range(2))
def test_no_task_is_orphaned_and_no_message_is_skipped_or_repeated(nodes, clock, logs, seed):
    rng, readers, runtimes = random.Random(seed), [], nodes.start("abc", count)
    for _ in range(5):
        for _ in range(12):
            try:
                disturb(rng, rng.choice(runtimes), readers)
            except tasc.UnknownTask:
                continue
            time.sleep(rng.choice([0, 0, 0.001, 0.004]))  # To vary what overlaps.
        settle(nodes, runtimes)
        for reader in readers:
            reader.read()
        states = {info.task_id: info.state or 0 for info in runtimes[0].tasks("job") if info.owner}
        clock.advance("1s")
        for reader in readers:
            assert reader.read() == (not reader.has_ended)
            numbers = [each.seq for each in reader.events if isinstance(each, tasc.Emitted)]
            # It starts again at 1 if the task was forgotten while this node had no session.
            assert all(after in (before + 1, 1) for before, after in itertools.pairwise(numbers))
        for rt in runtimes:
            infos = rt.tasks("job")
            assert all(info.owner for info in infos if info.detached)
            assert {info.task_id: info.state - 1 for info in infos if info.owner} == states
    for task_id in ids(runtimes[0]):
        runtimes[0].stop_task("job", task_id)
    clock.advance()
    assert ([ids(rt) for rt in runtimes], nodes.records()) == ([[]] * 3, {})
    assert not [entry for entry in logs if "exc_info" in entry]
