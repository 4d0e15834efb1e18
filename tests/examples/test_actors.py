import runpy

import pytest

from tasc.testing import running
from tests.cli.programs import EXAMPLES
from tests.waiting import PATIENCE


@pytest.fixture
def example():
    return lambda name: runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name=name)["rt"]


def test_a_device_raises_one_alarm_each_time_that_it_goes_quiet(example, capsys):
    rt = example("devices")
    with running(rt) as clock:
        for reading in range(5):
            rt.tell("Device", "boiler", reading)
            rt.tell("Device", "fridge", 4.0, once="its only reading")
            clock.advance("4m")
        assert capsys.readouterr().out == "fridge has gone quiet; its last reading was 4.0\n"
        clock.advance("1d")
        assert capsys.readouterr().out == "boiler has gone quiet; its last reading was 4\n"


def test_an_order_ships_once_if_it_is_approved_within_three_days(example, capsys):
    rt = example("approval")

    def ask(order, message):
        return rt.client.ask("Order", order, message, PATIENCE)

    with running(rt) as clock:
        assert [ask(1, "place"), ask(2, "place")] == ["waiting"] * 2
        clock.advance("2d 23h")
        assert [ask(1, "approve"), ask(1, "approve")] == ["approved"] * 2
        clock.advance("1h")
        assert [ask(1, "status"), ask(2, "approve")] == ["approved", "expired"]
    assert capsys.readouterr().out == "order 1 is on its way\n"
