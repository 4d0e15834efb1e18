import asyncio
from datetime import datetime

import pytest

import tasc
from tests.tasks.kit import Inbox, ids, start, unread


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


@pytest.mark.parametrize(
    ("schedule", "words"),
    [
        ({"interval": 30}, '"30s"'),
        ({"interval": 5000}, '"5000s"'),
        ({"interval": "1M"}, "minutes or months"),
        ({"cron": "*/90 * * * *"}, "wider than"),
    ],
)
def test_a_tasks_own_schedule_takes_nothing_that_could_be_misread(rt, clock, schedule, words):
    start(rt)
    rt.schedule("job", "a")
    clock.advance()
    for call in (rt.schedule, rt.reschedule):
        with pytest.raises(tasc.InvalidSetting, match=words):
            call("job", "a", **schedule)
    assert rt.task("job", "a").schedule == "every 1s"


def test_a_result_that_looks_like_seconds_is_a_crash(rt, clock):
    start(rt, lambda *_: ("reschedule", 1, 30))
    rt.schedule("job", "a")
    clock.advance("1s")
    task = rt.task("job", "a")
    assert (task.interval, type(task.last_error)) == (1000, tasc.BadResult)
    assert '"30s" for seconds or "30ms"' in str(task.last_error)


def test_a_result_may_hand_back_the_interval_that_init_was_given(rt, clock):
    def init(_id, _args, _state, interval):
        return ("reschedule", interval, interval)

    start(rt, lambda _id, given: ("reschedule", given, given), init=init, interval="30ms")
    rt.schedule("job", "a")
    clock.advance("100ms")
    task = rt.task("job", "a")
    assert (task.interval, task.runs, task.last_error) == (30, 3, None)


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
