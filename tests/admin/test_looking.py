import asyncio
import threading

import pytest

from supervisors import Child
from tasc.admin.commands import COMMANDS, COMPLETE, AdminRequest
from tasc.console.render import draw
from tests.console.stage import Counter, Forwarder, fail, start
from tests.waiting import PATIENCE, eventually


def test_the_tree_shows_strategy_status_restarts_next_run_and_last_error(rt, clock, operator):
    start(rt, "feed", fail)
    clock.advance("1500ms")
    assert operator.sees("tree schedulers") == [
        "schedulers  running  one_for_one",
        "├─ counter  running  one_for_one  every 1s",
        "│  └─ a     idle     next in 500ms",
        "└─ feed     running  one_for_one  every 1s",
        "   └─ x     idle     restarts 1  next in 500ms",
        "         ValueError: bad price",
    ]


def test_every_path_that_the_tree_shows_can_be_inspected(rt, operator):
    def paths(node, above=""):
        yield (path := f"{above}{node['name']}"), node["kind"]
        for child in node["children"]:
            yield from paths(child, f"{path}/")

    rt.start_pool("mail")
    rt.start_child(Child("audit", Forwarder))
    shown = dict(paths(operator("tree")["tree"]))
    assert set(shown.values()) == {"supervisor", "scheduler", "task", "worker", "pool"}
    for path, kind in shown.items():
        assert operator(f"inspect {path}").get("kind", "task") == kind


def test_a_busy_actor_shows_its_mailbox_and_its_stack(rt, operator, gate):
    def think_hard():
        gate.wait()

    audit = rt.start_child(Child("audit", Forwarder))
    for _ in range(3):
        audit.tell(think_hard)
    eventually(lambda: operator.sees("tree audit") == ["audit  running  mailbox 2"])
    eventually(lambda: "in think_hard" in operator("stack audit")["calls"][0]["stack"])


def test_a_large_scheduler_shows_counts_with_the_troubled_tasks_first(rt, clock, operator):
    for number in range(1200):
        rt.schedule("counter", number, detached=True)
    rt.schedule("counter", "broken", ["no number"], detached=True)
    clock.advance("3s")
    lines = operator.sees("tree")
    assert len(lines) < 35
    assert "1,202 in all: 1,201 idle, 1 evicted" in lines[3]
    assert "broken" in lines[4]
    assert any(line.endswith("└─ … 1,182 more") for line in lines)
    lines = operator.sees("tasks")
    assert lines[1].startswith("counter/broken")
    assert lines[-1] == "1,000 of 1,202 tasks: 1,201 idle, 1 evicted"


def test_tasks_lists_the_troubled_first_and_each_error_below_its_row(rt, clock, operator):
    start(rt, "feed", fail)
    clock.advance("1500ms")
    assert operator.sees("tasks") == [
        "task       status  runs  crashes  next due",
        "feed/x     idle    0     1        2030-01-01T00:00:02+00:00",
        "  ValueError: bad price",
        "counter/a  idle    1     0        2030-01-01T00:00:02+00:00",
        "2 tasks: 2 idle",
    ]
    assert [task["path"] for task in operator("tasks counter")["tasks"]] == ["counter/a"]


@pytest.mark.parametrize("command", ["tree", "tasks", "metrics", "jobs", "nodes", "help"])
def test_tables_fit_80_columns(rt, clock, operator, command):
    start(rt, "長" * 60, fail, "why " * 100)
    rt.start_pool("p" * 100).submit(fail, "why " * 100).exception()
    clock.advance("1s")
    assert max(line.cell_len for line in draw(operator(command), 80)) <= 80


def test_metrics_come_in_groups_of_columns_with_a_blank_line_between(rt, clock, operator):
    for name in "bcd":
        start(rt, name, fail)
    clock.advance("2s")
    first, second = "\n".join(operator.sees("metrics")).split("\n\n")
    assert first.split()[:3] == ["counter", "b", "c"]
    assert second.split()[0] == "d"
    assert "runs 2 0 0 crashes 0 2 2" in " ".join(first.split())
    assert [row["crashes"] for row in operator("metrics d")["metrics"]] == [2]


def test_inspect_shows_all_that_matters_of_a_task(rt, clock, operator):
    rt.schedule("counter", "a")
    clock.advance("2s")
    expected = {
        "status": "idle",
        "state": "2",
        "next due": "2030-01-01T00:00:03+00:00",
        "owner": "here",
        "subscribers": "1",
        "mailbox": "0",
        "interval": "1s",
        "detached": "yes",
        "last error": "-",
    }
    assert expected.items() <= operator.facts("counter/a").items()
    assert operator("inspect counter/a")["state"] == 2


def test_inspect_shows_a_schedulers_settings_as_they_are_written(rt, operator):
    rt.start_scheduler(Counter, cron="0 6 * * *", timezone="Asia/Tokyo", timeout="never")
    expected = {"interval": "1s", "timeout": "30s", "backoff": "100ms", "timezone": "UTC"}
    assert expected.items() <= operator.facts("counter").items()
    expected = {"cron": "0 6 * * *", "timeout": "never", "timezone": "Asia/Tokyo"}
    assert expected.items() <= operator.facts("Counter").items()


def test_crashes_show_tracebacks_and_fold_repeats(rt, clock, operator):
    assert operator.sees("crashes") == ["no crashes"]
    start(rt, "rare", fail, "once", evict_after=1)
    start(rt, "feed", fail, backoff="1ms", max_backoff="1ms")
    clock.advance("15s")
    assert [each["path"] for each in operator("crashes")["crashes"]] == ["rare/x", "feed/x"]
    lines = operator.sees("crashes feed/x")
    assert lines[0] == "feed/x  15 times, last at 2030-01-01T00:00:15+00:00"
    assert "in fail" in lines[2]
    assert lines[-1] == "  ValueError: bad price"
    assert operator.sees("crashes counter") == ["no crashes"]


def test_crashes_include_those_of_actors_and_jobs(rt, operator):
    rt.start_child(Child("audit", Forwarder)).tell(fail)
    pool = rt.start_pool("mail")
    pool.queue(fail, args=["forgotten"])
    pool.queue(fail, args=["retained"], retention="1h")
    expected = {f"ValueError: {text}" for text in ("bad price", "forgotten", "retained")}
    eventually(lambda: {each["error"] for each in operator("crashes")["crashes"]} == expected)


@pytest.mark.parametrize("isolation", ["pool", "thread"])
def test_stack_shows_where_a_call_is_before_and_after_it_is_abandoned(
    rt, operator, gate, isolation
):
    def fetch_prices():
        gate.wait()

    start(rt, "feed", fetch_prices, isolation=isolation)
    assert operator.sees("stack feed/x") == ["feed/x is in no call"]
    operator("trigger feed/x")
    eventually(lambda: "in fetch_prices" in "".join(operator.sees("stack feed/x")))
    operator("kill feed/x")
    heading, frame, *_ = operator.sees("stack feed/x")
    assert "run of task 'x', abandoned" in heading
    assert "in fetch_prices" in frame


@pytest.mark.parametrize("blocks_the_loop", [False, True])
def test_stack_shows_where_a_coroutine_is(rt, operator, gate, blocks_the_loop):
    async def deep_down():
        gate.wait() if blocks_the_loop else await asyncio.Event().wait()

    async def fetch_prices():
        await deep_down()

    start(rt, "feed", fetch_prices)
    operator("trigger feed/x")
    eventually(lambda: "in deep_down" in "".join(operator.sees("stack feed")))


def test_tail_gives_messages_and_ends_at_its_count(clock, operator):
    replies = operator.tail("-n 2 counter")
    clock.advance("3s")
    lines = [line.plain for reply in replies for line in draw(reply, 80)]
    assert lines == ["counter/a  #1  0", "counter/a  #2  1"]


def test_tail_tells_of_crashes_and_ends_with_its_task(rt, clock, operator):
    start(rt, "feed", fail, evict_after=2)
    failing, stopping = operator.tail("feed/x"), operator.tail("counter/a")
    rt.stop_task("counter", "a")
    clock.advance("2s")
    assert [(reply["event"], reply["error"]) for reply in failing] == [
        ("crashed", "ValueError: bad price"),
        ("evicted", "ValueError: bad price"),
    ]
    assert [line.plain for line in draw(next(stopping), 80)] == ["counter/a  stopped"]
    assert list(stopping) == []


def test_jobs_lists_unfinished_and_recent_jobs(rt, operator):
    assert operator.sees("jobs") == ["no jobs"]
    pool = rt.start_pool("mail")
    rt.start_pool("other")
    failed, later = pool.submit(fail), pool.queue(threading.get_ident, delay="1h")
    failed.exception(PATIENCE)
    assert [line.split() for line in operator.sees("jobs mail")[1:]] == [
        [str(failed.id), "mail", "tests.console.stage.fail", "error", "1"],
        ["ValueError:", "bad", "price"],
        [str(later.id), "mail", "_thread.get_ident", "delayed", "0"],
        ["1", "delayed,", "1", "error"],
    ]
    assert operator("jobs other")["jobs"] == []


def test_a_further_field_of_a_job_is_a_further_column(rt, operator):
    rt.start_pool("mail").queue(int, delay="1h")
    reply = operator("jobs")
    reply["jobs"][0]["queued_by"] = "[red]ops"
    header, row, _ = (line.plain for line in draw(reply, 80))
    assert header.endswith("tries  queued by")
    assert row.endswith("0      [red]ops")


def test_a_reply_with_no_drawing_of_its_own_is_shown_as_its_fields():
    lines = draw({"ok": True, "command": "uptime", "up_since": "noon", "pids": [1, 2]}, 80)
    assert [line.plain for line in lines] == ["up since         noon", "pids             1, 2"]


def test_nodes_lists_this_one(operator):
    assert operator.sees("nodes")[1].split() == ["here", "1", "0", "this", "node"]


def test_help_lists_every_command_or_one(operator):
    assert [line.split()[0] for line in operator.sees("help")[:-3]] == list(COMMANDS)
    assert list(operator("help kill")["commands"]) == ["kill PATH"]
    assert operator("HELP KILL") == operator("help kill")


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("inspect co", ["counter", "control"]),
        ("kill counter/", ["counter/a"]),
        ("tail -n 3 counter/", ["counter/a"]),
        ("schedule ", ["counter"]),
        ("jobs m", ["mail"]),
        ("nodes ", []),
    ],
)
def test_completion_offers_what_the_command_takes(rt, operator, line, offered):
    rt.start_pool("mail")
    [reply] = operator.ask(AdminRequest(COMPLETE, line))
    assert reply["paths"] == offered
