import queue

import pytest

import tasc
from supervisors import Child, Supervisor
from tasc.admin import actions
from tests.console.stage import Counter, Forwarder, fail, start
from tests.waiting import PATIENCE, eventually


def test_pause_holds_a_task_until_resume(rt, clock, operator):
    assert operator.sees("pause counter/a") == ["paused counter/a"]
    clock.advance("5s")
    assert (rt.task("counter", "a").status, rt.task("counter", "a").runs) == ("paused", 0)
    operator("resume counter/a")
    clock.advance("1s")
    assert rt.task("counter", "a").runs > 0


def test_trigger_runs_a_task_now(rt, operator):
    with rt.subscribe("counter", "a") as counts:
        operator("trigger counter/a")
        assert counts.get(PATIENCE) == 0


def test_stop_ends_a_task_for_its_subscribers(rt, operator):
    counts = rt.schedule("counter", "b")
    counts.ready(PATIENCE)
    operator("stop counter/b")
    assert list(counts) == []
    assert [task.task_id for task in rt.tasks("counter")] == ["a"]


def test_a_command_on_a_scheduler_is_for_each_of_its_live_tasks(rt, clock, operator):
    rt.schedule("counter", "b", detached=True)
    rt.schedule("counter", "broken", ["no number"], detached=True)
    clock.advance("3s")
    assert operator.sees("pause counter") == ["paused 2 tasks of counter"]
    assert [task.status for task in rt.tasks("counter")] == ["paused", "paused", "evicted"]
    operator("stop counter")
    assert rt.tasks("counter") == []


def test_schedule_starts_a_detached_task_with_json_args(rt, operator):
    assert operator.sees('schedule counter "new one" [40]') == ["scheduled counter/new one"]
    task = rt.task("counter", "new one")
    assert (task.state, task.detached) == (40, True)


def test_schedule_reports_a_failed_init(operator):
    assert "ValueError: not with these args" in operator.error('schedule counter b ["refuse"]')


def test_restart_makes_a_new_instance_and_keeps_the_state(rt, clock, operator):
    class Noting(Counter):
        def setup(self, task_id):
            instances.append(self)

    instances = []
    rt.start_scheduler(Noting, interval="1s", timeout="1h")
    rt.schedule(Noting, "x", detached=True)
    clock.advance("1s")
    operator("restart Noting/x")
    clock.advance("1s")
    task = rt.task(Noting, "x")
    assert (len(instances), task.state, task.crashes) == (2, 2, 0)


@pytest.mark.parametrize("path", ["Fragile/x", "Fragile"])
def test_restart_revives_an_evicted_task_with_its_state(rt, clock, operator, path):
    class Fragile(Counter):
        def run(self, task_id, state):
            return fail() if state == 2 and not is_mended else super().run(task_id, state)

    is_mended = False
    rt.start_scheduler(Fragile, interval="1s", timeout="1h", evict_after=1)
    rt.schedule(Fragile, "x")
    clock.advance("5s")
    assert "evicted" in operator.error("kill Fragile/x")
    is_mended = True
    operator(f"restart {path}")
    with rt.subscribe(Fragile, "x") as counts:
        clock.advance("1s")
        assert counts.get(PATIENCE) == 2


def test_restart_brings_back_a_child_that_was_stopped(rt, operator):
    team = rt.start_child(Child("team", Supervisor, ([Child("audit", Forwarder)],)))
    operator("stop team/audit")
    assert operator("inspect team/audit")["status"] == "stopped"
    assert "down already" in operator.error("kill team/audit")
    operator("restart team/audit")
    assert team.child("audit").ask(lambda: "back", timeout=PATIENCE) == "back"


def test_restart_says_so_if_the_actor_is_too_busy_to_end(rt, operator, gate, monkeypatch):
    monkeypatch.setattr(actions, "REPLY_TIMEOUT", 0.05)
    rt.start_child(Child("audit", Forwarder)).tell(gate.wait)
    eventually(lambda: operator("inspect audit")["mailbox"] == 0)
    assert "has not come back yet" in operator("restart audit")["done"]


def test_a_child_that_nobody_restarts_is_said_to_stay_down(rt, operator):
    rt.start_child(Child("once", Forwarder, restart="temporary"))
    assert "would stay down" in operator.error("restart once")
    assert operator.sees("kill once") == ["killed subscribers/once; it stays down"]


def test_a_kill_that_evicts_says_so(rt, operator):
    start(rt, "feed", int, evict_after=1)
    assert operator.sees("kill feed/x") == ["killed feed/x; it is evicted"]


@pytest.mark.parametrize("command", ["kill", "restart"])
@pytest.mark.parametrize(
    "path",
    [
        "counter/a",
        "counter",
        "schedulers",
        "subscribers/team/audit",
        "subscribers/team",
        "subscribers",
        "pools/mail",
        "pools",
        "control",
    ],
)
def test_each_kind_of_node_heals_and_the_count_goes_on(rt, clock, operator, command, path):
    heard = queue.SimpleQueue()
    team = rt.start_child(Child("team", Supervisor, ([Child("audit", Forwarder, (heard,))],)))
    rt.subscribe("counter", "a", subscriber=team.child("audit"))
    counts = rt.schedule("counter", "a")
    job = rt.start_pool("mail").queue(str, args=["sent"], delay="3s")
    clock.advance("2s")
    nodes = [node.id for node in rt.tree().walk()]
    operator(f"{command} {path}")
    clock.advance("2s")
    assert [counts.get(PATIENCE) for _ in range(4)] == [0, 1, 2, 3]
    assert [heard.get(timeout=PATIENCE) for _ in range(4)] == [0, 1, 2, 3]
    assert job.result(PATIENCE) == "sent"
    assert [node.id for node in rt.tree().walk()] == nodes
    assert {node.status for node in rt.tree().walk()} == {"running", "idle"}
    assert bool(operator(f"crashes {path}")["crashes"]) == (command == "kill")


def test_cancel_ends_a_waiting_job_and_a_running_one(rt, operator):
    pool = rt.start_pool("mail", size=1)
    doing, waiting = (pool.submit(lambda: tasc.current().wait(3600)) for _ in range(2))
    eventually(doing.running)
    for job in (waiting, doing):
        operator(f"cancel {job.id}")
        assert job.status == "cancelled"


def test_cancel_refuses_a_job_that_has_ended(rt, operator):
    job = rt.start_pool("mail").queue(int, retention="1h")
    job.result(PATIENCE)
    assert "has already ended: success" in operator.error(f"cancel {job.id}")
