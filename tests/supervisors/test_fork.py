import os

import pytest

from tests.supervisors.stage import run_python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def test_a_forked_child_gets_a_working_pool_and_timers_and_none_of_its_parents():
    result = run_python("""
        import os, signal, sys, threading
        from supervisors import *

        class Setter(Actor):
            def on_receive(self, event):
                event.set()

        def exercise():
            root = Supervisor.start([Child("a", Setter)])
            root.child("a").tell("a crash")
            send_after(0.001, root.child("a"), fired := threading.Event())
            assert fired.wait(10)
            return root

        root = exercise()
        send_after(3600, root.child("a"), "the parent's")
        if os.fork() == 0:
            signal.alarm(15)
            assert len(ActorSystem.default().timers) == 0
            exercise().stop()
            sys.exit(0)  # The parent's tree must not hold this process open.
        print(os.wait()[1], root.count_children().active)
        root.stop()
    """)
    assert result.stdout == "0 1\n", result.stderr


def test_a_fork_waits_for_a_lock_that_the_child_would_never_get():
    result = run_python("""
        import os, signal, threading
        from supervisors import *
        from supervisors.actors.lifetime import creation_lock

        held, forking = threading.Event(), threading.Event()

        def hold():
            with creation_lock:
                held.set()
                forking.wait()

        os.register_at_fork(before=forking.set)
        threading.Thread(target=hold).start()
        held.wait()
        if os.fork() == 0:
            signal.alarm(15)
            os._exit(0 if Actor.start().stop() else 1)
        print(os.wait()[1])
    """)
    assert result.stdout == "0\n", result.stderr


def test_a_child_starts_actors_though_another_thread_was_in_pykkas_registry():
    result = run_python("""
        import os, signal, threading, pykka
        from supervisors import *

        held, forked = threading.Event(), threading.Event()

        def hold():
            with pykka.ActorRegistry._actor_refs_lock:
                held.set()
                forked.wait()

        threading.Thread(target=hold).start()
        held.wait()
        if os.fork() == 0:
            signal.alarm(15)
            os._exit(0 if Actor.start().stop() else 1)
        forked.set()
        print(os.wait()[1])
    """)
    assert result.stdout == "0\n", result.stderr
