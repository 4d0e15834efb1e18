"""The dashboard of a large node, read from another process as browsers would."""

from __future__ import annotations

import contextlib
import http.client
import multiprocessing
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from urllib.parse import urlsplit

import tasc
from benchmarks import gauges, million
from benchmarks.durable import EACH_BATCH, nothing
from benchmarks.gauges import Figures
from benchmarks.tasks import spread
from tasc.options import Address
from tasc.runtime import launcher_of
from tasc.web.routes import WebServer

TASKS, STORED_TASKS, JOBS, SECONDS = 100_000, 1_000_000, 1_000_000, 30
REST_SECONDS = 1.5  # As in the page's script.


def large_node(store: str | None) -> Figures:
    """With the figures of `million.idle`, since filling a store takes minutes."""
    lateness: list[float] = []
    gauges.tune_collector()
    figures = million.elsewhere(million.idle, store, STORED_TASKS) if store else {}
    with tasc.Runtime(store) as rt:
        rt.start_scheduler(million.Report, cron="@yearly", timeout="30s")
        for each in (
            [] if store else [rt.schedule("Report", n, detached=True) for n in range(TASKS)]
        ):
            each.ready()
        pool = rt.start_pool("p", **({"durable": True, "handlers": [nothing]} if store else {}))
        pool.pause()
        for _ in range(JOBS // EACH_BATCH):
            with pool.batch():
                job = [pool.submit(nothing, n) for n in range(EACH_BATCH)][-1]
        spread(rt, "neighbour", 100, lateness)
        server = serve(rt)
        tabs = [
            "/",
            "/jobs?search=needle",
            "/tree",
            "/tasks",
            "/tasks?q=999",
            "/task?path=Report/500",
        ]
        tabs += ["/task?path=neighbour/1", "/jobs", "/jobs?status=error", f"/job?id={job.id}"]
        time.sleep(3)
        lateness.clear()
        time.sleep(SECONDS / 3)
        figures |= {"alone_p99_ms": gauges.p99(lateness) * 1000}
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as browser:
            browser.submit(int).result()
            lateness.clear()
            figures |= browser.submit(_browse, server.url, tabs).result()
        figures["neighbour_p99_ms"] = gauges.p99(lateness) * 1000
        rt.stop(0)
        return figures


def serve(rt: tasc.Runtime) -> WebServer:
    server = WebServer(Address("127.0.0.1", 0), launcher_of(rt).source, read_only=False)
    server.start()
    return server


def sign_in(url: str) -> Callable[[str], tuple[http.client.HTTPResponse, bytes]]:
    """Returns a function that gets a page by its path."""
    parts, root, cookie = urlsplit(url), "", ""

    def get(path: str) -> tuple[http.client.HTTPResponse, bytes]:
        with contextlib.closing(http.client.HTTPConnection(parts.netloc)) as link:
            link.request("GET", root + path, headers={"Cookie": cookie})
            return (response := link.getresponse()), response.read()

    entry = get(f"/?{parts.query}")[0].headers
    root, cookie = entry["Location"].removesuffix("/"), entry["Set-Cookie"].partition(";")[0]
    return get


def _browse(url: str, tabs: list[str]) -> Figures:
    """All tabs open at once. A page that still says "Counting" is timed apart."""
    get, began = sign_in(url), time.monotonic()
    times, whole_after = defaultdict[str, list[float]](list), dict[int, float]()

    def keep_open(index: int, path: str) -> None:
        while (asked := time.monotonic()) < began + SECONDS:
            response, body = get(path)
            took = time.monotonic() - asked
            if response.status == 200 and b"data-partial" not in body:
                whole_after.setdefault(index, time.monotonic() - began)
                times[path].append(took)
            time.sleep((REST_SECONDS if index in whole_after else 0.3) + 3 * took)

    threads = [threading.Thread(target=keep_open, args=each) for each in enumerate(tabs)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(whole_after) == len(tabs), f"only the tabs {sorted(whole_after)} became whole"
    return {
        "median_ms": max(sorted(each)[len(each) // 2] for each in times.values()) * 1000,
        "worst_ms": max(map(max, times.values())) * 1000,
        "whole_s": max(whole_after.values()),
    }
