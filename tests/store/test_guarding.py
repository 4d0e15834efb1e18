"""A store is kept from other users of the host, and from a test's clock."""

import os
import stat
import uuid

import pytest

import tasc
from tasc.testing import ManualClock
from tests.waiting import PATIENCE


@pytest.fixture(params=[0o000, 0o077])
def _umask(request):
    before = os.umask(request.param)
    yield
    os.umask(before)


def modes_in(folder):
    """Those of the folders, and those of the files."""
    found = [path.stat().st_mode for path in folder.rglob("*")]
    assert len(found) == 6  # The file, its WAL and the WAL's index, and a folder with two locks.
    kinds = stat.S_ISDIR, stat.S_ISREG
    return [{stat.S_IMODE(mode) for mode in found if is_kind(mode)} for is_kind in kinds]


@pytest.mark.usefixtures("_umask")
def test_a_new_store_is_closed_to_other_users(tmp_path, sqlite_url):
    with tasc.Runtime(sqlite_url):
        assert modes_in(tmp_path) == [{0o700}, {0o600}]


@pytest.mark.usefixtures("_umask")
@pytest.mark.parametrize("has_locks", [False, True])
def test_a_file_keeps_its_mode_and_its_locks_follow(tmp_path, sqlite_url, has_locks):
    if has_locks:
        tasc.Runtime(sqlite_url).start().stop()
    (tmp_path / "tasc.db").touch()
    (tmp_path / "tasc.db").chmod(0o660)
    with tasc.Runtime(sqlite_url):
        assert modes_in(tmp_path) == [{0o770}, {0o660}]


@pytest.fixture
def where(url):
    return {"store": url, "namespace": uuid.uuid4().hex}


def queue(where):
    with tasc.Client(**where) as client:
        client.pool("p").queue("abs", (-1,), delay="30d")


def schedule(where):
    with tasc.Client(**where) as client:
        client.schedule("job", "t")


def run_a_node(where):
    tasc.Runtime(**where).start().stop()


@pytest.mark.parametrize("use", [queue, schedule, run_a_node])
def test_a_manual_clock_is_refused_where_real_time_has_been(where, use):
    use(where)
    rt = tasc.Runtime(**where, clock=ManualClock())
    remedy = r"tasc.testing.running\(rt\)`, store=None, or a new store"
    for attempt in lambda: rt.client.pool("p").queue("abs"), rt.start:
        with pytest.raises(tasc.StoreError, match=remedy):
            attempt()
    with tasc.Client(**where) as client:
        assert (len(client.pool("p").jobs()), client.nodes()) == (use is queue, [])
    with tasc.Runtime(where["store"], namespace=uuid.uuid4().hex, clock=ManualClock()) as apart:
        assert len(apart.client.nodes()) == 1


def test_reading_does_not_count_and_nor_does_a_client_that_joins_a_live_node(where):
    with tasc.Client(**where) as client:
        assert (client.pool("p").jobs(), client.nodes()) == ([], [])
    with tasc.Runtime(**where, clock=ManualClock()):
        queue(where)
        schedule(where)
    with tasc.Runtime(**where, clock=(clock := ManualClock(patience=PATIENCE))) as rt:
        pool = rt.start_pool("p", durable=True, handlers={"abs": abs}, keep="9d")
        clock.advance("31d")
        assert [job.result(0) for job in pool.jobs()] == [1]


def test_a_test_may_queue_through_its_runtimes_client_while_no_node_runs(where):
    for count in 1, 2:
        rt = tasc.Runtime(**where, clock=ManualClock())
        rt.client.pool("p").queue("abs", (-1,))
        with rt:
            assert len(rt.client.pool("p").jobs()) == count


@pytest.mark.parametrize("use", [queue, schedule, run_a_node])
def test_real_time_takes_over_what_a_manual_clock_used_first(where, use):
    tasc.Runtime(**where, clock=ManualClock()).start().stop()
    with tasc.Runtime(where["store"], namespace=uuid.uuid4().hex, clock=ManualClock()):
        use(where)
    with pytest.raises(tasc.StoreError, match="used in real time"):
        tasc.Runtime(**where, clock=ManualClock()).start()
