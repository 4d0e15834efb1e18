"""The dashboard's ASGI app, who may use it, and the server that gives it a port of its own.

Only `POST /action` changes anything.
"""

import functools
import hmac
import inspect
import ipaddress
import os
import re
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable
from typing import Any, Literal
from urllib.parse import quote, urlsplit

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import (
    HTMLResponse,
    JSONResponse,
    PlainTextResponse,
    RedirectResponse,
    Response,
)
from starlette.routing import Route, Router
from starlette.types import ASGIApp, Receive, Scope, Send

from supervisors.lowlevel import printable, safe_repr
from tasc.admin.sources import Source, store_problem
from tasc.engine.engine import Engine
from tasc.errors import InvalidSetting, NotRunning, StoreError, TascError
from tasc.execution.env import off_the_loop
from tasc.log import log
from tasc.options import Address
from tasc.web import pages
from tasc.web.live import Cache, Following, Preview, Reading, Visit
from tasc.web.pages import PAGES

Right = Literal["write", "read"] | None
Authorize = Callable[[Request], Right | Awaitable[Right]]

MAX_BODY, MAX_CONNECTIONS, MIN_TOKEN = 16_384, 100, 16
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_COOKIE = "tasc_dashboard"
_TITLES = {
    400: "That cannot be read",
    404: "Not found",
    500: "The page failed",
    503: "Not available",
}
_SIGN_IN = (
    "you are not signed in; sign in to the application, "
    "or open the URL that tasc printed, with its token"
)


class Dashboard:
    def __init__(self, source: Callable[[], Source], authorize: Authorize, read_only: bool) -> None:
        self._source, self._authorize, self._read_only = source, authorize, read_only
        self._cache, self._following = Cache(), Following()
        paths = {name: "/" if name == "overview" else f"/{name}" for name in PAGES}
        routes = [Route(paths[name], functools.partial(self._page, name)) for name in PAGES]
        routes += [Route(f"/static/{name}", _static) for name in pages.MEDIA_TYPES]
        routes += [Route("/action", self._action, methods=["POST"])]
        routes += [Route("/{unknown:path}", functools.partial(self._page, None))]
        self._router = Router(routes)
        pages.compile_templates()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)

    async def _right_of(self, request: Request) -> Right:
        # A plain function runs off the loop, since it may ask a database.
        answer: object = await off_the_loop(lambda: self._authorize(request))
        if inspect.isawaitable(answer):
            answer = await answer
        if answer == "write" and not self._read_only:
            return "write"
        if answer in ("write", "read"):
            return "read"
        if answer is not None:
            remedy = 'return "write", "read" or None'
            log.error("dashboard_authorize_failed", returned=safe_repr(answer), remedy=remedy)
        return None

    async def _page(self, name: str | None, request: Request) -> Response:
        try:
            if (right := await self._right_of(request)) is None:
                return _error_page(request, 403, _SIGN_IN)
            if name is None:
                return _error_page(request, 404, "the dashboard has no such page")
            return await off_the_loop(lambda: self._render(name, request, right))
        except HTTPException as refusal:
            return _passed_on(refusal, functools.partial(_error_page, request))
        except Exception as error:
            return _error_page(request, *_explain(error, unknown=404))

    def _render(self, name: str, request: Request, right: Right) -> Response:
        source = self._source()
        slow = Reading(self._cache, source)
        values = PAGES[name](Visit(source, request.query_params, slow, self._following))
        node = source.env.node if isinstance(source, Engine) else None
        store = source.settings.store if isinstance(source, Engine) else source.tasks.url
        values |= {"may_act": right == "write", "slow": slow, "node": node, "store": store}
        return _html(request, name, values | {"store_problem": store_problem(source)})

    async def _action(self, request: Request) -> Response:
        if not _is_from_our_page(request):
            return _said(403, "the request did not come from the dashboard's own page")
        try:
            right = await self._right_of(request)
        except HTTPException as refusal:
            return _passed_on(refusal, _said)
        except Exception as error:
            return _said(*_explain(error, unknown=409))
        if right != "write":
            log.info("dashboard_action_refused", client=request.client and request.client.host)
            return _said(403, _SIGN_IN if right is None else "you may look, but not act")
        body = b""
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY:
                return _said(413, f"the request is over {MAX_BODY:,} bytes")
        try:
            action = msgspec.json.decode(body, type=pages.Action)
        except (msgspec.DecodeError, UnicodeError) as error:
            return _said(400, f"the request is no action: {error}")
        return await off_the_loop(lambda: self._act(action, request))

    def _act(self, action: pages.Action, request: Request) -> Response:
        """It logs here, since the request is cancelled if its browser leaves."""
        outcome: str | Preview
        try:
            status, outcome = 200, pages.act(self._source(), action)
        except Exception as error:
            status, outcome = _explain(error, unknown=409)
        if not isinstance(outcome, str):
            text, token = outcome
            return _said(202, text, token=token)
        self._cache.note_change()
        who = {"client": request.client and request.client.host}
        if user := getattr(request.scope.get("user"), "display_name", None):
            who["user"] = user
        facts = {"command": action.command, "target": action.target, "fields": action.fields}
        log.info("dashboard_action", **facts, **who, ok=status == 200, outcome=outcome)
        return _said(status, outcome)


def _is_from_our_page(request: Request) -> bool:
    """Another site cannot add our header without a CORS grant, which the host app may give."""
    if request.headers.get("x-tasc-action") != "1":
        return False
    if (site := request.headers.get("sec-fetch-site")) is not None:  # A proxy may change `Host`.
        return site == "same-origin"
    return not _has_foreign_origin(request)


def _has_foreign_origin(request: Request) -> bool:
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


def _explain(error: Exception, unknown: int) -> tuple[int, str]:
    """The status and the text. `unknown` is the status for a thing that is not there."""
    if isinstance(error, StoreError | NotRunning):
        return 503, str(error)
    if isinstance(error, TascError):
        return 400 if isinstance(error, InvalidSetting) else unknown, str(error)
    log.error("dashboard_failed", exc_info=error)
    return 500, "the log has the error, as dashboard_failed"  # Its reader may have no right.


def _passed_on(refusal: HTTPException, answer: Callable[[int, str], Response]) -> Response:
    """What `authorize` raised. Its headers may ask for a password, or lead to a login page."""
    response = answer(refusal.status_code, str(refusal.detail))
    response.headers.update(refusal.headers or {})
    return response


async def _static(request: Request) -> Response:
    name = request.scope["path"].rpartition("/")[2]
    headers = HEADERS | {"Cache-Control": "max-age=60"}
    return Response(pages.static_file(name), 200, headers, pages.MEDIA_TYPES[name])


def _html(request: Request, name: str, values: dict[str, Any], status: int = 200) -> Response:
    root = quote(request.scope.get("root_path", "").rstrip("/"))
    return HTMLResponse(pages.render(name, root, values), status, HEADERS)


def _error_page(request: Request, status: int, text: str) -> Response:
    title = _TITLES.get(status, "You have no access")
    return _html(request, "error", {"title": title, "problem": text}, status)


def _said(status: int, text: str, **more: str) -> Response:
    return JSONResponse({"ok": status == 200, "text": printable(text), **more}, status, HEADERS)


# On a port of its own


class WebServer:
    """For `tasc run --web` and `tasc web`.

    It has its port from the moment it is made, so that a taken one stops a start early.
    """

    def __init__(self, address: Address, source: Callable[[], Source], read_only: bool) -> None:
        import uvicorn  # Here, since a mounted dashboard does not need it.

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
            app = self._answer(Request(scope)) or inner
            await app(scope, receive, send)

        return guarded

    def _is_inside(self, path: str) -> bool:
        start = f"{path}/"[: len(self._root) + 1]
        return hmac.compare_digest(start.encode(), f"{self._root}/".encode())

    def _answer(self, request: Request) -> Response | None:
        """A refusal, or the trade of the token. `None` lets the request in."""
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
