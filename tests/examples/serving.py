"""Real web servers on loopback."""

import re
import urllib.parse
import urllib.request

from tests.waiting import PATIENCE, eventually


def url_of(server):
    pattern = r"http://127\.0\.0\.1:[1-9]\d*"
    return eventually(lambda: re.search(pattern, server.stdout + server.stderr))[0]


def post(url, **form):
    data = urllib.parse.urlencode(form).encode()
    with urllib.request.urlopen(url, data, PATIENCE) as response:
        return response.read().decode()
