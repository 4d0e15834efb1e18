"""The dashboard in this process, for tests that need a manual clock and no browser."""

import asyncio
import html
import re

import httpx

import tasc.web
from tasc.admin.commands import AdminRequest, answer
from tasc.client import Client
from tests.waiting import eventually


class Viewer:
    """It looks at a node, or through a client at the store."""

    def __init__(self, subject):
        self.source = subject._stored if isinstance(subject, Client) else subject._engine
        self._subject = subject

    def ask(self, command, argument=""):
        [reply] = filter(None, answer(self.source, AdminRequest(command, argument)))
        return reply

    def page(self, address):
        """From a new app, which has kept no earlier counts."""
        app = tasc.web.app(self._subject, authorize=lambda _: "write")

        def whole_page():
            text = self._send(app, "GET", address).raise_for_status().text
            return "data-partial" not in text and text

        return eventually(whole_page)

    def text(self, address):
        main = self.page(address).partition("<main")[2].partition("</main>")[0]
        return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", f"<{main}")).split())

    def buttons(self, address):
        return re.findall(r"data-command=[^>]*>([^<]+)</button>", self.page(address))

    def act(self, command, target="", **fields):
        action = {"command": command, "target": target, "fields": fields}
        app = tasc.web.app(self._subject, authorize=lambda _: "write")
        return self._send(
            app, "POST", "/action", json=action, headers={"X-Tasc-Action": "1"}
        ).json()

    def _send(self, app, method, address, **more):
        async def send():
            transport = httpx.ASGITransport(app)
            async with httpx.AsyncClient(transport=transport, base_url="http://test") as browser:
                return await browser.request(method, address, **more)

        return asyncio.run(send())
