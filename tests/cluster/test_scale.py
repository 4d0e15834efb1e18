"""The work for an edit or a heartbeat is the same with 100 tasks as with 10,000."""

import itertools
import math
import uuid

import pytest

from tasc.cluster.mirror import Mirror
from tasc.store import Store, Write
from tasc.store.task_log import NewRun, new_token
from tests.store.stage import Nodes, link_of

ROWS_READ = "SELECT sum(seq_tup_read + coalesce(idx_tup_fetch, 0)) FROM pg_stat_xact_user_tables"

RUN = NewRun('"job"\t7', False, 1, "[]")


def store_tasks(nodes, db, session, numbers):
    writes = [Write(f'"job"\t{n}\troster', 0, f'{{"id":{n},"forget_at":1e10}}') for n in numbers]
    runs = [NewRun(f'"job"\t{n}', False, 20, "[]") for n in numbers]
    assert db.commit(session, new_token(), writes, runs)
    nodes.settle()


def test_a_node_sends_as_many_statements_and_writes_as_many_rows(nodes, clock, monkeypatch):
    a, b = nodes.start("ab", interval="1h")
    nodes.schedule([a, b])

    def work(db):
        sent, write, position = [], type(db._db).write, db.read()[0]

        def counted(self, statements, lock):
            sent.extend([len(statements)] if lock else [])
            return write(self, statements, lock)

        with monkeypatch.context() as patch:
            patch.setattr(type(db._db), "write", counted)
            patch.delattr(Store, "read")  # These two are the only ways to walk all the tasks.
            patch.delattr(Mirror, "of")
            for command in b.pause, b.resume, b.trigger:
                command("job", "t")
                clock.advance()
        return sent, [len(entry.writes) for entry in db.tail(position)]

    a.stop_scheduler("job")
    session = link_of(a).session
    with nodes.connect() as db:
        store_tasks(nodes, db, session, range(100))
        with_few = work(db)
        store_tasks(nodes, db, session, range(100, 10_000))
        assert work(db) == with_few == ([2, 2, 2, 3, 4], [1, 1, 2, 2, 1])


@pytest.fixture
def own_nodes(url, clock, request):
    """In a database of their own, so that no other test's rows shape its statistics."""
    if not url.startswith("sqlite"):
        url = request.getfixturevalue("postgres").new_database()
    with Nodes(url, clock, "own") as nodes:
        yield nodes


@pytest.mark.parametrize(
    ("url", "statistics"),
    [
        *itertools.product(["sqlite", "postgres"], ["none", "of other namespaces"]),
        ("postgres", "of one row"),  # Autovacuum may take these. SQLite takes none unasked.
    ],
    indirect=["url"],
)
def test_the_database_does_no_more_by_its_own_count(own_nodes, monkeypatch, statistics):
    nodes = own_nodes
    monkeypatch.setattr("tasc.store.postgres._PLANS_LAST_SECONDS", math.inf)

    def cost(db, plans="new"):
        """In steps of SQLite's machine, or in rows that PostgreSQL read."""
        counts, write, rev = [], db._db.write, db.read()[0].rev
        if plans == "new" and not nodes.url.startswith("sqlite"):
            write([("DISCARD PLANS", {})], None)

        def counted(statements, lock):
            reading = ROWS_READ, {}
            [(before,)], *results, [(after,)] = write([reading, *statements, reading], lock)
            counts.append(after - before)
            return results

        with monkeypatch.context() as patch:
            if nodes.url.startswith("sqlite"):
                db._db._db.set_progress_handler(lambda: counts.append(1), 1)
            else:
                patch.setattr(db._db, "write", counted)
            for version, value in (0, "new"), (rev + 1, "changed"), (rev + 2, None):
                assert db.commit("s", new_token(), [Write("key", version, value)], [RUN])
            assert db.runs('"job"', 20, False)
            assert db.runs(RUN.task, 20, False)
            assert db.read_range('"job"\t7\t', '"job"\t7\n', 100)
            assert db.heartbeat("s", 600, rev)
        return sum(counts)

    with nodes.connect() as db:
        if statistics == "of other namespaces":
            with Nodes(nodes.url, nodes.clock, uuid.uuid4().hex) as others, others.connect() as old:
                old.open("s", "node", 600, 0)
                store_tasks(others, old, "s", range(2_000))
                others.execute("ANALYZE tasc_record")
        db.open("s", "node", 600, 0)
        if statistics == "of one row":
            nodes.execute("ANALYZE tasc_record")
        store_tasks(nodes, db, "s", range(100))
        with_few = cost(db)
        store_tasks(nodes, db, "s", range(100, 10_000))
        assert 0 < cost(db, plans="old") < 2 * with_few
        assert 0 < cost(db, plans="new") < 2 * with_few
