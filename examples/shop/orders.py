"""The steps of an order. Each is harmless when repeated, since a job runs at least once."""

import os
import time
from dataclasses import dataclass
from pathlib import Path

import tasc

# Stands in for a warehouse and a payment provider: each thing that they hold is a file.
LEDGER = Path(os.environ.get("SHOP_LEDGER", Path(__file__).with_name("ledger")))


@dataclass
class Order:
    id: int
    item: str


def reserve(order: Order) -> None:
    LEDGER.mkdir(exist_ok=True)
    (LEDGER / f"reservation-{order.id}").touch()
    say(order, f"reserved the {order.item}")


def release(order: Order) -> None:
    (LEDGER / f"reservation-{order.id}").unlink(missing_ok=True)
    say(order, f"released the {order.item}")


def charge(order: Order) -> None:
    # The key is the same on every try and every node, so the provider charges once.
    (LEDGER / f"charge-{order.id}-{tasc.current().key}").touch()
    say(order, "charged the card, and waits for the receipt")
    time.sleep(1)


def refund(order: Order) -> None:
    for payment in LEDGER.glob(f"charge-{order.id}-*"):
        payment.unlink()
        say(order, "refunded the card")


def ship(order: Order) -> None:
    if order.item == "piano":
        raise tasc.NoRetry("no courier takes a piano")
    say(order, f"shipped the {order.item}")


def say(order: Order, what: str) -> None:
    print(f"order {order.id} on {tasc.current().node}: {what}", flush=True)
