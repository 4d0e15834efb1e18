"""The commands and pages for messages: in memory, on a node with a store, and on a store alone."""

import dataclasses
import uuid

import pytest

import tasc
from tasc.admin.commands import answer
from tasc.client import stored_of
from tasc.web import live, pages
from tests.console.stage import Counter, Operator
from tests.tasks.test_mail import Box

SECRET = "hunter2"


@dataclasses.dataclass(frozen=True)
class Login:
    user: str
    pin: str = dataclasses.field(default="", repr=False)


class Desk(Operator):
    def __init__(self, rt, source):
        self.rt, self.source = rt, source
        self.ask = lambda request: filter(None, answer(source, request))

    def page(self, name, **query):
        slow = live.Reading(live.Cache(), self.source)
        values = pages.PAGES[name](live.Visit(self.source, query, slow, live.Following()))
        return pages.render(name, "", values | {"slow": slow, "may_act": True})


@pytest.fixture
def folder():
    """In place of the one for sockets, which would take a store's files with it."""


@pytest.fixture(params=["memory", "sqlite", "sqlite alone", "postgres", "postgres alone"])
def desk(request, clock):
    home, _, is_alone = request.param.partition(" ")
    url = None if home == "memory" else request.getfixturevalue(f"{home}_url")
    namespace = uuid.uuid4().hex
    with tasc.Runtime(url, namespace=namespace, clock=clock, lease="1m") as rt:
        rt.start_scheduler(Box, timeout="1h", message_retries=0, types=[Login])
        rt.start_scheduler(Counter, interval="1h", timeout="1h")
        clock.advance()
        if not is_alone:
            yield Desk(rt, rt._engine)
            return
        with tasc.Runtime(url, namespace=namespace, clock=clock).client as client:
            yield Desk(rt, stored_of(client))


def test_tell_makes_a_task_and_ask_shows_its_reply(desk):
    assert desk.sees('tell Box/\'new one\' {"password": "x"}') == ["told Box/new one"]
    assert desk.sees('ask Box/"new one" "show"') == ["[{'password': <hidden>}]"]
    assert desk("ask Box/7 1")["reply"] is None
    assert {task.task_id for task in desk.rt.tasks(Box)} == {"new one", 7}


@pytest.mark.parametrize("id", [uuid.UUID(int=5), Login("ann")])
def test_a_message_finds_a_task_whose_id_has_no_literal(desk, id):
    desk.rt.ask(Box, id, "first", 20)
    [task] = desk("tasks Box")["tasks"]
    assert desk(f'ask {task["path"]} "show"')["reply"] == ["first"]
    assert "first" in desk.page("task", path=task["path"])


def test_what_cannot_be_sent_is_refused_with_the_cause(desk):
    for line, words in {
        "tell Bxo/a 1": "did you mean 'Box'",
        "tell Box 1": "write Box/ID",
        "tell Box/a": "it needs a message",
        "ask Box/a socks": "the message is not JSON",
        "tell Counter/a 1": "take no messages",
        'ask Box/a "crash"': "boom",
        "discard Box": "the number of a dead letter, or all",
        "redeliver Box 999999": "has no dead letter 999999",
    }.items():
        assert words in desk.error(line)


def test_dead_letters_are_listed_delivered_again_and_discarded(desk, clock):
    assert desk.sees("dead_letters") == ["no dead letters"]
    desk('ask Box/a "show"')
    desk.rt.pause(Box, "a")
    for message in 1, 2, 3, 4:
        desk(f"tell Box/a {message}")
    desk.rt.stop_task(Box, "a")
    desk('tell Box/b "crash"')
    clock.advance("1s")
    header, first, why, *_ = desk.sees("dead_letters")
    assert (header.split(), first.split()[1::2]) == (
        ["letter", "task", "at", "message"],
        ["Box/a", "1"],
    )
    assert "the task was stopped" in why
    one, _, three, _ = (each["id"] for each in desk("dead_letters Box/a")["dead_letters"])
    assert "has no dead letter" in desk.error(f"discard Box/b {one}")
    assert desk.sees(f"discard Box {three}") == ["discarded 1 dead letter of Box"]
    assert desk.sees("redeliver Box/a all") == ["redelivered 3 dead letters of Box/a"]
    assert desk('ask Box/a "show"')["reply"] == [1, 2, 4]
    assert [each["message"] for each in desk("dead_letters Box")["dead_letters"]] == ["crash"]


@pytest.mark.parametrize("desk", ["sqlite alone", "postgres alone"], indirect=True)
def test_the_health_of_a_store_remarks_on_dead_letters(desk):
    desk.error('ask Box/a "crash"')
    verdict, remark = desk.sees("health")
    assert verdict.startswith("healthy")
    assert remark == "  the scheduler 'Box' has 1 dead letter; see `dead_letters`"


def test_pages_show_waiting_messages_and_dead_letters_without_secrets(desk, clock, monkeypatch):
    monkeypatch.setattr(live, "WAIT_SECONDS", 20)
    rt = desk.rt
    for task_id in "stopped", "a":
        rt.ask(Box, task_id, "show", 20)
        rt.pause(Box, task_id)
        rt.tell(Box, task_id, [Login(f"user of {task_id}", SECRET), {"token": SECRET}])
    rt.tell(Box, "a", "tomorrow", delay="1d")
    rt.stop_task(Box, "stopped")
    clock.advance()
    waiting = desk.page("task", path="Box/a")
    assert "user of a" in waiting.partition("tomorrow")[0]
    assert ("delayed" in waiting, "Dead letters" in waiting) == (True, False)
    dead = [desk.page("task", path="Box/stopped"), desk.page("tasks", scheduler="Box")]
    dead += [desk.page("tasks"), str(desk("dead_letters"))]
    assert all("user of stopped" in page for page in dead)
    assert not any(SECRET in page for page in [waiting, *dead])


def test_a_task_with_no_timer_says_so_and_a_preview_has_no_times(desk):
    desk("ask Box/a 1")
    facts = desk.facts("Box/a")
    assert (facts["schedule"], facts["next due"]) == ("with no timer", "-")
    assert "No run is due" in desk.page("task", path="Box/a")
    preview = desk.page("task", path="Box/a", preview="1", interval="1h")
    assert "It would run every 1h" in preview
