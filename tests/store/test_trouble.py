"""A store in trouble, or a long walk over it, must not take the node along."""

import time

import tasc
from tasc.cluster.serializer import TaskSerializer
from tasc.cluster.tables import TaskTables
from tests.store.stage import Nodes, link_of
from tests.waiting import eventually

TASKS = 400
FULL = """CREATE TRIGGER full BEFORE INSERT ON tasc_event
    BEGIN SELECT RAISE(ABORT, 'the disk is full'); END"""


def test_what_waits_for_a_full_store_does_not_grow_with_each_new_session(sqlite_url, clock):
    with Nodes(sqlite_url, clock) as nodes:
        [rt] = nodes.start("a")
        for n in range(20):
            rt.schedule("job", n, detached=True)
        clock.advance()
        link, sizes = link_of(rt), {}
        nodes.execute(FULL)
        rt.pause("job", 0)

        def note_size():
            if (session := link.session) is not None:
                sizes[session] = link.outbox.count_awaited()

        real = link._lose_session
        link._lose_session = lambda: (note_size(), real())
        eventually(lambda: len(sizes) >= 6)
        assert "the disk is full" in link.problem
        nodes.execute("DROP TRIGGER full")
        assert max(list(sizes.values())[3:]) <= max(list(sizes.values())[:3])
        eventually(lambda: rt.client.task("job", 0).status == "paused")


def test_the_lease_is_renewed_in_the_midst_of_resuming_tasks(sqlite_url, monkeypatch):
    happened, renew, unpack = [], TaskTables.renew, TaskSerializer.unpack

    def read_slowly(*args):
        happened.append("read")
        time.sleep(0.001)
        return unpack(*args)

    def start(rt):
        rt.start_scheduler(tasc.periodic(int), name="job", interval="1h", timeout="1m")

    with tasc.Runtime(sqlite_url, lease="10m") as rt:
        start(rt)
        for each in [rt.schedule("job", n, detached=True) for n in range(TASKS)]:
            each.ready()
    monkeypatch.setattr(TaskSerializer, "unpack", read_slowly)
    monkeypatch.setattr(TaskTables, "renew", lambda *a: happened.append("renewed") or renew(*a))
    with tasc.Runtime(sqlite_url, lease="200ms") as rt:
        start(rt)
        eventually(lambda: rt.metrics("job").count == TASKS)
    reads = [at for at, what in enumerate(happened) if what == "read"]
    assert "renewed" in happened[reads[0] : reads[TASKS - 1]]
