"""The control socket: the node that serves it, the client that asks it, and where it is.

A connection carries one JSON request, and then its replies, one to a line.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import selectors
import socket
import stat
import tempfile
import threading
import time
import weakref
import zlib
from collections.abc import Callable
from pathlib import Path

import msgspec

from supervisors import Actor, Child, Node
from supervisors.lowlevel import Described, after_fork
from tasc.admin.commands import AdminRequest, Replies, answer
from tasc.engine.engine import Engine
from tasc.errors import TascError
from tasc.log import log

Transport = Callable[[AdminRequest], Replies]
"""A way to ask a runtime or a store, be it in this process or behind a socket."""

SEND_TIMEOUT, REPLY_TIMEOUT = 10.0, 10.0
MAX_CLIENTS = 64
MAX_REQUEST_BYTES = 2**20
END_OF_REPLIES = b"null\n"
"""Tells a command that has finished from a runtime that died in the middle of it."""

_servers: weakref.WeakSet[Server] = weakref.WeakSet()
_numbers = itertools.count(1)
_project = ""
"""What the names of this process's default sockets end with, and of those that it looks for."""


class Server:
    """Each client has a thread of its own, so none can hold up the runtime or another client."""

    def __init__(self, engine: Engine, path: Path | None) -> None:
        self._engine = engine
        self.path = new_default_path() if path is None else path.absolute()
        self._listener: socket.socket | None = None
        self._clients: dict[socket.socket, bool] = {}
        """Whether each has sent its request, oldest first."""
        _servers.add(self)

    def child_spec(self) -> Child:
        return Child("control", ControlNode, (self,), evict_after="never")

    def open(self) -> None:
        self._stop_listening()
        self._listener = listener = listen_at(self.path)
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
                    if self._listener is listener:
                        time.sleep(0.05)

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
            client.settimeout(SEND_TIMEOUT)
            try:
                with client.makefile("rb") as stream:
                    line = stream.readline(MAX_REQUEST_BYTES + 1)
                self._clients[client] = True
                if line:
                    self._reply(client, line)
                    client.sendall(END_OF_REPLIES)
            finally:
                self._clients.pop(client, None)

    def _reply(self, client: socket.socket, line: bytes) -> None:
        try:
            if len(line) > MAX_REQUEST_BYTES:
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


def over_socket(path: Path | None, patience: float = REPLY_TIMEOUT) -> Transport:
    """Ask the runtime at `path`, or else the user's only one."""
    _require_unix_sockets()
    address = path or find_the_only_one()

    def ask(request: AdminRequest) -> Replies:
        question = json.dumps(msgspec.to_builtins(request)).encode() + b"\n"
        if len(question) > MAX_REQUEST_BYTES:
            raise TascError("the command is over 1 MiB; send a shorter one")
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(patience)
            try:
                connection.connect(str(address))
                connection.sendall(question)
                with connection.makefile("rb") as stream:
                    for line in stream:
                        if line == END_OF_REPLIES:
                            return
                        yield json.loads(line) if line.strip() else None
            except TimeoutError:
                raise TascError(
                    f"the runtime at {address} gave no answer in {patience:g} s; "
                    "it is frozen or overloaded"
                ) from None
            except (OSError, ValueError) as error:
                problem = getattr(error, "strerror", None) or error
                raise TascError(
                    f"no runtime answers at {address} ({problem}); check that it is running"
                ) from None
        raise TascError(f"the runtime at {address} hung up; check that it is still running")

    return ask


# Where sockets live, and how one is opened and found


def keep_to_project(identity: str) -> None:
    """From now on, another program's runtime is not taken for the only one."""
    global _project
    _project = f"-{zlib.crc32(identity.encode(errors='replace')):08x}"


def _require_unix_sockets() -> None:
    if not hasattr(socket, "AF_UNIX"):
        raise TascError(
            "this platform has no Unix sockets; use `tasc run --repl`, which needs none"
        )


def new_default_path() -> Path:
    folder = _default_folder()
    folder.mkdir(mode=0o700, exist_ok=True)
    _live_sockets(folder)  # It checks the folder, and clears it.
    return folder / f"{os.getpid()}-{next(_numbers)}{_project}.sock"


def find_the_only_one() -> Path:
    folder = _default_folder()
    live = _live_sockets(folder) if folder.exists() else []
    found = [path for path in live if path.stem.endswith(_project)]
    if len(found) == 1:
        return found[0]
    if not found:
        whose = "this project" if _project else "yours"
        raise TascError(
            f"no runtime of {whose} has a socket in {folder}; start one with `tasc run` or "
            "Runtime(control=True), or pass --control PATH"
        )
    choices = "".join(f"\n  --control {path}" for path in found)
    raise TascError(f"{len(found)} runtimes are running; choose one by its process id:{choices}")


def listen_at(path: Path) -> socket.socket:
    """Open a socket that only this user can reach, in place of one that a crash has left."""
    _require_unix_sockets()
    if os.path.lexists(path):
        if not stat.S_ISSOCK(path.lstat().st_mode):
            raise TascError(f"{path} exists and is no socket; choose another control path")
        if _is_served(path):
            raise TascError(f"another runtime is using {path}; choose another control path")
        path.unlink(missing_ok=True)
    listener = socket.socket(socket.AF_UNIX)
    try:
        listener.bind(str(path))
        path.chmod(0o600)  # Before `listen`, until which nobody can connect.
        listener.listen(128)
    except OSError as error:
        listener.close()
        remedy = "choose a path of under 100 bytes, in a folder that you can write to"
        raise TascError(f"cannot open a control socket at {path} ({error}); {remedy}") from None
    return listener


def _default_folder() -> Path:
    _require_unix_sockets()
    return Path(tempfile.gettempdir(), f"tasc-{os.getuid()}")


def _live_sockets(folder: Path) -> list[Path]:
    """Also removes those of processes that are gone."""
    facts = folder.lstat()
    if not stat.S_ISDIR(facts.st_mode) or facts.st_uid != os.getuid() or facts.st_mode & 0o077:
        raise TascError(f"{folder} is not a private folder of yours; remove it, or give a path")
    live = []
    for path in sorted(folder.glob("*-*.sock")):
        if _is_served(path):
            live.append(path)
        elif _has_ended(path.name.partition("-")[0]):  # Else it may be about to listen.
            path.unlink(missing_ok=True)
    return live


def _is_served(path: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(str(path))
        except OSError as error:
            return not isinstance(error, ConnectionRefusedError | FileNotFoundError)
    return True


def _has_ended(pid: str) -> bool:
    with contextlib.suppress(ValueError, PermissionError):
        try:
            os.kill(int(pid), 0)
        except ProcessLookupError:
            return True
    return False
