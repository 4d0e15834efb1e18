"""Delivers webhooks for many customers: each customer's in order, and with retries.

    python examples/webhooks.py

A small server stands in for the customers, and refuses every third webhook at its first attempt.
While one waits for its retry, the later ones of that customer wait too, and all others go on.
"""

import tempfile
import threading
import urllib.request
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, HTTPServer

import tasc

CUSTOMERS, EVENTS = 20, ["created", "paid", "packed", "shipped"]

folder = tempfile.TemporaryDirectory()
rt = tasc.Runtime(f"sqlite:///{folder.name}/tasc.db")


@rt.job(partition=lambda customer, url, event: customer, retries=5, backoff="200ms")
def deliver(customer: int, url: str, event: str) -> None:
    urllib.request.urlopen(url, data=event.encode(), timeout=5).close()


class Customers(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        customer = int(self.path.strip("/"))
        event = self.rfile.read(int(self.headers["Content-Length"])).decode()
        is_unlucky = (customer + EVENTS.index(event)) % 3 == 0
        if is_unlucky and (customer, event) not in refused:
            refused.add((customer, event))
            self.send_response(503)
        else:
            received[customer].append(event)
            self.send_response(204)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


refused: set[tuple[int, str]] = set()
received: dict[int, list[str]] = defaultdict(list)

if __name__ == "__main__":
    HTTPServer.request_queue_size = CUSTOMERS
    server = HTTPServer(("127.0.0.1", 0), Customers)
    threading.Thread(target=server.serve_forever, daemon=True).start()

    with folder, rt:
        jobs = [
            deliver.queue(customer, f"http://127.0.0.1:{server.server_port}/{customer}", event)
            for event in EVENTS
            for customer in range(CUSTOMERS)
        ]
        for job in jobs:
            job.result()

    for customer, events in sorted(received.items()):
        print(f"customer {customer} got {', '.join(events)}")
    print(f"{len(jobs)} webhooks took {sum(job.attempts for job in jobs)} attempts")
