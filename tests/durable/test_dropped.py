"""`retry()` and `resume()` when the connection drops on the way there, or on the way back."""

import pytest

import tasc
from tests.cluster.proxy import Proxy
from tests.durable.stage import on_postgres
from tests.jobs.kit import echo, fail, path_of
from tests.waiting import PATIENCE, eventually

pytestmark = on_postgres

THE_CHANGE = b"pg_advisory_xact_lock("
either_way = pytest.mark.parametrize("is_delivered", [False, True])


@pytest.fixture
def proxy(postgres, url):
    with Proxy(postgres, url) as proxy:
        yield proxy


@pytest.fixture
def remote(proxy):
    with tasc.Client(proxy.url) as client:
        yield client.pool("p")


@either_way
def test_a_job_is_retried_once_even_if_it_has_failed_again_meanwhile(
    node, proxy, remote, is_delivered
):
    pool = node(clock=None)
    job = pool.queue(fail)
    job.exception(PATIENCE)

    def await_second_failure():
        eventually(lambda: path_of(pool.job(job.id)).count("error") == 2)

    proxy.cut_once(THE_CHANGE, is_delivered, await_second_failure)
    remote.job(job.id).retry()
    assert proxy.cut is None
    assert path_of(pool.job(job.id)).count("queued") == 1


@either_way
def test_a_group_is_resumed_once(node, clock, proxy, remote, sql, is_delivered):
    pool = node()
    with pool.group("undo", key="g") as group:
        group.queue(fail, after=group.queue(echo, undo=fail))
    clock.advance()
    pool.runtime.stop()
    proxy.cut_once(THE_CHANGE, is_delivered)
    remote.group_of("g").resume()
    [(history,)] = sql("SELECT history FROM tasc_job WHERE handler IS NULL")
    assert (proxy.cut, history.count("undoing")) == (None, 2)


def test_what_cannot_be_retried_or_resumed_is_refused_whatever_is_dropped(
    node, clock, proxy, remote
):
    pool = node()
    job = pool.queue(echo)
    with pool.group(key="g") as group:
        group.queue(echo)
    clock.advance()
    for steer in remote.job(job.id).retry, remote.group_of("g").resume:
        for is_delivered in False, True:
            proxy.cut_once(b"EXECUTE", is_delivered)
            with pytest.raises(tasc.TascError, match="is success; only"):
                steer()
            assert proxy.cut is None
