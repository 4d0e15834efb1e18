import functools
import sys

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import tasc
from tasc.prometheus import Collector
from tests.console.stage import fail, start
from tests.jobs.kit import put_off_until, work
from tests.waiting import PATIENCE


def scraper(runtime):
    """Gives each sample of the real exposition text, by its name and its labels' values."""
    registry = CollectorRegistry(auto_describe=True)
    registry.register(Collector(runtime))
    return lambda: {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(generate_latest(registry).decode())
        for sample in family.samples
    }


def test_it_counts_runs_crashes_timeouts_evictions_and_drops(rt, clock):
    scrape = scraper(rt)
    start(rt, "feed", fail, evict_after=2)
    start(rt, "slow", lambda: tasc.current().wait(60), timeout="3500ms")
    rt.subscribe("counter", buffer=1)
    clock.advance("5s")
    expected = {
        ("tasc_tasks", "counter"): 1,
        ("tasc_tasks", "feed"): 0,
        ("tasc_runs_total", "counter"): 5,
        ("tasc_dropped_messages_total", "counter"): 4,
        ("tasc_crashes_total", "feed"): 2,
        ("tasc_evictions_total", "feed"): 1,
        ("tasc_timeouts_total", "feed"): 0,
        ("tasc_timeouts_total", "slow"): 1,
    }
    assert expected.items() <= scrape().items()


def test_run_time_and_lateness_are_histograms_in_seconds(rt, clock):
    start(rt, "slow", lambda: tasc.current().wait(2), max_concurrency=1, interval="10s")
    rt.schedule("slow", "second in line", detached=True)
    clock.advance("15s")
    expected = {
        ("tasc_run_seconds_bucket", "1.0", "slow"): 0,
        ("tasc_run_seconds_bucket", "5.0", "slow"): 2,
        ("tasc_run_seconds_sum", "slow"): 4,
        ("tasc_lateness_seconds_bucket", "1.0", "slow"): 1,
        ("tasc_lateness_seconds_bucket", "+Inf", "slow"): 2,
        ("tasc_lateness_seconds_sum", "slow"): 2,
    }
    assert expected.items() <= scraper(rt)().items()


def test_jobs_are_counted_by_pool_and_status_and_purging_lowers_no_counter(rt, clock):
    pool = rt.start_pool('odd "name"')
    pool.queue(int, retention="1s").result(PATIENCE)
    pool.submit(fail).exception(PATIENCE)
    pool.queue(int, delay="1h")
    clock.advance("2s")
    samples = scraper(rt)()
    assert {key: n for key, n in samples.items() if n and "jobs" in key[0]} == {
        ("tasc_jobs", pool.name, "delayed"): 1,
        ("tasc_jobs_ended_total", pool.name, "success"): 1,
        ("tasc_jobs_ended_total", pool.name, "error"): 1,
    }


def test_attempts_are_counted_and_timed_by_function(rt, clock):
    pool = rt.start_pool("p")
    pool.queue(work, (2,))
    pool.queue(work, (60,), timeout="3s")
    aborted = pool.queue(work, (60,))
    pool.queue(fail, retries=1, backoff="1s")
    pool.queue(put_off_until, (1,))
    pool.queue(work, (1,), delay="1h").cancel()
    clock.advance("4s")
    aborted.abort()
    samples = scraper(rt)()
    attempts = {key[1:3]: n for key, n in samples.items() if n and "attempts" in key[0]}
    assert attempts == {
        ("tests.jobs.kit.work", "success"): 1,
        ("tests.jobs.kit.work", "timeout"): 1,
        ("tests.jobs.kit.work", "aborted"): 1,
        ("tests.console.stage.fail", "error"): 2,
        ("tests.jobs.kit.put_off_until", "rescheduled"): 1,
        ("tests.jobs.kit.put_off_until", "success"): 1,
    }
    assert samples["tasc_job_seconds_sum", aborted.name, "p"] == 2 + 3 + 4
    assert samples["tasc_job_seconds_bucket", aborted.name, "1.0", "p"] == 0
    assert samples["tasc_job_seconds_bucket", aborted.name, "5.0", "p"] == 3


def test_a_durable_pools_functions_beyond_the_hundredth_share_a_label(tmp_path):
    handlers = {f"f{n}": functools.partial(int) for n in range(103)}
    with tasc.Runtime(f"sqlite:///{tmp_path}/t.db") as runtime:
        pool = runtime.start_pool("p", 1, durable=True, handlers=handlers)
        for job in [pool.queue(name) for name in handlers]:
            job.result(PATIENCE)
        samples = scraper(runtime)()
    counts = {key[1]: n for key, n in samples.items() if key[0] == "tasc_job_seconds_count"}
    assert counts == {f"f{n}": 1 for n in range(100)} | {"(other)": 3}


def test_messages_and_dead_letters_are_counted(rt, clock):
    class Divider(tasc.TascBehaviour):
        def on_receive(self, task_id, message, state):
            return ("reply", 1 / message, state)

    rt.start_scheduler(Divider, name="divider", timeout="1s", message_retries=0)
    for number in 1, 2, 0:
        rt.tell(Divider, "a", number)
    clock.advance("1s")
    expected = {("tasc_messages_total", "divider"): 2, ("tasc_dead_letters_total", "divider"): 1}
    assert expected.items() <= scraper(rt)().items()


def test_more_tasks_make_no_more_series(rt, clock):
    clock.advance("1s")  # The first success adds a series.
    scrape = scraper(rt)
    series = scrape().keys()
    for number in range(20):
        rt.schedule("counter", number, detached=True)
    clock.advance("1s")
    assert scrape()["tasc_tasks", "counter"] == 21
    assert scrape().keys() == series


def test_it_can_be_registered_before_the_start_and_scraped_after_the_stop():
    scrape = scraper(runtime := tasc.Runtime())
    assert scrape() == {}
    with runtime:
        start(runtime, "feed", int)
        assert scrape()["tasc_tasks", "feed"] == 1
    assert scrape()["tasc_tasks", "feed"] == 0


def test_without_the_extra_the_import_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    monkeypatch.delitem(sys.modules, "tasc.prometheus")
    monkeypatch.delitem(sys.modules, "tasc.metrics")
    with pytest.raises(ModuleNotFoundError, match=r"pip install .*\[prometheus\]"):
        __import__("tasc.prometheus")
