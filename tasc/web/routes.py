"""The dashboard's ASGI app. Only `POST /action` changes anything."""

import functools
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

import msgspec
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from supervisors.lowlevel import printable
from tasc.admin.sources import Source
from tasc.engine.engine import Engine
from tasc.errors import InvalidSetting, NotRunning, StoreError, TascError
from tasc.execution.blocking import off_the_loop
from tasc.log import log
from tasc.web import acting, rendering
from tasc.web.access import HEADERS, Authorize, Right, is_from_our_page, right_of
from tasc.web.cache import Cache, Reading
from tasc.web.following import Following
from tasc.web.pages import PAGES, Visit

MAX_BODY = 16_384
_TITLES = {
    400: "That cannot be read",
    403: "You have no access",
    404: "Not found",
    500: "The page failed",
    503: "Not available",
}
_SIGN_IN = "sign in to the application, or open the URL that tasc printed, with its token"


class Dashboard:
    def __init__(self, source: Callable[[], Source], authorize: Authorize, read_only: bool) -> None:
        self._source, self._authorize, self._read_only = source, authorize, read_only
        self._cache, self._following = Cache(), Following()
        paths = {name: "/" if name == "overview" else f"/{name}" for name in PAGES}
        routes = [Route(paths[name], functools.partial(self._page, name)) for name in PAGES]
        routes += [Route(f"/static/{name}", _static) for name in rendering.MEDIA_TYPES]
        routes += [Route("/action", self._action, methods=["POST"])]
        routes += [Route("/{unknown:path}", functools.partial(self._page, None))]
        self._router = Router(routes)
        rendering.compile_templates()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._router(scope, receive, send)

    async def _right_of(self, request: Request) -> Right:
        right = await right_of(request, self._authorize)
        return "read" if right and self._read_only else right

    async def _page(self, name: str | None, request: Request) -> Response:
        try:
            if (right := await self._right_of(request)) is None:
                return _error_page(request, 403, _SIGN_IN)
            if name is None:
                return _error_page(request, 404, "the dashboard has no such page")
            return await off_the_loop(lambda: self._render(name, request, right))
        except Exception as error:
            return _error_page(request, *_explain(error, unknown=404))

    def _render(self, name: str, request: Request, right: Right) -> Response:
        slow = Reading(self._cache, source := self._source())
        values = PAGES[name](Visit(source, request.query_params, slow, self._following))
        node = source.env.node if isinstance(source, Engine) else None
        store = source.settings.store if isinstance(source, Engine) else source.tasks.url
        values |= {"may_act": right == "write", "slow": slow, "node": node, "store": store}
        return _html(request, name, values)

    async def _action(self, request: Request) -> Response:
        if not is_from_our_page(request):
            return _said(403, "the request did not come from the dashboard's own page")
        if (right := await self._right_of(request)) != "write":
            log.info("dashboard_action_refused", client=request.client and request.client.host)
            return _said(403, _SIGN_IN if right is None else "you may look, but not act")
        body = b""
        async for chunk in request.stream():
            if len(body := body + chunk) > MAX_BODY:
                return _said(413, f"the request is over {MAX_BODY:,} bytes")
        try:
            action = msgspec.json.decode(body, type=acting.Action)
        except (msgspec.DecodeError, UnicodeError) as error:
            return _said(400, f"the request is no action: {error}")
        return await off_the_loop(lambda: self._act(action, request))

    def _act(self, action: acting.Action, request: Request) -> Response:
        """It logs here, since the request is cancelled if its browser leaves."""
        try:
            status, text = 200, acting.act(self._source(), action)
        except Exception as error:
            status, text = _explain(error, unknown=409)
        self._cache.note_change()
        who = {"client": request.client and request.client.host}
        if user := getattr(request.scope.get("user"), "display_name", None):
            who["user"] = user
        facts = {"command": action.command, "target": action.target, "fields": action.fields}
        log.info("dashboard_action", **facts, **who, ok=status == 200, outcome=text)
        return _said(status, text)


def _explain(error: Exception, unknown: int) -> tuple[int, str]:
    if isinstance(error, StoreError | NotRunning):
        return 503, str(error)
    if isinstance(error, TascError):
        return 400 if isinstance(error, InvalidSetting) else unknown, str(error)
    log.error("dashboard_failed", exc_info=error)
    return 500, "the log has the error, as dashboard_failed"  # Its reader may have no right.


async def _static(request: Request) -> Response:
    name = request.scope["path"].rpartition("/")[2]
    headers = HEADERS | {"Cache-Control": "max-age=60"}
    return Response(rendering.static_file(name), 200, headers, rendering.MEDIA_TYPES[name])


def _html(request: Request, name: str, values: dict[str, Any], status: int = 200) -> Response:
    root = quote(request.scope.get("root_path", "").rstrip("/"))
    return HTMLResponse(rendering.render(name, root, values), status, HEADERS)


def _error_page(request: Request, status: int, text: str) -> Response:
    return _html(request, "error", {"title": _TITLES[status], "problem": text}, status)


def _said(status: int, text: str) -> Response:
    return JSONResponse({"ok": status == 200, "text": printable(text)}, status, HEADERS)
