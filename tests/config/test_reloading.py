"""An edited file, applied to a running tree."""

import json
import signal
import sys
import threading

import pytest

import tasc
from tasc.admin.commands import AdminRequest, answer
from tasc.testing import ManualClock
from tests.cli.programs import TASC, Program
from tests.waiting import PATIENCE, eventually

APP = """
import supervisors, tasc

heard = []

class Count(tasc.TascBehaviour):
    def run(self, task_id, n):
        return ("continue", f"{task_id}{(n or 0) + 1}", (n or 0) + 1)

class Once(tasc.TascBehaviour):
    def run(self, task_id, _):
        return ("stop", "once")

class Cart(tasc.TascBehaviour):
    def on_receive(self, task_id, message, items):
        items = [*(items or []), message]
        return ("reply", items, items)

def set_up():
    heard.append("set up")

class Ear(supervisors.Actor):
    def __init__(self, name="ear"):
        super().__init__()
        self.name = name.lower()

    def on_receive(self, message):
        if isinstance(message, str):
            heard.append(f"{self.name} {message}")
"""
FILE = """
[schedulers.count]
behaviour = "edited:Count"
interval = "1m"
timeout = "1m"
tasks = ["a"]

[subscribers.ear]
actor = "edited:Ear"
to = "count"

[pools.mail]
size = 1
"""


class Site:
    def __init__(self, folder, store):
        self.path, self.clock = folder / "tasc.toml", ManualClock("2025-01-01T00:00Z")
        (folder / "edited.py").write_text(APP)
        self.path.write_text(FILE)
        self.rt = tasc.Runtime.from_config(self.path, clock=self.clock, store=store)

    def edit(self, old, new):
        assert old in self.path.read_text()
        self.path.write_text(self.path.read_text().replace(old, new))
        [reply] = filter(None, answer(self.rt._engine, AdminRequest("reload")))
        self.clock.advance()
        return reply.get("done") or reply["error"]

    def hears(self, duration):
        self.clock.advance(duration)
        heard = sys.modules["edited"].heard
        return sorted(heard.pop() for _ in list(heard))


@pytest.fixture(params=["memory", "sqlite"])
def site(request, tmp_path, sqlite_url):
    site = Site(tmp_path, sqlite_url if request.param == "sqlite" else None)
    with site.rt:
        assert site.hears("1m") == ["ear a1"]
        yield site


def test_a_changed_scheduler_keeps_its_tasks_states_listeners_and_history(site):
    site.rt.schedule("count", "b", detached=True)
    site.rt.schedule("count", "c", detached=True, interval="4m")
    site.clock.advance()
    site.rt.pause("count", "b")
    listener = site.rt.subscribe("count", "a")
    said = site.edit('interval = "1m"', 'cron = "*/3 * * * *"')
    assert said == "changed interval, cron of scheduler count"
    assert site.hears("1m") == []
    assert site.hears("4m") == ["ear a2", "ear a3", "ear c1"]
    assert (listener.get(0), site.rt.task("count", "b").status) == ("a2", "paused")
    assert len(site.rt.history("count", "a")) == 3
    listener.close()
    assert site.edit('cron = "*/3 * * * *"', 'interval = "10s"').startswith("changed")
    assert site.hears("10s") == ["ear a4"]


def test_tasks_are_added_rescheduled_and_removed_with_no_harm_to_the_rest(site):
    assert site.edit('["a"]', '["a", { id = "b", interval = "30s" }]') == "scheduled count/b"
    assert site.hears("1m") == ["ear a2", "ear b1", "ear b2"]
    assert site.edit('["a", { id = "b", interval = "30s" }]', '["b"]') == (
        "scheduled count/b; removed count/a"
    )
    assert site.hears("1m") == ["ear b3"]
    assert site.edit("[pools", "\n[pools") == "the file has no changes"


def test_schedulers_subscribers_and_pools_come_and_go(site):
    assert site.edit("count", "tally") == (
        "changed what subscriber ear hears; stopped scheduler count; started scheduler tally"
    )
    assert site.hears("1m") == ["ear a1"]
    assert "started subscriber ear" in site.edit('to = "', 'args = ["EYE"]\nto = "')
    assert site.hears("1m") == ["eye a2"]
    assert site.edit("pools.mail", "pools.sms") == "started pool sms; shut down pool mail"
    assert site.rt.pool("sms").submit(abs, -1).result(PATIENCE) == 1


def test_a_pool_is_resized_with_its_jobs_in_it(site):
    pool, both = site.rt.pool("mail"), threading.Barrier(2)
    site.clock.advance = lambda: None
    jobs = [pool.submit(both.wait, PATIENCE) for _ in range(2)]
    assert site.edit("size = 1", "size = 2") == "resized pool mail"
    assert sorted(job.result(PATIENCE) for job in jobs) == [0, 1]
    site.edit("size = 2", "size = 1")
    go = threading.Event()
    jobs = [pool.submit(go.wait, PATIENCE) for _ in range(2)]
    eventually(jobs[0].running)
    assert jobs[1].status == "waiting"
    go.set()


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("timeout", "timeuot", "did you mean 'timeout'?; nothing was changed"),
        ("size = 1", "size = ", "not valid TOML"),
        ("size = 1", 'size = 1\n[runtime]\nlease = "9s"', "changing runtime.lease needs a restart"),
        ("size = 1", 'size = 1\nrate = "1/s"', "changing pools.mail.rate needs a restart"),
        ('to = "', 'args = [1]\nto = "', "the earlier config is in force"),
    ],
)
def test_a_reload_that_cannot_be_applied_says_why_and_changes_nothing(site, old, new, problem):
    site.path.write_text(FILE.replace('"1m"', '"5m"', 1))
    assert problem in site.edit(old, new)
    assert site.hears("1m") == ["ear a2"]


def test_a_scheduler_whose_tasks_the_program_holds_is_not_replaced(site):
    site.rt.schedule("count", "held").ready(PATIENCE)
    assert "schedulers.count.timeout (the program" in site.edit('timeout = "1m"', 'timeout = "2m"')


def test_a_task_that_has_finished_is_not_run_again_by_an_edit_of_its_scheduler(site):
    site.edit("edited:Count", "edited:Once")
    assert site.hears("1m") == ["ear once"]
    site.edit('timeout = "1m"', 'timeout = "2m"')
    assert site.hears("5m") == []


def test_a_trigger_that_waits_outlasts_the_change_of_its_scheduler(site):
    site.rt._engine.scheduler("count").executor.draining = True
    site.rt.trigger("count", "a")
    assert site.hears("0s") == []
    site.edit('timeout = "1m"', 'timeout = "2m"')
    assert site.hears("0s") == ["ear a2"]


def test_a_refused_reload_does_not_call_its_setup(site):
    assert "runtime.setup" in site.edit("size = 1", 'size = 1\n[runtime]\nsetup = "edited:set_up"')
    assert site.hears("0s") == []


def test_a_pool_that_a_decorated_job_names_outlasts_its_table(tmp_path):
    site = Site(tmp_path, None)
    send = site.rt.job(pool="mail", name="send")(lambda: "sent")
    with site.rt:
        assert site.edit("[pools.mail]\nsize = 1", "") == "resized pool mail"
        assert send.queue().result(PATIENCE) == "sent"


def test_a_subscriber_may_import_decorators_as_it_starts(tmp_path):
    site = Site(tmp_path, None)

    def start_and_declare(ear):
        ear.job = site.rt.job(name="late")(lambda: "late")
        site.rt.every("1m", name="later")(lambda: ear.job.queue().result(PATIENCE))

    sys.modules["edited"].Ear.on_start = start_and_declare
    with site.rt:
        later = site.rt.subscribe("later")
        site.clock.advance("1m")
        assert later.get(PATIENCE) == "late"


def test_sighup_reloads_and_json_logs_say_so(tmp_path):
    (tmp_path / "edited.py").write_text(APP)
    (path := tmp_path / "tasc.toml").write_text(FILE)
    with Program(*TASC, "run", path, "--log-format", "json") as program:
        program.says("task_started")
        path.write_text("[")
        program.signal(signal.SIGHUP)
        program.says("reload_failed")
        path.write_text(FILE.replace("count", "tally").replace('"1m"', '"10ms"', 1))
        program.signal(signal.SIGHUP)
        program.says("tally/a ")
        program.says("config_reloaded")
        program.signal(signal.SIGTERM)
        assert program.wait() == 0
        lines = [json.loads(line) for line in program.stderr.splitlines()]
    assert (lines[0]["event"], lines[0]["store"][:4]) == ("runtime_starting", "none")
    assert lines[0]["timestamp"].endswith("Z")


def test_the_log_level_leaves_out_what_is_below_it_and_check_points_out_variables(tmp_path):
    (tmp_path / "edited.py").write_text(APP)
    (path := tmp_path / "tasc.toml").write_text(FILE.replace("to =", 'args = ["${NAME}"]\nto ='))
    with Program(*TASC, "run", path, "--log-level", "WARNING", "--for", "0s") as program:
        assert (program.wait(), program.stderr) == (0, "")
    with Program(*TASC, "check", path) as program:
        program.says("args pass ${NAME} on as written")
        assert "store: none" in program.stdout


@pytest.mark.parametrize("home", ["memory", "sqlite", "postgres"])
def test_a_scheduler_with_no_timer_keeps_its_mail_through_a_reload(request, tmp_path, home):
    site = Site(tmp_path, None if home == "memory" else _new_store(request, home))
    with site.rt as rt:
        cart = '[schedulers.cart]\nbehaviour = "edited:Cart"\ntimeout = "5s"\ntasks = ["listed"]\n'
        assert "cart" in site.edit("[pools", f"{cart}[pools")
        assert rt.task("cart", "listed").schedule == "with no timer"
        assert rt.ask("cart", 1, "before", PATIENCE) == ["before"]
        rt.pause("cart", 1)
        rt.tell("cart", 1, "delayed", delay="1h")
        for message in "first", "second", "first":
            rt.tell("cart", 1, message, once=message)
        assert site.edit('"5s"', '"6s"') == "changed timeout of scheduler cart"
        rt.tell("cart", 1, "second", once="second")
        rt.resume("cart", 1)
        site.clock.advance("1h")
        assert rt.ask("cart", 1, "last", PATIENCE) == [
            "before",
            "first",
            "second",
            "delayed",
            "last",
        ]


def _new_store(request, home):
    if home == "postgres":
        return request.getfixturevalue("postgres").new_database()
    return request.getfixturevalue("sqlite_url")
