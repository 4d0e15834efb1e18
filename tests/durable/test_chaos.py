"""For a longer run: `pytest tests/durable/test_chaos.py --chaos 60 --chaos-seed 2 -rP`."""

import contextlib
import itertools
import random
import signal
import threading
import time
from collections import Counter

import pytest

import tasc
from tests.cluster import test_chaos as tasks
from tests.cluster.proxy import Proxy
from tests.durable import audit
from tests.durable.stage import on_postgres
from tests.waiting import PATIENCE

pytestmark = pytest.mark.slow

LIMITS = {"cluster_size": 8, "burst": 10}
RATE = 80


class Chaos(tasks.Chaos):
    """A pause lasts over two of these nodes' leases, so their jobs are rescued meanwhile."""

    def _shuffled_mishaps(self):
        return [each for each in super()._shuffled_mishaps() if each != self.delay_commit]

    def limits(self):
        return {"rate": f"{RATE}/s", **LIMITS}

    def _start(self, name):
        url = self._proxies[name].url if self._proxies else self._cluster.url
        pool = {"size": 4, "max_lost": 1000, **self.limits()}
        return self._cluster.start(name, url=url, lease="400ms", pool=pool)


class UnlimitedChaos(Chaos):
    """Its nodes claim ahead."""

    def limits(self):
        return {}


class Shop(threading.Thread):
    """Places each order twice, and again whenever the store fails."""

    def __init__(self, pool, seed):
        super().__init__(daemon=True)
        self.accepted, self.is_closing = {}, threading.Event()
        self._pool, self._random = pool, random.Random(seed)

    def run(self):
        for order in itertools.count():
            failing = self._random.choice([None, None, 1, 2, 3])
            groups = []
            while len(groups) < 2:
                with contextlib.suppress(tasc.StoreError):
                    groups.append(self._place(order, failing))
                self.is_closing.wait(0.05)
            self.accepted[order] = failing, groups
            if self.is_closing.is_set():
                return

    def await_ends(self):
        assert all(groups[0].wait(3 * PATIENCE) for _, groups in self.accepted.values())

    def _place(self, order, failing):
        with self._pool.group("undo", key=order, retention="1d") as group:
            steps = []
            for number, after in enumerate([[], [0], [0], [1, 2]]):
                options = {"after": [steps[each] for each in after], "undo_unknown": "undo"}
                arguments = f"{order}.{number}", number == failing
                steps.append(group.queue("step", arguments, undo="undo", **options))
        return group


class Customers(Shop):
    """Queues each customer's events in order, and a debounced job for each change of a page."""

    def run(self):
        self.events, self.reindexes = {name: [] for name in "xyz"}, []
        for number in itertools.count():
            name = self._random.choice("xyz")
            args = name, number, self._random.choice([1, 1, 2])
            options = {"partition": name, "once": number, "retries": 1, "backoff": "20ms"}
            self.events[name].append(self._queue("deliver", args, **options))
            self.reindexes.append(self._queue("reindex", (number,), key="page", debounce="60ms"))
            if self.is_closing.wait(self._random.uniform(0, 0.1)):
                return

    def await_ends(self):
        for job in itertools.chain(self.reindexes, *self.events.values()):
            job.result(3 * PATIENCE)

    def _queue(self, *args, **options):
        while True:
            with contextlib.suppress(tasc.StoreError):
                return self._pool.queue(*args, **options)
            time.sleep(0.05)


class Payments(Customers):
    def run(self):
        self.jobs = []
        for number in itertools.count():
            options = {"once": number, "retries": 1000, "backoff": "20ms", "max_backoff": "100ms"}
            self.jobs.append(self._queue("pay", (number,), **options))
            if self.is_closing.wait(0.05):
                return

    def await_ends(self):
        for job in self.jobs:
            job.result(3 * PATIENCE)


class Flood(Payments):
    def run(self):
        self.jobs = []
        while not self.is_closing.wait(0.2):
            with contextlib.suppress(tasc.StoreError):
                with self._pool.batch():
                    numbers = range(len(self.jobs), len(self.jobs) + 100)
                    jobs = [self._pool.queue("tick", (n,), once=n) for n in numbers]
                self.jobs += jobs


@pytest.fixture
def endure(workers, client, url, sql, request):
    """Runs a kind of `Shop` beside the mishaps, until what it has queued has ended."""

    def run(kind, mishaps=Chaos):
        seed, seconds = (request.config.getoption(name) for name in ("--chaos-seed", "--chaos"))
        postgres = request.getfixturevalue("postgres") if workers.is_postgres else None
        client.pool("p").jobs()
        audit.install(sql, workers.is_postgres)
        with contextlib.ExitStack() as stack:
            proxies = {
                name: stack.enter_context(Proxy(postgres, url)) for name in "abc" if postgres
            }
            chaos, shop = mishaps(workers, seed, postgres, proxies), kind(client.pool("p"), seed)
            shop.start()
            stack.callback(shop.is_closing.set)
            chaos.rage(seconds)
            shop.is_closing.set()
            shop.join(PATIENCE)
            shop.await_ends()
            assert [node.process.wait(PATIENCE) for node in chaos.stopped] == [0] * len(
                chaos.stopped
            )
            workers.close()
        return chaos, shop

    return run


@pytest.mark.timeout(0)  # An option sets its length, and each of its waits has a deadline.
def test_partitions_keep_their_order_and_debounce_loses_no_change(endure, sql):
    chaos, customers = endure(Customers)
    for jobs in *customers.events.values(), customers.reindexes:
        ids = list(dict.fromkeys(job.id for job in jobs))
        assert audit.turns(sql, set(ids)) == ids
    versions = [job.result(0) for job in customers.reindexes]
    assert all(version >= change for change, version in enumerate(versions))
    assert audit.violations(sql, rate=RATE, **LIMITS) == []
    print(dict(chaos.tally), f"{len(versions)} changes in {len(set(versions))} jobs")


@pytest.mark.timeout(0)
@on_postgres
def test_a_job_that_finishes_in_its_transaction_writes_exactly_once(endure, sql):
    sql("CREATE TABLE paid (number INTEGER)")
    chaos, payments = endure(Payments)
    paid = [number for (number,) in sql("SELECT number FROM paid ORDER BY 1")]
    assert paid == [job.result(0) for job in payments.jobs]
    assert audit.violations(sql, rate=RATE, **LIMITS) == []
    print(dict(chaos.tally), f"{len(paid)} payments")


@pytest.mark.timeout(0)
def test_quick_jobs_that_are_claimed_ahead_all_run_and_end_once(endure, workers, sql):
    chaos, flood = endure(Flood, UnlimitedChaos)
    ran = {each.task for node in workers.nodes for each in node.reports if each.kind == "ticked"}
    assert ran >= set(range(len(flood.jobs)))
    assert audit.violations(sql) == []
    [(ahead,)] = sql("SELECT count(ahead) FROM tasc_job")
    assert ahead > 0
    print(dict(chaos.tally), f"{ahead} of {len(flood.jobs)} were claimed ahead")


@pytest.mark.timeout(0)
def test_every_saga_ends_whole_or_undone_through_any_mishap(endure, workers, sql):
    chaos, shop = endure(Shop)
    said = {(each.kind, each.task) for node in workers.nodes for each in node.reports}
    for order, (failing, (group, repeat)) in shop.accepted.items():
        did, undid = (
            {n for n in range(4) if (k, f"{order}.{n}") in said} for k in ("did", "undid")
        )
        assert repeat.id == group.id
        if failing is None:
            assert (group.status, did, undid) == ("success", {0, 1, 2, 3}, set())
        else:
            assert (group.status, did - undid) == ("undone", set())
    assert sql("SELECT count(*) FROM tasc_job") == [(5 * len(shop.accepted),)]
    assert audit.violations(sql, rate=RATE, **LIMITS) == []
    [(lost,)] = sql("SELECT count(*) FROM moves WHERE after = 'retrying'")
    statuses = Counter(groups[0].status.value for _, groups in shop.accepted.values())
    print(dict(chaos.tally), dict(statuses), f"{lost} attempts lost or given back")
    assert {node.process.returncode for node in workers.nodes} <= {0, -signal.SIGKILL}


def test_the_checker_finds_a_limit_that_is_passed(node, clock, sql, url):
    pool = node(3, rate="3/s", burst=3)
    audit.install(sql, url.startswith("postgresql"))
    for _ in range(3):
        pool.queue("work", (1,))
    clock.advance("1s")
    assert audit.violations(sql, cluster_size=3, rate=3, burst=3) == []
    found = " ".join(audit.violations(sql, cluster_size=2, rate=3, burst=2))
    assert "3 jobs ran at once" in found
    assert "too soon" in found
