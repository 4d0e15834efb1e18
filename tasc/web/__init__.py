"""The dashboard. It needs the `web` extra."""

import functools
from typing import TYPE_CHECKING

from tasc import options
from tasc.client import Client, stored_of
from tasc.errors import InvalidSetting
from tasc.runtime import Runtime, launcher_of

try:
    options.need_extra("web", "starlette", "jinja2")
except ValueError as error:
    raise ModuleNotFoundError(f"tasc.web: {error}") from None

from tasc.web.routes import Authorize, Dashboard

if TYPE_CHECKING:
    from starlette.types import ASGIApp

__all__ = ["app"]


def app(
    runtime_or_client: Runtime | Client, *, authorize: Authorize, read_only: bool = False
) -> "ASGIApp":
    """An ASGI app to mount under any path.

    `authorize(request)` is asked at each request, and returns `"write"`, `"read"` or `None`. It
    may be a coroutine function, and may raise an `HTTPException` to answer with its status and
    headers. A runtime that is not running shows what its store holds.
    """
    options.read_one("authorize", authorize, options.function)
    options.read_one("read_only", read_only, options.flag)
    if isinstance(runtime_or_client, Runtime):
        return Dashboard(lambda: launcher_of(runtime_or_client).source(), authorize, read_only)
    if isinstance(runtime_or_client, Client):
        return Dashboard(functools.partial(stored_of, runtime_or_client), authorize, read_only)
    remedy = "pass a tasc.Runtime or a tasc.Client"
    raise InvalidSetting("runtime_or_client", runtime_or_client, remedy)
