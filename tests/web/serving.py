"""The dashboard in a process of its own, in each of its three ways, and behind a proxy."""

import concurrent.futures
import contextlib
import http.client
import http.server
import json
import os
import re
import sys
import threading
from pathlib import Path
from urllib.parse import quote, urlsplit

import tasc
from tests.cli.programs import TASC, Program
from tests.waiting import PATIENCE, eventually

ROOT = Path(__file__).parents[2]
TOKEN = "a token for the tests"


class Site:
    def __init__(self, program, store, is_mounted=False):
        self.program, self.store, self.client = program, store, store and tasc.Client(store)
        found = eventually(lambda: re.search(r"(http://127.0.0.1:\d+)\S*", program.stderr))
        self.origin, self.url = found[1], found[1] + "/ops/tasc" * is_mounted
        self.cookie = "role=admin"
        if not is_mounted:
            printed = found[0].removeprefix(self.url)
            entry = self.request(printed.replace("<TASC_WEB_TOKEN>", quote(TOKEN)))
            self.url += entry.headers["Location"].removesuffix("/")
            self.cookie = entry.headers["Set-Cookie"].partition(";")[0]

    def request(self, path, body=None, method=None, **headers):
        url = urlsplit(self.url)
        headers = {"Cookie": getattr(self, "cookie", ""), **headers}
        with contextlib.closing(http.client.HTTPConnection(url.netloc, timeout=PATIENCE)) as link:
            given = {name.replace("_", "-"): value for name, value in headers.items()}
            link.request(method or ("POST" if body else "GET"), url.path + path, body, given)
            response = link.getresponse()
            response.text = response.read().decode()
            return response

    def act(self, command, target, fields=None, **headers):
        body = json.dumps({"command": command, "target": target, "fields": fields or {}})
        return self.request("/action", body, **{"X_Tasc_Action": "1", **headers})

    def shows(self, path, text):
        eventually(lambda: text in self.request(path).text)

    def do(self, work):
        """On another thread, since Playwright keeps an event loop running on this one."""
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            return thread.submit(work, self.client).result()


@contextlib.contextmanager
def serving(way, store, *more):
    env = {**os.environ, "TASC_WEB_TOKEN": TOKEN, **({"STAGE_STORE": store} if store else {})}
    command = {
        "standalone": (*TASC, "run", "tests.web.stage:rt", "--web", "0"),
        "mounted": (sys.executable, "-m", "uvicorn", "tests.web.stage:api", "--port", "0"),
        "store": (*TASC, "web", "--store", store, "--listen", "127.0.0.1:0"),
    }[way]
    with Program(*command, *more, cwd=ROOT, env=env) as program:
        site = Site(program, store, way == "mounted")
        with site.client or contextlib.nullcontext():
            yield site
        for unwanted in "dashboard_failed", TOKEN, quote(TOKEN):
            assert unwanted not in program.stdout + program.stderr


class Gate(http.server.ThreadingHTTPServer):
    """A reverse proxy with a login. It serves a mounted site under `PREFIX`, which it strips."""

    PREFIX = "/behind/gate"

    def __init__(self, site):
        super().__init__(("127.0.0.1", 0), _Gatekeeper)
        self.site, self.url = site, f"http://127.0.0.1:{self.server_port}{self.PREFIX}/ops/tasc"
        self.sessions = set()
        self.refusal = 302
        """The status for a browser that is not signed in."""
        self.is_hung = False
        """A request that comes meanwhile is never answered."""
        self.is_closed = threading.Event()
        self.actions = []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,)).start()
        return self

    def __exit__(self, *_):
        self.is_closed.set()
        self.shutdown()
        self.server_close()


class _Gatekeeper(http.server.BaseHTTPRequestHandler):
    LOGIN = b'<form method="post" action="/login"><button>Sign in</button></form>'

    def do_GET(self):
        gate = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if gate.is_hung:
            gate.is_closed.wait()
        elif self.path == "/login" and self.command == "POST":
            gate.sessions.add(session := f"session={os.urandom(8).hex()}")
            self._answer(303, {"Set-Cookie": session, "Location": f"{gate.url}/"})
        elif not self.path.startswith(gate.PREFIX):
            self._answer(200, {"Content-Type": "text/html"}, self.LOGIN)
        elif self.headers.get("Cookie") not in gate.sessions:
            headers = {"Location": "/login", "Content-Type": "text/html"}
            self._answer(gate.refusal, headers, self.LOGIN)
        else:
            self._pass_on(body)

    def do_POST(self):
        self.do_GET()

    def _pass_on(self, body):
        gate = self.server
        if body:
            gate.actions.append(json.loads(body)["command"])
        headers = dict(self.headers)
        del headers["Host"], headers["Cookie"]
        path = self.path.removeprefix(f"{gate.PREFIX}/ops/tasc")
        response = gate.site.request(path, body, **headers)
        self._answer(response.status, response.headers, response.text.encode())

    def _answer(self, status, headers, body=b""):
        with contextlib.suppress(ConnectionError):  # The browser has left.
            self.send_response_only(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)
