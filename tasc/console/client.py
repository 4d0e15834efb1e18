"""Asking a runtime, be it in this process or behind a control socket."""

import json
import socket
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

import msgspec

from tasc.admin.commands import AdminRequest
from tasc.console import sockets
from tasc.errors import TascError

REPLY_TIMEOUT = 10.0

Replies = Generator[dict[str, Any] | None, None, None]
"""`None` is a sign of life from a command that is still at work."""
Transport = Callable[[AdminRequest], Replies]


def over_socket(path: Path | None, patience: float = REPLY_TIMEOUT) -> Transport:
    """Ask the runtime at `path`, or else the user's only one."""
    sockets.require_unix_sockets()
    address = path or sockets.find_the_only_one()

    def ask(request: AdminRequest) -> Replies:
        question = json.dumps(msgspec.to_builtins(request)).encode() + b"\n"
        if len(question) > sockets.MAX_REQUEST_BYTES:
            raise TascError("the command is over 1 MiB; send a shorter one")
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(patience)
            try:
                connection.connect(str(address))
                connection.sendall(question)
                with connection.makefile("rb") as stream:
                    for line in stream:
                        if line == sockets.END_OF_REPLIES:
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
