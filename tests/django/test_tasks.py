"""The backend of `django.tasks`, and what a node takes from the project's settings."""

import signal

import pytest

from tests.django.shop import needs_django_6, on_sqlite
from tests.waiting import eventually

pytestmark = [needs_django_6, on_sqlite]

SIGNALLING_TASKS = """
    import asyncio, sys, tasc
    from django.tasks import signals

    @task
    def charge(): return "charged"
    @task(takes_context=True)
    def flaky(context): return 1 / (context.attempt - 1)
    @task
    def leave(): sys.exit(3)
    @task
    def export(): return "x" * 2_000_000
    @task(queue_name="timed")
    def slow(): tasc.current().wait()
    @task(queue_name="timed")
    async def aslow(): await asyncio.sleep(60)

    def hear(signal, task_result, **_):
        name = "started" if signal is signals.task_started else "finished"
        error = type(sys.exception()).__name__
        sys.stdout.write(f"! {task_result.task.name} {name} {task_result.status} {error}\\n")
        raise ConnectionError("the metrics server is down")

    signals.task_started.connect(hear)
    signals.task_finished.connect(hear)
    signals.task_enqueued.connect(lambda **_: 1 / 0, weak=False)
"""
SIGNALLING_SETTINGS = """
    TASKS["default"]["QUEUES"] = ["default", "timed"]
    TASC["pools"] |= {"default": {"retries": 1, "backoff": "1ms"}, "timed": {"timeout": "500ms"}}
"""


def test_each_signal_is_sent_once_with_the_real_outcome(shop):
    shop.append("settings.py", SIGNALLING_SETTINGS)
    shop.append("tasks.py", SIGNALLING_TASKS)
    ends = {
        "charge": "SUCCESSFUL NoneType",
        "flaky": "SUCCESSFUL NoneType",
        "leave": "FAILED SystemExit",
        "export": "FAILED NoneType",
        "slow": "FAILED TimedOut",
        "aslow": "FAILED TimedOut",
    }
    shop.shell(f"from shop import tasks\nfor name in {[*ends]}: getattr(tasks, name).enqueue()")
    with shop.node() as node:
        eventually(lambda: node.stdout.count(" finished ") >= len(ends))
        node.signal(signal.SIGTERM)
        assert node.wait() == 0
        heard = [line[2:] for line in node.lines if line.startswith("! ")]
    expected = [f"{name} finished {end}" for name, end in ends.items()]
    assert sorted(heard) == sorted([*expected, *(f"{n} started RUNNING NoneType" for n in ends)])


def test_a_result_is_the_same_however_it_is_read(shop):
    seen = shop.shell("""
        import asyncio, datetime
        from django.utils import timezone
        from shop.tasks import count_orders
        later = timezone.now().replace(microsecond=0) + datetime.timedelta(days=1)
        for task in count_orders, count_orders.using(priority=3, run_after=later):
            result = task.enqueue("a")
            print(result == count_orders.get_result(result.id))
        async def refresh():
            result.refresh()
            await result.arefresh()
        asyncio.run(refresh())
        print(result.status, result.enqueued_at <= timezone.now())
    """)
    assert seen == ["True", "True", "READY True"]


def test_a_node_runs_a_task_wherever_it_is_defined_or_routed(shop):
    shop.append("settings.py", 'TASKS["default"]["QUEUES"] = []\n')
    shop.append("elsewhere.py", "from django.tasks import task\n@task\ndef mark(): pass\n")
    with shop.node() as node:
        node.says("runtime_started")
        shop.shell("""
            from shop.elsewhere import mark
            from tasc.django import rt
            rt.client.pool("of another program").queue("os.abort")
            mark.enqueue()
            mark.using(queue_name="urgent").enqueue()
        """)
        eventually(lambda: shop.jobs() == ["waiting", "success", "success"])
        assert "of another program" not in node.stderr


@pytest.mark.parametrize("handlers", [["alerts"], ["alerts", "console"]])
def test_a_failure_reaches_the_handlers_of_logging_and_stderr_once(shop, handlers):
    logging = {
        "version": 1,
        "handlers": {
            "alerts": {"class": "logging.FileHandler", "filename": "alerts.log", "level": "ERROR"},
            "console": {"class": "logging.StreamHandler"},
        },
        "root": {"handlers": handlers},
    }
    shop.append("settings.py", f"LOGGING = {logging}\n")
    shop.append("tasks.py", '@rt.every("1h", immediate=True)\ndef sweep(): 1 / 0\n')
    with shop.node() as node:
        node.says("task_crashed")
        node.signal(signal.SIGTERM)
        node.wait()
        assert node.stderr.count("task_crashed") == 1
    alerts = (shop.folder / "alerts.log").read_text()
    assert (alerts.count("task_crashed"), "Traceback" in alerts) == (1, True)


def test_schedulers_follow_the_projects_zone_and_spare_its_connections(shop):
    shop.append("settings.py", 'TIME_ZONE = "Asia/Tokyo"\n')
    seen = shop.shell("""
        import tasc
        from tasc.django import rt
        from tasc.testing import running
        rt.cron("0 9 * * *", name="local")(lambda: None)
        rt.cron("0 9 * * *", name="fixed", timezone="UTC")(lambda: None)
        with running(rt) as clock:
            rt.start_scheduler(tasc.periodic(lambda: tasc.current().wait()), name="wide",
                               cron="@daily", timeout="1h", immediate=True)
            for n in range(12):
                rt.schedule("wide", n, detached=True)
            clock.advance()
            print(*(f"{rt.task(n, 'default').next_due:%H%z}" for n in ("local", "fixed")))
            print(rt.metrics("wide").running)
    """)
    assert seen == ["09+0900 09+0000", "10"]
    assert shop.manage("tasc", "next", "@daily", "--count", "1").endswith("+09:00\n")


def test_a_database_server_that_cannot_be_the_store_needs_one_named(shop):
    (shop.folder / "server").mkdir()
    (shop.folder / "server/base.py").write_text(
        "from django.db.backends.dummy import base\n"
        "class DatabaseWrapper(base.DatabaseWrapper): vendor = 'mysql'\n"
    )
    shop.append("settings.py", 'DATABASES["default"]["ENGINE"] = "server"\n')
    assert "cannot keep jobs in mysql" in shop.manage("tasc", "check", status=1)
    shop.append("settings.py", 'TASC["store"] = "sqlite:///named.db"\n')
    assert "named.db" in shop.manage("tasc", "check")


def test_a_task_that_no_node_could_find_is_refused(shop):
    source = "import json; from django.tasks import task; task(json.dumps).enqueue(1)"
    assert "could not find json.dumps" in shop.manage("shell", "-c", source, status=1)
