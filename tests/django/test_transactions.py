"""A job that is queued in a Django transaction exists if and only if that commits."""

import http.client
import signal
import textwrap
import urllib.request

import pytest

from tests.django.shop import needs_django_6, on_postgres, on_sqlite
from tests.examples.serving import url_of
from tests.waiting import eventually

pytestmark = needs_django_6

SECOND_DATABASE = """
    DATABASES["books"] = {"ENGINE": "django.db.backends.sqlite3", "NAME": BASE_DIR / "books.db"}
    class NothingOnBooks:
        def allow_migrate(self, db, app_label, **hints):
            return db == "default"
    DATABASE_ROUTERS = [NothingOnBooks()]
"""
PRELUDE = """
import os
from asgiref.sync import async_to_sync
from django.db import transaction
from shop.tasks import count_orders, rt, send_receipt
from tasc.django.models import Outbox
mail = rt.client.pool("mail")
def stored():
    return [job.args[0] for job in mail.jobs()]
"""
# It dies after its commit: before the hand-over, or after it with the outbox not yet emptied.
DYING_VIEWS = """
    import os, signal
    from django.db.models.signals import pre_delete
    from tasc.django.models import Outbox

    def die(**_):
        os.kill(os.getpid(), signal.SIGKILL)

    @transaction.atomic
    def place_order_and_die(request):
        if request.POST["email"].startswith("before"):
            transaction.on_commit(die)
        pre_delete.connect(die, Outbox)
        response = place_order(request)
        transaction.on_commit(die)
        return response

    urlpatterns = [path("orders", place_order_and_die)]
"""


def in_shell(shop, source):
    return shop.shell(PRELUDE + textwrap.dedent(source))


@pytest.fixture
def two_databases(shop):
    shop.append("settings.py", SECOND_DATABASE)
    shop.manage("migrate", "--database", "books")
    return shop


def test_a_web_process_that_is_killed_after_its_commit_loses_and_doubles_no_job(shop):
    shop.append("urls.py", DYING_VIEWS)
    emails = ["before1@example.com", "after1@example.com", "before2@example.com"]
    with shop.start("-m", "gunicorn", "-b", "127.0.0.1:0", "shop.wsgi") as web:
        for email in emails:
            with pytest.raises((http.client.HTTPException, OSError)):
                urllib.request.urlopen(f"{url_of(web)}/orders", f"email={email}".encode(), 20)
        web.process.terminate()
        web.wait()
    with shop.node() as node:
        node.says("0 receipts to send")
        eventually(lambda: in_shell(shop, "print(Outbox.objects.count())") == ["0"])
        node.signal(signal.SIGTERM)
        assert node.wait() == 0
        assert [node.stdout.count(f"To: {email}") for email in emails] == [1, 1, 1]
    assert shop.jobs() == ["success"] * 3


def test_every_kind_of_transaction_decides_the_fate_of_its_jobs(two_databases):
    seen = in_shell(
        two_databases,
        """
        for is_kept in False, True:
            with transaction.atomic("books"):
                send_receipt.queue("second database")
                transaction.set_rollback(not is_kept, "books")
            with transaction.atomic():
                async_to_sync(send_receipt.aqueue)("aqueue")
                async_to_sync(mail.asubmit)(send_receipt, "asubmit")
                transaction.set_rollback(not is_kept)
            with mail.batch(), transaction.atomic():
                send_receipt.queue("inside a batch")
                transaction.set_rollback(not is_kept)
            for rolled_back in "default", "books":
                with transaction.atomic(), transaction.atomic("books"):
                    send_receipt.queue("both")
                    transaction.set_rollback(not is_kept, rolled_back)
            print(stored())
        """,
    )
    kept = ["second database", "aqueue", "asubmit", "inside a batch", "both", "both"]
    assert seen == ["[]", str(kept)]


def test_a_node_moves_what_was_committed_by_hand_or_on_several_databases(two_databases):
    in_shell(
        shop := two_databases,
        """
        with transaction.atomic(), transaction.atomic("books"):
            count_orders.enqueue("half committed")
            transaction.set_rollback(True)
        transaction.set_autocommit(False)
        count_orders.enqueue("rolled back")
        transaction.rollback()
        count_orders.enqueue("by hand")
        transaction.commit()
        transaction.set_autocommit(True)
        with transaction.atomic(), transaction.atomic("books"):
            transaction.on_commit(lambda: os._exit(0))
            count_orders.enqueue("on both")
        """,
    )
    listing = "print([job.args[0] for job in rt.client.pool('default').jobs('success')])"
    with shop.node():
        eventually(lambda: "on both" in in_shell(shop, listing)[0])
        eventually(lambda: shop.jobs() == ["success"] * 2)
    assert in_shell(shop, listing) == ["['by hand', 'on both']"]


def test_a_job_may_wait_for_another_of_its_transaction_and_be_looked_at(shop):
    seen = in_shell(
        shop,
        """
        with transaction.atomic():
            second = send_receipt.using(after=send_receipt.queue(1)).queue(2)
            result = count_orders.using(priority=7).enqueue("a")
            result.refresh()
            print(result.status, count_orders.get_result(result.id).task.priority)
        print(stored(), second.status)
        """,
    )
    assert seen == ["READY 7", "[1, 2] queued"]


@on_sqlite
def test_a_store_that_is_down_at_the_commit_fails_no_request_and_loses_no_job(shop):
    shop.append("settings.py", 'TASC["store"] = f"sqlite:///{BASE_DIR}/later/tasc.db"\n')
    in_shell(shop, "with transaction.atomic(): count_orders.enqueue('a')")
    (shop.folder / "later").mkdir()
    with shop.node():
        eventually(lambda: shop.jobs() == ["success"])


@on_sqlite
def test_an_outbox_row_of_release_0_3_is_moved_whole(shop):
    """Its text must never be written anew."""
    first, second = (f"0194a000-0000-7000-8000-00000000000{n}" for n in (1, 2))
    job = '"default","shop.tasks.count_orders","[[\\"a\\"]]"'
    body = (
        f'{{"jobs":[["{first}","{first}",{job}],[null,"{second}",{job},"queued"]],'
        f'"edges":[[null,"{first}","{second}",1]],'
        f'"keys":[["default","\\"k\\"","count_orders","shop.tasks","{first}",null]]}}'
    )
    row = {"id": first, "namespace": "tasc", "databases": '["default"]', "body": body}
    in_shell(shop, f"Outbox.objects.create(**{row!r})")
    with shop.node():
        eventually(lambda: shop.jobs() == ["success"] * 2)


@on_sqlite
def test_a_database_without_the_outbox_names_the_remedy(shop):
    shop.append("settings.py", SECOND_DATABASE)
    source = f"{PRELUDE}\nwith transaction.atomic('books'): send_receipt.queue(1)"
    assert "migrate --database books" in shop.manage("shell", "-c", source, status=1)
    assert "No changes" in shop.manage("makemigrations", "tasc", "--check", "--dry-run")


def test_in_a_test_case_a_job_that_a_job_queues_runs(shop):
    shop.append(
        "tests.py",
        """
        from shop.tasks import send_receipt

        @rt.job
        def order():
            send_receipt.queue(Order.objects.create(email="a@example.com").id)

        class FollowUp(TestCase):
            def test(self):
                with running(rt) as clock:
                    order.queue()
                    clock.advance()
                assert len(mail.outbox) == 1
        """,
    )
    assert "Ran 1 test" in shop.manage("test", "shop.tests.FollowUp")


@on_sqlite
def test_a_transaction_inside_a_groups_block_is_refused(shop):
    source = f"{PRELUDE}\nwith mail.group(), transaction.atomic(): send_receipt.queue(1)"
    assert "open the group inside" in shop.manage("shell", "-c", source, status=1)


@on_postgres
@pytest.mark.parametrize("options", [{}, {"options": "-c default_transaction_read_only=on"}])
def test_a_transaction_on_a_replica_does_not_count(shop, options):
    host = "localhost" if options else ""
    replica = f'DATABASES["default"] | {{"OPTIONS": {options}, "HOST": "{host}"}}'
    shop.append("settings.py", f'DATABASES["replica"] = {replica}\n')
    seen = in_shell(
        shop,
        """
        with transaction.atomic("replica"), transaction.atomic():
            send_receipt.queue(1)
        print(stored())
        """,
    )
    assert seen == ["[1]"]


@on_sqlite
def test_a_transaction_that_has_only_read_can_queue_while_another_writes(shop):
    seen = in_shell(
        shop,
        """
        import sqlite3
        writer = sqlite3.connect("db.sqlite3")
        with transaction.atomic():
            Order.objects.count()
            writer.execute("BEGIN IMMEDIATE")
            send_receipt.queue(1)
            print(Order.objects.count(), stored())
        print(stored())
        """,
    )
    assert seen == ["0 []", "[1]"]
