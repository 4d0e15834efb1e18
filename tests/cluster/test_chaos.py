"""For a longer run: `pytest tests/cluster/test_chaos.py --chaos 60 --chaos-seed 2 -rP`."""

import contextlib
import random
import signal
import time
from collections import Counter

import pytest

import tasc
from tasc.client import stored_of
from tests.cluster import bank
from tests.cluster.history import violations
from tests.cluster.proxy import Proxy
from tests.waiting import PATIENCE, eventually

pytestmark = pytest.mark.slow

HELD = [f"held-{number}" for number in range(16)]
DETACHED = [f"detached-{number}" for number in range(8)]
# These are due so seldom that they are unloaded after each run.
UNWATCHED = [f"unwatched-{number}" for number in range(8)]
# With no heir to overwrite it, whatever a deposed owner wrongly remembers will show.
PRIVATE = {name: [f"{name}-{number}" for number in range(3)] for name in "abc"}
LEASE_SECONDS = 1
EVENT_BYTES = 50_000  # So that some nodes come back in time to catch up, and some to a gap.


class Chaos:
    """Each mishap is a generator: it does its harm, yields for how long, and then undoes it."""

    def __init__(self, cluster, seed, postgres, proxies, placement="first"):
        self._cluster, self._postgres, self._proxies = cluster, postgres, proxies
        self._placement = placement
        self._random = random.Random(seed)
        self.stopped, self.tally = [], Counter()
        self.nodes = {name: self._start(name) for name in "abc"}

    def rage(self, seconds):
        for node in self.nodes.values():
            node.ready()
        now, began, deck, under_way = 0.0, time.monotonic(), [], {}
        while now < seconds or under_way:
            for victim, (ends, mishap) in list(under_way.items()):
                if ends <= now:
                    next(mishap, None)
                    del under_way[victim]
            deck = deck or self._shuffled_mishaps()
            victims = ["server"] if deck[-1] == self.restart_server else self.nodes
            if now < seconds and (spared := [each for each in victims if each not in under_way]):
                victim, harm = self._random.choice(spared), deck.pop()
                mishap = harm(victim)
                under_way[victim] = (now + (lasts := next(mishap)), mishap)
                self.tally[harm.__name__] += 1
                print(f"{now:5.1f}s: {harm.__name__} {victim} for {lasts:.1f}s")
            # The plan keeps its own time, so that a seed gives the same mishaps on any machine.
            now += self._random.uniform(0.2, 1.2)
            time.sleep(max(began + now - time.monotonic(), 0.1))

    def kill(self, name):
        self.nodes[name].kill()
        yield self._random.uniform(0, 1)
        self.nodes[name] = self._start(name)

    def stop(self, name):
        self.stopped.append(self.nodes[name])
        self.nodes[name].begin_stop()
        yield self._random.uniform(0, 1)
        self.nodes[name] = self._start(name)

    def pause(self, name):
        self.nodes[name].pause()
        yield self._random.uniform(1.1, 2) * LEASE_SECONDS
        self.nodes[name].resume()

    def delay_commit(self, name):
        """A pause at random seldom falls just before a commit, where only the fence helps."""
        seconds = self._random.uniform(1.1, 2) * LEASE_SECONDS
        self.nodes[name].tell("delay_next", "commit", seconds)
        yield seconds

    def hang_up(self, name):
        self._proxies[name].hang_up()
        yield self._random.uniform(0, 2) * LEASE_SECONDS
        self._proxies[name].heal()

    def go_silent(self, name):
        self._proxies[name].go_silent()
        yield self._random.uniform(0.5, 3) * LEASE_SECONDS
        self._proxies[name].heal()

    def restart_server(self, _):
        self._postgres.stop()
        self._postgres.start()
        yield 0

    def _shuffled_mishaps(self):
        mishaps = [self.kill, self.stop, self.pause, self.delay_commit]
        if self._postgres:
            mishaps += [self.hang_up, self.go_silent, self.restart_server]
        return self._random.sample(mishaps, len(mishaps))

    def _start(self, name):
        node = self._cluster.start(
            name,
            url=self._proxies[name].url if self._proxies else self._cluster.url,
            tasks=HELD + PRIVATE[name],
            detached=DETACHED,
            schedule={"interval": "50ms", "placement": self._placement},
            lease=f"{LEASE_SECONDS}s",
            unwatched=UNWATCHED,
            first=[["keep_few_events", EVENT_BYTES], ["wait_one_lease"], ["unload_at_once"]],
        )
        node.tell("open_bank", node.identity, self._placement)
        if self._placement == "spread":
            node.tell("keep_editing", HELD + DETACHED)
        return node


@pytest.fixture(params=["first", "spread"])
def chaos(cluster, request):
    postgres = request.getfixturevalue("postgres") if cluster.is_postgres else None
    with contextlib.ExitStack() as stack:
        proxies = {name: stack.enter_context(Proxy(postgres)) for name in "abc" if postgres}
        seed = request.config.getoption("--chaos-seed")
        yield Chaos(cluster, seed, postgres, proxies, request.param)


def audit_bank(cluster, survivors):
    """Once they have handled every message."""
    for node in survivors:
        node.ask("end_orders")
    with tasc.Client(cluster.url, namespace=cluster.namespace) as client:
        count_mail = stored_of(client).post.count
        eventually(lambda: not count_mail("ready"), 3 * PATIENCE)
        assert (count_mail("parked"), client.dead_letters(bank.Account)) == ({}, [])
        books = {task.task_id: task.state for task in client.tasks(bank.Account)}
    orders = [order for node in cluster.nodes for order in node.said("ordered")]
    payments = sum(sum(book["sent"].values()) for book in books.values())
    print(f"{len(orders)} orders, {payments} payments")
    assert payments
    return bank.audit(books, orders)


@pytest.mark.timeout(0)  # An option sets its length, and each of its waits has a deadline.
def test_each_task_keeps_one_history_through_any_mishap_and_goes_on(cluster, chaos, request):
    chaos.rage(request.config.getoption("--chaos"))

    for node in chaos.nodes.values():
        node.ready()
    counts = Counter()
    for node in cluster.nodes:
        for run in node.said("ran"):
            counts[run.task] = max(counts[run.task], run.count)
    for name, node in chaos.nodes.items():
        for task in HELD + DETACHED + UNWATCHED + PRIVATE[name]:
            node.hears_past(counts[task], task)
    assert [node.process.wait(PATIENCE) for node in chaos.stopped] == [0] * len(chaos.stopped)
    assert audit_bank(cluster, chaos.nodes.values()) == []

    reports, states = cluster.wind_up()
    print(dict(chaos.tally), dict(Counter(each.kind for said in reports.values() for each in said)))
    assert violations(reports, states) == []
    assert any(node.said("unloaded") for node in cluster.nodes)
    assert {node.process.returncode for node in cluster.nodes} <= {0, -signal.SIGKILL}
    assert [node.identity for node in cluster.nodes if "Traceback" in node.stderr] == []


@pytest.mark.parametrize(
    ("fault", "finding"), [("mislay_sent_mail", "total:"), ("read_mail_backwards", "order:")]
)
def test_the_audit_finds_mail_that_is_lost_or_out_of_order(cluster, fault, finding):
    with tasc.Client(cluster.url, namespace=cluster.namespace) as client:
        for number in 1, 2:
            client.tell(bank.Account, "payer", ("client", number, 0, ["payee"]))
    node = cluster.start("a", first=[[fault]])
    node.ask("open_bank", "a", "first")
    assert any(each.startswith(finding) for each in audit_bank(cluster, [node]))


def depose_before_a_commit(cluster, **options):
    owner = cluster.start("a", **options).ready()
    heir = cluster.start("b", **options).ready()
    heir.says("heard")
    owner.tell("freeze_before", "commit")
    owner.await_freeze()
    heir.leads()
    return owner, heir


def test_the_fence_refuses_the_commit_of_a_deposed_owner(cluster):
    owner, heir = depose_before_a_commit(cluster)
    owner.resume()
    assert owner.says("thawed").accepted is False
    heir.leads()
    eventually(lambda: heir.task("t").nodes == ["b", "a"])
    assert violations(*cluster.wind_up()) == []


def test_without_the_fence_the_checker_finds_a_forked_history(cluster):
    owner, heir = depose_before_a_commit(cluster, first=[["remove_fence"]])
    heir.kill()  # Or its next commit could cover the damage.
    owner.resume()
    assert owner.says("thawed").accepted
    assert any("forked" in each for each in violations(*cluster.wind_up()))
