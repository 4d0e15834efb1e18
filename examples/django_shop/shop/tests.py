from django.core import mail
from django.test import TestCase

from shop.models import Order
from tasc.django import rt
from tasc.testing import running


class Orders(TestCase):
    def test_an_order_gets_its_receipt(self):
        with running(rt) as clock:
            with self.captureOnCommitCallbacks(execute=True):
                self.client.post("/orders", {"email": "a@example.com"})
            clock.advance()
        assert [each.to for each in mail.outbox] == [["a@example.com"]]
        assert Order.objects.get().is_mailed

    def test_unmailed_orders_are_counted_each_second(self):
        Order.objects.create(email="a@example.com")
        with running(rt) as clock:
            counts = rt.subscribe("count_unmailed")
            clock.advance("1s")
            assert counts.get(0) == "1 receipts to send"

    def test_a_job_that_is_queued_with_no_node_waits_in_a_temporary_store(self):
        with self.captureOnCommitCallbacks(execute=True):
            self.client.post("/orders", {"email": "a@example.com"})
        assert [job.status for job in rt.client.pool("mail").jobs()] == ["waiting"]
