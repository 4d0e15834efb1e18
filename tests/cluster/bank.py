"""Accounts that pay each other by message, the clients that order it, and the audit."""

import itertools
import random
from collections import Counter

import tasc

ACCOUNTS = [f"account-{number}" for number in range(12)]
OPENING_BALANCE = 1000


class Account(tasc.TascBehaviour):
    """Each sender numbers its messages to each account from 1. An order pays along its route."""

    def on_receive(self, task_id, message, book):
        book = book or {"balance": OPENING_BALANCE, "got": {}, "sent": {}, "broken": []}
        sender, number, amount, route = message
        last = book["got"].get(sender, 0)
        if number != last + 1:
            book["broken"].append(f"{number} of {sender} came after {last}")
        book["got"][sender] = number
        book["balance"] += amount
        if route:
            payee, payment = route[0], random.randint(1, 99)
            book["balance"] -= payment
            book["sent"][payee] = book["sent"].get(payee, 0) + 1
            tasc.current().tell(Account, payee, (task_id, book["sent"][payee], payment, route[1:]))
        return ("reply", number, book)


def keep_ordering(client, name, report, is_over):
    """A message whose call failed may yet arrive at any time, so that sender sends no more."""
    for spell in itertools.count():
        sender, numbers = f"{name}.{spell}", Counter()
        while not is_over.wait(0.03):
            account, *route = random.choices(ACCOUNTS, k=4)
            numbers[account] += 1
            order = (sender, numbers[account], 0, route)
            try:
                reply = _send(client, account, order)
            except tasc.StoreError:
                break
            report("ordered", sender=sender, account=account, number=numbers[account], reply=reply)
        if is_over.is_set():
            return


def _send(client, account, order):
    if random.random() < 0.9:
        return client.tell(Account, account, order)
    try:
        return client.ask(Account, account, order, 0.1)
    except TimeoutError:
        return None


def audit(books, orders):
    """`books` are the accounts' states once no message waits, and `orders` all that were stored."""
    found = []
    if surplus := sum(book["balance"] - OPENING_BALANCE for book in books.values()):
        found.append(f"total: it has changed by {surplus}")
    last_sent = {}
    for account, book in books.items():
        found += [f"order: at {account}, {each}" for each in book["broken"]]
        last_sent |= {(account, payee): number for payee, number in book["sent"].items()}
    for order in orders:
        last_sent[order.sender, order.account] = order.number
        if order.reply not in (None, order.number):
            found.append(f"reply: {order.sender} asked {order.number}, and got {order.reply}")
    for (sender, account), number in last_sent.items():
        got = books[account]["got"].get(sender, 0) if account in books else 0
        if got < number:
            found.append(f"lost: {account} got {got} of the {number} that {sender} sent")
    return found
