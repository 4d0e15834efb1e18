import collections.abc
import contextvars
import functools
import logging
import threading
import types

import prometheus_client
import pytest
import structlog

import tasc
from supervisors import Actor, Child, Supervisor
from supervisors.lowlevel import log_queue
from tasc.admin.commands import AdminRequest, answer
from tasc.log import log
from tasc.prometheus import Collector
from tasc.runtime import launcher_of
from tests.tasks.kit import Inbox, run_program, start
from tests.waiting import PATIENCE, eventually


class BadGetattr(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


class BadStr(Exception):
    def __str__(self):
        raise TypeError


@pytest.fixture(params=[BadGetattr, BadStr])
def crash(request):
    def crash(*_):
        raise request.param

    crash.name = request.param.__name__
    return crash


def test_an_exception_that_cannot_be_formatted_evicts_a_task(rt, clock, crash, caplog):
    start(rt, crash, evict_after=2)
    subscription = rt.schedule("job", "a")
    clock.advance("5s")
    with pytest.raises(tasc.TaskEvicted):
        subscription.get(0)
    assert crash.name in rt.task("job", "a").traceback
    assert caplog.text.count("task_crashed") == 2
    [reply] = answer(launcher_of(rt).engine, AdminRequest("crashes"))
    assert "in crash" in reply["crashes"][0]["traceback"]


def test_an_exception_that_cannot_be_formatted_restarts_an_actor(crash):
    client = type("Client", (Actor,), {"on_receive": lambda _, message: message or crash()})
    supervisor = Supervisor.start([Child("a", client)])
    supervisor.child("a").tell(None)
    assert supervisor.child("a").ask("pong", timeout=PATIENCE) == "pong"
    assert supervisor.tree()["a"].restarts == 1
    supervisor.stop()


def sweep():
    yield


async def asweep():
    yield


class Lazy:
    def __await__(self):
        yield


@pytest.mark.in_memory
@pytest.mark.parametrize("body", [sweep, asweep, Lazy])
def test_a_body_that_never_ran_fails_as_a_job_and_as_a_task(rt, clock, body):
    traced = functools.wraps(body, updated=())(lambda: body())
    pool = rt.start_pool("p")
    job = pool.queue(traced)
    rt.start_scheduler(tasc.periodic(traced), name="s", interval="1s", timeout="1s")
    rt.schedule("s", "a", detached=True)
    clock.advance("3s")
    for error in job.exception(0), rt.task("s", "a").last_error:
        assert (type(error), body.__name__ in str(error)) == (tasc.BadResult, True)


class Compiled(collections.abc.Coroutine):
    """A coroutine that is no `types.CoroutineType`, as Cython's are."""

    def send(self, _value):
        raise StopIteration("ran")

    def throw(self, *error):
        return super().throw(*error)

    def __await__(self):
        yield from ()
        return "ran"


@types.coroutine
def legacy():
    yield from ()
    return "ran"


@pytest.mark.parametrize("function", [Compiled, legacy])
def test_a_coroutine_that_is_not_a_native_one_is_run(function):
    with tasc.Runtime() as rt:
        assert rt.start_pool("p").submit(function).result(PATIENCE) == "ran"
        name = rt.start_scheduler(tasc.periodic(lambda: function()), interval=0, timeout="1m")
        assert rt.schedule(name, "a").get(PATIENCE) == "ran"


@pytest.mark.in_memory
def test_an_evicted_subscriber_stays_in_the_tree_and_in_crashes_until_it_is_replaced(rt):
    def ask(command, argument=""):
        return next(answer(launcher_of(rt).engine, AdminRequest(command, argument)))

    child = Child("fragile", Inbox().actor_class, evict_after=1)
    rt.start_child(child).tell("poison")
    eventually(lambda: rt.tree()["subscribers"].counts == (("evicted", 1),))
    assert rt.tree()["subscribers"]["fragile"].last_error == "ValueError: poisoned"
    assert "poisoned" in ask("crashes")["crashes"][0]["traceback"]
    assert ask("inspect", "fragile")["status"] == "evicted"
    assert "is evicted" in ask("restart", "fragile")["error"]
    rt.start_child(child)
    assert [each.status for each in rt.tree()["subscribers"]] == ["running"]


def test_no_event_is_lost_to_a_field_that_logging_reserves(caplog):
    structlog.configure(
        [structlog.stdlib.render_to_log_kwargs], logger_factory=structlog.stdlib.LoggerFactory()
    )
    try:
        log.warning("log_events_suppressed", name="task_crashed", thread=7, count=1)
        log_queue.flush(PATIENCE)
    finally:
        structlog.reset_defaults()
    [record] = caplog.records
    assert (record.name_, record.thread_, record.count) == ("task_crashed", 7, 1)


@pytest.mark.parametrize("set_up", ["", "from tasc.cli import serving; serving.log_to_stderr()"])
def test_the_name_of_a_log_field_stays_text(set_up):
    done = run_program(f"""
        import tasc
        {set_up}
        with tasc.Pool() as pool:
            pool.submit(lambda: tasc.current().log.warning("row", **{{"k\\x1b[2J\\nforged": 1}}))
    """)
    assert done.stderr.count("\n") == 1
    assert "k\\x1b[2J\\nforged=1" in done.stderr


@pytest.mark.in_memory
def test_no_name_fails_a_prometheus_scrape(rt):
    start(rt, name="x\udc80")
    rt.start_pool("y\udc80")
    registry = prometheus_client.CollectorRegistry()
    registry.register(Collector(rt))
    scraped = prometheus_client.generate_latest(registry)
    assert b'scheduler="x\\\\udc80"' in scraped
    assert b'pool="y\\\\udc80"' in scraped


def test_a_crash_in_a_forked_child_of_multiprocessing_is_written():
    done = run_program("""
import multiprocessing, supervisors
class Crasher(supervisors.Actor):
    def on_receive(self, message):
        raise ValueError("bad price")
child = multiprocessing.get_context("fork").Process(target=lambda: Crasher.start().tell(1))
child.start()
child.join()
""")
    assert "ValueError: bad price" in done.stderr


def test_the_callback_of_a_job_that_a_stop_aborts_runs_before_the_stop_returns():
    pool, heard = tasc.Pool(), []
    job = pool.submit(lambda: (tasc.current().wait(), threading.Event().wait(0.2)))
    job.add_done_callback(lambda job: threading.Event().wait(0.01) or heard.append(job))
    eventually(job.running)
    pool.stop(0)
    assert heard == [job]


def test_plain_logging_needs_no_structlog_which_a_fork_could_catch_in_mid_import():
    done = run_program("""
import logging, sys, tasc
logging.basicConfig(level=logging.INFO)
tasc.Runtime().start().stop()
print("structlog" in sys.modules)
""")
    assert ("runtime_started" in done.stderr, done.stdout) == (True, "False\n")


def test_an_event_of_a_public_call_sees_the_callers_context_variables(caplog, monkeypatch):
    request, seen = contextvars.ContextVar("request"), {}
    monkeypatch.setattr(caplog.handler, "filters", [])  # Later tests have the same handler.
    caplog.handler.addFilter(lambda record: seen.setdefault(record.msg, request.get(None)))
    request.set(7)
    with caplog.at_level(logging.INFO, "tasc"), tasc.Runtime() as rt:
        rt.start_pool("p")
    assert seen["pool_started pool='p'"] == 7
