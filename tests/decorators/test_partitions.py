import pytest

import tasc
from tasc.testing import running


@pytest.fixture(params=["memory", "sqlite"])
def rt(request):
    return tasc.Runtime(
        None if request.param == "memory" else request.getfixturevalue("sqlite_url")
    )


def test_a_partition_may_be_a_function_of_the_arguments(rt):
    @rt.job(partition=lambda customer, event=None: customer)
    def deliver(customer, event=None): ...

    with running(rt):
        assert deliver.queue(7, event="paid").partition == "7"
        assert deliver.queue(None).partition is None
        assert deliver.using(partition="other").queue(7).partition == "other"
        with pytest.raises(tasc.InvalidSetting, match="partition"):
            deliver.queue([7])


@pytest.mark.parametrize("option", ["partition", "key", "once"])
def test_a_function_that_raises_fails_only_its_own_queue(rt, option):
    delivered = []

    @rt.job(**{option: lambda event: event["customer"]})
    def deliver(event):
        delivered.append(event["customer"])

    with running(rt) as clock:
        with rt.pool("default").batch():
            deliver.queue({"customer": "a"})
            with pytest.raises(KeyError, match=f"{option}= raised this, so the job was not queued"):
                deliver.queue({})
            deliver.queue({"customer": "b"})
        clock.advance()
    assert sorted(delivered) == ["a", "b"]


@pytest.mark.parametrize("options", [{"partition": ""}, {"debounce": "1s"}])
def test_a_bad_option_is_refused_at_the_decorator(rt, options):
    def deliver(): ...

    with pytest.raises(tasc.InvalidSetting, match=next(iter(options))):
        rt.job(**options)(deliver)


def test_a_scheduled_job_may_be_debounced(rt):
    runs = []

    @rt.every("10s")
    @rt.job(key="k", debounce="3s")
    def reindex():
        runs.append(None)

    with running(rt) as clock:
        clock.advance("22s")
        before = len(runs)
        clock.advance("1s")
    assert len(runs) == before + 1 > 1
