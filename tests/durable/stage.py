"""Handlers for the tests' durable pools."""

from dataclasses import dataclass

import pytest

import tasc
from tests.jobs.kit import aecho, echo, fail, put_off_until, succeed_on, work

on_postgres = pytest.mark.parametrize("url", ["postgres"], indirect=True)
on_sqlite = pytest.mark.parametrize("url", ["sqlite"], indirect=True)

calls = []


@dataclass(frozen=True)
class Order:
    id: int
    item: str = "teapot"


def note(value=None):
    calls.append(value)
    return value


def fail_until_noted(value):
    if "mended" not in calls:
        fail()
    return note(value)


def unstorable(*_):
    calls.append("ran")
    return object()


def key_and_node():
    return [tasc.current().key, tasc.current().node]


HANDLERS = [
    *(aecho, echo, fail, put_off_until, succeed_on, work),
    *(note, fail_until_noted, unstorable, key_and_node),
]
