import contextlib
import threading
import uuid

import pytest

from tasc import store
from tasc.options import read_url
from tasc.store import Gap, Write
from tasc.store import task_log as base
from tasc.store.task_log import new_token
from tests.waiting import eventually


@pytest.fixture
def connect(url):
    """Gives a connection with an open session, in this test's namespace unless told otherwise."""
    ours = uuid.uuid4().hex
    with contextlib.ExitStack() as stack:

        def connect(lease=600, option="", namespace=ours):
            db = store.connect(read_url(url + option), namespace, 20)
            stack.callback(db.close)
            db.open(session := new_token(), "node", lease, 0)
            return db, session

        yield connect


def put(db, session, *writes):
    return db.commit(session, new_token(), [Write(*each) for each in writes])


def records(db):
    return {w.key: (w.version, w.value) for w in db.read()[1] if not w.key.endswith("session")}


def revisions(db):
    statement = "SELECT rev FROM tasc_log WHERE namespace = :namespace ORDER BY rev"
    return [rev for (rev,) in db._read(statement, db._values())]


def test_a_record_has_the_revision_of_its_last_write(connect):
    db, session = connect()
    assert put(db, session, ("a", 0, "1"), ("b", 0, "2"), ("c", 0, "3"))
    assert put(db, session, ("a", 2, "4"), ("b", 2, None), ("d", None, "5"))
    assert records(db) == {"a": (3, "4"), "c": (2, "3"), "d": (3, "5")}


@pytest.mark.parametrize("stale", [("a", 0, "x"), ("a", 1, "x"), ("a", 1, None), ("z", 2, "x")])
def test_one_stale_version_refuses_the_whole_batch(connect, stale):
    db, session = connect()
    put(db, session, ("a", 0, "1"), ("b", 0, "2"))
    before = db.read()
    assert not put(db, session, ("new", 0, "x"), ("b", 2, None), stale)
    assert db.read() == before


def test_an_expired_session_commits_nothing_and_its_end_is_logged_once(connect):
    (db, session), (peer, _) = connect(), connect()
    position = peer.read()[0]
    peer.expire(session)
    peer.expire(session)
    assert not put(db, session, ("a", None, "1"))
    assert not db.heartbeat(session, 600, 0)
    assert [entry.writes for entry in peer.tail(position)] == [
        [Write(f"{session}\tsession", None, None)]
    ]


def test_a_lease_that_has_run_out_can_be_renewed_until_a_peer_ends_the_session(connect):
    (db, session), (peer, peers) = connect(), connect()
    assert db.heartbeat(session, 600, 0)
    assert peer.dead_peers(peers, by_lease=True) == []
    assert db.heartbeat(session, -1, 0)
    assert peer.dead_peers(peers, by_lease=True) == [session]
    assert peer.dead_peers(peers, by_lease=False) == []
    assert db.heartbeat(session, 600, 0)
    assert peer.dead_peers(peers, by_lease=True) == []
    peer.expire(session)
    assert not db.heartbeat(session, 600, 0)


def test_a_lost_lock_shows_a_death_unless_the_node_is_judged_by_its_lease(connect):
    peer, peers = connect()
    (pooled, _), (db, session) = connect(option="?liveness=lease"), connect()
    pooled.close()
    db.close()
    assert eventually(lambda: peer.dead_peers(peers, by_lease=True)) == [session]


def test_the_tail_gives_entries_in_order_with_their_tokens_and_notes(connect, monkeypatch):
    monkeypatch.setattr(base, "MAX_ENTRIES_READ", 2)
    db, session = connect()
    start = db.read()[0]
    batches = [[Write(f"k{n}", 0, "'\\\"{x}:body%s é", f"note {n}")] for n in range(3)]
    for n, batch in enumerate(batches):
        db.commit(session, f"token {n}", batch)
    first = db.tail(start)
    entries = first + db.tail(first[-1].position)
    assert len(first) == 2
    assert entries == [((n + 2, f"token {n}"), batch) for n, batch in enumerate(batches)]
    assert db.tail(entries[-1].position) == []
    assert records(db)["k0"] == (2, batches[0][0].value)


def test_writers_that_race_lose_no_update_and_leave_no_hole_in_the_log(connect, url):
    db, session = connect()
    put(db, session, ("n", 0, "0"))

    def add_ten():
        with contextlib.closing(store.connect(read_url(url), db._namespace, 20)) as own:
            left = 10
            while left:
                version, value = records(own)["n"]
                left -= put(own, session, ("n", version, str(int(value) + 1)))

    threads = [threading.Thread(target=add_ten) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert records(db)["n"] == (32, "30")
    assert revisions(db) == list(range(1, 33))


def test_namespaces_share_nothing(connect):
    (db, session), (other, others) = connect(), connect(namespace=uuid.uuid4().hex)
    put(db, session, ("a", 0, "1"))
    assert not put(other, session, ("a", 0, "2"))
    assert (records(other), revisions(other), other.dead_peers(others, True)) == ({}, [1], [])


def test_the_log_is_trimmed_behind_the_slowest_cursor_but_never_of_its_newest_row(
    connect, monkeypatch
):
    (db, session), (slow, slows) = connect(), connect()
    for n in range(4):
        put(db, session, (f"k{n}", 0, "x"))
    slow.heartbeat(slows, 600, 4)
    db.heartbeat(session, 600, 6)
    assert revisions(db) == [1, 2, 3, 4, 5, 6]
    monkeypatch.setattr(base, "MIN_LOG_BYTES", 0)
    db.heartbeat(session, 600, 6)
    assert revisions(db) == [4, 5, 6]
    slow.heartbeat(slows, 600, 6)
    assert revisions(db) == [6]
    put(db, session, ("next", 0, "x"))
    assert revisions(db) == [6, 7]


def test_a_reader_too_far_behind_does_not_hold_the_log_and_is_told_of_the_gap(connect, monkeypatch):
    monkeypatch.setattr(base, "MAX_LOG_BYTES", 2500)
    (db, session), (slow, _) = connect(), connect()
    position = slow.read()[0]
    for n in range(5):
        put(db, session, (f"k{n}", 0, "x" * 1000))
    db.heartbeat(session, 600, 7)
    assert revisions(db) == [5, 6, 7]
    with pytest.raises(Gap) as gap:
        slow.tail(position)
    assert not gap.value.is_rewound


@pytest.mark.parametrize("writes_since", [0, 1, 2])
def test_a_restored_database_is_noticed_even_once_it_has_caught_up(connect, writes_since):
    db, session = connect()
    put(db, session, ("a", 0, "1"))
    position = db.read()[0]
    db._write(["DELETE FROM tasc_log WHERE namespace = :namespace AND rev = 2"], db._values())
    for n in range(writes_since):
        put(db, session, (f"k{n}", 0, "x"))
    with pytest.raises(Gap) as gap:
        db.tail(position)
    assert gap.value.is_rewound
