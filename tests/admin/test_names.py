"""No name hides another's path."""

import html
import re
from urllib.parse import parse_qs, urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

import supervisors
import tasc
import tasc.web
from tasc.admin.commands import COMPLETE
from tasc.admin.words import read_id, split_path, task_path
from tasc.client import stored_of
from tasc.web.live import ask
from tasc.web.pages import Action, act
from tests.console.stage import Counter, Forwarder
from tests.waiting import eventually
from tests.web.test_access import get

PATHS = {
    ("feed", "eu"): "feed/eu",
    ("feed", "eu/b"): "feed/eu/b",
    ("feed", "new york"): "feed/new york",
    ("feed/eu", "b"): "[feed/eu]/b",
    ("feed/new york", "b"): "[feed/new york]/b",
    ("[feed/eu]", "b"): "[[feed/eu]]]/b",
    ("runtime", "feed"): "[runtime]/feed",
    ("schedulers", "feed"): "[schedulers]/feed",
    ("pools", "mail"): "[pools]/mail",
    ("store", "a"): "store/a",
}


@pytest.fixture
def crowded(folder):
    with tasc.Runtime(f"sqlite:///{folder}/tasc.db", pools={"mail": {"handlers": [abs]}}) as rt:
        for name in dict(PATHS.keys()):
            rt.start_scheduler(Counter, name=name, interval="1h", timeout="1s")
        for name, task_id in PATHS:
            rt.schedule(name, task_id, detached=True).ready()
        rt.pool("mail").submit(abs, 1).result(20)
        yield rt


@pytest.fixture(params=["node", "store"])
def source(request, crowded):
    return crowded._engine if request.param == "node" else stored_of(crowded.client)


@given(st.text("a/[]' ", min_size=1), st.text("a/[]' "))
def test_a_path_is_read_as_the_task_that_it_was_written_for(name, task_id):
    read_name, id_text = split_path(task_path(name, task_id))
    assert (read_name, read_id(id_text)) == (name, task_id)


def test_each_task_is_listed_and_steered_under_a_path_of_its_own(crowded, source):
    def paused():
        return {key for key in PATHS if crowded.task(*key).status == "paused"}

    assert {row["path"] for row in ask(source, "tasks")["tasks"]} == {*PATHS.values()}
    for number, path in enumerate(PATHS.values(), 1):
        assert ask(source, "inspect", path)["path"] == path
        assert act(source, Action("pause", path)) == f"paused {path}"
        eventually(lambda: paused() == set(list(PATHS)[:number]))  # noqa: B023


def test_a_bare_path_never_falls_back_on_the_scheduler_of_that_name(crowded, source):
    assert ask(source, "stop", "feed/eu")["done"] == "stopped feed/eu"
    eventually(lambda: len(crowded.tasks("feed")) == 2)
    with pytest.raises(tasc.TascError):
        ask(source, "stop", "feed/eu")
    assert ask(source, "pause", "pools/mail")["done"] == "paused pools/mail"
    assert [task.status for name in ("feed/eu", "pools") for task in crowded.tasks(name)] == [
        *("idle", "idle")
    ]
    assert ask(source, "stop", "[feed/eu]")["done"] == "stopped 1 task of [feed/eu]"


@pytest.mark.parametrize("name", ["feed/eu", "[schedulers]", "runtime"])
def test_where_only_a_scheduler_can_be_meant_it_needs_no_brackets(source, name):
    [row] = ask(source, "tasks", name)["tasks"]
    stem = f"[{name.strip('[]')}]"
    assert row["path"].startswith(f"{stem}/")
    assert ask(source, "schedule", f"{name} new")["done"] == f"scheduled {stem}/new"


@pytest.mark.parametrize("command", ["trigger", "stop", "runs"])
def test_a_node_and_a_store_refuse_a_pool_in_the_same_words(source, command):
    with pytest.raises(tasc.TascError, match=f"{command} is for a task .* pools/mail is neither"):
        ask(source, command, "mail")


def test_a_node_and_a_store_complete_and_report_the_same_paths(source):
    offered = ask(source, COMPLETE, "pause feed/e")["paths"]
    assert sorted(offered) == ["feed/eu", "feed/eu/b"]
    assert ask(source, "trigger", "schedulers/feed/'eu'")["path"] == "feed/eu"


def test_the_root_its_branches_and_a_subscriber_with_a_slash_are_reached(crowded):
    crowded.start_child(supervisors.Child("a/b", Forwarder))
    for path in "runtime", "schedulers", "pools", "runtime/store", "subscribers/'a/b'":
        found = ask(crowded._engine, "inspect", path)
        assert (found["path"], "settings" in found) == (path, False)
    assert "settings" in ask(crowded._engine, "inspect", "[runtime]")


@pytest.mark.parametrize("is_live", [True, False])
def test_each_link_of_the_dashboards_tree_leads_to_its_task(crowded, is_live):
    app = tasc.web.app(crowded if is_live else crowded.client, authorize=lambda _: "read")
    eventually(lambda: "/task?" in get(app, "/tree")[1])
    links = re.findall(r'href="(/tasks?\?[^"]+)"', get(app, "/tree")[1])
    urls = [urlsplit(html.unescape(link)) for link in links]
    assert {get(app, url.path, url.query)[0] for url in urls} == {200}
    paths = {parse_qs(url.query)["path"][0] for url in urls if url.path == "/task"}
    assert paths == {*PATHS.values()}
