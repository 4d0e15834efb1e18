"""The control socket. A connection carries one JSON request, and its replies one to a line."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import selectors
import socket
import threading
import time
import weakref
from pathlib import Path

import msgspec

from supervisors import Actor, Child, Node
from supervisors.lowlevel import Described, after_fork
from tasc.admin.commands import AdminRequest, answer
from tasc.console import sockets
from tasc.engine.engine import Engine
from tasc.log import log

REPLY_TIMEOUT = 10.0
MAX_CLIENTS = 64

_servers: weakref.WeakSet[Server] = weakref.WeakSet()


class Server:
    """Each client has a thread of its own, so none can hold up the runtime or another client."""

    def __init__(self, engine: Engine, path: Path | None) -> None:
        self._engine = engine
        self.path = sockets.new_default_path() if path is None else path.absolute()
        self._listener: socket.socket | None = None
        self._clients: dict[socket.socket, bool] = {}
        """Whether each has sent its request, oldest first."""
        _servers.add(self)

    def child_spec(self) -> Child:
        return Child("control", ControlNode, (self,), evict_after="never")

    def open(self) -> None:
        self._stop_listening()
        self._listener = listener = sockets.listen(self.path)
        threading.Thread(
            target=self._accept, args=(listener,), name="tasc-control", daemon=True
        ).start()

    def close(self) -> None:
        self._stop_listening()
        for client in list(self._clients):
            _hang_up(client)

    def close_inherited(self) -> None:
        """In a forked child. Else a dead parent's socket would seem served while it lives."""
        for connection in filter(None, (self._listener, *self._clients)):
            connection.close()

    def _stop_listening(self) -> None:
        listener, self._listener = self._listener, None
        if listener is not None:
            self.path.unlink(missing_ok=True)
            _hang_up(listener)

    def _accept(self, listener: socket.socket) -> None:
        # Not `accept` with a timeout, which on Linux spins for all of it once it is hung up.
        with listener, selectors.DefaultSelector() as selector:
            listener.setblocking(False)
            selector.register(listener, selectors.EVENT_READ)
            while self._listener is listener:
                try:
                    if selector.select(0.5):  # Not every platform wakes it at a hang-up.
                        self._admit(listener.accept()[0])
                except (OSError, RuntimeError):  # Hung up, or out of descriptors or threads.
                    time.sleep(0.05 * (self._listener is listener))

    def _admit(self, client: socket.socket) -> None:
        clients = self._clients.copy()
        if len(clients) >= MAX_CLIENTS:  # The longest silent one makes room.
            oldest = min(clients, key=clients.__getitem__)
            self._clients.pop(oldest, None)
            _hang_up(oldest)
        self._clients[client] = False
        threading.Thread(
            target=self._serve, args=(client,), name="tasc-client", daemon=True
        ).start()

    def _serve(self, client: socket.socket) -> None:
        with client, contextlib.suppress(OSError):
            client.settimeout(REPLY_TIMEOUT)
            try:
                with client.makefile("rb") as stream:
                    line = stream.readline(sockets.MAX_REQUEST_BYTES + 1)
                self._clients[client] = True
                if line:
                    self._reply(client, line)
                    client.sendall(sockets.END_OF_REPLIES)
            finally:
                self._clients.pop(client, None)

    def _reply(self, client: socket.socket, line: bytes) -> None:
        try:
            if len(line) > sockets.MAX_REQUEST_BYTES:
                raise ValueError("it is over 1 MiB")
            request = msgspec.json.decode(line, type=AdminRequest)
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            remedy = 'send one line such as {"command": "tree", "argument": ""}'
            _send(client, {"ok": False, "error": f"bad request ({error}); {remedy}"})
            return
        with contextlib.closing(answer(self._engine, request)) as replies:
            for reply in replies:
                _send(client, reply)


class ControlNode(Actor, Described):
    """Opens the socket afresh at each start. Clients that are connected go on."""

    registered = False

    def __init__(self, server: Server) -> None:
        super().__init__()
        self._server = server

    def on_start(self) -> None:
        self._server.open()
        log.info("control_socket_opened", path=str(self._server.path))

    def describe(self, node: Node, limit: int | None) -> Node:
        return dataclasses.replace(node, detail=str(self._server.path))


def _send(client: socket.socket, reply: object) -> None:
    """No reply is an empty line, which finds out whether the client is still there."""
    client.sendall(b"\n" if reply is None else json.dumps(reply).encode() + b"\n")


def _hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


def _close_in_forked_child() -> None:
    for server in _servers:
        server.close_inherited()


after_fork(_close_in_forked_child)
