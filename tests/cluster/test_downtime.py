"""Each node's wall clock starts at the time that the test gives it."""

from datetime import datetime, timedelta

import pytest

import tasc
from tests.waiting import eventually

pytestmark = pytest.mark.slow

ROUNDING = timedelta(milliseconds=100)  # An interval passes through the monotonic clock.


def start(cluster, now, schedule, tasks=("t",)):
    return cluster.start("a", now=str(now), schedule=schedule, tasks=[], detached=tasks).ready()


def next_due(node, task="t"):
    return datetime.fromisoformat(node.task(task).next_due)


def test_a_daily_run_missed_by_every_node_is_made_once_and_a_new_task_waits_for_tomorrow(cluster):
    daily, six = {"cron": "0 6 * * *"}, datetime.fromisoformat("2031-05-06T06:00Z")
    start(cluster, six - timedelta(minutes=1), daily).kill()

    late = start(cluster, six + timedelta(minutes=3), daily, ["t", "new"])
    # Ask the store, since the late run can end before the node has subscribed.
    with tasc.Client(cluster.url, namespace=cluster.namespace) as client:
        eventually(lambda: client.history("Counter", "t"))
    eventually(lambda: next_due(late) == six + timedelta(days=1))
    assert next_due(late, "new") == six + timedelta(days=1)
    late.kill()

    later = start(cluster, six + timedelta(minutes=4), daily, ["t", "new"])
    assert next_due(later) == next_due(later, "new") == six + timedelta(days=1)
    later.stop()
    runs = [run for node in cluster.nodes for run in node.said("ran")]
    assert [(run.task, datetime.fromisoformat(run.due)) for run in runs] == [("t", six)]


def test_an_hourly_interval_keeps_its_due_time_across_restarts(cluster):
    hourly, ten = {"interval": "1h"}, datetime.fromisoformat("2031-05-06T10:00Z")
    first = start(cluster, ten, hourly)
    due = next_due(first)
    assert f"{due:%H:%M}" == "11:00"
    first.stop()

    early = start(cluster, due - timedelta(minutes=5), hourly)
    assert abs(next_due(early) - due) < ROUNDING
    early.stop()
    assert first.said("ran") == early.said("ran") == []

    punctual = start(cluster, due - timedelta(milliseconds=500), hourly)
    assert abs(datetime.fromisoformat(punctual.says("ran").due) - due) < ROUNDING
    eventually(lambda: f"{next_due(punctual):%H:%M}" == "12:00")
