from concurrent.futures import ThreadPoolExecutor

import pytest

import tasc
from supervisors import Child, kill
from tasc.tasks.task_actor import TaskSupervisor
from tests.tasks.kit import Inbox, Spy, count, fail, ids, named, play, slow, start, unread
from tests.waiting import PATIENCE, HeldCall


def find(rt, path):
    ref = rt._started_engine.tree.root
    for name in path.split("/"):
        is_task = name == "a"
        ref = ref.child(rt._started_engine.scheduler("job").table.live[name] if is_task else name)
    return ref


ABOVE_A_TASK = ["schedulers", "schedulers/job", "schedulers/job/a"]


@pytest.mark.parametrize("path", [*ABOVE_A_TASK, "subscribers", "subscribers/inbox"])
def test_killing_any_node_below_the_root_loses_nothing(rt, clock, path):
    init, setup, terminate, inbox = Spy("nochange"), Spy(), Spy(), Inbox()
    start(rt, init=init, setup=setup, terminate=terminate)
    inbox.ref = rt.start_child(Child("inbox", inbox.actor_class))
    rt.schedule("job", "a", subscriber=inbox.ref)
    clock.advance("500ms")
    for _ in range(8):
        before = find(rt, path).actor_urn
        kill(find(rt, path))
        clock.advance("1s")
        assert find(rt, path).actor_urn != before
    assert (inbox.received(), len(init.calls)) == (list(range(1, 9)), 1)
    assert len(setup.calls) == len(terminate.calls) + 1


def test_the_error_of_a_killed_task_says_what_happened(rt, clock):
    terminate = Spy()
    start(rt, terminate=terminate)
    rt.schedule("job", "a")
    clock.advance()
    kill(find(rt, "schedulers/job/a"))
    clock.advance()
    [(_id, _state, reason)] = terminate.calls
    for error in (rt.task("job", "a").last_error, reason):
        assert "its actor was killed from outside" in str(error)


@pytest.mark.parametrize("path", ABOVE_A_TASK)
def test_a_run_that_a_kill_cuts_short_is_repeated_with_its_key(rt, clock, path):
    keys, outcome = [], play(slow(60))
    start(rt, lambda *args: keys.append(tasc.current().key) or outcome(*args))
    subscription = rt.schedule("job", "a")
    clock.advance("2s")
    kill(find(rt, path))
    clock.advance("500ms")
    assert unread(subscription) == [1]
    assert keys == [keys[0]] * 2


@pytest.mark.parametrize("path", ABOVE_A_TASK)
def test_what_is_asked_for_during_a_restart_is_done(rt, clock, path):
    start(rt, terminate=Spy())
    first = rt.schedule("job", "a")
    clock.advance("1s")
    kill(find(rt, path))
    first.close()
    subscriptions = [rt.schedule("job", task_id) for task_id in "bc"]
    clock.advance()
    subscriptions.append(rt.schedule("job", "a"))
    clock.advance("1s")
    assert [unread(each) for each in subscriptions] == [[1]] * 3


def test_an_id_is_free_when_its_task_ends_with_its_actor_and_supervisor_both_killed(rt, clock):
    terminate = Spy()
    start(rt, terminate=terminate)
    rt.schedule("job", "a")
    clock.advance()
    task, scheduler = find(rt, "schedulers/job/a"), rt._started_engine.scheduler("job")

    def kill_both():
        with scheduler.table.live["a"].lock:  # Keeps both supervisors from getting in between.
            kill(task)
            rt.stop_task("job", "a")
            kill(find(rt, "schedulers/job"))

    with ThreadPoolExecutor() as pool:  # The main thread's calls are made on another.
        pool.submit(kill_both).result()
    clock.advance()
    again = rt.schedule("job", "a")
    clock.advance("1s")
    assert (unread(again), len(terminate.calls)) == ([1], 1)


@pytest.mark.parametrize("task_id", ["a", "new"])
def test_a_supervisor_that_is_killed_as_it_starts_takes_nothing_from_its_successor(
    monkeypatch, task_id
):
    with tasc.Runtime() as rt:
        start(rt, interval="1ms", backoff="1ms")
        rt.schedule("job", "a").get(PATIENCE)
        call = HeldCall(monkeypatch, TaskSupervisor, "on_start")
        kill(find(rt, "schedulers/job"))
        call.wait()
        kill(find(rt, "schedulers"))
        assert rt.schedule("job", "probe").get(PATIENCE) == 1
        actor = find(rt, "schedulers/job/a")
        call.finish()
        kill(actor)
        with rt.schedule("job", task_id) as subscription:
            assert subscription.get(PATIENCE) + 1 == subscription.get(PATIENCE)


def test_a_supervisor_that_is_killed_as_it_restarts_a_child_leaves_that_to_its_successor(
    monkeypatch,
):
    with tasc.Runtime() as rt:
        start(rt, interval="1ms", backoff="1ms")
        rt.schedule("job", "a").get(PATIENCE)
        call = HeldCall(monkeypatch, TaskSupervisor, "_restart")
        kill(actor := find(rt, "schedulers/job/a"))
        call.wait()
        kill(find(rt, "schedulers/job"))
        assert rt.schedule("job", "probe").get(PATIENCE) == 1
        call.finish()
        assert {each.status for each in find(rt, "schedulers/job").which_children()} == {"running"}
        kill(actor)
        with rt.schedule("job", "a") as subscription:
            assert subscription.get(PATIENCE) + 1 == subscription.get(PATIENCE)


def test_a_supervisor_that_is_killed_as_it_hears_of_a_crash_delays_no_run_of_its_successor(
    monkeypatch, logs
):
    with tasc.Runtime() as rt:
        start(rt, interval="1ms", backoff="1h")
        rt.schedule("job", "a").get(PATIENCE)
        call = HeldCall(monkeypatch, TaskSupervisor, "on_child_exit")
        kill(find(rt, "schedulers/job/a"))
        call.wait()
        kill(find(rt, "schedulers/job"))
        assert rt.schedule("job", "probe").get(PATIENCE) == 1
        call.finish()
        with rt.schedule("job", "a") as subscription:
            counts = [subscription.get(PATIENCE) for _ in range(4)]
        assert counts == list(range(counts[0], counts[0] + 4))
    (crash,) = named(logs, "task_crashed")
    assert "backoff" not in crash


def test_a_restarted_scheduler_keeps_pauses_backoffs_and_evictions(rt, clock):
    run = Spy(lambda id, state: (count if id == "paused" else fail)(id, state))
    start(rt, run, backoff="10s", evict_after=2)
    rt.schedule("job", "evicted")
    clock.advance("11s")
    for task_id in ("paused", "backed off"):
        rt.schedule("job", task_id)
    clock.advance("1s")
    rt.pause("job", "paused")
    run.calls.clear()
    kill(find(rt, "schedulers/job"))
    clock.advance("9s")
    assert (run.calls, sorted(ids(rt))) == ([], ["backed off", "evicted", "paused"])
    clock.advance("1s")
    assert run.calls == [("backed off", None)]
