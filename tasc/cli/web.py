"""`tasc web`, and what `tasc run --web` shares with it."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from supervisors.lowlevel import log_queue
from tasc.admin.sources import Source
from tasc.cli import logs
from tasc.cli.targets import open_working_store
from tasc.engine.signals import Signals
from tasc.settings import options
from tasc.values.jsonable import to_json

if TYPE_CHECKING:
    from tasc.web.server import WebServer


def serve_store(store: str, namespace: str, listen: str, read_only: bool) -> None:
    logs.send_to_stderr()
    stored = open_working_store(store, namespace)
    server = open_server("--listen", listen, lambda: stored, read_only)
    with Signals() as signals:
        start(server, as_json=False)
        signals.wait_for_stop()
        server.close()
    log_queue.flush()


def open_server(flag: str, text: str, source: Callable[[], Source], read_only: bool) -> "WebServer":
    def read(value: object) -> options.Address:
        options.need_extra("web", "starlette", "jinja2", "uvicorn")
        return options.address(f"127.0.0.1:{value}" if text.isdecimal() else value)

    address = options.read_one(flag, text, read)
    from tasc.web.server import WebServer

    return WebServer(address, source, read_only)


def start(server: "WebServer", as_json: bool) -> None:
    """The URL is no log line, since it must be seen at any log level."""
    server.start()
    as_data = to_json({"event": "dashboard_served", "url": server.url})
    sys.stderr.write(f"{as_data if as_json else f'The dashboard is at {server.url}'}\n")
