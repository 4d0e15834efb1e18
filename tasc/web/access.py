"""Who may look and act, and what a browser is told to allow."""

import hmac
import inspect
import ipaddress
import re
import socket
from collections.abc import Awaitable, Callable
from typing import Literal
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from supervisors.lowlevel import safe_repr
from tasc.execution.blocking import off_the_loop
from tasc.log import log
from tasc.settings.options import Address

Right = Literal["write", "read"] | None
Authorize = Callable[[Request], Right | Awaitable[Right]]

_COOKIE = "tasc_dashboard"
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}


async def right_of(request: Request, authorize: Authorize) -> Right:
    """A plain function runs off the loop, since it may ask a database."""
    answer: object = await off_the_loop(lambda: authorize(request))
    if inspect.isawaitable(answer):
        answer = await answer
    if answer == "write":
        return "write"
    if answer == "read":
        return "read"
    if answer is not None:
        remedy = 'return "write", "read" or None'
        log.error("dashboard_authorize_failed", returned=safe_repr(answer), remedy=remedy)
    return None


def is_from_our_page(request: Request) -> bool:
    """Another site cannot add our header without a CORS grant, which the host app may give."""
    if request.headers.get("x-tasc-action") != "1":
        return False
    if (site := request.headers.get("sec-fetch-site")) is not None:  # A proxy may change `Host`.
        return site == "same-origin"
    return not _has_foreign_origin(request)


def _has_foreign_origin(request: Request) -> bool:
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


class TokenGuard:
    """The standalone server's door: it checks the host, and trades the token for a cookie.

    A browser sends a cookie to every port of its host, but only for the cookie's path. So the pages
    are under a path that only the token leads to.
    """

    def __init__(self, token: str, address: Address) -> None:
        self._token, self._address = token.encode(), address
        self._secret = hmac.new(self._token, b"scoped cookie", "sha256").hexdigest()
        self._root = "/" + hmac.new(self._token, b"path", "sha256").hexdigest()[:32]

    def authorize(self, request: Request) -> Right:
        given = request.cookies.get(_COOKIE, "")
        has_cookie = hmac.compare_digest(given.encode(), self._secret.encode())
        return "write" if has_cookie and self._is_inside(request.scope["path"]) else None

    def around(self, inner: ASGIApp) -> ASGIApp:
        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if self._is_inside(scope["path"]):  # Else the links of an error page would tell it.
                scope = {**scope, "root_path": self._root}
            await (self._answer(Request(scope)) or inner)(scope, receive, send)

        return guarded

    def _is_inside(self, path: str) -> bool:
        start = f"{path}/"[: len(self._root) + 1]
        return hmac.compare_digest(start.encode(), f"{self._root}/".encode())

    def _answer(self, request: Request) -> Response | None:
        if not self._is_our_host(request.headers.get("host", "")) or _has_foreign_origin(request):
            text = "This Host or Origin is not the dashboard's. Open the URL that tasc printed."
            return PlainTextResponse(text, 403, HEADERS)
        given = request.query_params.get("token", "").encode()
        if request.method != "GET" or not hmac.compare_digest(given, self._token):
            return None
        rest = request.url.remove_query_params("token")
        path = f"{self._root}/{rest.path.removeprefix(self._root).lstrip('/')}"
        response = RedirectResponse(f"{path}?{rest.query}".removesuffix("?"), 303, HEADERS)
        response.set_cookie(_COOKIE, self._secret, path=self._root, httponly=True, samesite="lax")
        return response

    def _is_our_host(self, header: str) -> bool:
        """A foreign name that resolves to this host would let its site read the pages."""
        if not re.fullmatch(r"(\[[\da-fA-F:.]+\]|[\w.-]+)(:\d+)?", header):
            return False
        try:
            name = urlsplit(f"//{header}").hostname or ""
            if name in ("localhost", self._address.host.lower()):
                return True
            if self._address.host not in ("0.0.0.0", "::"):
                return ipaddress.ip_address(name).is_loopback
            return name == socket.gethostname().lower() or bool(ipaddress.ip_address(name))
        except ValueError:
            return False
