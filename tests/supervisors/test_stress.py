"""Races, looked for with the interpreter switching threads as often as it can."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pykka
import pytest

from supervisors import Actor, Child, Supervisor, kill, monitor
from supervisors.lowlevel import cell_of, lifetime_of
from tests.supervisors.stage import boom, incarnation, itself, statuses
from tests.waiting import PATIENCE, eventually

pytestmark = pytest.mark.usefixtures("hasty_switching")

SENDERS = 4


def together(*functions):
    start = threading.Barrier(len(functions))

    def run(function):
        start.wait(PATIENCE)
        return function()

    with ThreadPoolExecutor(len(functions)) as pool:
        return list(pool.map(run, functions))


def shut_down(actor):
    lifetime_of(actor.actor_ref).signal("shutdown")


class Ledger:
    """Notes what one actor handles, and whether two threads were ever inside it."""

    def __init__(self):
        self.inside, self.overlaps = threading.Lock(), 0
        self.numbers = [[] for _ in range(SENDERS)]

    def note(self, sender, number):
        if not self.inside.acquire(blocking=False):
            self.overlaps += 1
            return
        self.numbers[sender].append(number)
        if number % 50 == 0:
            time.sleep(0)  # Lets another thread in, if the mailbox would.
        self.inside.release()

    def message(self, sender, number):
        return lambda _actor, _argument=None: self.note(sender, number)

    def check(self, count):
        assert self.overlaps == 0
        assert self.numbers == [list(range(count))] * SENDERS


def test_no_mailbox_loses_or_reorders_a_message_or_runs_on_two_threads(stage):
    root, count = stage.supervise(*"abc"), 1500
    targets = [(incarnation(root, name), root.child(name), Ledger()) for name in "abc"]

    def send(sender):
        choose = random.Random(sender).random
        for number in range(count):
            for raw, following, ledger in targets:
                message, way = ledger.message(sender, number), choose()
                if way < 0.1:  # Drains the mailbox, so that it goes idle and wakes often.
                    raw.ask(message, timeout=PATIENCE)
                elif way < 0.4:
                    raw.actor_inbox.dispatch(message, None)
                else:
                    (raw if way < 0.7 else following).tell(message)

    together(*(lambda sender=sender: send(sender) for sender in range(SENDERS)))
    stage.settle()
    for _, _, ledger in targets:
        ledger.check(count)


def test_a_message_that_arrives_as_a_turn_ends_is_not_stranded(pooled):
    ref = pooled.alone("a")
    cell = cell_of(ref.ask(itself))

    def send():
        for number in range(1500):
            if number % 2:
                cell.dispatch(lambda _actor, _argument: None, None)
            assert ref.ask(number, timeout=PATIENCE) == number

    together(send, send)


def test_no_message_is_lost_or_reordered_while_a_child_keeps_restarting(stage):
    root, ledger, count = stage.supervise(stage.child("a", evict_after="never")), Ledger(), 1000
    ref = root.child("a")

    def send(sender):
        for number in range(count):
            ref.tell(ledger.message(sender, number))
            if number % 40 == 0:
                ref.tell(shut_down if sender % 2 else boom)
            if number % 120 == 60:
                ref.ask(itself, timeout=PATIENCE)

    together(*(lambda sender=sender: send(sender) for sender in range(SENDERS)))
    stage.settle()
    ledger.check(count)
    assert root.tree()["a"].restarts == SENDERS * count // 40


@pytest.mark.parametrize("following", [False, True])
def test_an_ask_that_races_a_death_is_answered_and_one_down_is_sent(stage, following):
    root, watcher, rounds = stage.dynamic(), stage.alone("watcher"), 90
    for number in range(rounds):
        ref = root.start_child(stage.child(number, restart="temporary"))
        raw = incarnation(root, number)
        target = ref if following else raw
        ending = [kill, lambda raw: raw.stop(), lambda raw: raw.tell(boom)][number % 3]
        replies, *_ = together(
            lambda target=target: [target.ask(1, block=False) for _ in range(20)],
            lambda raw=raw, ending=ending: ending(raw),
            lambda raw=raw: monitor(watcher, raw),
        )
        for reply in replies:
            try:
                assert reply.get(timeout=PATIENCE) == 1
            except pykka.ActorDeadError:
                continue
    stage.settle()
    watcher.ask(itself)
    downs = [down.ref for down in stage.heard["watcher"]]
    assert len(downs) == len(set(downs)) == rounds


def test_a_tree_whose_members_are_killed_at_random_ends_up_whole_with_no_orphan(stage):
    inner = stage.branch("inner", *"ab", strategy="one_for_all", max_restarts=10**6)
    root = stage.supervise(inner, max_restarts=10**6)
    refs = [root.child("inner"), *map(root.child("inner").child, "ab")]

    def havoc(seed):
        choose = random.Random(seed).choice
        for _ in range(150):
            kill(choose(refs))
            time.sleep(choose([0, 0.0001, 0.0005]))

    together(lambda: havoc(1), lambda: havoc(2))
    stage.settle()
    assert statuses(refs[0]) == {"a": "running", "b": "running"}
    assert [ref.ask("alive", timeout=PATIENCE) for ref in refs[1:]] == ["alive"] * 2
    assert len(pykka.ActorRegistry.get_by_class(stage.kind)) == 2


@pytest.mark.parametrize(
    "end",
    [lambda actor, _: cell_of(actor).signal("shutdown"), lambda actor, _: boom(actor)],
    ids=["stop", "crash"],
)
def test_a_supervisor_that_ends_in_a_dispatch_does_not_wait_on_the_callers_thread(end):
    held_by_the_caller = threading.Lock()

    class Needy(Actor):
        def on_stop(self):
            with held_by_the_caller:
                stopped.set()

    stopped = threading.Event()
    supervisor = Supervisor.start([Child("needy", Needy, shutdown_seconds=PATIENCE)])
    cell = supervisor.actor_inbox
    eventually(lambda: cell._is_idle)  # It is idle, so the call is made on this thread.
    with held_by_the_caller:
        cell.dispatch(end, None)
        assert cell.reason is None
    assert stopped.wait(PATIENCE)
