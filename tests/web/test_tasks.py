"""What any node's page says of tasks is true of all nodes, and it offers only what will work."""

import datetime
import random
import re
import signal
import time

import pytest

import tasc
from tests.web.serving import serving
from tests.web.viewer import Viewer

broken = set()


class Backup(tasc.TascBehaviour):
    def init(self, task_id, args, state, interval):
        return ("ok", args)

    def run(self, task_id, state):
        if task_id in broken:
            raise OSError("the disk is full\nthe last line")
        return ("continue", None, state)


class Inbox(tasc.TascBehaviour):
    def on_receive(self, task_id, message, state):
        if task_id in broken:
            raise ValueError(message)
        return ("reply", None, message)


@pytest.fixture
def worker(new_node):
    broken.clear()
    rt = new_node("worker")
    rt.start_scheduler(Backup, name="backup", interval="1m", timeout="1m", evict_after=2)
    return rt


@pytest.fixture(params=["its node", "another node", "store"])
def viewer(request, worker, new_node):
    if request.param == "another node":
        return Viewer(new_node("other"))
    return Viewer(worker if request.param == "its node" else worker.client)


def test_a_task_is_named_as_soon_as_its_only_node_has_gone(worker, new_node, clock):
    other = new_node("other")
    worker.client.schedule("backup", "db")
    clock.advance(0)
    assert "Nothing is wrong" in Viewer(other).text("/")
    assert "remote" not in Viewer(other).text("/tasks")
    worker.stop()
    for viewer in Viewer(other), Viewer(other.client):
        assert "backup/db dormant" in viewer.text("/")
        assert "no live node runs the 1 stored task of the scheduler 'backup'" in viewer.text("/")


def test_an_evicted_task_is_named_with_its_error_counted_and_revived(worker, viewer, clock):
    worker.client.schedule("backup", "db")
    clock.advance("1m")
    broken.add("db")
    clock.advance("5m")
    text = viewer.text("/")
    assert "backup/db OSError: the disk is full evicted" in text
    assert ("Runs 3 of" in text, "Failures 2 of" in text) == (True, True)
    assert "Revive" in viewer.buttons("/")
    broken.clear()
    assert viewer.act("revive", "backup/db")["ok"]
    assert "no longer evicted" in viewer.act("revive", "backup/db")["text"]
    clock.advance("30m")
    assert "Nothing is wrong" in viewer.text("/")
    assert re.search(r"Last failure \S+ OSError: the disk", viewer.text("/task?path=backup/db"))


def test_a_task_is_found_by_its_arguments_but_not_by_a_secret(worker, viewer, clock):
    worker.client.schedule("backup", 1, {"host": "db7", "password": "hunter2"})
    worker.client.schedule("backup", 2, {f"k{n}": n for n in range(40)})
    clock.advance(0)
    assert re.findall(r"backup/\d", viewer.text("/tasks?q=DB7")) == ["backup/1"]
    assert [each["path"] for each in viewer.ask("find-tasks", "db7")["tasks"]] == ["backup/1"]
    assert "No task matches" in viewer.text("/tasks?q=hunter")
    assert "'k39': 39" in viewer.text("/task?path=backup/2")


def test_a_troubled_scheduler_is_in_the_tree_however_many_come_first(worker, clock):
    for n in range(25):
        worker.start_scheduler(Backup, name=f"s{n}", interval="1m", timeout="1m", evict_after=1)
    broken.add("db")
    worker.client.schedule("s24", "db")
    clock.advance("1m")
    assert "s24 running" in Viewer(worker).text("/tree")


def test_the_tree_offers_only_what_a_node_would_take(worker, new_node, clock):
    worker.client.schedule("backup", "db")
    clock.advance(0)
    other = new_node("other")
    other.start_scheduler(Backup, name="backup", interval="1m", timeout="1m")
    clock.advance(0)
    assert 'data-command="kill" data-target="backup/db"' in Viewer(worker).page("/tree")
    for viewer in Viewer(other), Viewer(other.client):
        assert 'data-target="backup/db"' not in viewer.page("/tree")
        assert "+00:00" not in viewer.text("/tree")


def test_a_trigger_that_waits_is_shown_and_not_offered_again(worker, clock):
    worker.client.schedule("backup", "db")
    clock.advance(0)
    worker.stop()
    viewer = Viewer(worker.client)
    assert viewer.act("trigger", "backup/db")["ok"]
    assert "1 run yet to start" in viewer.text("/task?path=backup/db")
    assert "Run now" not in viewer.buttons("/task?path=backup/db")


def test_the_page_of_a_stopped_task_is_no_error(worker, viewer, clock):
    worker.client.schedule("backup", "db")
    clock.advance(0)
    assert viewer.act("stop", "backup/db")["ok"]
    clock.advance(0)
    assert "No task has this path now" in viewer.text("/task?path=backup/db")


def test_the_form_takes_the_offset_that_it_shows_and_no_rerun_lies_ahead(worker, viewer, clock):
    zone = datetime.timezone(datetime.timedelta(hours=5, minutes=30))
    worker.client.schedule("backup", "db", cron="0 6 * * *", timezone=zone)
    clock.advance(0)
    shown = re.search(r'name="timezone" value="(.*?)"', viewer.page("/task?path=backup/db"))[1]
    assert viewer.act("reschedule", "backup/db", cron="0 7 * * *", timezone=shown)["ok"]
    clock.advance(0)
    assert viewer.ask("inspect", "backup/db")["next_due"].endswith("07:00:00+05:30")
    assert "lies ahead" in viewer.act("rerun", "backup/db", due="2999-01-01T00:00Z")["text"]


def test_a_schedule_that_a_file_declares_is_not_edited(tmp_path, clock):
    (tmp_path / "tasc.toml").write_text(f"""
        [runtime]
        store = "sqlite:///{tmp_path}/tasc.db"
        [schedulers.backup]
        behaviour = "{__name__}:Backup"
        interval = "1h"
        timeout = "1m"
        tasks = [{{ id = "db", cron = "0 6 * * *" }}]""")
    with tasc.Runtime.from_config(tmp_path / "tasc.toml", clock=clock) as rt:
        clock.advance(0)
        for viewer in Viewer(rt), Viewer(rt.client):
            assert "It cannot be edited here" in viewer.text("/task?path=backup/db")
            assert "comes back when a node starts" in viewer.page("/task?path=backup/db")
            assert "change it there" in viewer.act("reschedule", "backup/db", interval="5m")["text"]


def test_a_dead_letter_needs_attention_and_is_redelivered(worker, viewer, clock):
    worker.start_scheduler(Inbox, name="inbox", timeout="1m", message_retries=0)
    broken.add(7)
    worker.client.tell("inbox", 7, "socks")
    clock.advance("1m")
    assert "dead letters" in viewer.text("/")
    assert "Run now" not in viewer.buttons("/task?path=inbox/7")
    broken.clear()
    [letter] = worker.client.dead_letters("inbox")
    assert viewer.act("redeliver", "inbox/7", letter=str(letter.id))["ok"]
    clock.advance("1m")
    assert worker.client.task("inbox", 7).state == "socks"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_through_kills_at_random_each_count_of_the_overview_is_the_stores(request, kind):
    is_file = kind == "sqlite"
    url = request.getfixturevalue("sqlite_url" if is_file else "postgres")
    url, dice = url if is_file else url.new_database(), random.Random(1)
    with tasc.Client(url) as client:
        for life in range(3):
            with serving("standalone", url) as first, serving("standalone", url) as second:
                for n in range(10):
                    id = f"{dice.choice(['bad', 'good'])} {life} {n}"
                    client.schedule("count", id)
                    for _ in range(dice.randrange(1, 4)):
                        client.trigger("count", id)
                    client.pool("mail").queue(dice.choice(["nothing", "needs_file"]), ("",))
                    if n == 5:
                        first.program.signal(signal.SIGKILL)
                time.sleep(dice.uniform(0, 0.3))
                second.program.signal(signal.SIGKILL)
                second.program.wait()
            client.pool("mail").queue("nothing")
            runs = client.history("count", limit=1000) + client.history("fill_memory")
            jobs = {
                each: len(client.pool("mail").jobs(each))
                for each in ("success", "error", "waiting")
            }
            text = Viewer(client).text("/")
            assert f"Runs {len(runs)} of" in text
            assert f"Failures {sum(run.outcome != 'ok' for run in runs)} of" in text
            assert f"Backlog {jobs['waiting']} now" in text
            assert all(f" {count} {status} " in text for status, count in jobs.items() if count)
            assert "no node is up" in text
        assert any(run.outcome == "crashed" for run in runs)
