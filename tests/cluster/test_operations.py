"""The tables of tasks, with no node above them."""

import contextlib
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tasc.cluster import edits, sql
from tasc.cluster.outbox import Intent, Turn
from tasc.cluster.peers import BUSY_LEASES, NODE, Cursors, Gap
from tasc.cluster.records import Event, StoredRequest
from tasc.cluster.tables import new_token
from tests.store import stage
from tests.waiting import eventually

A, B, C = (f'"job"\t"{name}"' for name in "abc")
LATE = """UPDATE tasc_session SET expires = {now} - :leases * lease
    WHERE namespace = :namespace AND id = :session"""


@pytest.fixture
def connect(url):
    """Gives tables with an open session, in this test's namespace unless told otherwise."""
    ours = uuid.uuid4().hex
    with contextlib.ExitStack() as stack:

        def connect(option="", namespace=ours):
            tables = stack.enter_context(stage.connect(url + option, namespace))
            tables.open_session(NODE + new_token(), "node", 600)
            return tables

        yield connect


def enrol(row, context):
    edits.join(row.key, {}, None, None, row, context)
    edits.hold(row, context)


def editing(tables, edit, *keys):
    rows, live = tables.rows(keys)
    turn = Turn(edits.Context(tables.session, live, 0.0))
    for key in keys:
        turn.add_edits([Intent(key, edit)], rows[key])
    return turn


def put(tables, edit, *keys):
    return tables.commit(editing(tables, edit, *keys)) is not None


def say(tables, message):
    turn = editing(tables, None)
    turn.messages.append(Event(A, "a", "ran", message=message))
    assert tables.commit(turn) is not None


def stored(tables):
    return {key: row.stored for key, row in tables.rows([A, B, C])[0].items() if row.exists}


def read(tables, cursors):
    """The next page of messages, as a node reads it."""
    look = tables.look(tables.session, cursors.turns, True, [])
    cursors.check_writers(look.sessions, 0)
    for entry in look.entries:
        cursors.advance(entry.writer, entry.turn)
    return [event.message for entry in look.entries for event in entry.events()]


def kept_turns(tables):
    rows = tables.read("SELECT turn FROM tasc_event WHERE writer = :session ORDER BY turn")
    return [turn for (turn,) in rows]


def dead(tables):
    return [each.id for each in tables.sessions() if each.is_open and not each.is_alive]


def test_a_row_has_a_new_edition_after_each_edit(connect):
    tables = connect()
    assert put(tables, enrol, A, B, C)
    before = stored(tables)
    assert put(tables, edits.pause, A)
    assert put(tables, edits.stop, B)
    after = stored(tables)
    assert (list(after), after[C]) == ([A, C], before[C])
    assert after[A].edition > before[A].edition


@pytest.mark.parametrize(
    ("key", "stale", "first"),
    [
        (C, enrol, enrol),
        (B, enrol, edits.pause),
        (B, edits.stop, edits.pause),
        (B, edits.pause, edits.stop),
    ],
    ids=["insert", "update", "delete", "deleted"],
)
def test_one_stale_edition_refuses_the_whole_turn(connect, key, stale, first):
    tables, other = connect(), connect()
    put(tables, enrol, A, B)
    turn = editing(tables, stale, key)
    turn.edited += editing(tables, edits.pause, A).edited
    assert put(other, first, key)
    before = stored(tables)
    assert tables.commit(turn) is None
    assert (stored(tables), kept_turns(tables)) == (before, [1])
    assert put(tables, edits.pause, A)


def test_a_commit_counts_only_under_the_owner_and_the_claim_of_its_row(connect):
    tables, other = connect(), connect()
    put(tables, enrol, A)
    claim = stored(tables)[A].claim

    def commit(writer, claim):
        turn = editing(writer, None)
        turn.commits.append((A, claim, 0, "state"))
        return writer.commit(turn) is not None

    assert (commit(other, claim), commit(tables, claim + 1)) == (False, False)
    assert stored(tables)[A].progress == ""
    assert commit(tables, claim)
    assert stored(tables)[A].progress == "state"


def test_an_ended_session_commits_nothing_and_ends_only_once(connect):
    tables, peer = connect(), connect()
    assert [peer.end_session(tables.session) for _ in range(2)] == [True, False]
    assert not put(tables, enrol, A)
    assert not tables.renew()
    assert not tables.declare([('"job"', 0, "{}")])
    assert (stored(peer), kept_turns(tables), peer.catalog()) == ({}, [], [])


@pytest.mark.parametrize(("option", "patience"), [("", BUSY_LEASES - 1), ("?liveness=lease", 0)])
def test_a_lease_that_has_run_out_can_be_renewed_until_a_peer_ends_the_session(
    connect, option, patience
):
    tables, peer = connect(option), connect()
    tables.write(LATE, leases=patience - 0.5)
    assert dead(peer) == []
    tables.write(LATE, leases=patience + 0.5)
    assert dead(peer) == [tables.session]
    seen = peer.sessions()[0]
    assert tables.renew()
    assert (dead(peer), peer.end_session(seen.id, seen.expires)) == ([], False)
    assert peer.end_session(tables.session)
    assert not tables.renew()


def test_a_lost_lock_shows_a_death_unless_the_node_is_judged_by_its_lease(connect):
    peer, pooled, tables = connect(), connect("?liveness=lease"), connect()
    pooled.database.close()
    tables.database.close()
    assert eventually(lambda: dead(peer)) == [tables.session]


def test_the_events_of_all_writers_come_in_order_and_in_pages(connect, monkeypatch):
    monkeypatch.setattr("tasc.cluster.tables.MAX_TURNS_READ", 2)
    reader, one, two = connect(), connect(), connect()
    cursors = Cursors(reader.sessions())
    said = [f"'\\\"{{x}}:body%s é {n}" for n in range(5)]
    for writer, message in zip((two, two, two, one, two), said, strict=True):
        say(writer, message)
    assert [read(reader, cursors) for _ in range(4)] == [said[:2], said[2:4], said[4:], []]


def test_writers_that_race_lose_no_edit_and_leave_no_hole_in_their_events(connect):
    writers = [connect() for _ in range(3)]

    def add_ten(tables):
        for n in range(10):
            request = {f"{tables.session} {n}": StoredRequest(n, True)}
            for edit in enrol, partial(edits.join, "a", request, None, None):
                while not put(tables, edit, A):
                    pass

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(add_ten, writers))
    row = writers[0].rows([A])[0][A]
    assert set(row.holders) == {each.session for each in writers}
    for each in writers:
        own = [request.args for ticket, request in row.requests.items() if each.session in ticket]
        assert (own, kept_turns(each)) == (list(range(10)), list(range(1, 21)))


def test_namespaces_share_nothing(connect):
    tables, other = connect(), connect(namespace=uuid.uuid4().hex)
    put(tables, enrol, A)
    say(tables, "secret")
    assert not other.end_session(tables.session)
    assert [each.id for each in other.sessions()] == [other.session]
    assert (stored(other), read(other, Cursors([])), other.schedulers(True)) == ({}, [], set())
    assert other.page(sql.WITH_STATUS, '"job"', None, status="active") == []


def test_events_are_trimmed_behind_the_slowest_reader_but_never_the_newest(connect, monkeypatch):
    tables, slow = connect(), connect()
    for n in range(3):
        say(tables, n)
    tables.write("UPDATE tasc_event SET at = at - 10 WHERE writer = :session")
    say(tables, 3)
    assert kept_turns(tables) == [1, 2, 3, 4]
    monkeypatch.setattr("tasc.cluster.tables.MIN_EVENT_BYTES", 0)
    slow.write("UPDATE tasc_session SET caught_up = caught_up - 60 WHERE id = :session")
    say(tables, 4)
    assert kept_turns(tables) == [1, 2, 3, 4, 5]
    tables.write("UPDATE tasc_event SET at = at - 10 WHERE writer = :session")
    slow.renew()
    say(tables, "x" * 1000)
    assert kept_turns(tables) == [6]


def test_a_reader_too_far_behind_holds_no_events_and_is_told_of_the_gap(connect, monkeypatch):
    monkeypatch.setattr("tasc.cluster.tables.MIN_EVENT_BYTES", 0)
    monkeypatch.setattr("tasc.cluster.tables.MAX_EVENT_BYTES", 2500)
    tables, slow = connect(), connect()
    cursors = Cursors(slow.sessions())
    for _ in range(5):
        say(tables, "x" * 1000)
    assert kept_turns(tables) == [3, 4, 5]
    with pytest.raises(Gap) as gap:
        read(slow, cursors)
    assert gap.value.cause == "trimmed"


def test_a_restored_database_is_noticed_and_its_writers_cannot_hide_that(connect):
    tables, reader = connect(), connect()
    cursors = Cursors(reader.sessions())
    say(tables, "lost")
    assert read(reader, cursors) == ["lost"]
    tables.write(
        "DELETE FROM tasc_event WHERE writer = :session",
        "UPDATE tasc_session SET turn = 0 WHERE id = :session",
    )
    assert not put(tables, enrol, A)
    with pytest.raises(Gap) as gap:
        read(reader, cursors)
    assert gap.value.cause == "restored"
