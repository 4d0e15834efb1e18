"""Python 3.14 lets an annotation name what does not exist when the program runs."""

import sys
from typing import TYPE_CHECKING

import pytest

import tasc
from supervisors import StateMachine
from tasc.testing import running

if TYPE_CHECKING:
    from decimal import Decimal

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="it evaluates them at once")


def test_a_job_may_have_one_and_its_arguments_are_still_checked():
    rt = tasc.Runtime()

    @rt.job
    def double(price: Decimal) -> Decimal:
        return price * 2

    with running(rt):
        assert double.queue(2).result(20) == 4
        with pytest.raises(tasc.InvalidSetting, match=r"double\(price: Decimal\)"):
            double.queue()


def test_a_task_and_a_behaviour_may_have_one():
    rt = tasc.Runtime()

    @rt.every("1s", name="poll")
    def poll() -> Decimal:
        return 1

    @rt.every("1s", name="count")
    class Count(tasc.TascBehaviour):
        def __init__(self, start: Decimal = 2):
            self.start = start

        def run(self, task_id, state: Decimal):
            return ("continue", self.start, state)

    with running(rt) as clock:
        polls, counts = rt.subscribe("poll"), rt.schedule("count", "a")
        clock.advance("1s")
        assert (polls.get(0), counts.get(0)) == (1, 2)


def test_a_function_that_a_config_names_may_have_one(tmp_path, monkeypatch):
    (tmp_path / "annotated.py").write_text("def poll(price: Decimal): ...")
    (tmp_path / "tasc.toml").write_text(
        '[schedulers.poll]\nfunction = "annotated:poll"\ninterval = "1s"\ntimeout = "1s"\n'
        'tasks = [{ id = "a", args = [1, 2] }]\n'
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(tasc.ConfigError, match="too many positional arguments"):
        tasc.Runtime.from_config(tmp_path / "tasc.toml")


def test_a_state_of_a_machine_may_have_one():
    class Till(StateMachine):
        def init(self):
            return ("ok", "open", 0)

        def open(self, event, data: Decimal):
            return ("keep_state", data)

    Till.start().stop()
