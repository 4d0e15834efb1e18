from concurrent.futures import ThreadPoolExecutor

import pykka
import pytest

import tasc
from supervisors import Child, kill
from tasc.engine.tree import Branch
from tests.tasks.kit import (
    Inbox,
    Spy,
    count,
    fail,
    hung,
    last_words,
    named,
    run_program,
    slow,
    start,
    unread,
)
from tests.waiting import PATIENCE, eventually


def stop_while_time_passes(rt, clock, duration, stop=None):
    with ThreadPoolExecutor() as pool:
        stopping = pool.submit(stop or rt.stop)
        eventually(lambda: rt._started_engine.scheduler("job").is_closed)
        assert not rt.wait(0)
        # The stop waits in real time, on a worker that the clock would wait for in turn.
        clock._patience = 0.05
        clock.advance(duration)
        stopping.result(PATIENCE)


def test_a_stop_is_orderly_while_the_schedulers_branch_is_down(rt, clock, logs, monkeypatch):
    start(rt)
    subscription = rt.schedule("job", "a")
    clock.advance()
    monkeypatch.setattr(Branch, "initial_children", fail)
    branch = rt._started_engine.tree.root.child("schedulers")
    kill(branch)
    clock.advance()
    assert branch.tree().status == "restarting"
    rt.stop()
    assert len(named(logs, "scheduler_stopped")) == 1
    with pytest.raises(tasc.TaskEnded):
        subscription.get(PATIENCE)


def test_a_runtime_is_inert_until_started_and_refuses_work_once_stopped(new_runtime, clock):
    rt = new_runtime(clock=clock)
    rt.stop()
    with pytest.raises(tasc.NotRunning, match="has not started"):
        rt.schedule("job", "a")
    with rt:
        start(rt)
        assert not rt.wait(0.01)
    assert rt.wait()
    for call in (lambda: rt.schedule("job", "a"), lambda: start(rt, name="new"), rt.start):
        with pytest.raises(tasc.NotRunning, match="has stopped"):
            call()


def test_two_runtimes_do_not_touch_each_other(new_runtime, rt, clock):
    start(rt)
    subscription = rt.schedule("job", "a")
    with new_runtime(clock=clock) as other:
        start(other)
        others = other.schedule("job", "a")
        clock.advance("1s")
    clock.advance("1s")
    assert (last_words(others), unread(subscription)) == ([1], [1, 2])


@pytest.mark.parametrize("by_registry", [False, True])
def test_a_stop_lets_a_run_finish_and_starts_no_other(rt, clock, by_registry):
    run, terminate = Spy(slow(5)), Spy()
    start(rt, run, terminate=terminate)
    busy = rt.schedule("job", "busy")
    clock.advance("1s")
    idle = rt.schedule("job", "idle")
    clock.advance()
    stop_while_time_passes(rt, clock, "5s", pykka.ActorRegistry.stop_all if by_registry else None)
    assert rt.wait(PATIENCE)
    assert (last_words(busy), last_words(idle), len(run.calls)) == ([1], [], 1)
    assert sorted(terminate.calls) == [("busy", 1, "shutdown"), ("idle", None, "shutdown")]


def test_a_run_that_crashes_during_a_stop_is_reported(logs, rt, clock):
    start(rt, slow(5, then=fail))
    rt.schedule("job", "a")
    clock.advance("1s")
    stop_while_time_passes(rt, clock, "5s")
    assert len(named(logs, "task_crashed")) == 1


@pytest.mark.parametrize(
    ("run", "event"),
    [(slow(5, then=fail), "task_crashed"), (slow(600), "task_timed_out")],
    ids=["crash", "timeout"],
)
def test_a_failure_that_a_stop_overtakes_is_reported_as_any_other(logs, rt, clock, run, event):
    start(rt, run, timeout="10s")
    subscription = rt.schedule("job", "a", events=True)
    clock.advance("1s")
    scheduler = rt._started_engine.scheduler("job")
    supervisor, actor = scheduler.supervisor.cell, scheduler.table.live["a"].actor.cell
    supervisor._take_token()  # As if it were busy, so that the exit waits in its mailbox.
    clock.advance("10s")
    assert actor.wait(PATIENCE)
    with ThreadPoolExecutor() as pool:
        pool.submit(rt.stop)
        eventually(lambda: supervisor.leaving)
        supervisor._end_turn()
    assert (len(named(logs, event)), named(logs, "child_shutdown_failed")) == (1, [])
    assert rt.metrics("job").crashes == 1
    assert [type(each) for each in last_words(subscription)] == [tasc.TaskFailed, tasc.Stopped]


def test_at_its_deadline_a_stop_cancels_runs_and_names_them(logs, new_runtime, clock):
    terminate = Spy()
    with new_runtime(clock=clock, stop_timeout="10ms") as rt:
        start(rt, slow(600), terminate=terminate)
        subscription = rt.schedule("job", "a")
        clock.advance("1s")
    [entry] = named(logs, "call_cancelled_at_stop")
    assert (entry["scheduler"], entry["task_id"], entry["callback"]) == ("job", "a", "run")
    assert (last_words(subscription), terminate.calls) == ([], [("a", None, "shutdown")])


def test_a_stop_does_not_wait_for_a_call_that_ignores_it(rt, clock):
    start(rt, hung(clock, 600))
    rt.schedule("job", "a")
    clock.advance("1s")
    rt.stop(0)
    assert rt.wait(0)
    assert rt.metrics("job").abandoned == 1


def test_a_stop_is_safe_twice_and_from_several_threads(rt, clock):
    terminate = Spy()
    start(rt, terminate=terminate)
    rt.schedule("job", "a")
    clock.advance()
    with ThreadPoolExecutor() as pool:
        assert all(pool.map(lambda _: rt.stop() or rt.wait(0), range(4)))
    rt.stop()
    assert len(terminate.calls) == 1


def test_a_callback_may_stop_the_runtime_and_its_message_still_arrives(rt, clock):
    start(rt, lambda *args: rt.stop() or count(*args))
    subscription = rt.schedule("job", "a")
    clock.advance("1s")
    assert rt.wait(PATIENCE)
    assert last_words(subscription) == [1]


def test_a_subscriber_may_stop_the_runtime(rt, inbox):
    inbox.ref.tell(lambda _actor: rt.stop())
    assert rt.wait(PATIENCE)


def test_a_supervised_subscriber_reads_all_its_messages_before_it_is_stopped(rt, clock):
    start(rt)
    inbox = Inbox()
    inbox.ref = rt.start_child(Child("inbox", inbox.actor_class))
    rt.schedule("job", "a", subscriber=inbox.ref, events=True)
    go_on = inbox.stall(clock)
    clock.advance("2s")
    with ThreadPoolExecutor() as pool:
        pool.submit(rt.stop)
        eventually(lambda: inbox.ref.actor_inbox.qsize() >= 3)
        go_on.set()
    assert [type(each) for each in inbox.messages] == [tasc.Emitted, tasc.Emitted, tasc.Stopped]


def test_a_runtime_that_is_left_running_stops_in_order_at_exit():
    program = run_program("""
        import threading, tasc

        began = threading.Event()

        class Job(tasc.TascBehaviour):
            def run(self, task_id, state):
                began.set()
                threading.main_thread().join()
                return ("continue", "finished")

            def terminate(self, task_id, state, reason):
                print(state, reason)

        rt = tasc.Runtime().start()
        rt.start_scheduler(Job, interval="1h", timeout="never", immediate=True)
        rt.schedule(Job, "a")
        began.wait()
    """)
    assert (program.stdout, program.stderr) == ("finished shutdown\n", "")
