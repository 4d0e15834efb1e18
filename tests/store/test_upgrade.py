"""A real node of the first release beside nodes of this one."""

import signal
import sys
import uuid

import pytest

import tasc
from tests.cli.programs import Program
from tests.waiting import PATIENCE, eventually

OLD_NODE = """
import sys, tasc
class Counter(tasc.TascBehaviour):
    def run(self, task_id, state):
        return ("continue", [(state or 0) + 1, "old"], (state or 0) + 1)
assert not hasattr(tasc, "Client")
with tasc.Runtime(sys.argv[1], node="old", lease="10m") as rt:
    rt.start_scheduler(Counter, interval="20ms", timeout="1m")
    for count, node in rt.schedule(Counter, "a"):
        print(count, node, flush=True)
"""


class Counter(tasc.TascBehaviour):
    def run(self, task_id, state):
        return ("continue", [(state or 0) + 1, "new"], (state or 0) + 1)


@pytest.fixture(params=["sqlite", "postgres"])
def url(request, sqlite_url):
    """A store of its own, since the format is that of the whole store."""
    is_file = request.param == "sqlite"
    return sqlite_url if is_file else request.getfixturevalue("postgres").new_database()


@pytest.fixture
def old_node(first_release, url):
    return lambda: Program(sys.executable, "-c", OLD_NODE, url, cwd=first_release)


def test_it_hands_over_and_back_and_no_count_is_lost_or_repeated(old_node, url):
    with old_node() as first, tasc.Runtime(url, node="new", lease="10m") as rt:
        first.says("2 old\n")
        rt.start_scheduler(Counter, interval="20ms", timeout="1m", history=5)
        counts = rt.schedule(Counter, "a")
        heard = [counts.get(PATIENCE)]
        first.process.send_signal(signal.SIGINT)
        while heard[-1][1] != "new":
            heard.append(counts.get(PATIENCE))
        with old_node() as second:
            second.says(" new\n")
            rt.stop()
            second.says(" old\n")
            later = [int(line.split()[0]) for line in second.lines]
            assert second.stderr == ""
    for numbers in [count for count, _ in heard], later:
        assert numbers == [*range(numbers[0], numbers[0] + len(numbers))]
    assert later[0] > heard[-1][0]


def test_an_own_schedule_is_refused_while_it_is_live_and_then_keeps_it_out(old_node, url):
    with tasc.Runtime(url, lease="10m") as rt:
        rt.start_scheduler(Counter, interval="1h", timeout="1m")
        with old_node() as old:
            old.says("2 old\n")
            rt.schedule(Counter, "plain").ready(PATIENCE)
            with pytest.raises(tasc.StoreError, match="old"):
                rt.client.reschedule(Counter, "a", cron="@daily")
            with pytest.raises(tasc.StoreError, match="old"):
                rt.schedule(Counter, uuid.uuid4(), cron="@daily").ready(PATIENCE)
        eventually(lambda: "old" not in rt.client.nodes())
        rt.client.reschedule(Counter, "a", cron="@daily")
    with old_node() as late:
        assert late.process.wait(PATIENCE) == 1
        eventually(lambda: "has format 2" in late.stderr)
