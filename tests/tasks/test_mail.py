"""Messages to a task, in memory and on both stores."""

import asyncio
import contextlib
import dataclasses
import threading

import pytest

import tasc
from tests.tasks.kit import at, named, unread
from tests.waiting import PATIENCE, eventually


class Box(tasc.TascBehaviour):
    """Keeps what it is told. A few messages are orders."""

    def on_receive(self, task_id, message, items):
        items = items or []
        match message:
            case "show":
                return ("reply", items, items)
            case "crash":
                items.append("half done")
                raise ValueError("boom")
            case "stop":
                return ("stop", items)
            case ("emit", what):
                return ("continue", what, [*items, what])
            case ("timer", interval):
                return ("reschedule", items, interval)
            case ("pass", to, what, *then):
                tasc.current().tell(Box, to, what)
                return self.on_receive(task_id, *then, items) if then else ("continue", items)
            case ("ask", to, what):
                return ("reply", tasc.current().runtime.ask(Box, to, what, PATIENCE), items)
        return ("continue", [*items, message])

    def run(self, task_id, items):
        return ("continue", [*(items or []), tasc.current().due])


@pytest.fixture
def start(rt):
    return lambda behaviour=Box, **settings: rt.start_scheduler(behaviour, timeout="1h", **settings)


@pytest.fixture
def show(rt):
    return lambda task_id="a": rt.ask(Box, task_id, "show", PATIENCE)


def text_of(error):
    return error.text if isinstance(error, tasc.RemoteError) else str(error)


def test_a_first_message_makes_a_detached_task_without_init(rt, start, show):
    class Strict(Box):
        def init(self, *_):
            raise AssertionError

    start(Strict, name="Box")
    rt.tell("Box", 42, "socks")
    assert rt.ask("Box", 42, "shoes", PATIENCE) is None
    assert rt.ask("Box", 42, "show", PATIENCE) == ["socks", "shoes"]
    task = rt.task("Box", 42)
    assert (task.detached, task.next_due, task.schedule) == (True, None, "with no timer")


def test_each_senders_messages_are_handled_once_and_in_order(rt, start, show):
    def send(sender):
        for n in range(60):
            rt.tell(Box, "a", (sender, n))

    start()
    threads = [threading.Thread(target=send, args=[sender]) for sender in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    kept = show()
    assert [[n for who, n in kept if who == sender] for sender in range(3)] == [[*range(60)]] * 3


def test_subscribers_get_what_a_backlog_emits_in_order(rt, start, show, clock):
    start()
    show()
    heard = rt.subscribe(Box, "a", events=True, buffer=None)
    rt.pause(Box, "a")
    for n in range(250):
        rt.tell(Box, "a", ("emit", n))
    clock.advance()
    assert unread(heard) == []
    rt.resume(Box, "a")
    assert show() == [*range(250)]
    clock.advance()
    assert [(each.seq, each.message) for each in unread(heard)] == [(n + 1, n) for n in range(250)]
    assert (len(rt.history(Box, "a", limit=100)), rt.metrics(Box).messages) == (20, 252)


def test_a_timer_runs_once_and_is_kept_moved_or_cleared_by_messages(rt, start, show, clock):
    start()
    for message, wait in [
        (("timer", "10m"), "5m"),
        ("kept", "1h"),
        (("timer", "10m"), "5m"),
        (("timer", "10m"), "1h"),
        (("timer", "10m"), "5m"),
        (("timer", None), "1h"),
    ]:
        rt.tell(Box, "a", message)
        clock.advance(wait)
    assert show() == ["kept", at(600), at(80 * 60)]


def test_a_task_with_a_timer_takes_messages_between_its_runs(rt, start, show, clock):
    start(interval="1m")
    rt.schedule(Box, "a", detached=True)
    rt.tell(Box, "a", "first")
    clock.advance("90s")
    rt.tell(Box, "a", "second")
    clock.advance("30s")
    assert show() == ["first", at(60), "second", at(120)]


def test_a_message_to_no_task_of_a_scheduler_with_a_timer_is_refused_or_dead(rt, start):
    start(interval="1m")
    with pytest.raises(tasc.UnknownTask, match="there is no such task"):
        rt.ask(Box, "nobody", "hello", PATIENCE)
    assert rt.tasks(Box) == []


def test_a_delayed_message_comes_at_its_time_and_a_once_only_once(rt, start, show, clock):
    start()
    rt.tell(Box, "a", "later", delay="1h")
    for message in "first", "repeat":
        rt.tell(Box, "a", message, once=7)
        rt.tell(Box, "b", message, once=7)
        clock.advance("29m")
    assert show() == show("b") == ["first"]
    clock.advance("2m")
    assert show() == ["first", "later"]
    clock.advance("1d")
    rt.tell(Box, "a", "next day", once=7)
    assert show()[2:] == ["next day"]


def test_a_delayed_message_joins_the_back_of_the_line(rt, start, show, clock):
    start()
    show()
    rt.pause(Box, "a")
    rt.tell(Box, "a", "third", delay="2h", once=1)
    rt.tell(Box, "a", "second", delay="1h")
    rt.tell(Box, "a", "first")
    clock.advance("3h")
    rt.tell(Box, "a", "repeat", once=1)
    rt.resume(Box, "a")
    assert show() == ["first", "second", "third"]


def test_an_overdue_timer_comes_between_the_messages_before_and_after_it(rt, start, show, clock):
    start()
    rt.ask(Box, "a", ("timer", "10m"), PATIENCE)
    rt.pause(Box, "a")
    for wait, message in ("1m", "early"), ("1m", "in time"), ("1h", "late"):
        clock.advance(wait)
        rt.tell(Box, "a", message)
    rt.resume(Box, "a")
    assert show() == ["early", "in time", at(600), "late"]


def test_a_message_that_hangs_a_thread_is_not_tried_beside_itself(new_runtime):
    class Hanging(Box):
        def on_receive(self, task_id, message, items):
            if message == "hang":
                tries.append(message)
                may_return.wait(PATIENCE)
            return super().on_receive(task_id, message, items)

    tries, may_return = [], threading.Event()
    with new_runtime() as rt, contextlib.ExitStack() as stack:
        stack.callback(may_return.set)
        rt.start_scheduler(Hanging, timeout="500ms")
        rt.tell(Hanging, "a", "hang")
        assert (rt.ask(Hanging, "a", "show", PATIENCE), tries) == ([], ["hang"])
        assert [letter.message for letter in rt.dead_letters(Hanging)] == ["hang"]


def test_a_task_that_asks_another_of_its_scheduler_lends_its_slot(new_runtime):
    with new_runtime() as rt:
        rt.start_scheduler(Box, timeout="1m", max_concurrency=1)
        rt.tell(Box, "b", "socks")
        for _ in range(3):
            assert rt.ask(Box, "a", ("ask", "b", "show"), PATIENCE) == ["socks"]
        slots = rt._engine.scheduler(Box).executor.slots
        eventually(lambda: (len(slots.free), slots.owed) == (1, 0))


def test_a_message_that_keeps_crashing_is_dead_and_the_next_goes_on(rt, start, show, clock, logs):
    start(evict_after=1)
    for message in "before", "crash", "crash", "after":
        rt.tell(Box, "a", message)
    clock.advance("1s")
    assert show() == ["before", "after"]
    first, second = rt.dead_letters(Box)
    assert (first.task_id, first.message, text_of(first.error)) == ("a", "crash", "boom")
    assert at(0) < first.at < second.at < at(1)
    assert [run.attempt for run in rt.history(Box, "a", failed=True)] == [3, 2, 1] * 2
    assert (rt.dead_letters(Box, "b"), rt.metrics(Box).dead_letters) == ([], 2)
    eventually(lambda: named(logs, "dead_letter"))
    rt.discard(first)
    with pytest.raises(tasc.TascError, match="discarded already"):
        rt.redeliver(first)
    assert [each.id for each in rt.dead_letters(Box, "a")] == [second.id]


def test_a_dead_letter_can_be_delivered_again_and_each_try_has_the_same_key(rt, start, clock):
    keys = []

    class Flaky(Box):
        def on_receive(self, *args):
            keys.append(tasc.current().key)
            return super().on_receive(*args) if len(keys) > 2 else 1 / 0

    start(Flaky, message_retries=1)
    rt.tell(Flaky, "a", "socks")
    clock.advance("1s")
    rt.redeliver(*rt.dead_letters(Flaky))
    clock.advance("1s")
    assert (rt.ask(Flaky, "a", "show", PATIENCE), rt.dead_letters(Flaky)) == (["socks"], [])
    assert keys[0] == keys[1] != keys[-1]


def test_an_ask_raises_the_handlers_error_or_times_out(rt, start, show, clock):
    start(message_retries=0)
    with pytest.raises((ValueError, tasc.RemoteError), match="boom"):
        rt.ask(Box, "a", "crash", PATIENCE)
    clock.advance("1s")
    rt.pause(Box, "a")
    with pytest.raises(TimeoutError, match="may yet handle"):
        rt.ask(Box, "a", "late", 0.01)
    rt.resume(Box, "a")
    assert show() == ["late"]


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (("ask", "a", "show"), "cannot ask itself"),
        (("ask", "b", ("ask", "a", 1)), "waiting for it"),
    ],
)
def test_an_ask_that_could_never_be_answered_fails_at_once(rt, start, message, words):
    start(message_retries=0)
    with pytest.raises(tasc.TascError, match=words):
        rt.ask(Box, "a", message, PATIENCE)


def test_a_task_sends_only_with_a_result_that_counts(rt, start, show, clock):
    start()
    rt.tell(Box, "a", ("pass", "b", "one"))
    rt.tell(Box, "a", ("pass", "b", "never", "crash"))
    rt.tell(Box, "a", ("pass", "b", "two"))
    rt.tell(Box, "a", ("pass", "b", "last", "stop"))
    clock.advance("1s")
    assert show("b") == ["one", "two", "last"]


def test_messages_behind_a_stop_make_the_task_anew(rt, start, show, clock):
    start()
    show()
    rt.pause(Box, "a")
    for message in "old", "stop", "new", "newer":
        rt.tell(Box, "a", message)
    rt.resume(Box, "a")
    assert show() == ["new", "newer"]


def test_stop_task_makes_dead_letters_of_those_that_wait_but_not_later_ones(rt, start, show, clock):
    start()
    show()
    rt.pause(Box, "a")
    rt.tell(Box, "a", "waiting")
    rt.tell(Box, "a", "delayed", delay="1h")
    rt.tell(Box, "unmade", "delayed too", delay="1h")
    rt.stop_task(Box, "a")
    rt.stop_task(Box, "unmade")
    rt.tell(Box, "a", "later")
    clock.advance("2h")
    assert (show(), show("unmade")) == (["later"], [])
    letters = rt.dead_letters(Box)
    assert [letter.message for letter in letters] == ["waiting", "delayed", "delayed too"]
    assert {type(letter.error) for letter in letters} == {tasc.UnknownTask}
    with pytest.raises(tasc.UnknownTask):
        rt.stop_task(Box, "nobody")


@pytest.mark.parametrize("isolation", ["thread", "process", "process_pool"])
def test_it_works_under_every_isolation(new_runtime, isolation):
    with new_runtime() as rt:
        rt.start_scheduler(Box, timeout="1m", isolation=isolation)
        rt.tell(Box, "a", ("pass", "a", "passed", "direct"))
        eventually(lambda: rt.ask(Box, "a", "show", PATIENCE) == ["direct", "passed"])


@dataclasses.dataclass
class Item:
    name: str


def test_a_decorated_coroutine_actor_takes_annotated_classes_from_coroutines(new_runtime):
    seen = []

    @contextlib.contextmanager
    def around(current):
        seen.append((current.task_id, current.attempt))
        yield

    rt = new_runtime(around=[around])

    @rt.actor(name="cart")
    class Cart(tasc.TascBehaviour):
        async def on_receive(self, task_id, message: Item, items):
            await asyncio.sleep(0)
            return ("reply", items, message)

    async def main():
        async with rt:
            await rt.atell(Cart, 1, Item("socks"))
            with pytest.raises(tasc.TascError, match="await aask"):
                rt.ask(Cart, 1, Item("never"), 1)
            return await rt.aask(Cart, 1, Item("shoes"), PATIENCE)

    assert (asyncio.run(main()), seen.count((1, 1)) >= 2) == (Item("socks"), True)


def test_what_cannot_work_is_refused_at_the_call(rt, start):
    class Clock(tasc.TascBehaviour):
        def run(self, task_id, state):
            return "stop"

    class Deaf(tasc.TascBehaviour):
        def on_receive(self, task_id, message, state):
            return ("reschedule", state, "1m")

    start(Clock, interval="1h")
    start(Deaf, message_retries=0)
    start(interval="1h", message_retries=0)
    rt.schedule(Box, "a", detached=True)
    for words, call in [
        ("cannot clear", lambda: rt.ask(Box, "a", ("timer", None), PATIENCE)),
        ("take no messages", lambda: rt.tell(Clock, "a", 1)),
        ("delay", lambda: rt.tell(Deaf, "a", 1, delay=5)),
        ("no run", lambda: start(Deaf, name="other", interval="1h")),
        ("no run", lambda: rt.ask(Deaf, "a", 1, PATIENCE)),
        ("with on_receive", lambda: rt.actor(Clock)),
        ("no timer", lambda: rt.actor(cron="@daily")(Box)),
        ("no scheduler", lambda: rt.tell("Daef", "a", 1)),
    ]:
        with pytest.raises(tasc.TascError, match=words):
            call()


@pytest.mark.in_memory
def test_a_full_mailbox_raises_in_the_sender(rt, start, show, monkeypatch):
    monkeypatch.setattr("tasc.tasks.mail.MAX_MAILBOX", 3)
    start()
    show()
    rt.pause(Box, "a")
    for delay in None, None, "1h":
        rt.tell(Box, "a", "fits", delay=delay)
    with pytest.raises(tasc.BacklogFull, match="3 messages waiting"):
        rt.tell(Box, "a", "too many")


@pytest.mark.in_memory
def test_an_orderly_stop_handles_what_was_told_and_says_what_it_leaves(new_runtime, logs):
    with new_runtime() as rt:
        rt.start_scheduler(Box, timeout="1m")
        heard = rt.subscribe(Box, buffer=None)
        for n in range(500):
            rt.tell(Box, "a", ("pass", "b", ("emit", n)))
        rt.tell(Box, "a", "never", delay="1h")
    assert [heard.get(0) for _ in range(500)] == [*range(500)]
    assert [entry["count"] for entry in named(logs, "messages_abandoned")] == [1]


@pytest.mark.in_memory
@pytest.mark.parametrize("is_replaced", [True, False])
def test_a_tasks_message_finds_its_scheduler_when_it_is_sent(rt, start, clock, logs, is_replaced):
    class Sender(tasc.TascBehaviour):
        def on_receive(self, task_id, message, state):
            tasc.current().tell(Box, "a", message)
            rt.stop_scheduler(Box)
            if is_replaced:
                start()
            return ("continue", state)

    start()
    start(Sender)
    rt.ask(Sender, "s", "money", PATIENCE)
    assert len(named(logs, "messages_abandoned")) == (0 if is_replaced else 1)
    if is_replaced:
        assert rt.ask(Box, "a", "show", PATIENCE) == ["money"]


@pytest.mark.in_memory
def test_a_message_revives_an_evicted_actor_with_its_state(rt, start, show, clock):
    class Failing(Box):
        def run(self, task_id, items):
            raise ValueError("boom")

    start(Failing, name="Box", evict_after=1)
    for message in "kept", ("timer", "1m"):
        rt.tell("Box", "a", message)
    clock.advance("2m")
    assert rt.task("Box", "a").status == "evicted"
    assert rt.ask("Box", "a", "show", PATIENCE) == ["kept"]
