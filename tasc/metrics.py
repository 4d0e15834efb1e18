"""A node's figures for Prometheus, and the port that serves them.

They are labelled by scheduler, pool or function, and never by task.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
import time
import weakref
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from supervisors import Actor, Child, Node
from supervisors.lowlevel import Described, printable
from tasc.engine.engine import Engine
from tasc.errors import StoreError, TascError
from tasc.execution.executor import Executor
from tasc.jobs.attempt import Attempt, attempt_watchers
from tasc.jobs.lifecycle import ENDS, PURGED, QUEUED, Reschedule
from tasc.jobs.pool import PoolRun
from tasc.log import log
from tasc.options import Address
from tasc.tasks.scheduler import Scheduler
from tasc.tasks.stats import BOUNDS
from tasc.tasks.views import Metrics, Survey, measure, status_of

try:
    from prometheus_client import ProcessCollector, core, registry, start_http_server
    from prometheus_client.utils import floatToGoString
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'tasc.prometheus needs prometheus-client; in the clone, run pip install ".[prometheus]"'
    ) from error

MANY_TASKS, KEPT_SECONDS = 10_000, 30.0
"""A count of so many unloaded tasks serves the scrapes of so long."""
MAX_FUNCTIONS, OTHER_FUNCTIONS = 100, "(other)"
"""So many of a pool's functions get a label of their own, and the rest share one."""
_MOST_READ = 100
_OUTCOMES = ("success", "error", "timeout", "aborted", "rescheduled")
_GAUGES = {
    "count": ("tasks", "Live tasks."),
    "running": ("calls_running", "Callbacks in progress."),
    "message_queue_len": ("calls_waiting", "Callbacks that wait for max_concurrency."),
    "abandoned": ("calls_abandoned", "Abandoned callbacks that have not returned."),
}
_COUNTERS = {
    "runs": ("runs", "Runs that returned."),
    "crashes": ("crashes", "Crashes, timeouts included."),
    "timeouts": ("timeouts", "Callbacks that ran past their timeout."),
    "evictions": ("evictions", "Tasks evicted."),
    "dropped": ("dropped_messages", "Messages lost by subscribers that were behind."),
    "skipped": ("skipped_due_times", "Due times that misfire passed over."),
    "messages": ("messages", "Messages of tell and ask that were handled."),
    "dead_letters": ("dead_letters", "Messages that became dead letters."),
}
_ALWAYS_COUNTED = ("idle", "running", "paused", "evicted", "stuck", "unreadable")
_HISTOGRAMS = {
    "lateness": ("lateness_seconds", "How long after its due time a run started."),
    "run_time": ("run_seconds", "How long a run took."),
}


class FunctionTally:
    """The attempts of one function. It takes no lock: no thread switch falls inside `x += 1`."""

    def __init__(self) -> None:
        self.outcomes = dict.fromkeys(_OUTCOMES, 0)
        self.buckets = [0] * (len(BOUNDS) + 1)
        self.seconds = 0.0


_tallies = weakref.WeakKeyDictionary[Executor, dict[str, FunctionTally]]()
"""Of each pool, by function."""


def _count_attempt(call: Attempt, error: BaseException | None) -> None:
    executor, name = call.executor, call.job.name
    by_function = _tallies.get(executor) or _tallies.setdefault(executor, {})
    tally = by_function.get(name)
    if tally is None:
        label = name if len(by_function) < MAX_FUNCTIONS else OTHER_FUNCTIONS
        tally = by_function.get(label) or by_function.setdefault(label, FunctionTally())
    assert call.started is not None
    took = executor.env.system.clock.monotonic() - call.started
    tally.outcomes[_outcome_of(call, error)] += 1
    tally.buckets[bisect_left(BOUNDS, took)] += 1
    tally.seconds += took


def _outcome_of(call: Attempt, error: BaseException | None) -> str:
    if call.abandoned:
        return "aborted" if error is None else "timeout"
    if error is None:
        return "success"
    return "rescheduled" if isinstance(error, Reschedule) else "error"


attempt_watchers.append(_count_attempt)  # Here, so that a collector may be made after the start.


class EngineCollector(registry.Collector):
    def __init__(self, engine: Callable[[], Engine | None]) -> None:
        self._engine = engine
        self._counted: dict[str, tuple[float, Counter[str]]] = {}

    def collect(self) -> Iterator[core.Metric]:
        engine = self._engine()
        schedulers = [] if engine is None else list(engine.schedulers.values())
        store = None if engine is None else engine.store_state()
        is_down = store is not None and bool(store["problem"])
        yield from _of_schedulers({printable(each.name): measure(each) for each in schedulers})
        yield from _of_tasks(schedulers, self._count_unloaded)
        if store is not None:
            meaning = "1 while this node has a working connection to its store."
            yield core.GaugeMetricFamily("tasc_store_up", meaning, not is_down)
        pools = {} if engine is None else engine.pools.copy()
        yield from _of_pools(pools, is_down)
        yield from _of_functions(pools)

    def _count_unloaded(self, name: str, survey: Survey) -> Counter[str]:
        until, counts = self._counted.get(name, (0.0, Counter()))
        if time.monotonic() >= until:
            counts = survey.count_unloaded()
            if counts.total() >= MANY_TASKS:
                self._counted[name] = time.monotonic() + KEPT_SECONDS, counts
        return counts


def _of_schedulers(measured: dict[str, Metrics]) -> Iterator[core.Metric]:
    labels = ["scheduler"]
    for kind, fields in ((core.GaugeMetricFamily, _GAUGES), (core.CounterMetricFamily, _COUNTERS)):
        for field, (name, meaning) in fields.items():
            family = kind(f"tasc_{name}", meaning, labels=labels)
            for scheduler, metrics in measured.items():
                family.add_metric([scheduler], getattr(metrics, field))
            yield family
    for field, (name, meaning) in _HISTOGRAMS.items():
        histogram = core.HistogramMetricFamily(f"tasc_{name}", meaning, labels=labels)
        for scheduler, metrics in measured.items():
            timing = getattr(metrics, field)
            histogram.add_metric([scheduler], _labelled(timing.buckets), timing.total)
        yield histogram


def _labelled(buckets: Iterable[tuple[float, int]]) -> list[tuple[str, int]]:
    return [(floatToGoString(bound), count) for bound, count in buckets]  # type: ignore[no-untyped-call]


def _of_tasks(
    schedulers: list[Scheduler], count_unloaded: Callable[[str, Survey], Counter[str]]
) -> Iterator[core.Metric]:
    by_status = core.GaugeMetricFamily(
        "tasc_tasks_by_status", "Tasks, as this node sees them.", labels=["scheduler", "status"]
    )
    last_success = core.GaugeMetricFamily(
        "tasc_last_success_timestamp_seconds", "When a run last returned.", labels=["scheduler"]
    )
    for scheduler in schedulers:
        name, survey = printable(scheduler.name), Survey(scheduler, _MOST_READ)
        tasks = survey.loaded + survey.unloaded
        counts = Counter(map(status_of, survey.loaded)) + count_unloaded(scheduler.name, survey)
        for status in dict.fromkeys([*_ALWAYS_COUNTED, *counts]):
            by_status.add_metric([name, status], counts[status])
        times = [task.state.succeeded_at for task in tasks if task.state.succeeded_at is not None]
        if times:
            last_success.add_metric([name], max(times))
    yield from (by_status, last_success)


def _of_pools(pools: Mapping[str, PoolRun], is_store_down: bool) -> Iterator[core.Metric]:
    labels = ["pool", "status"]
    unfinished = core.GaugeMetricFamily("tasc_jobs", "Unfinished jobs.", labels=labels)
    ended = core.CounterMetricFamily("tasc_jobs_ended", "Jobs that ended.", labels=labels)
    gauge = functools.partial(core.GaugeMetricFamily, labels=["pool"])
    oldest = gauge(
        "tasc_oldest_waiting_job_seconds", "For how long the oldest waiting job has waited."
    )
    paused = gauge("tasc_pool_paused", "1 while the pool is paused.")
    up = gauge(
        "tasc_pool_up", "0 if the pool's store cannot be read, and its other figures are missing."
    )
    for name, pool in pools.items():
        label = printable(name)
        counts = None
        if not (is_store_down and pool.spec.settings.durable):
            with contextlib.suppress(StoreError):
                counts = pool.counts()
        up.add_metric([label], counts is not None)
        if counts is None:
            continue
        oldest.add_metric([label], counts.oldest_waiting or 0)
        paused.add_metric([label], counts.is_paused)
        for status, count in counts.by_status.items():
            if status not in (QUEUED, PURGED):
                family = ended if status in ENDS else unfinished
                family.add_metric([label, status.value], count)
    yield from (unfinished, ended, oldest, paused, up)


def _of_functions(pools: Mapping[str, PoolRun]) -> Iterator[core.Metric]:
    labels = ["pool", "function"]
    attempts = core.CounterMetricFamily(
        "tasc_job_attempts", "Attempts that ended.", labels=[*labels, "outcome"]
    )
    seconds = core.HistogramMetricFamily(
        "tasc_job_seconds", "How long an attempt took.", labels=labels
    )
    for name, pool in pools.items():
        for function, tally in _tallies.get(pool.executor, {}).copy().items():
            values = [printable(name), printable(function)]
            for outcome, count in tally.outcomes.items():
                attempts.add_metric([*values, outcome], count)
            counts = itertools.accumulate(tally.buckets.copy())
            buckets = zip((*BOUNDS, math.inf), counts, strict=True)
            seconds.add_metric(values, _labelled(buckets), tally.seconds)
    yield from (attempts, seconds)


class MetricsServer:
    """The HTTP server of the setting `metrics`."""

    def __init__(self, engine: Engine, address: Address) -> None:
        self.address = address
        self._registry = registry.CollectorRegistry()
        self._registry.register(EngineCollector(lambda: engine))
        ProcessCollector(registry=self._registry)
        self._server: Any = None

    def child_spec(self) -> Child:
        return Child("metrics", MetricsNode, (self,), evict_after="never")

    def open(self) -> None:
        self.close()
        host, port = self.address
        try:
            self._server, _ = start_http_server(port, host, self._registry)
        except OSError as error:
            problem = f"metrics cannot be served at {self.address} ({error.strerror})"
            raise TascError(f"{problem}; name a free port of this host") from None
        self.address = Address(host, self._server.server_port)
        log.info("metrics_served", url=f"http://{self.address}/metrics")

    def close(self) -> None:
        server, self._server = self._server, None
        if server is not None:
            server.shutdown()
            server.server_close()


class MetricsNode(Actor, Described):
    """Opens the port afresh at each start."""

    registered = False

    def __init__(self, server: MetricsServer) -> None:
        super().__init__()
        self._server = server

    def on_start(self) -> None:
        self._server.open()

    def describe(self, node: Node, limit: int | None) -> Node:
        return dataclasses.replace(node, detail=f"http://{self._server.address}/metrics")
