"""A body that never ran is no success."""

import functools

import pytest

import tasc
from tests.jobs.kit import kind_of


def export():
    yield "row"


async def aexport():
    yield "row"


@functools.wraps(export)
def wrapped():
    return export()


async def returns_one():
    return aexport()


@pytest.mark.parametrize("function", [export, aexport])
def test_a_generator_function_is_refused(pool, sqlite_url, function):
    with pytest.raises(tasc.InvalidSetting, match="use return"):
        pool.queue(function)
    with pytest.raises(tasc.InvalidSetting, match="use return"):
        tasc.Runtime(sqlite_url, pools={"p": {"handlers": [function]}})
    with pytest.raises(tasc.InvalidSetting, match="use return"):
        tasc.Client(sqlite_url).pool("p").queue(function)


@pytest.mark.every_store
@pytest.mark.parametrize("function", [wrapped, returns_one])
def test_a_job_that_returns_a_generator_fails(pool, clock, function):
    job = pool.queue(function)
    clock.advance()
    assert (job.status, kind_of(job.exception(0))) == ("error", "BadResult")
    assert "export, which nothing will run" in str(job.exception(0))


def test_a_generator_expression_is_a_result_like_any_other(pool):
    assert list(pool.submit(lambda: (n for n in range(2))).result(20)) == [0, 1]
