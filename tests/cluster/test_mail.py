"""Stored messages: sent in transactions, to tasks that no node has loaded, and among nodes."""

import contextlib
import dataclasses
import os
import signal
import sys
import threading
import uuid

import psycopg
import pytest

import tasc
from tasc.client import stored_of
from tasc.cluster import loading
from tasc.store.sqlite import SqliteDatabase
from tests.cli.programs import Program
from tests.cluster.test_client import client
from tests.tasks.test_mail import Box, Item
from tests.waiting import PATIENCE, eventually
from tests.web.serving import ROOT

__all__ = ["client"]
on_postgres = pytest.mark.parametrize("url", ["postgres"], indirect=True)


def start(nodes, name="a", behaviour=Box, **settings):
    rt = nodes.bare(name)
    rt.start_scheduler(behaviour, name="Box", timeout="1h", **settings)
    nodes.settle()
    return rt


def show(sender, task_id="t"):
    return sender.ask("Box", task_id, "show", PATIENCE)


def test_a_batch_sends_all_its_messages_or_none(nodes, client):
    def send(then):
        with client.batch():
            client.tell(Box, "t", "first")
            client.pool("p").submit("job")
            client.tell(Box, "t", "second")
            then()

    start(nodes)
    with pytest.raises(tasc.TascError, match="before its batch ends"):
        send(lambda: show(client))
    assert (show(client), client.pool("p").jobs()) == ([], [])
    send(lambda: None)
    assert (show(client), len(client.pool("p").jobs())) == (["first", "second"], 1)


@on_postgres
@pytest.mark.parametrize("end", ["commit", "rollback"])
def test_a_transaction_decides_on_its_message_and_holds_up_nobody(nodes, client, end):
    rt = start(nodes)
    with psycopg.connect(nodes.url) as connection:
        for task_id in "t", "new":
            client.tell(Box, task_id, "inside", connection=connection)
        client.tell(Box, "t", "outside")
        assert show(client) == ["outside"]
        rt.pause(Box, "t")
        rt.resume(Box, "t")
        assert (show(client), show(client, "new")) == (["outside"], [])
        getattr(connection, end)()
    sent = ["inside"] * (end == "commit")
    assert (show(client), show(client, "new")) == (["outside", *sent], sent)


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_sqlite_refuses_a_connection(nodes, client):
    with pytest.raises(tasc.InvalidSetting, match="connection"):
        client.tell(Box, "t", "never", connection=object())
    assert show(start(nodes)) == []


@pytest.mark.parametrize("is_batch", [False, True])
@pytest.mark.parametrize("is_delivered", [False, True])
def test_a_tell_whose_answer_is_lost_is_sent_once(postgres_url, proxy, is_delivered, is_batch):
    namespace = uuid.uuid4().hex
    rt = tasc.Runtime(postgres_url, namespace=namespace, lease="1m")
    with rt, tasc.Client(proxy.url, namespace=namespace) as client:
        rt.start_scheduler(Box, timeout="1m")
        client.tell(Box, "t", "hat")
        proxy.cut_once(b"socks", is_delivered, lambda: show(rt))  # So it is handled, and deleted.
        with client.batch() if is_batch else contextlib.nullcontext():
            client.tell(Box, "t", "socks")
        assert (proxy.cut, show(client)) == (None, ["hat", "socks"])


@pytest.mark.parametrize("url", ["sqlite"], indirect=True)
def test_a_tell_whose_answer_sqlite_loses_is_sent_once(nodes, client, monkeypatch):
    rt, write = start(nodes), SqliteDatabase.write

    def write_and_fail(database, statements, lock):
        results = write(database, statements, lock)
        if "socks" in repr(statements):
            monkeypatch.undo()
            assert show(rt) == ["socks"]
            raise OSError("disk I/O error")
        return results

    show(client)
    monkeypatch.setattr(SqliteDatabase, "write", write_and_fail)
    with contextlib.suppress(tasc.StoreError):
        client.tell(Box, "t", "socks")
    assert (SqliteDatabase.write, show(client)) == (write, ["socks"])


@pytest.mark.parametrize(
    ("message", "words"),
    [("x" * (2**20 + 1), "MiB"), (threading.Lock(), "lock")],
    ids=["big", "lock"],
)
def test_a_message_that_cannot_be_stored_is_refused_at_the_call(nodes, client, message, words):
    class Sender(Box):
        def on_receive(self, task_id, order, items):
            if order == "send":
                with pytest.raises(tasc.InvalidSetting, match=words):
                    tasc.current().tell("Box", "t", message)
            return super().on_receive(task_id, order, items)

    rt = start(nodes, behaviour=Sender, message_retries=0)
    for sender in rt, client:
        with pytest.raises(tasc.InvalidSetting, match=words):
            sender.tell("Box", "t", message)
        with pytest.raises(tasc.InvalidSetting, match=words):
            sender.ask("Box", "t", message, PATIENCE)
    rt.ask("Box", "t", "send", PATIENCE)
    assert show(client) == ["send"]


def test_a_message_that_one_node_cannot_decode_goes_to_one_that_can(nodes, client):
    class Signing(Box):
        def on_receive(self, task_id, message, items):
            if message != "show":
                message = getattr(message, "name", message), tasc.current().node
            return super().on_receive(task_id, message, items)

    start(nodes, "old", Signing)
    for message in "hat", Item("socks"), "shoes":
        client.tell("Box", "t", message)
    nodes.settle()
    assert (client.task("Box", "t").status, client.dead_letters("Box")) == ("unreadable", [])
    start(nodes, "new", Signing, types=[Item])
    assert show(client) == [("hat", "old"), ("socks", "new"), ("shoes", "new")]
    client.tell("Box", "u", Item("gloves"))
    assert show(client, "u") == [("gloves", "new")]


def test_a_dead_letter_whose_class_has_changed_keeps_its_secret(nodes, client):
    secret = ("pin", str, dataclasses.field(repr=False))
    old, new = (dataclasses.make_dataclass("Login", [secret, *more]) for more in ((), ["user"]))
    rt = start(nodes, interval="1h", types=[new])
    client.tell("Box", "nobody", old("hunter2"))
    nodes.settle()
    assert [repr(letter.message) for letter in rt.dead_letters("Box")] == ["Login()"]


class Fragile(Box):
    def on_receive(self, task_id, message, items):
        if message == "poison":
            os.kill(os.getpid(), signal.SIGKILL)
        return super().on_receive(task_id, message, items)


FRAGILE_NODE = """
import sys, tasc, tests.cluster.test_mail as here
with tasc.Runtime(sys.argv[1], namespace=sys.argv[2], lease="1s") as rt:
    rt.start_scheduler(here.Fragile, name="Box", timeout="1m", max_lost=int(sys.argv[3]))
    rt.wait()
"""


@pytest.mark.slow
@pytest.mark.parametrize("max_lost", [1, 3])
def test_a_message_that_kills_its_node_is_dead_and_its_neighbours_are_not(url, max_lost):
    namespace, lines = uuid.uuid4().hex, {task_id: [*range(30)] for task_id in "abc"}
    command = sys.executable, "-c", FRAGILE_NODE, url, namespace, str(max_lost)
    with tasc.Client(url, namespace=namespace) as client:
        with client.batch():
            for task_id, line in (lines | {"b": [*range(9), "poison", *range(9, 30)]}).items():
                for message in line:
                    client.tell(Box, task_id, message)
        count = stored_of(client).post.count
        for _ in range(max_lost + 3):
            with Program(*command, cwd=ROOT) as node:
                eventually(lambda: node.process.poll() or not count("ready"))
            if not count("ready"):
                break
        [letter] = client.dead_letters(Box)
        assert (letter.message, "lost with its node" in str(letter.error)) == ("poison", True)
        assert {task.task_id: task.state for task in client.tasks(Box)} == lines


@pytest.mark.parametrize("interval", [None, "1d"])
def test_a_message_loads_a_task_that_is_only_a_row(nodes, client, monkeypatch, interval):
    monkeypatch.setattr(loading, "MAX_LOADED", 0)
    rt = start(nodes, interval=interval)
    client.schedule(Box, "t")
    for message in range(3):
        client.tell(Box, "t", message)
        nodes.settle()
        task = rt.task(Box, "t")
        assert (task.state, task.owner) == ([*range(message + 1)], None)


def test_messages_wait_for_a_node_and_for_a_dormant_task_to_be_wanted(nodes, client):
    client.tell(Box, "t", "before any node")
    assert "1 waiting" in next(stored_of(client).post.problems())
    first = start(nodes)
    subscription = first.schedule(Box, "held")
    subscription.ready(PATIENCE)
    nodes.stop(first)
    rt = start(nodes, "b")
    client.tell(Box, "held", "while dormant")
    nodes.settle()
    assert (client.task(Box, "held").status, show(client)) == ("dormant", ["before any node"])
    with rt.schedule(Box, "held"):
        assert show(client, "held") == ["while dormant"]


def test_messages_wait_for_an_evicted_task_to_be_revived(nodes, client, clock):
    class Doomed(Box):
        def run(self, task_id, items):
            raise ValueError("boom")

    start(nodes, behaviour=Doomed, evict_after=1)
    client.ask("Box", "t", ("timer", "1m"), PATIENCE)
    clock.advance("1m")
    for message in 1, 2:
        client.tell("Box", "t", message)
        nodes.settle()
    assert (client.task("Box", "t").status, client.dead_letters("Box")) == ("evicted", [])
    client.resume("Box", "t")
    assert show(client) == [1, 2]


def test_under_spread_the_nodes_share_the_actors_and_order_holds_as_they_move(nodes, client):
    def tell_each(message):
        with client.batch():
            for task_id in range(30):
                client.tell(Box, task_id, message)

    runtimes = []
    for name in "abc":
        tell_each(f"before {name}")
        runtimes.append(start(nodes, name, placement="spread"))
        tell_each(f"with {name}")
    nodes.settle()
    assert sorted(task.owner for task in client.tasks(Box)) == sorted("abc" * 10)
    nodes.stop(runtimes[0])
    tell_each("without a")
    told = [f"{when} {name}" for name in "abc" for when in ("before", "with")]
    assert [show(client, task_id) for task_id in range(30)] == [[*told, "without a"]] * 30
