import asyncio
import inspect
import signal
import sys
from datetime import UTC, datetime

import pytest

import tasc
from supervisors.lowlevel import log_queue
from tasc.testing import ManualClock, as_current, running
from tests.cli.programs import TASC, Program, run

START = "2025-01-03T00:00Z"
APP = """
import os, tasc

rt = tasc.Runtime("sqlite:///tasc.db", pools={"heavy": {"isolation": "process"}})

@rt.every("1h", immediate=True, isolation="process")
def poll():
    print("polled, and", double.queue(21).result(), flush=True)

@rt.job(pool="heavy", name="twice")
def double(n):
    return n * 2

if __name__ == "__main__":
    rt.run()
    print("stopped")
"""


def events(logs, name):
    log_queue.flush(20)
    return [each for each in logs if each["event"] == name]


def test_a_function_without_arguments_runs_at_a_fixed_rate_and_stays_itself(rt):
    times = []

    @rt.every("5m", name="poll")
    def poll():
        times.append(f"{tasc.current().due:%H:%M}")
        tasc.current().wait(60)

    with running(rt, START) as clock:
        clock.advance("16m")
        assert times == ["00:05", "00:10", "00:15"]
        assert (rt.task(poll, "default").scheduler, rt.metrics(poll).runs) == ("poll", 3)
    assert inspect.isfunction(poll)


def test_one_with_arguments_and_a_class_wait_to_be_scheduled(rt):
    @rt.cron("0 6 * * mon-fri", timezone="Europe/Berlin")
    def report(customer):
        return f"{customer} {tasc.current().due:%a %H %Z}"

    @rt.every("1d")
    class Count(tasc.TascBehaviour):
        def run(self, task_id, state):
            return ("continue", "counted", state)

    with running(rt, START) as clock:
        assert rt.tasks(report) == rt.tasks(Count) == []
        reports, counts = rt.schedule(report, 42, [42]), rt.schedule(Count, "a")
        clock.advance("1d")
        assert (reports.get(0), counts.get(0)) == ("42 Fri 06 CET", "counted")
        assert rt.task(report, 42).scheduler == report.__qualname__


def test_on_a_started_runtime_they_take_effect_at_once(rt):
    with running(rt) as clock:
        first = rt.job(name="first")(lambda: 1)
        second = rt.job(name="second")(lambda: 2)
        heard = rt.subscribe(rt.every("1s", name="late")(lambda: "ran"))
        jobs = first.queue(), second.queue()
        clock.advance("1s")
        assert [heard.get(0), *(job.result(20) for job in jobs)] == ["ran", 1, 2]


def test_a_job_has_its_options_and_those_of_using(rt):
    tries = []

    @rt.job(pool="mail", retries=1, backoff="1m")
    def send(to, *, copy=None):
        tries.append(to)
        if tasc.current().attempt == 1:
            raise OSError
        return to, copy

    with running(rt) as clock:
        later = send.using(delay="3d").using(key="welcome")
        job, repeat = later.queue("a", copy="b"), later.queue("c")
        with rt.pool("mail").group() as group:
            group.queue(send, ("member",))
        clock.advance("2d")
        assert tries == ["member", "member"]
        clock.advance("1d 1m")
        assert job.result(20) == repeat.result(20) == ("a", "b")
        assert send.using(after=job, retries=0).queue("d").exception(20) is not None
        with pytest.raises(tasc.InvalidSetting, match=r"give what send\(to, \*, copy=None\) takes"):
            send.queue("a", "b")


def test_a_coroutine_is_queued_from_a_coroutine(rt):
    @rt.job
    async def fetch(n):
        return n + 1

    async def main():
        async with rt:
            return await (await fetch.aqueue(1)), await fetch(2)

    assert inspect.iscoroutinefunction(fetch)
    assert asyncio.run(main()) == (2, 3)


def test_an_undo_among_the_options_needs_no_decorator(rt):
    undone = []

    def refund(amount):
        undone.append(amount)

    charge = rt.job(name="charge", undo=refund)(lambda: 5)
    ship = rt.job(name="ship")(lambda: 1 / 0)
    with running(rt):
        with rt.pool("default").group("undo") as order:
            order.queue(ship, after=order.queue(charge))
        assert order.wait(20)
    assert undone == [5]


def test_with_a_store_a_process_that_never_starts_queues_and_schedules(sqlite_url):
    rt = tasc.Runtime(sqlite_url)
    send = rt.job(name="send")(lambda to: to)
    report = rt.cron("@daily", name="report")(lambda customer: customer)
    with rt.client, tasc.Client(sqlite_url) as client:
        jobs = send.queue("a"), client.pool("default").queue(send, ("b",))
        rt.client.schedule(report, 1, [1])
        client.schedule(report, 2, [2])
        assert [task.task_id for task in client.tasks("report")] == [1, 2]
        with rt:
            assert [job.result(20) for job in jobs] == ["a", "b"]


def test_without_a_store_queueing_needs_a_started_runtime():
    with pytest.raises(tasc.NotRunning, match=r"in memory.*give it a store"):
        tasc.Runtime().job(lambda: None, name="job").queue()


def test_they_combine_with_a_file(tmp_path):
    (path := tmp_path / "tasc.toml").write_text(
        '[runtime]\nstore = "sqlite:///real.db"\n[pools.mail]\nsize = 2\n'
        '[schedulers.pid]\nfunction = "os:getpid"\ninterval = "1s"\ntimeout = "1m"'
    )
    rt = tasc.Runtime.from_config(path)
    send = rt.job(pool="mail", name="send")(lambda: "sent")
    with pytest.raises(tasc.InvalidSetting, match="another scheduler has this name"):
        rt.every("1s", name="pid")(lambda: None)
    for _ in range(2):
        with running(rt) as clock:
            assert rt.pool("mail").jobs() == []
            job = send.queue()
            clock.advance("1s")
            assert (job.result(20), type(job.id), rt.metrics("pid").runs) == ("sent", str, 1)
    assert not (tmp_path / "real.db").exists()


@pytest.mark.parametrize(
    ("decorate", "problem"),
    [
        (lambda rt, f: rt.every(f), r'write @rt.every\("5m"\)'),
        (lambda rt, f: rt.every("5")(f), "needs a unit"),
        (lambda rt, f: rt.cron("61 * * * *")(f), "cron = "),
        (lambda rt, f: rt.every("5m", retrys=1)(f), "did you mean 'retries'"),
        (lambda rt, f: rt.every("5m")(print), "write a `def`"),
        (lambda rt, f: rt.job(retries="3")(f), "without quotes"),
        (lambda rt, f: rt.job(at=datetime.now(UTC))(f), "pass it to <lambda>.using"),
        (lambda rt, f: rt.job("mail"), "put the decorator on a `def`"),
        (lambda rt, f: rt.job(pool="")(f), "use text of 1 to 200"),
        (lambda rt, f: [rt.job(name="a")(f), rt.job(name="a")(lambda: 1)], "another job has"),
        (lambda rt, f: tasc.Runtime(pools={"a": 5}), "give each a dict"),
        (lambda rt, f: tasc.Runtime(pools={"a": {"durable": True}}), "needs a store"),
    ],
)
def test_a_bad_argument_raises_at_import(rt, decorate, problem):
    with pytest.raises(tasc.InvalidSetting, match=problem):
        decorate(rt, lambda: None)


@pytest.mark.parametrize("command", [(sys.executable, "app.py"), (*TASC, "run", "app:rt")])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_module_runs_until_a_signal_with_its_functions_in_processes(tmp_path, command, number):
    (tmp_path / "app.py").write_text(APP)
    with Program(*command, cwd=tmp_path) as program:
        program.says("polled, and 42")
        program.signal(number)
        assert program.wait() == 0
        assert ("stopped" in program.stdout) == (command[1] == "app.py")


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("check app:rt", "store: sqlite:///tasc.db"),
        ("check ./app.py:rt", "durable  runs twice"),
        ("jobs --store app:rt", "no jobs"),
        ("check app:rtt", "did you mean 'rt'"),
        ("check app:poll", "name a tasc.Runtime"),
        ("run app.py", "as in app.py:rt"),
    ],
)
def test_commands_take_a_modules_runtime(tmp_path, words, said):
    (tmp_path / "app.py").write_text(APP)
    done = run(*TASC, *words.split(), cwd=tmp_path)
    assert said in done.stdout + done.stderr


def test_as_current_lets_a_test_call_a_function():
    with as_current(START, attempt=3):
        assert (tasc.current().due.year, tasc.current().attempt) == (2025, 3)
        assert not tasc.current().wait(0.001)
    with pytest.raises(tasc.TascError):
        tasc.current()


def test_running_keeps_worker_processes_and_earlier_pools_off_the_real_store(tmp_path):
    (tmp_path / "app.py").write_text("""
import tasc, tasc.testing
rt = tasc.Runtime("sqlite:///real.db")
idle = rt.client.pool("idle")

@rt.every("1h", isolation="process")
def poll():
    return idle.queue("from a worker").id

if __name__ == "__main__":
    with tasc.testing.running(rt) as clock:
        idle.queue("from the test")
        clock.advance("1h")
        print(len(rt.client.pool("idle").jobs()))
""")
    assert run(sys.executable, "app.py", cwd=tmp_path).stdout == "2\n"
    assert not (tmp_path / "real.db").exists()


def test_sighup_does_not_end_a_runtime_with_no_file(tmp_path):
    (tmp_path / "app.py").write_text("import tasc\nrt = tasc.Runtime()")
    with Program(*TASC, "run", "app:rt", cwd=tmp_path) as program:
        program.says("runtime_started")
        program.signal(signal.SIGHUP)
        program.says("has no config file")
        program.signal(signal.SIGTERM)
        assert program.wait() == 0


def test_running_refuses_a_runtime_that_is_running(rt):
    with running(rt), pytest.raises(tasc.TascError, match="running already"), running(rt):
        pass


def test_a_manual_clock_is_refused_on_a_files_store_once_real_time_has_used_it(tmp_path):
    (path := tmp_path / "tasc.toml").write_text(
        '[runtime]\nstore = "sqlite:///real.db"\n[pools.p]\ndurable = true\nhandlers = []'
    )
    tasc.Runtime.from_config(path).start().stop()
    with pytest.raises(tasc.TascError, match="manual clock"):
        tasc.Runtime.from_config(path, clock=ManualClock()).start()
    with tasc.Runtime.from_config(path, clock=ManualClock(), store=None) as rt:
        assert rt.pool("p").submit(abs, -1).result(20) == 1


def test_a_scheduler_that_never_gets_a_task_draws_a_warning(rt, logs):
    with rt:
        for name in ("used", "forgotten"):
            rt.start_scheduler(tasc.periodic(int), name=name, interval="1h", timeout="1m")
        rt.schedule("used", "a").close()
    assert [each["scheduler"] for each in events(logs, "scheduler_is_empty")] == ["forgotten"]


def test_a_function_names_its_scheduler(rt):
    def poll():
        return "polled"

    with rt:
        rt.start_scheduler(tasc.periodic(poll), interval="1h", timeout="1m", immediate=True)
        assert rt.schedule(poll, "a").get(20) == "polled"


@tasc.periodic
def now_a_behaviour():
    return "ran"


def test_a_function_that_periodic_has_replaced_is_not_called_in_vain():
    with pytest.raises(TypeError, match=r"call now_a_behaviour\.function"):
        now_a_behaviour()
    assert tasc.periodic(now_a_behaviour.function)().run("a", []) == ("continue", "ran", [])
