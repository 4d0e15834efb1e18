import contextlib
import json
import socket
import stat

import pytest

import tasc
from tasc.admin.commands import AdminRequest
from tasc.console import control as server
from tasc.console import control as sockets
from tasc.console.control import over_socket
from tests.console.stage import Operator
from tests.waiting import PATIENCE, eventually


@pytest.fixture
def connect(operator):
    def connect():
        connection = opened.enter_context(socket.socket(socket.AF_UNIX))
        connection.settimeout(PATIENCE)
        connection.connect(str(operator.path))
        return connection

    with contextlib.ExitStack() as opened:
        yield connect


def first_reply(connection):
    with connection.makefile("rb") as stream:
        return json.loads(stream.readline())


def test_a_runtime_opens_no_socket_unless_asked(folder):
    with tasc.Runtime():
        assert list(folder.iterdir()) == []


def test_the_socket_is_private_is_found_unaided_and_goes_with_its_runtime():
    with tasc.Runtime(node="only", control=True):
        path = sockets.find_the_only_one()
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
        assert Operator(None)("health")["node"] == "only"
    assert not path.exists()
    with pytest.raises(tasc.TascError, match="no runtime of yours"):
        over_socket(None)


def test_of_two_runtimes_the_user_must_choose():
    with (
        tasc.Runtime(control=True),
        tasc.Runtime(control=True),
        pytest.raises(tasc.TascError, match=r"2 runtimes.*(\n  --control .*){2}"),
    ):
        over_socket(None)


def test_a_folder_that_others_can_enter_is_refused():
    sockets.new_default_path().parent.chmod(0o755)
    with pytest.raises(tasc.TascError, match="not a private folder"):
        tasc.Runtime(control=True).start()


def test_a_socket_that_a_crash_has_left_is_replaced(folder):
    sockets.listen_at(folder / "left").close()
    with tasc.Runtime(control=folder / "left"):
        assert Operator(folder / "left")("health")["healthy"]


def test_a_path_that_cannot_be_used_is_refused_and_left_alone(folder, operator):
    (folder / "notes").write_text("precious")
    problems = {"control": "another runtime", "notes": "is no socket", "x" * 200: "under 100 bytes"}
    for name, problem in problems.items():
        with pytest.raises(tasc.TascError, match=problem):
            tasc.Runtime(control=folder / name).start()
    assert (folder / "notes").read_text() == "precious"
    assert operator("health")["healthy"]


def test_a_platform_without_unix_sockets_is_pointed_to_run_repl(monkeypatch):
    monkeypatch.delattr(socket, "AF_UNIX")
    for attempt in (lambda: over_socket(None), tasc.Runtime(control=True).start):
        with pytest.raises(tasc.TascError, match="use `tasc run --repl`"):
            attempt()


@pytest.mark.parametrize(
    "line", [b"", b"\xff\x00", b"[1]", b'{"command": 1}', b'{"x": ' + b"[" * 50_000], ids=len
)
def test_rubbish_is_answered_with_the_right_form(operator, connect, line):
    (client := connect()).sendall(line + b"\n")
    assert 'send one line such as {"command"' in first_reply(client)["error"]
    assert operator("health")["healthy"]


def test_more_than_a_mebibyte_is_refused(operator, connect):
    (client := connect()).sendall(b"x" * (2**20 + 1))
    assert "over 1 MiB" in first_reply(client)["error"]
    with pytest.raises(tasc.TascError, match="over 1 MiB"):
        operator("inspect " + "x" * 2**21)
    assert operator("health")["healthy"]


def test_clients_that_stall_make_room_and_disturb_no_other(clock, operator, connect):
    replies = operator.tail("-n 1 counter/a")
    stalled = [connect() for _ in range(server.MAX_CLIENTS + 5)]
    stalled[-1].sendall(b'{"command": "tr')
    assert operator("health")["healthy"]
    assert stalled[0].recv(1) == b""
    clock.advance("1s")
    assert [reply["message"] for reply in replies] == [0]


def test_a_client_that_stops_reading_holds_up_no_task(rt, clock, operator, connect):
    (client := connect()).sendall(b'{"command": "tail", "argument": "counter"}\n')
    assert client.recv(1) == b"\n"
    for number in range(99):
        rt.schedule("counter", number, detached=True)
    clock.advance("50s")
    assert operator("metrics")["metrics"][0]["runs"] == 5000


def test_a_client_that_vanishes_leaves_no_subscription(rt, connect):
    listeners = rt._started_engine.scheduler("counter").joins.listeners
    (client := connect()).sendall(b'{"command": "tail", "argument": "counter"}\n')
    eventually(lambda: listeners)
    client.close()
    eventually(lambda: not listeners)


def test_a_tail_outlasts_a_kill_of_the_control_node(clock, operator):
    replies = operator.tail("-n 1 counter/a")
    operator("kill control")
    clock.advance("1s")
    assert [reply["message"] for reply in replies] == [0]


def test_a_runtime_that_gives_no_answer_is_called_frozen(folder):
    with sockets.listen_at(folder / "deaf"), pytest.raises(tasc.TascError, match="frozen"):
        list(over_socket(folder / "deaf", patience=0.05)(AdminRequest("health")))
