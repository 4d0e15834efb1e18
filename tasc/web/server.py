"""The dashboard on a port of its own, for `tasc run --web` and `tasc web`."""

import os
import secrets
import socket
import threading
from collections.abc import Callable

import uvicorn

from tasc.admin.sources import Source
from tasc.errors import InvalidSetting, TascError
from tasc.options import Address
from tasc.web.routes import Dashboard, TokenGuard

MAX_CONNECTIONS, MIN_TOKEN = 100, 16


class WebServer:
    """It has its port from the moment it is made, so that a taken one stops a start early."""

    def __init__(self, address: Address, source: Callable[[], Source], read_only: bool) -> None:
        given = os.environ.get("TASC_WEB_TOKEN", "").strip()
        token = given or secrets.token_urlsafe(24)
        if len(token) < MIN_TOKEN:
            raise InvalidSetting("TASC_WEB_TOKEN", ..., f"use at least {MIN_TOKEN} characters")
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            self._socket = socket.create_server(address, family=family)
        except OSError as error:
            problem = f"the dashboard cannot listen at {address} ({error.strerror})"
            raise TascError(f"{problem}; name a free port of this host") from None
        address = address._replace(port=self._socket.getsockname()[1])
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.host, address.host)
        shown = "<TASC_WEB_TOKEN>" if given else token
        self.url = f"http://{address._replace(host=host)}/?token={shown}"
        """For the log, and so without a token that outlasts this process."""
        guard = TokenGuard(token, address)
        config = uvicorn.Config(
            guard.around(Dashboard(source, guard.authorize, read_only)),
            interface="asgi3",
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # It would hold the token.
            proxy_headers=False,
            server_header=False,
            limit_concurrency=MAX_CONNECTIONS,
            timeout_graceful_shutdown=1,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=([self._socket],), name="tasc-web", daemon=True
        )

    def start(self) -> None:
        self._thread.start()

    def close(self) -> None:
        self._server.should_exit = True
        if self._thread.is_alive():
            self._thread.join(2)
        else:
            self._socket.close()
