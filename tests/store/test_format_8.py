"""`format_8.sql` is a dump of the store that `fill` left. Later releases must go on with it."""

import contextlib
import sqlite3
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

import tasc
from tasc.testing import ManualClock

START = "2025-01-01T00:00Z"


@dataclass
class Order:
    total: Decimal


@contextlib.contextmanager
def shop(url, clock, calls):
    rt = tasc.Runtime(url, clock=clock, node="a")

    @rt.job(name="refund")
    def refund(payment):
        calls.append(("refund", payment))

    @rt.job(name="note")
    def note(value: Order | str) -> Order | str:
        calls.append(value)
        return value

    @rt.job(name="charge", undo=refund)
    def charge():
        return "payment"

    @rt.job(name="export", retries=1, backoff="10m")
    def export():
        if tasc.current().progress is None:
            tasc.current().save_progress((1, 2))
        else:
            calls.append(tasc.current().progress)
        raise ValueError("no room")

    @rt.actor(name="Cart", message_retries=0)
    class Cart(tasc.TascBehaviour):
        def on_receive(self, task_id, message, items):
            items = [*(items or []), message.upper()]
            return ("reply", items, items)

    class Count(tasc.TascBehaviour):
        def run(self, task_id, count):
            return ("continue", (count or 0) + 1)

    with rt:
        rt.start_scheduler(Count, interval="1h", timeout="1m")
        yield rt


def fill(url):
    clock = ManualClock(START)
    with shop(url, clock, []) as rt:
        rt.schedule("Count", ("tokyo", 1), detached=True, cron="0 9 * * *", timezone="Asia/Tokyo")
        rt.schedule("Count", "hourly", detached=True)
        for message in "socks", 7:
            rt.tell("Cart", 42, message)
        clock.advance("1h")
        rt.pause("Cart", 42)
        rt.tell("Cart", 42, "shoes")
        rt.tell("Cart", 42, "hat", delay="1h")
        pool = rt.pool("default")
        pool.queue("note", (Order(Decimal("9.50")),), once="order", retention="30d")
        with pool.group("undo", key="saga") as group:
            group.queue("export", after=(group.queue("charge"),))
        clock.advance()
        pool.pause()
        for text in "first", "second":
            pool.queue("note", (text,), partition="acme")
            pool.queue("note", (f"{text} edit",), key="page", debounce="30m")


def test_a_store_of_format_8_goes_on_whole(tmp_path, sqlite_url):
    with contextlib.closing(sqlite3.connect(tmp_path / "tasc.db")) as db:
        db.executescript(Path(__file__).with_name("format_8.sql").read_text())
    clock, calls = ManualClock("2025-01-01T01:01Z"), []
    with shop(sqlite_url, clock, calls) as rt:
        pool = rt.pool("default")
        assert pool.queue("note", ("a repeat",), once="order").result(0) == Order(Decimal("9.50"))
        assert [letter.message for letter in rt.dead_letters("Cart")] == [7]
        assert [run.outcome for run in rt.history("Count", "hourly")] == ["ok"]
        clock.advance()
        assert (calls, rt.task("Cart", 42).state) == ([], ["SOCKS"])
        pool.resume()
        rt.resume("Cart", 42)
        clock.advance("23h")
        assert calls == ["first", "second", (1, 2), ("refund", "payment"), "second edit"]
        assert rt.task("Cart", 42).state == ["SOCKS", "SHOES", "HAT"]
        assert {task.task_id: task.state for task in rt.tasks("Count")} == {
            "hourly": 24,
            ("tokyo", 1): 1,
        }
