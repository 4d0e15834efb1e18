"""The classes in a function's annotations need no `types`."""

import dataclasses

import pydantic
import pytest

import tasc
from tasc.testing import running


class Order(pydantic.BaseModel):
    number: int


@pytest.fixture
def ship():
    def ship(order: Order) -> "Label":
        return Label(order.number)

    return ship


@dataclasses.dataclass
class Label:
    number: int


@pytest.fixture
def rt(sqlite_url):
    return tasc.Runtime(sqlite_url)


def test_a_job_takes_and_gives_them_also_from_a_client_that_knows_none(rt, sqlite_url, ship):
    rt.job(ship)
    with running(rt) as clock, tasc.Client(sqlite_url) as client:
        own = ship.queue(Order(number=7))
        by_name = client.pool("default").queue(ship, (Order(number=8),))
        clock.advance()
        assert (own.result(0), rt.pool("default").job(by_name.id).result(0)) == (Label(7), Label(8))


def test_a_result_of_a_class_that_nothing_names_is_kept(rt):
    make = rt.job(lambda: Order(number=7))
    with running(rt) as clock:
        job = make.queue()
        clock.advance()
        assert job.result(0) == Order(number=7)


def test_a_scheduler_and_its_client_take_them(rt, ship):
    rt.every("1m")(ship)
    with running(rt) as clock:
        labels = rt.subscribe(ship)
        rt.client.schedule(ship, "a", [Order(number=7)])
        clock.advance("1m")
        assert (labels.get(0), rt.client.task(ship, "a").state) == (Label(7), [Order(number=7)])
