import contextlib
import json
import re
import signal
import sys
from http.client import HTTPConnection

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.cli.programs import EXAMPLES, Program
from tests.waiting import PATIENCE, eventually


@pytest.fixture
def server():
    with Program(sys.executable, EXAMPLES / "websocket_app.py", "0") as running:
        running.says("to quit")
        running.port = int(re.search(r"127\.0\.0\.1:(\d+)", running.stderr)[1])
        yield running


def watch(server, key):
    return connect(f"ws://127.0.0.1:{server.port}/watch/{key}", proxy=None, max_queue=None)


def reading(client):
    return json.loads(client.recv(PATIENCE))


def pollers(server):
    with contextlib.closing(HTTPConnection("127.0.0.1", server.port, PATIENCE)) as connection:
        connection.request("GET", "/pollers")
        return json.load(connection.getresponse())


def test_clients_share_one_poller_for_each_key_which_ends_with_the_last_of_them(server):
    with watch(server, "cpu") as first:
        earliest, latest = reading(first), reading(first)
        assert (earliest["poll"], latest["poll"]) == (1, 2)
        with watch(server, "cpu") as second, watch(server, "disk") as third:
            shared = reading(second)
            while latest["poll"] < shared["poll"]:
                latest = reading(first)
            assert latest == shared
            assert reading(third)["poll"] == 1
            assert pollers(server) == {"cpu": 2, "disk": 1}
        eventually(lambda: pollers(server) == {"cpu": 1})
        assert reading(first)["poll"] == latest["poll"] + 1
    eventually(lambda: pollers(server) == {})

    with pytest.raises(InvalidStatus, match="403"), watch(server, "unknown"):
        pass
    with watch(server, "cpu") as later:
        assert reading(later)["poll"] == 1
        server.signal(signal.SIGINT)
        assert server.wait() == 0
    assert "Application shutdown complete" in server.stderr
    assert "Traceback" not in server.stderr
