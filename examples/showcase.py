"""A small shop with something of everything. Try: tasc run examples/showcase.py:rt --web

Its customers, orders and failures are made up at random, and its store is a temporary file.
"""

import random
import tempfile
import time

import tasc

folder = tempfile.TemporaryDirectory()
rt = tasc.Runtime(
    f"sqlite:///{folder.name}/shop.db",
    node="shop-1",
    pools={"mail": {"size": 2}, "orders": {"size": 4}},
)


@rt.every("3s", name="prices", history=20)
class Prices(tasc.TascBehaviour):
    def run(self, metal, price):
        if random.random() < 0.03:
            raise ConnectionError("the exchange closed the connection")
        price = round((price or 100) * random.uniform(0.99, 1.01), 2)
        return ("continue", {metal: price}, price)


@rt.cron("0 6 * * mon-fri")
def report(customer):
    send_mail.queue(f"customer-{customer}@example.com", subject="Your report")


@rt.every("20s", immediate=True, evict_after="never", backoff="10s")
def sync_stock():
    raise TimeoutError("the warehouse did not answer within 5 seconds")


@rt.every("2s", immediate=True, evict_after=2)
def import_catalogue():
    with open("catalogue.csv") as file:
        return len(file.readlines())


@rt.job(pool="mail", retries=1)
def send_mail(to, subject):
    time.sleep(random.uniform(0.5, 2))
    if random.random() < 0.15:
        raise ConnectionRefusedError("the mail server is busy")
    return f"sent to {to}"


@rt.job(pool="orders")
def reserve(order): ...


@rt.job(pool="orders")
def release(order): ...


@rt.job(pool="orders")
def charge(order): ...


@rt.job(pool="orders")
def refund(order):
    if random.random() < 0.5:
        raise tasc.NoRetry("the payment provider is down")


@rt.job(pool="orders")
def ship(order):
    if order["item"] == "piano":
        raise tasc.NoRetry("no courier takes a piano")


@rt.every("5s", immediate=True, history=20)
def take_order():
    order = {"item": random.choice(["lamp", "kettle", "chair", "rug", "piano"])}
    with rt.pool("orders").group(on_error="undo") as steps:
        reserved = steps.queue(reserve, (order,), undo=release)
        charged = steps.queue(charge, (order,), undo=refund, after=reserved)
        steps.queue(ship, (order,), after=[reserved, charged])
    for _ in range(random.randrange(8)):
        send_mail.queue("customer@example.com", subject=f"Your {order['item']}")
    return order


@rt.every("1 day", immediate=True)
def sign_up():
    for metal in ("gold", "silver", "copper"):
        rt.schedule(Prices, metal, detached=True)
    for customer, zone in enumerate(["Europe/Berlin", "Asia/Tokyo", "America/Chicago"], 1):
        rt.schedule(report, customer, [customer], detached=True, timezone=zone)
