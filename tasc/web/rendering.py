"""Templates and static files. Whatever a template is given stays text."""

import functools
from importlib import resources
from typing import Any
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup

from supervisors.lowlevel import printable
from tasc.admin.words import counted
from tasc.web import drawing

MEDIA_TYPES = {"style.css": "text/css", "script.js": "text/javascript", "icon.svg": "image/svg+xml"}

_TONES = {
    "bad": "evicted stuck unreadable failing crashed timed_out lost error undo_failed init_failed",
    "warn": "overdue restarting paused retrying undoing skipped lagged dormant",
    "good": "ok success running doing",
    "undone": "undone",
}
_TONE_OF = {status: tone for tone, statuses in _TONES.items() for status in statuses.split()}


def render(name: str, root: str, values: dict[str, Any]) -> str:
    """`root` is the path under which the app is mounted."""

    def url(page: str = "", /, **query: object) -> str:
        given = {key: value for key, value in query.items() if value}
        text = urlencode(given, safe="/", errors="backslashreplace")
        return f"{root}/{page}?{text}".removesuffix("?")

    return _environment().get_template(f"{name}.html").render(values, url=url, view=name)


def compile_templates() -> None:
    """Else each of the first requests would do it, all at once."""
    for name in _environment().list_templates():
        _environment().get_template(name)


@functools.cache
def static_file(name: str) -> bytes:
    return (resources.files(__package__) / "static" / name).read_bytes()


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_as_text,
    )
    environment.globals.update(counted=counted, drawing=drawing)
    environment.filters.update(
        tone=lambda status: _TONE_OF.get(status, "plain"),
        number="{:,}".format,
        seconds=drawing.duration,
        last_line=lambda text: text.rstrip().rpartition("\n")[2][:400],
    )
    return environment


def _as_text(value: object) -> object:
    """Escaping leaves in what reorders the text around it, and what UTF-8 cannot hold."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return printable(value)
    return "" if value is None else value
