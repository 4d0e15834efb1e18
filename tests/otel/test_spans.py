"""Spans, as the OpenTelemetry SDK exports them from real processes."""

import json
import signal
import sys

import pytest

from tests.cli.programs import TASC, Program, run
from tests.waiting import eventually

APP = """
import os, tasc, tasc.otel
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

def trace_to_a_file():
    file = open(f"{os.getpid()}.spans", "a")
    exporter = ConsoleSpanExporter(out=file, formatter=lambda span: span.to_json(None) + "\\n")
    (provider := TracerProvider()).add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    tasc.otel.instrument()

pools = {"heavy": {"isolation": "process"}}
rt = tasc.Runtime("sqlite:///t.db", setup=trace_to_a_file, pools=pools)

@rt.job(retries=1)
async def send():
    if tasc.current().attempt == 1:
        raise OSError("no route")
    await crunch.aqueue()

@rt.job(pool="heavy")
def crunch():
    with trace.get_tracer("app").start_as_current_span("inner"): ...

@rt.every("1h", immediate=True)
def poll(): ...
"""
REQUEST = """
import app
app.trace_to_a_file()
with app.trace.get_tracer("app").start_as_current_span("request"):
    app.send.queue()
    with app.tasc.Pool() as pool:
        pool.submit(abs, 1).result(), pool.queue(len, ("",), priority=1).result()
"""


@pytest.mark.slow
def test_one_trace_holds_a_request_its_stored_job_and_the_retry_across_processes(tmp_path):
    def spans():
        lines = [line for file in tmp_path.glob("*.spans") for line in file.read_text().split("\n")]
        return [json.loads(line) for line in lines if line.endswith("}}")]

    (tmp_path / "app.py").write_text(APP)
    done = run(sys.executable, "-c", REQUEST, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    with Program(*TASC, "run", "app:rt", cwd=tmp_path) as node:
        eventually(lambda: len(spans()) == 8)
        node.signal(signal.SIGTERM)
        assert node.wait() == 0
    names = {span["context"]["span_id"]: span["name"] for span in spans()}
    assert sorted(
        (span["name"], names.get(span["parent_id"], ""), span["status"]["status_code"])
        for span in spans()
    ) == [
        ("inner", "job app.crunch", "UNSET"),
        ("job app.crunch", "job app.send", "UNSET"),
        ("job app.send", "request", "ERROR"),
        ("job app.send", "request", "UNSET"),
        ("job builtins.abs", "request", "UNSET"),
        ("job builtins.len", "request", "UNSET"),
        ("request", "", "UNSET"),
        ("run poll", "", "UNSET"),
    ]
    assert len({span["context"]["trace_id"] for span in spans()}) == 2
    assert len(list(tmp_path.glob("*.spans"))) == 3
    [poll] = [span["attributes"] for span in spans() if span["name"] == "run poll"]
    assert (poll["tasc.scheduler"], poll["tasc.task_id"]) == ("poll", "default")


TIMEOUTS = """
import asyncio, json, queue, threading, tasc, tasc.otel
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

ended, release, has_begun = queue.SimpleQueue(), threading.Event(), threading.Event()
class Collector(SpanProcessor):
    def on_end(self, span):
        status = span.status
        ended.put([span.name.rpartition(".")[2], status.status_code.name, status.description])
(provider := TracerProvider()).add_span_processor(Collector())
tasc.otel.instrument(provider)

def hangs(): release.wait()
def obeys(): tasc.current().wait()
async def awaits(): await asyncio.sleep(3600)
async def aborted():
    has_begun.set()
    await asyncio.sleep(3600)

with tasc.Runtime() as rt:
    pool = rt.start_pool("p")
    for function in hangs, obeys, awaits:
        pool.queue(function, timeout="200ms")
    rt.start_scheduler(tasc.periodic(hangs), interval="1h", immediate=True, timeout="200ms")
    rt.schedule("hangs", "a", detached=True)
    spans = [ended.get(timeout=20) for _ in range(4)]
    release.set()
    job = pool.queue(aborted)
    has_begun.wait(20), job.abort()
    spans.append(ended.get(timeout=20))
assert ended.empty()
print(json.dumps(spans))
"""


def test_a_span_ends_as_an_error_at_its_timeout_even_if_its_thread_hangs(tmp_path):
    (tmp_path / "app.py").write_text(TIMEOUTS)
    done = run(sys.executable, "app.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    late = ["ERROR", "TimedOut: it ran past its timeout of 200ms"]
    assert sorted(json.loads(done.stdout.splitlines()[-1])) == [
        ["aborted", "UNSET", None],
        *([name, *late] for name in ("awaits", "hangs", "obeys", "run hangs")),
    ]


DEATHS = """
import json, os, queue, time, tasc, tasc.otel
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

ended = queue.SimpleQueue()
class Collector(SpanProcessor):
    def on_end(self, span):
        ended.put([span.status.status_code.name, span.status.description.partition(":")[0]])

if __name__ == "__main__":
    (provider := TracerProvider()).add_span_processor(Collector())
    tasc.otel.instrument(provider)
    with tasc.Pool(isolation="process") as pool:
        pool.queue(time.sleep, (3600,), timeout="200ms")
        pool.queue(os._exit, (3,))
        print(json.dumps([ended.get(timeout=20) for _ in range(2)]))
"""


def test_a_call_whose_worker_process_is_killed_or_dies_still_has_a_span(tmp_path):
    (tmp_path / "app.py").write_text(DEATHS)
    done = run(sys.executable, "app.py", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    [printed] = [line for line in done.stdout.splitlines() if line.startswith("[[")]
    assert sorted(json.loads(printed)) == [["ERROR", "TimedOut"], ["ERROR", "WorkerDied"]]


MESSAGES = """
import json, sys, tasc, tasc.otel
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider

ended = []
class Collector(SpanProcessor):
    def on_end(self, span):
        facts = [span.attributes[f"tasc.{key}"] for key in ("task_id", "attempt")]
        ended.append([span.name, span.kind.name, span.status.status_code.name, *facts])
(provider := TracerProvider()).add_span_processor(Collector())
tasc.otel.instrument(provider)

rt = tasc.Runtime(sys.argv[1] or None, namespace="spans")

@rt.actor(name="cart")
class Cart(tasc.TascBehaviour):
    def on_receive(self, task_id, message, state):
        return ("continue", 1 / (tasc.current().attempt - 1))

with rt:
    rt.ask(Cart, "a", "socks", 20)
print(json.dumps(ended))
"""


@pytest.mark.parametrize("home", ["memory", "sqlite", "postgres"])
def test_each_try_of_a_message_has_a_span(request, home):
    url = "" if home == "memory" else request.getfixturevalue(f"{home}_url")
    done = run(sys.executable, "-c", MESSAGES, url)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [
        ["on_receive cart", "CONSUMER", "ERROR", "a", 1],
        ["on_receive cart", "CONSUMER", "UNSET", "a", 2],
    ]
