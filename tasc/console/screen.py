"""Showing replies on stdout, to people or to scripts."""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from supervisors.lowlevel import printable
from tasc.admin.commands import AdminRequest
from tasc.console.client import Transport
from tasc.console.render import draw
from tasc.errors import TascError

REFRESH_SECONDS = 1.0


class Screen:
    def __init__(self, ask: Transport, as_json: bool, file: TextIO | None = None) -> None:
        self.ask = ask
        self._as_json = as_json
        self._console = Console(file=file, soft_wrap=True)

    def perform(self, request: AdminRequest, should_leave: Callable[[], bool] = bool) -> bool:
        """Ask, and show each reply. Says whether all went well."""
        try:
            with contextlib.closing(self.ask(request)) as replies:
                return self._show_each(replies, should_leave)
        except TascError as error:
            self.show({"ok": False, "command": request.command, "error": str(error)})
            return False

    def _show_each(
        self, replies: Iterable[dict[str, Any] | None], should_leave: Callable[[], bool]
    ) -> bool:
        went_well = True
        for reply in replies:
            if reply is not None:
                went_well &= reply["ok"]
                self.show(reply)
            if should_leave():
                break
        return went_well

    def show(self, reply: dict[str, Any]) -> None:
        # One write each, or under `tasc run --repl` a task's message could land inside a reply.
        if self._as_json:
            self._console.file.write(f"{json.dumps(reply)}\n")
        elif not reply["ok"] and "error" in reply:
            sys.stderr.write(printable(f"error: {reply['error']}\n"))
        else:
            self._console.print(Text("\n").join(draw(reply, self._width)))

    def watch(self, request: AdminRequest) -> bool:
        """Show the reply afresh each second, until it fails or Ctrl-C is pressed."""
        try:
            if self._console.is_terminal and not self._as_json:
                self.show(self._redraw_until_it_fails(request))
            else:
                self._repeat_until_it_fails(request)
        except KeyboardInterrupt:
            return True
        return False

    def _repeat_until_it_fails(self, request: AdminRequest) -> None:
        while self.perform(request):
            time.sleep(REFRESH_SECONDS)
            if not self._as_json:
                self._console.line()

    def _redraw_until_it_fails(self, request: AdminRequest) -> dict[str, Any]:
        with Live(console=self._console, screen=True, auto_refresh=False) as live:
            while True:
                [reply] = filter(None, self.ask(request))
                if not reply["ok"]:
                    return reply
                lines, room = list(draw(reply, self._width)), self._console.height - 1
                if len(lines) > room + 1:
                    remedy = "`tasc tree PATH --watch` draws one part"
                    lines[room:] = [Text(f"… {len(lines) - room:,} more lines; {remedy}", "dim")]
                live.update(Group(*lines), refresh=True)
                time.sleep(REFRESH_SECONDS)

    @property
    def _width(self) -> int | None:
        """A pipe gets whole lines, unless `COLUMNS` says otherwise."""
        is_limited = self._console.is_terminal or "COLUMNS" in os.environ
        return self._console.width if is_limited else None
