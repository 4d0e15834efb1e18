"""A runtime's figures for Prometheus. It needs the `prometheus` extra."""

from collections.abc import Iterator

from supervisors.lowlevel import printable
from tasc.jobs.lifecycle import ENDS, PURGED, QUEUED
from tasc.runtime import Runtime, engine_of
from tasc.tasks.views import Metrics, measure

try:
    from prometheus_client import core, registry
    from prometheus_client.utils import floatToGoString
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'tasc.prometheus needs prometheus-client; in the clone, run pip install ".[prometheus]"'
    ) from error

__all__ = ["Collector"]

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
}
_HISTOGRAMS = {
    "lateness": ("lateness_seconds", "How long after its due time a run started."),
    "run_time": ("run_seconds", "How long a run took."),
}


class Collector(registry.Collector):
    """For `REGISTRY.register`. It labels by scheduler or pool, and never by task."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    def collect(self) -> Iterator[core.Metric]:
        engine = engine_of(self._runtime)
        schedulers = [] if engine is None else list(engine.schedulers.values())
        yield from _of_schedulers({printable(each.name): measure(each) for each in schedulers})
        labels = ["pool", "status"]
        unfinished = core.GaugeMetricFamily("tasc_jobs", "Unfinished jobs.", labels=labels)
        ended = core.CounterMetricFamily("tasc_jobs_ended", "Jobs that ended.", labels=labels)
        for name, pool in ({} if engine is None else engine.pools.copy()).items():
            for status, count in pool.counts().by_status.items():
                if status not in (QUEUED, PURGED):
                    family = ended if status in ENDS else unfinished
                    family.add_metric([printable(name), status.value], count)
        yield from (unfinished, ended)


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
            buckets = [(floatToGoString(bound), count) for bound, count in timing.buckets]  # type: ignore[no-untyped-call]
            histogram.add_metric([scheduler], buckets, timing.total)
        yield histogram
