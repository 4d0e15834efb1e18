"""The web process. It queues orders and looks them up, and runs none of their steps.

POST /orders/7/teapot places an order, and GET /orders/7 says how it stands.
"""

import os
from collections.abc import Callable
from pathlib import Path
from wsgiref.simple_server import make_server

from orders import Order, charge, refund, release, reserve, ship

import tasc

STORE = os.environ.get("TASC_STORE", f"sqlite:///{Path(__file__).with_name('tasc.db')}")
orders = tasc.Client(STORE, types=[Order]).pool("orders")


def place(order: Order) -> tasc.Group:
    """With its key, an order that is posted twice is placed once."""
    with orders.group(on_error="undo", key=order.id, retention="7d") as saga:
        held = saga.queue(reserve, (order,), undo_unknown=release)
        paid = saga.queue(charge, (order,), after=held, undo_unknown=refund)
        saga.queue(ship, (order,), after=paid)
    return saga


def app(request: dict[str, str], respond: Callable[..., object]) -> list[bytes]:
    try:
        match request["REQUEST_METHOD"], request["PATH_INFO"].split("/")[1:]:
            case "POST", ["orders", id, item] if id.isdecimal():
                status, text = "202 Accepted", place(Order(int(id), item)).status.value
            case "GET", ["orders", id] if id.isdecimal():
                status, text = "200 OK", orders.group_of(int(id)).status.value
            case _:
                status, text = "404 Not Found", "no such page"
    except tasc.UnknownJob:
        status, text = "404 Not Found", "no such order"
    respond(status, [("Content-Type", "text/plain")])
    return [text.encode()]


if __name__ == "__main__":
    with make_server("127.0.0.1", int(os.environ.get("PORT", 8000)), app) as server:
        print(f"http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
