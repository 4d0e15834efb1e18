"""The example project, run by its own commands."""

import signal
import tempfile

import psycopg

import tasc
from tests.cli.programs import EXAMPLES, TASC, Program
from tests.django.shop import needs_django_6, on_postgres, on_sqlite
from tests.examples.serving import post, url_of
from tests.postgres import free_port
from tests.waiting import eventually

pytestmark = needs_django_6

MORE_TASKS = """
import os, tasc

class Refused(Exception): ...

@task(takes_context=True, priority=5)
def refuse(context, why):
    raise Refused(f"{why} at attempt {context.attempt}")

@rt.job(pool="heavy")
def count_elsewhere():
    return os.getpid(), Order.objects.count()

@rt.every("100ms")
async def count_on_the_loop():
    return f"{await Order.objects.acount()} counted on the loop"
"""


CROWDED_TASKS = """
import asyncio, time
from django.db import transaction

@rt.job(pool="heavy")
def order_elsewhere():
    return Order.objects.create(email="elsewhere").id

@rt.job
def order_and_take_back(n):
    with transaction.atomic():
        Order.objects.create(email=str(n))
        time.sleep(0.01)
        transaction.set_rollback(n % 2 == 1)

@rt.job
async def read_slowly(seconds):
    rows = Order.objects.aiterator(chunk_size=1)
    return len([await asyncio.sleep(seconds) async for _ in rows])
"""
CROWDED_TESTS = """
from django.test import TransactionTestCase
from shop.tasks import *

class Crowded(TransactionTestCase):
    def test_a_worker_process_uses_the_test_database(self):
        with running(rt):
            assert Order.objects.get(id=order_elsewhere.queue().result(20))

    def test_calls_take_turns_on_the_lent_connection(self):
        with running(rt):
            with rt.client.pool("default").batch():
                jobs = [order_and_take_back.queue(n) for n in range(8)]
            assert [job.exception(20) for job in jobs] == [None] * 8
        assert sorted(each.email for each in Order.objects.all()) == list("0246")

    def test_a_coroutine_that_ends_leaves_the_connection_to_one_that_reads(self):
        Order.objects.bulk_create(Order(email=str(n)) for n in range(10))
        with running(rt):
            jobs = [read_slowly.queue(0.03), read_slowly.queue(0.001)]
            assert [job.result(20) for job in jobs] == [10, 10]
"""


def test_its_own_tests_pass_and_leave_the_real_store_alone(shop):
    assert "Ran 3 tests" in shop.manage("test")
    assert shop.jobs() == []


@on_sqlite
def test_calls_of_every_kind_share_the_test_database_without_harm(shop):
    shop.append("tasks.py", CROWDED_TASKS)
    shop.append("tests.py", CROWDED_TESTS)
    shop.append("settings.py", 'TASC["pools"]["heavy"] = {"isolation": "process"}\n')
    shop.append("settings.py", 'DATABASES["default"]["TEST"] = {"NAME": "test.sqlite3"}\n')
    assert "Ran 3 tests" in shop.manage("test", "shop.tests.Crowded")
    assert shop.shell("print(Order.objects.count())") == ["0"]


def test_web_workers_run_nothing_and_a_reload_of_gunicorn_loses_no_mail(shop):
    with shop.start("-m", "gunicorn", "-b", "127.0.0.1:0", "-w", "2", "shop.wsgi") as web:
        for n in range(12):
            post(f"{url_of(web)}/orders", email=f"{n}@example.com")
            if n == 5:
                web.process.send_signal(signal.SIGHUP)
        eventually(lambda: web.stderr.count("Worker exiting") == 2)
        assert shop.jobs() == ["waiting"] * 12
        assert shop.shell("from tasc.django import rt; print(rt.client.nodes())") == ["[]"]
        web.process.terminate()
        web.wait()
        assert "Receipt" not in web.stdout
    with shop.node() as node:
        eventually(lambda: node.stdout.count("Subject: Receipt") == 12)
        node.says("0 receipts to send")
        node.signal(signal.SIGTERM)
        assert node.wait() == 0
    assert "count_unmailed (count_unmailed)" in shop.manage("tasc", "check")


@on_sqlite
def test_a_node_drains_only_its_pools_with_what_is_left_in_the_outbox(shop):
    shop.shell("""
        import os
        from django.db import transaction
        from shop.tasks import Order, send_receipt
        with transaction.atomic():
            transaction.on_commit(lambda: os._exit(0))
            send_receipt.queue(Order.objects.create(email="a@example.com").pk)
    """)
    assert shop.jobs() == []
    drain = "tasc", "run", "--no-schedulers", "--drain", "--pools"
    assert "did you mean 'mail'" in shop.manage(*drain, "mails", status=2)
    assert "Receipt" not in shop.manage(*drain, "default")
    assert shop.jobs() == ["waiting"]
    assert "Subject: Receipt" in shop.manage(*drain, "mail")


@on_sqlite
def test_a_node_under_reload_starts_again_with_new_code(shop):
    with shop.start("manage.py", "tasc", "run", "--reload") as node:
        node.says("runtime_started")
        shop.append("tasks.py", 'print("the new code")')
        node.says("the new code")
        node.signal(signal.SIGTERM)
        assert node.wait() == 0


@on_sqlite
def test_the_autoreloader_runs_nothing(shop):
    with shop.start("manage.py", "runserver", f"127.0.0.1:{free_port()}") as web:
        try:
            post(f"{url_of(web)}/orders", email="a@example.com")
            assert shop.jobs() == ["waiting"]
            assert shop.shell("from tasc.django import rt; print(rt.client.nodes())") == ["[]"]
        finally:
            web.signal(signal.SIGKILL)
    assert (shop.folder / "db.tasc.sqlite3").exists()


def test_a_job_queued_inside_atomic_exists_only_if_that_commits(shop):
    seen = shop.shell("""
        from django.db import transaction
        from shop.tasks import count_orders, rt, send_receipt
        def stored():
            return [job.args for pool in ("mail", "default") for job in rt.client.pool(pool).jobs()]
        with transaction.atomic():
            send_receipt.queue(1)
            with transaction.atomic():
                send_receipt.queue(2)
                count_orders.enqueue("rolled back")
                transaction.set_rollback(True)
            with rt.client.pool("mail").group() as group:
                group.queue(send_receipt, (3,))
            print(stored())
        print(stored())
    """)
    assert seen == ["[]", "[(1,), (3,)]"]


def test_the_backend_has_delays_coroutines_results_and_errors(shop):
    shop.append("tasks.py", MORE_TASKS)
    shop.append("settings.py", 'TASC["pools"]["heavy"] = {"isolation": "process"}\n')
    with shop.node() as node:
        seen = shop.shell("""
            import datetime, os
            from django.utils import timezone
            from shop.tasks import *
            Order.objects.create(email="a@example.com")
            later = count_orders.using(run_after=timezone.now() + datetime.timedelta(days=1))
            results = [later.enqueue("x"), count_orders.enqueue("a@example.com")]
            results.append(refuse.enqueue("no"))
            for each in results[1:]:
                rt.client.pool("default").job(each.id).exception(20)
            for each in results:
                each.refresh()
                print(each.status, each.attempts, each.finished_at is not None)
            print(count_orders.get_result(results[1].id).return_value)
            [error] = results[2].errors
            print(error.exception_class is Refused, error.traceback.splitlines()[-1])
            print(count_elsewhere.queue().result(20)[1])
        """)
        node.says("job_failed")
    assert seen == [
        *("READY 0 False", "SUCCESSFUL 1 True", "FAILED 1 True", "1"),
        *("True shop.tasks.Refused: no at attempt 1", "1"),
    ]


@on_postgres
def test_a_dropped_database_connection_costs_no_run(shop):
    shop.append("tasks.py", MORE_TASKS.replace('"100ms"', '"1h"'))
    shop.append("settings.py", 'TASC["pools"]["heavy"] = {"size": 1}\n')
    shop.append(
        "tasks.py", 'rt.cron("@yearly", name="plain")(lambda: Order.objects.count() + 70)\n'
    )
    shop.append("settings.py", 'TASC["store"] = "sqlite:///own.db"\n')
    with shop.node() as node, psycopg.connect(shop.store, autocommit=True) as admin:
        node.says("count_unmailed/default")
        with tasc_client(shop) as client:
            client.stop_task("count_unmailed", "default")
            for turn in range(1, 5):
                client.trigger("plain", "default")
                client.trigger("count_on_the_loop", "default")
                eventually(lambda: len(client.history("plain")) == turn)  # noqa: B023
                eventually(lambda: len(client.history("count_on_the_loop")) == turn)  # noqa: B023
                assert admin.execute(
                    """SELECT count(pg_terminate_backend(pid, 5000)) FROM pg_stat_activity
                    WHERE datname = current_database() AND pid <> pg_backend_pid()"""
                ).fetchone()[0]
            runs = client.history("plain") + client.history("count_on_the_loop")
    assert [run.outcome for run in runs] == ["ok"] * 8


@on_sqlite
def test_its_commands_find_its_own_node_and_no_other_program(shop):
    with tempfile.TemporaryDirectory() as sockets:
        shop.env["TMPDIR"] = sockets
        with Program(*TASC, "run", EXAMPLES / "tasc.toml", env=shop.env) as stranger:
            stranger.says("control_socket_opened")
            assert "no runtime of this project" in shop.manage("tasc", "health", status=1)
            with shop.node() as node:
                node.says("control_socket_opened")
                assert "db.tasc.sqlite3" in shop.manage("tasc", "health")
                assert "healthy: 1 node up" in shop.manage("tasc", "health", "--store")


@on_sqlite
def test_a_task_whose_arguments_do_not_fit_this_code_is_kept(shop):
    enqueue = "from shop.tasks import count_orders; count_orders.enqueue('a', since=2020)"
    assert "give what count_orders takes" in shop.manage("shell", "-c", enqueue, status=1)
    pool = "from tasc.django import rt; rt.client.pool('default')"
    shop.shell(f"{pool}.queue('shop.tasks.count_orders', ['a'], dict(since=2020))")
    with shop.node() as node:
        node.says("unexpected keyword argument 'since'")
    assert "error" not in shop.jobs()


def tasc_client(shop):
    return tasc.Client(f"sqlite:///{shop.folder}/own.db")


@on_sqlite
def test_a_wrong_setting_is_named_at_boot(shop):
    shop.append("settings.py", 'TASC["leese"] = "5s"\n')
    assert "the setting TASC: leese = '5s'" in shop.manage("check", status=1)
