import gc
import weakref

import pytest

from supervisors import Child
from supervisors.lowlevel import cell_of
from tests.supervisors.stage import Boom, Pooled, boom, itself, logged, run_python


@pytest.mark.parametrize(
    ("start", "event"),
    [
        ("ref = root = Pooled.start()", "actor_crashed"),
        ("root = Supervisor.start([Child('a', Pooled)]); ref = root.child('a')", "child_crashed"),
        ("root = Supervisor.start([Child('a', Threaded)]); ref = root.child('a')", "child_crashed"),
    ],
)
def test_with_no_logging_set_up_a_crash_reaches_stderr_once(start, event):
    result = run_python(f"""
        import pykka
        from supervisors import *
        class Crashes:
            def on_receive(self, message):
                if message == "crash":
                    raise ValueError("bad \\x1b[2J price")
        class Pooled(Crashes, Actor): pass
        class Threaded(Crashes, pykka.ThreadingActor): pass
        {start}
        ref.tell("crash")
        if ref is not root:
            ref.ask("restarted")
        root.stop()
    """)
    assert result.stdout == ""
    assert result.stderr.startswith(event)
    assert result.stderr.count("Traceback") == 1
    assert "\x1b" not in result.stderr


def test_a_thousand_unregistered_children_that_crash_together_do_not_flood_the_log(pooled, caplog):
    class Hidden(Pooled):
        registered = False

    root = pooled.dynamic(*(Child(n, Hidden, (pooled, n), evict_after=5) for n in range(1000)))
    for number in range(1000):
        root.child(number).tell(boom)
    pooled.advance(10)
    assert len(caplog.records) == 11
    assert "count=990" in logged(caplog, "log_events_suppressed")[0].getMessage()


class Heavy:
    def __call__(self, _actor):
        local = self
        raise Boom(type(local))


def test_a_kept_crash_does_not_keep_the_message_or_the_actor_alive(stage):
    root = stage.supervise("a")
    message = Heavy()
    watched = [weakref.ref(message), weakref.ref(root.child("a").ask(itself))]
    stage.tell(root, "a", message)
    del message
    gc.collect()
    assert root.tree()["a"].last_error.startswith("Boom")
    assert [each() for each in watched] == [None, None]


def test_a_kept_crash_in_a_dispatched_call_does_not_keep_its_argument_alive(pooled):
    root = pooled.supervise("a")
    cell, argument = cell_of(root.child("a").ask(itself)), Heavy()
    watched = weakref.ref(argument)
    pooled.settle()
    cell.dispatch(lambda actor, heavy: heavy(actor), argument)
    del argument
    assert pooled.take() == ["fail a", "start a"]
    gc.collect()
    assert watched() is None
