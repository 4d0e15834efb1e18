"""Commands, pages and scrapes over more stored tasks than any of them may read."""

import datetime
import html
import re
import uuid
from collections import Counter

import pytest

import tasc
import tasc.web
from tasc.admin.commands import COMPLETE
from tasc.cluster import loading, sql
from tasc.cluster.tables import TaskTables
from tasc.engine.engine import Stored
from tasc.metrics import EngineCollector
from tasc.tasks.views import MAX_UNLOADED
from tasc.testing import ManualClock
from tests.console.stage import START
from tests.waiting import eventually
from tests.web.viewer import Viewer

MANY, LOADED = 1600, 20
DAY = datetime.date(2030, 1, 2)


class Report(tasc.TascBehaviour):
    def run(self, task_id, state):
        if task_id in broken:
            raise ValueError("no luck")
        return ("continue", None, state)


broken = set()


class Place(Viewer):
    """A node, a client of its store, and one of the two to put commands to."""

    def __init__(self, rt, clock, client, is_node):
        self.rt, self.clock, self.client = rt, clock, client
        super().__init__(rt if is_node else client)

    def status(self, task_id):
        return self.client.task("report", task_id).status

    def add(self, ids, **schedule):
        with self.client.batch():
            for task_id in ids:
                self.client.schedule("report", task_id, **schedule)
        self.clock.advance(0)

    def evict(self, *ids):
        broken.update(ids)
        self.add(ids)
        for task_id in ids:
            self.client.trigger("report", task_id)
        self.clock.advance(0)
        eventually(lambda: all(self.status(task_id) == "evicted" for task_id in ids))
        broken.clear()

    def scrape(self, collector=None):
        families = (collector or EngineCollector(lambda: self.rt._engine)).collect()
        samples = (sample for family in families for sample in family.samples)
        return {(each.name, *each.labels.values()): each.value for each in samples}


@pytest.fixture(params=["node", "store"])
def place(request, url, monkeypatch):
    monkeypatch.setattr(loading, "MAX_LOADED", LOADED)
    clock, namespace = ManualClock(START), uuid.uuid4().hex
    with tasc.Runtime(url, namespace=namespace, node="here", clock=clock, lease="1h") as rt:
        zone = {"cron": "@yearly", "timezone": "Asia/Tokyo"}
        rt.start_scheduler(Report, name="report", timeout="1m", evict_after=1, **zone)
        yield Place(rt, clock, rt.client, request.param == "node")


@pytest.fixture
def crowded(place):
    place.add([*range(MANY), DAY])
    place.evict("zz evicted")
    place.client.pause("report", 999)
    place.clock.advance(0)
    eventually(lambda: len(place.rt._engine.schedulers["report"].table.live) <= LOADED)
    return place


@pytest.fixture
def reads(monkeypatch):
    """How many rows were read, and how many counts made, by others than the node's own thread."""
    counts, rows, count = Counter(), TaskTables.rows, TaskTables.count

    def counting_rows(tables, keys):
        counts["rows"] += len(keys) * tables.session.startswith("clients")
        return rows(tables, keys)

    def counting_counts(tables, text, *args, **values):
        counts["counts"] += text == sql.COUNT_WITH_STATUS
        return count(tables, text, *args, **values)

    monkeypatch.setattr(TaskTables, "rows", counting_rows)
    monkeypatch.setattr(TaskTables, "count", counting_counts)
    return counts


@pytest.mark.slow
def test_commands_read_few_rows_count_all_and_put_the_troubled_first(crowded, reads):
    def ask(most, *request):
        reads.clear()
        reply = crowded.ask(*request)
        assert reads["rows"] <= most
        return reply

    node = ask(105, "tree", "report")["tree"]
    node = node["children"][0] if isinstance(crowded.source, Stored) else node
    assert [each["name"] for each in node["children"][:2]] == ["zz evicted", "999"]
    assert sum(node["counts"].values()) == MANY + 2
    listed = ask(MAX_UNLOADED + 5, "tasks")
    assert [each["status"] for each in listed["tasks"][:2]] == ["evicted", "paused"]
    assert listed["counts"] == node["counts"]
    assert 0 < ask(0, "nodes")["nodes"][0]["owns"] <= LOADED
    assert ask(0, "health")["healthy"]
    assert ask(3, "inspect", "report/1599")["path"] == "report/1599"
    assert ask(20, "inspect", f"report/{DAY!r}")["path"] == f"report/{DAY!r}"
    assert "there is no path" in ask(250, "inspect", "report/nobody")["error"]
    completed = ask(20, COMPLETE, "inspect report/159")["paths"]
    assert sorted(completed) == [f"report/{n}" for n in (159, *range(1590, 1600))]
    shown = crowded.rt.tree()["schedulers"]["report"]
    assert MAX_UNLOADED < len(shown.children) <= MAX_UNLOADED + LOADED
    assert sum(dict(shown.counts).values()) == MANY + 2

    assert crowded.ask("pause", "report")["done"] == f"paused {MANY + 1:,} tasks of report"
    assert crowded.ask("stop", "report")["done"] == f"stopped {MANY + 2:,} tasks of report"
    eventually(lambda: not crowded.client.tasks("report"))


@pytest.mark.slow
def test_pages_and_scrapes_reach_every_task_without_reading_them_all(crowded, reads, monkeypatch):
    monkeypatch.setattr("tasc.metrics.MANY_TASKS", 1000)
    collector = EngineCollector(lambda: crowded.rt._engine)
    figures = crowded.scrape(collector)
    assert sum(n for key, n in figures.items() if key[0] == "tasc_tasks_by_status") == MANY + 2
    assert reads.pop("rows") <= 105
    reads.clear()
    crowded.scrape(collector)
    assert reads["counts"] == 0

    assert "1 evicted task" in crowded.page("/")
    assert f"All {MANY + 2:,} tasks" in crowded.page("/tree")
    assert f"some of the {MANY + 2:,} tasks" in crowded.page("/tasks")
    assert ">report/998<" in crowded.page("/tasks?q=ORT/998")
    assert ">report/999<" in crowded.page("/tasks?status=paused&q=99")
    seen, address = [], "/tasks?scheduler=report&q=9&after=!"
    while address:
        text = crowded.page(address)
        seen += re.findall(r">report/(\d+)<", text)
        link = re.search(r'rel="next" href="(.*?)"', text)
        address = link and html.unescape(link[1])
    assert seen == sorted(str(n) for n in range(MANY) if "9" in str(n))


@pytest.mark.slow
def test_overdue_tasks_are_counted_and_listed_by_index(crowded):
    crowded.rt.stop_scheduler("report")
    crowded.clock.advance("400d")
    count = re.search(r"([\d,]+) overdue tasks", crowded.page("/"))[1]
    assert MANY - LOADED <= int(count.replace(",", "")) <= MANY
    assert "page 1 of 20" in crowded.page("/tasks?status=overdue")


def test_evicted_and_expired_tasks_are_shown_revived_and_removed(place):
    place.evict("resume", "restart", "stop", "all")
    end = datetime.datetime.fromtimestamp(place.clock.time() + 90, datetime.UTC)
    place.add(["late", "gone"], interval="1m", end=end)
    place.clock.advance("3m")
    assert place.ask("tasks")["counts"] == {"evicted": 4, "expired": 2}
    assert "Revive" in place.page("/task?path=report/restart")
    expired = place.page("/task?path=report/late")
    assert ("Its end has passed" in expired, "Run now" in expired) == (True, False)
    assert "a later end" in place.ask("restart", "report/late")["error"]
    for line in (
        *(f"{command} report/{command}" for command in ("resume", "restart", "stop")),
        'reschedule report/late {"end": "2999-01-01T00:00+00:00"}',
        "stop report/gone",
        "restart report",
    ):
        assert place.ask(*line.split(maxsplit=1))["ok"]
        place.clock.advance(0)
    statuses = {task.task_id: task.status for task in place.client.tasks("report")}
    assert statuses == dict.fromkeys(["all", "late", "restart", "resume"], "remote")
    assert place.rt.tree()["schedulers"]["report"].counts == (("idle", 4),)


def test_a_task_is_shown_in_the_zone_of_its_scheduler(place):
    place.add([7], cron="0 6 * * *")
    assert place.ask("inspect", "report/7")["next_due"].endswith("06:00:00+09:00")
    assert "Asia/Tokyo" in place.page("/task?path=report/7")


@pytest.mark.parametrize("place", ["node"], indirect=True)
def test_a_node_whose_store_is_down_shows_what_it_has_loaded_and_asks_nothing(place, monkeypatch):
    place.add(["a"])
    place.rt.start_pool("mail", durable=True, handlers=[])
    engine, asked = place.rt._engine, []
    with monkeypatch.context() as patch:
        patch.setattr(type(engine.cluster.connection), "problem", "it is away")
        patch.setattr(engine.stored().jobs.connections, "use", asked.append)
        for command in ("tree", "tasks", "nodes"):
            assert "it is away" in place.ask(command)["store_problem"]
        assert [each["path"] for each in place.ask("tasks")["tasks"]] == ["report/a"]
        assert "it is away" in place.ask("health")["problems"][0]
        assert "it is away" in place.ask("inspect", "report/b")["error"]
        assert place.ask(COMPLETE, "stop report/")["paths"] == ["report/a"]
        figures = place.scrape()
        assert figures["tasc_store_up",] == figures["tasc_pool_up", "mail"] == 0
        assert figures["tasc_tasks_by_status", "report", "idle"] == 1
        for address in ("/", "/tree", "/tasks", "/task?path=report/a", "/jobs"):
            assert "it is away" in place.page(address)
        for command in ("pause", "trigger", "stop"):
            assert "it is away" in place.act(command, "report/a")["text"]
    assert asked == []
