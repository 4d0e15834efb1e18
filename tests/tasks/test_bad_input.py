import asyncio
from datetime import datetime

import pytest

import tasc
from tests.tasks.kit import Inbox, ids, named, start, unread


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"interval": None}, "interval: it is missing"),
        ({"timeout": None}, "timeout: it is missing"),
        ({"interval": -1}, "interval = -1: .*negative"),
        ({"interval": 1.5}, 'interval = 1.5: .*"1.5s"'),
        ({"timeout": 0}, "timeout = 0: .*above 0"),
        ({"backoff": 5}, 'backoff = 5: .*"5s"'),
        ({"backoff": "2s", "max_backoff": "1s"}, "max_backoff = '1s': .*shorter"),
        ({"evict_after": 0}, 'evict_after = 0: .*"never"'),
        ({"retries": -1}, "retries = -1: .*whole number"),
        ({"max_concurrency": 0}, "max_concurrency = 0: .*from 1"),
        ({"lingre": "1s"}, "lingre = '1s': .*did you mean 'linger'"),
    ],
)
def test_a_bad_setting_names_itself_its_value_and_the_remedy(rt, settings, words):
    with pytest.raises(tasc.InvalidSetting, match=words) as failure:
        start(rt, **settings)
    assert isinstance(failure.value, ValueError)
    assert rt.tree()["schedulers"].children == ()


@pytest.mark.parametrize(("interval", "warnings"), [(0, 0), (1, 1), (99, 1), (100, 0), ("5ms", 0)])
def test_a_small_bare_number_draws_one_warning(logs, rt, interval, warnings):
    start(rt, interval=interval)
    assert len(named(logs, "duration_is_milliseconds")) == warnings


@pytest.mark.parametrize(
    ("task_id", "options", "words"),
    [
        (["a"], {}, r"task_id = \['a'\]: it is not hashable"),
        ("a" * 1001, {}, "at most 1000"),
        (tasc.ALL, {}, r"only subscribe\(\)"),
        ("a", {"detached": "yes"}, "detached = 'yes'"),
        ("a", {"subscriber": print}, "subscriber = .*pykka.ActorRef"),
        ("a", {"buffer": 0}, "buffer = 0"),
        ("a", {"event": True}, "did you mean 'events'"),
    ],
    ids=["unhashable", "long", "all", "detached", "subscriber", "buffer", "misspelt"],
)
def test_a_bad_schedule_starts_nothing(rt, clock, task_id, options, words):
    start(rt)
    with pytest.raises(tasc.InvalidSetting, match=words):
        rt.schedule("job", task_id, **options)
    clock.advance()
    assert ids(rt) == []


def test_unschedule_refuses_what_cannot_be_an_id_or_a_subscriber(rt):
    start(rt)
    with pytest.raises(tasc.InvalidSetting, match="not hashable"):
        rt.unschedule("job", ["a"], Inbox().start().ref)
    with pytest.raises(tasc.InvalidSetting, match="subscriber = None"):
        rt.unschedule("job", "a", None)


def test_a_blocking_call_says_that_its_timeout_is_in_seconds(rt):
    start(rt)
    subscription = rt.schedule("job", "a")
    for wait in (subscription.get, subscription.ready):
        with pytest.raises(tasc.InvalidSetting, match=r"timeout = '1s': .*seconds"):
            wait("1s")
    for wait in (subscription.aget, subscription.aready):
        with pytest.raises(tasc.InvalidSetting, match=r"timeout = '1s': .*seconds"):
            asyncio.run(wait("1s"))


def test_an_unknown_scheduler_is_answered_with_the_nearest_name(rt):
    start(rt, name="prices")
    with pytest.raises(tasc.UnknownScheduler, match=r"'price'.*did you mean 'prices'"):
        rt.schedule("price", "a")


@pytest.mark.parametrize("call", ["task", "pause", "resume", "trigger", "stop_task"])
def test_an_unknown_task_is_answered_with_the_nearest_id(rt, clock, call):
    start(rt)
    rt.schedule("job", "apple")
    clock.advance()
    with pytest.raises(tasc.UnknownTask, match=r"'aple'.*did you mean 'apple'"):
        getattr(rt, call)("job", "aple")


def test_a_taken_name_is_refused_and_its_scheduler_goes_on(rt, clock):
    start(rt)
    subscription = rt.schedule("job", "a")
    with pytest.raises(tasc.InvalidSetting, match="name = 'job'"):
        start(rt)
    clock.advance("1s")
    assert unread(subscription) == [1]


def test_a_class_with_several_schedulers_must_be_named(rt):
    behaviour = start(rt)
    rt.start_scheduler(behaviour, name="twin", interval="1s", timeout="1s")
    with pytest.raises(tasc.UnknownScheduler, match=r"\['job', 'twin'\]"):
        rt.schedule(behaviour, "a")


def test_a_due_time_needs_a_zone(rt):
    start(rt)
    rt.schedule("job", "a")
    with pytest.raises(tasc.InvalidSetting, match="time zone"):
        rt.trigger("job", "a", due=datetime(2025, 1, 1))
