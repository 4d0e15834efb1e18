"""Plays joins, leaves, crashes, timeouts and time against a model that has no threads."""

from dataclasses import dataclass, field

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import tasc
from supervisors import Child
from tasc.testing import ManualClock
from tests.tasks.kit import Inbox, start

pytestmark = pytest.mark.slow

INTERVAL, TIMEOUT, BACKOFF, EVICT_AFTER = 1000, 1500, 600, 3
IDS = st.sampled_from("ab")


@dataclass(eq=False)
class Reader:
    subscription: tasc.Subscription
    inbox: Inbox | None
    expected: list = field(default_factory=list)
    seen: list = field(default_factory=list)

    def read(self):
        if self.inbox is not None:
            return [brief(event) for event in self.inbox.messages]
        try:
            while True:
                self.seen.append(brief(self.subscription.get(0)))
        except (TimeoutError, tasc.TaskEnded, tasc.TaskEvicted):
            return self.seen


def brief(event):
    match event:
        case tasc.Emitted(_, _, seq, message):
            return (seq, message)
        case tasc.TaskFailed(_, _, _, reason, evicted):
            return (type(reason), evicted)
    return type(event)


@dataclass
class Model:
    """One task. Times are milliseconds. Each `init` adds 100 to the state, and each run 1."""

    wakes_at: int
    state: int = 0
    seq: int = 0
    streak: int = 0
    is_hung: bool = False
    readers: list = field(default_factory=list)
    joining: list = field(default_factory=list)
    inits_owed: int = 0

    def admit(self):
        self.state += 100 * self.inits_owed
        self.readers += self.joining
        self.joining, self.inits_owed = [], 0

    def tell(self, event):
        for reader in self.readers:
            reader.expected.append(event)


class Machine(RuleBasedStateMachine):
    def __init__(self, new_runtime):
        super().__init__()
        self.clock, self.now = ManualClock(), 0
        self.rt = new_runtime(clock=self.clock).start()
        self.tasks, self.readers = {}, []
        self.fates, self.model_fates = {"a": [], "b": []}, {"a": [], "b": []}
        start(
            self.rt,
            self.run,
            init=lambda _id, _args, state, _interval: ("ok", (state or 0) + 100),
            interval=INTERVAL,
            timeout=TIMEOUT,
            backoff=f"{BACKOFF}ms",
            evict_after=EVICT_AFTER,
        )

    def teardown(self):
        self.rt.stop(0)

    def run(self, task_id, state):
        match self.fates[task_id].pop(0) if self.fates[task_id] else "go on":
            case "crash":
                raise ValueError
            case "hang":
                tasc.current().wait()
                return ("continue", "late", -1)
            case "stop":
                return "stop"
        return ("continue", state + 1, state + 1)

    @rule(task_id=IDS, is_actor=st.booleans())
    def schedule(self, task_id, is_actor):
        inbox = Inbox() if is_actor else None
        ref = inbox and self.rt.start_child(Child(len(self.readers), inbox.actor_class))
        reader = Reader(self.rt.schedule("job", task_id, subscriber=ref, events=True), inbox)
        self.readers.append(reader)
        self.join(task_id, reader)

    @precondition(lambda self: self.tasks)
    @rule(data=st.data())
    def unschedule(self, data):
        task_id = data.draw(st.sampled_from(sorted(self.tasks)))
        task = self.tasks[task_id]
        everyone = task.readers + task.joining
        reader = everyone[data.draw(st.integers(0, len(everyone) - 1))]
        self.rt.unschedule("job", task_id, reader.subscription)
        (task.readers if reader in task.readers else task.joining).remove(reader)
        if len(everyone) == 1:
            del self.tasks[task_id]

    @rule(task_id=IDS, fates=st.lists(st.sampled_from(["crash", "hang", "stop"]), max_size=3))
    def doom(self, task_id, fates):
        self.fates[task_id][:] = self.model_fates[task_id][:] = fates

    @rule(milliseconds=st.sampled_from([100, 500, 1000, 1300, 4000]))
    def pass_time(self, milliseconds):
        self.clock.advance(f"{milliseconds}ms")
        end = self.now + milliseconds
        for task_id in "ab":
            while (task := self.tasks.get(task_id)) and task.wakes_at <= end:
                self.now = task.wakes_at
                self.wake(task_id, task)
        self.now = end

    def join(self, task_id, reader):
        task = self.tasks.setdefault(task_id, Model(self.now + INTERVAL))
        task.joining.append(reader)
        task.inits_owed += 1
        if not task.is_hung:
            task.admit()

    def wake(self, task_id, task):
        fates = self.model_fates[task_id]
        match "time out" if task.is_hung else fates.pop(0) if fates else "go on":
            case "time out":
                self.crash(task_id, task, tasc.TimedOut)
            case "crash":
                self.crash(task_id, task, ValueError)
            case "hang":
                task.is_hung, task.wakes_at = True, self.now + TIMEOUT
            case "stop":
                self.tasks.pop(task_id).tell(tasc.Stopped)
            case "go on":
                task.state, task.seq, task.streak = task.state + 1, task.seq + 1, 0
                task.wakes_at = self.now + INTERVAL
                task.tell((task.seq, task.state))

    def crash(self, task_id, task, kind):
        task.is_hung, task.streak = False, task.streak + 1
        task.wakes_at = self.now + max(INTERVAL, BACKOFF * 2 ** (task.streak - 1))
        task.tell((kind, task.streak == EVICT_AFTER))
        if task.streak < EVICT_AFTER:
            task.admit()
            return
        del self.tasks[task_id]
        for reader in task.joining:
            self.join(task_id, reader)

    @invariant()
    def the_runtime_agrees_with_the_model(self):
        self.clock.advance()
        for reader in self.readers:
            assert reader.read() == reader.expected
        live = [info for info in self.rt.tasks("job") if info.status != "evicted"]
        assert {info.task_id: (info.state, info.subscribers) for info in live} == {
            task_id: (task.state, len(task.readers)) for task_id, task in self.tasks.items()
        }


def test_no_message_or_update_is_lost_repeated_or_reordered_and_no_task_is_orphaned(new_runtime):
    run_state_machine_as_test(
        lambda: Machine(new_runtime), settings=settings(max_examples=60, stateful_step_count=40)
    )
