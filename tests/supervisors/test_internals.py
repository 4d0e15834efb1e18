"""Pins what `pykka_compat` takes from pykka's private side."""

import ast
import queue
import sys
import threading
from pathlib import Path

import pykka
import pytest
from pykka._envelope import Envelope
from pykka.messages import ProxyCall, ProxyGetAttr, ProxySetAttr, _ActorStop

from supervisors.actors import pykka_compat
from tests.supervisors.stage import Boom, Threaded, boom, exit_thread, itself
from tests.waiting import PATIENCE, eventually

PINNED = {
    "_ActorStop",
    "_actor_loop",
    "_actor_loop_teardown",
    "_actor_refs",
    "_actor_refs_lock",
    "_actor_weakref",
    "_get_hook",
    "_handle_failure",
    "_handle_receive",
    "_start_actor_loop",
    "_stop",
}


def test_every_private_name_in_the_module_is_pinned_here():
    nodes = list(ast.walk(ast.parse(Path(pykka_compat.__file__).read_text())))
    names = {getattr(node, "attr", None) or getattr(node, "name", None) or "" for node in nodes}
    ours = {"_actor", "_launch", "__traceback__"}
    assert {name for name in names if name.startswith("_")} - ours == PINNED


def test_a_new_kind_of_actor_has_three_hooks_to_fill_in():
    hooks = {"_create_actor_inbox", "_create_future", "_start_actor_loop"}
    assert pykka.Actor.__abstractmethods__ == hooks


def test_refs_and_proxies_put_envelopes_of_known_messages_in_a_plain_queue(threaded):
    actor = Threaded(threaded, "a")
    ref, inbox = actor.actor_ref, actor.actor_inbox
    ref.proxy().double.defer(1)
    reply = ref.proxy().name
    actor.stop()
    assert type(inbox) is queue.Queue
    assert Envelope.__slots__ == ["message", "reply_to"]
    assert [(type(each), each.message, each.reply_to) for each in list(inbox.queue)[:2]] == [
        (Envelope, ProxyCall(("double",), (1,), {}), None),
        (Envelope, ProxyGetAttr(("name",)), reply),
    ]
    assert type(inbox.queue[2].message) is _ActorStop


def test_no_kind_of_protocol_message_is_unknown():
    kinds = {each for each in vars(pykka.messages).values() if isinstance(each, type)}
    ours = {each for each in kinds if each.__module__ == "pykka.messages"}
    assert ours == pykka_compat.PROTOCOL_MESSAGES


def test_handle_receive_serves_proxies_and_on_receive(threaded):
    actor = Threaded(threaded, "a")
    actor._handle_receive(ProxySetAttr(("name",), "b"))
    assert actor._handle_receive(ProxyGetAttr(("name",))) == "b"
    assert actor._handle_receive(ProxyCall(("double",), (2,), {})) == 4
    assert actor._handle_receive("plain") == "plain"
    assert actor._handle_receive(pykka_compat.NO_OP) == actor.actor_urn


def test_a_ref_finds_its_actor_through_a_weak_reference(threaded):
    actor = Threaded(threaded, "a")
    assert actor.actor_ref._actor_weakref() is actor


def test_a_future_keeps_its_hook_in_get_hook():
    future = pykka.Future()
    assert future._get_hook is None
    future.set_get_hook(itself)
    assert future._get_hook is itself


def test_the_registry_is_a_locked_list_that_stop_all_reads_backwards(threaded):
    refs = [threaded.alone(name) for name in "ab"]
    with pykka.ActorRegistry._actor_refs_lock:
        assert pykka.ActorRegistry._actor_refs[-2:] == refs
    pykka.ActorRegistry.stop_all()
    assert [each for each in threaded.events if "stop" in each] == ["stop b", "stop a"]


def test_start_actor_loop_starts_a_thread_whose_target_is_the_actor_loop(threaded):
    actor = Threaded(threaded, "a")
    actor._start_actor_loop()
    thread = actor.actor_ref.ask(lambda _actor: threading.current_thread())
    target = thread._target
    actor.actor_ref.stop()
    assert target == actor._actor_loop


def test_the_loop_passes_a_crash_to_handle_failure(threaded):
    actor, seen = threaded.alone("a").ask(itself), []
    actor._handle_failure = lambda *exc_info: seen.append(exc_info[0])
    actor.actor_ref.tell(boom)
    assert eventually(lambda: seen) == [Boom]


def test_the_loop_calls_stop_while_it_handles_sys_exit_and_holds_the_envelope(threaded):
    actor, seen = threaded.alone("a").ask(itself), []
    stop = actor._stop

    def note():
        seen.append(sys.exception().__traceback__.tb_frame.f_locals["envelope"].message)
        stop()

    actor._stop = note
    actor.actor_ref.tell(exit_thread)
    assert eventually(lambda: seen) == [exit_thread]


def test_actor_loop_teardown_fails_the_asks_that_are_left(threaded):
    actor = Threaded(threaded, "a")
    reply = actor.actor_ref.ask("left", block=False)
    actor._actor_loop_teardown()
    with pytest.raises(pykka.ActorDeadError):
        reply.get(timeout=PATIENCE)
