"""A message that is told in a Django transaction is sent if and only if that commits."""

from tests.django.shop import needs_django_6
from tests.django.test_transactions import in_shell, two_databases

__all__ = ["two_databases"]
pytestmark = needs_django_6

CART = """
    import tasc

    @rt.actor(name="cart")
    class Cart(tasc.TascBehaviour):
        def on_receive(self, task_id, message, items):
            items = items or []
            return ("reply", items, items) if message == "show" else ("continue", [*items, message])
"""


def test_a_transaction_on_the_stores_database_or_another_decides_on_its_messages(two_databases):
    two_databases.append("tasks.py", CART)
    with two_databases.node():
        seen = in_shell(
            two_databases,
            """
            from shop.tasks import Cart
            for is_kept in False, True:
                for database in "default", "books":
                    with transaction.atomic(database):
                        rt.tell(Cart, 1, f"{database} 1")
                        with transaction.atomic(database):
                            rt.tell(Cart, 1, "in a savepoint")
                            transaction.set_rollback(True, database)
                        async_to_sync(rt.atell)(Cart, 1, f"{database} 2")
                        transaction.set_rollback(not is_kept, database)
                print(rt.ask(Cart, 1, "show", 20))
            with transaction.atomic("books"):
                rt.tell(Cart, 2, "not yet")
                print(rt.ask(Cart, 2, "show", 20))
            print(rt.ask(Cart, 2, "show", 20), Outbox.objects.count())
            """,
        )
    kept = ["default 1", "default 2", "books 1", "books 2"]
    assert seen == ["[]", str(kept), "[]", "['not yet'] 0"]
