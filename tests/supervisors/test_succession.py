"""The thread of a killed supervisor may go on late, when its successor is at work already."""

from concurrent.futures import ThreadPoolExecutor

import pykka
import pytest

from supervisors import Actor, Child, DynamicSupervisor, Registry, Supervisor, kill
from supervisors.supervision.child_record import ChildRecord
from supervisors.supervision.links import _Entry
from tests.waiting import PATIENCE, HeldCall, eventually


class Echo(Actor):
    def __init__(self, start_errors=()):
        super().__init__()
        self.start_errors = start_errors

    def on_start(self):
        if self.start_errors:
            raise self.start_errors.pop()

    def on_receive(self, message):
        return message


def supervisor(id, *children):
    return Child(id, Supervisor, args=(children,), kwargs={"max_restarts": 9})


def is_of(id):
    return lambda record, *_: record.child.id == id


@pytest.fixture
def supervised():
    tops = []

    def start(child):
        tops.append(Supervisor.start([child], max_restarts=9))
        return tops[-1].child(child.id)

    yield start
    for top in tops:
        top.stop()


def test_a_child_that_is_not_taken_over_ends_though_the_successor_is_killed_too(
    supervised, monkeypatch
):
    dynamic = supervised(Child("dynamic", DynamicSupervisor))
    worker = dynamic.start_child(Child("worker", Echo))
    call = HeldCall(monkeypatch, DynamicSupervisor, "_check_not_superseded")
    kill(dynamic)
    call.wait()
    kill(dynamic)
    call.finish()
    eventually(lambda: not worker.is_alive())
    with pytest.raises(pykka.ActorDeadError):
        worker.ask("hello", timeout=PATIENCE)


def test_a_child_that_has_ended_is_not_marked_as_restarting(supervised, monkeypatch):
    dynamic = supervised(Child("dynamic", DynamicSupervisor))
    worker = dynamic.start_child(Child("worker", Echo, backoff=0.01))
    call = HeldCall(monkeypatch, DynamicSupervisor, "_restart")
    kill(worker)
    call.wait()
    kill(dynamic)
    eventually(lambda: not worker.is_alive())
    call.finish()
    assert not worker.is_alive()


def test_a_branch_that_the_successor_runs_is_not_marked_as_stopped(supervised, monkeypatch):
    middle = supervised(supervisor("middle", supervisor("low", Child("a", Echo), Child("b", Echo))))
    low = middle.child("low")
    b = low.child("b")
    whole = HeldCall(monkeypatch, Supervisor, "_leave_stopped")
    first = HeldCall(monkeypatch, ChildRecord, "mark_stopped", is_of("a"))
    with ThreadPoolExecutor() as threads:
        threads.submit(middle.terminate_child, "low")
        whole.wait()
        has_marked = threads.submit(whole.finish)
        first.wait()
        kill(middle)
        eventually(low.is_alive)
        assert b.ask("before", timeout=PATIENCE) == "before"
        first.finish()
        has_marked.result()
    assert [each.status for each in low.which_children()] == ["running", "running"]
    assert b.ask("after", timeout=PATIENCE) == "after"
    assert low.actor_inbox.reason is None


def test_a_watcher_that_comes_as_a_child_is_marked_stopped_is_told(supervised):
    middle = supervised(supervisor("middle", Child("worker", Echo)))
    record, told = middle.child("worker").actor_inbox, []

    class WatchedOnceCopied(dict):
        def __iter__(self):
            yield from list(self.keys())
            record.watch("late", told.append)

    record._watchers = WatchedOnceCopied(early=told.append)
    middle.terminate_child("worker")
    assert told == ["noproc", "shutdown"]


@pytest.mark.parametrize(
    "late",
    [
        (ChildRecord, "_tell_watchers", is_of("worker")),
        (_Entry, "__call__", lambda entry, _: entry.key == "name"),
        (_Entry, "__call__", lambda entry, _: entry.table == "group"),
    ],
    ids=["every watcher", "the name", "the group"],
)
def test_a_child_that_the_successor_revives_can_take_its_name_and_group_again(
    supervised, monkeypatch, late
):
    middle = supervised(supervisor("middle", Child("worker", Echo)))
    registry, worker = Registry(), middle.child("worker")
    registry.register("name", worker)
    registry.join("group", worker)
    call = HeldCall(monkeypatch, *late)
    with ThreadPoolExecutor() as threads:
        threads.submit(middle.terminate_child, "worker")
        call.wait()
        kill(middle)
        eventually(worker.is_alive)
        assert (registry.whereis("name"), registry.members("group")) == (None, [])
        registry.join("group", worker)
        registry.register("name", worker)
        call.finish()
    assert registry.whereis("name") == worker
    assert registry.members("group") == [worker]


def test_the_successor_decides_about_a_start_that_failed_under_it(supervised, monkeypatch):
    errors = []
    middle = supervised(supervisor("middle", Child("worker", Echo, args=(errors,))))
    worker = middle.child("worker")

    def hold_a_failed_start():
        call = HeldCall(monkeypatch, ChildRecord, "take_failed_start")
        errors.append(ValueError("not yet"))
        kill(worker)
        call.wait()
        return call

    dead = hold_a_failed_start()
    kill(middle)
    assert worker.ask("before", timeout=PATIENCE) == "before"
    successor = hold_a_failed_start()
    dead.finish()
    successor.finish()
    assert worker.ask("after", timeout=PATIENCE) == "after"
