import functools
from collections.abc import Coroutine

import pytest

import tasc
from tests.schedules.stage import unread


def add(a, b=0):
    return a + b


async def add_later(a, b=0):
    return a + b


async def add_much_later(a, b=0):
    return add_later(a, b)


class Adder:
    async def __call__(self, a, b):
        return a + b


class Wrapped(Coroutine):
    """A coroutine that no `async def` made, as compiled code and some HTTP clients return."""

    def __init__(self, *args):
        self.inner = add_later(*args)

    def send(self, value):
        return self.inner.send(value)

    def throw(self, error):
        return self.inner.throw(error)

    def __await__(self):
        return self.inner.__await__()


def start(rt, function, args=(), **settings):
    name = rt.start_scheduler(tasc.periodic(function), interval="1s", timeout="1s", **settings)
    return rt.schedule(name, "a", args)


@pytest.mark.parametrize("isolation", ["pool", "thread"])
@pytest.mark.parametrize(
    "function",
    [
        add,
        add_later,
        add_much_later,
        functools.partial(add_later),
        lambda a, b: add_later(a, b),
        Adder(),
        Wrapped,
    ],
)
def test_every_kind_of_function_is_run_to_its_end(rt, clock, function, isolation):
    sums = start(rt, function, [1, 2], isolation=isolation)
    clock.advance("2s")
    assert unread(sums) == [3, 3]


def test_every_result_but_none_is_emitted_as_it_is(rt, clock):
    results = start(rt, iter([0, None, "stop", False, ("stop", 1)]).__next__)
    clock.advance("5s")
    assert unread(results) == [0, "stop", False, ("stop", 1)]


def test_a_mapping_gives_keyword_arguments(rt, clock):
    sums = start(rt, add, {"b": "b", "a": "a"})
    clock.advance("1s")
    assert unread(sums) == ["ab"]


def test_a_joiner_with_args_replaces_them_and_one_without_keeps_them(rt, clock):
    sums = start(rt, add, [1])
    rt.schedule("add", "a")
    clock.advance("1s")
    rt.schedule("add", "a", [2])
    clock.advance("1s")
    assert unread(sums) == [1, 2]


def test_args_that_are_no_list_fail_the_schedule(rt):
    with pytest.raises(tasc.InitFailed, match=r"such as \['text'\]"):
        start(rt, add, "text").ready(20)


def test_the_scheduler_is_named_after_the_function_inside_a_partial(rt):
    behaviour = tasc.periodic(functools.partial(add, 1))
    assert rt.start_scheduler(behaviour, interval="1s", timeout="1s") == "add"


def generator():
    yield


@pytest.mark.parametrize(
    ("function", "remedy"),
    [(3, "without calling it"), (generator, "use return"), (tasc.periodic(add), "a behaviour")],
)
def test_what_would_never_be_run_is_refused(function, remedy):
    with pytest.raises(tasc.InvalidSetting, match=remedy):
        tasc.periodic(function)
