"""Stored messages that have to wait: for a node, for a resume, or for code that can read them."""

import contextlib
import dataclasses

import pytest

import tasc
from tasc.cluster import postman
from tests.tasks.test_mail import Box
from tests.waiting import PATIENCE, eventually


@contextlib.contextmanager
def node(url, behaviour=Box, **options):
    with tasc.Runtime(url, **options) as rt:
        rt.start_scheduler(behaviour, name="Box", timeout="1m")
        yield rt


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, sqlite_url):
    is_file = request.param == "sqlite"
    return sqlite_url if is_file else request.getfixturevalue("postgres").new_database()


@pytest.fixture
def client(url):
    with tasc.Client(url) as client:
        yield client


def parked(client):
    return client._stored.post.count("parked").get("Box", 0)


def test_a_paused_tasks_messages_keep_their_order_when_its_owner_changes(url, client):
    with node(url) as rt:
        rt.schedule("Box", "a", detached=True).ready()
        client.pause("Box", "a")
        eventually(lambda: rt.task("Box", "a").status == "paused")
        client.tell("Box", "a", 1)
        eventually(lambda: parked(client) == 1)
    client.tell("Box", "a", 2)
    with node(url) as rt:
        rt.schedule("Box", "a", detached=True).ready()
        eventually(lambda: parked(client) == 2)
        client.resume("Box", "a")
        assert client.ask("Box", "a", "show", PATIENCE) == [1, 2]


def test_a_message_that_came_in_time_beats_a_timer_that_fell_due_in_an_outage(url, clock):
    with node(url, clock=clock) as rt:
        rt.ask("Box", "a", ("timer", "10m"), PATIENCE)
        rt.stop_scheduler("Box")
        rt.client.tell("Box", "a", ("timer", None))
    clock.advance("1h")
    with node(url, clock=clock) as rt:
        clock.advance("1h")
        assert rt.ask("Box", "a", "show", PATIENCE) == []


def test_tasks_that_cannot_take_their_messages_hold_up_no_other(url, client, monkeypatch):
    class Picky(Box):
        def setup(self, task_id):
            tried.add(task_id)
            if task_id in unreachable:
                raise ConnectionError("unreachable")

    monkeypatch.setattr(postman, "MAX_BYTES_IN_HAND", 1000)
    monkeypatch.setattr(postman, "SLOW_SECONDS", 0.05)
    tried, unreachable = set(), {"stuck"}
    with client.batch():
        for n in range(10):
            client.tell("Box", "stuck", n)
    with node(url, Picky):
        eventually(lambda: "stuck" in tried)
        assert client.ask("Box", "other", "show", PATIENCE) == []
        unreachable.clear()
        assert client.ask("Box", "stuck", "show", PATIENCE) == [*range(10)]


def test_messages_to_a_misspelt_scheduler_can_be_given_up(client):
    with pytest.raises(TimeoutError):
        client.ask("Bxo", "a", "socks", 0.3)
    [problem] = client._stored.post.problems()
    assert "client.stop_task" in problem
    client.stop_task("Bxo", "a")
    assert list(client._stored.post.problems()) == []
    assert [letter.message for letter in client.dead_letters("Bxo")] == ["socks"]


def test_an_ask_behind_a_message_that_no_node_can_read_says_so(url, client):
    @dataclasses.dataclass
    class Item:
        name: str

    with node(url):
        client.tell("Box", "a", Item("socks"))
        eventually(lambda: client.tasks("Box", "unreadable"))
        with pytest.raises(tasc.TascError, match=r"no live node can read.*Item"):
            client.ask("Box", "a", "show", PATIENCE)
