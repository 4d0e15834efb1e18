"""Where control sockets live, and how one is opened and found."""

import contextlib
import itertools
import os
import socket
import stat
import tempfile
import zlib
from pathlib import Path

from tasc.errors import TascError

MAX_REQUEST_BYTES = 2**20
END_OF_REPLIES = b"null\n"
"""Tells a command that has finished from a runtime that died in the middle of it."""

_numbers = itertools.count(1)
_project = ""
"""What the names of this process's default sockets end with, and of those that it looks for."""


def keep_to_project(identity: str) -> None:
    """From now on, another program's runtime is not taken for the only one."""
    global _project
    _project = f"-{zlib.crc32(identity.encode(errors='replace')):08x}"


def require_unix_sockets() -> None:
    if not hasattr(socket, "AF_UNIX"):
        raise TascError(
            "this platform has no Unix sockets; use `tasc run --repl`, which needs none"
        )


def new_default_path() -> Path:
    folder = _default_folder()
    folder.mkdir(mode=0o700, exist_ok=True)
    _live_sockets(folder)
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


def listen(path: Path) -> socket.socket:
    """Open a socket that only this user can reach, in place of one that a crash has left."""
    require_unix_sockets()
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
    require_unix_sockets()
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
