"""The manual's recipe for Sentry, with a transport that prints."""

import re
import subprocess
import sys
from pathlib import Path

from tests.waiting import PATIENCE

PRINTING = """
import functools, sentry_sdk

class Printing(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            print(event["exception"]["values"][-1]["type"], flush=True)

sentry_sdk.init = functools.partial(sentry_sdk.init, transport=Printing())
"""
A_TIMEOUT = """
rt = tasc.Runtime("sqlite:///tasc.db")

@rt.job(timeout="10ms")
def slow():
    tasc.current().wait(60)

with rt:
    slow.queue().exception(30)
"""


def test_each_job_that_fails_for_good_is_one_event(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (Path(__file__).parents[2] / "docs/recipes/sentry.md").read_text()
    [recipe] = re.findall(r"(?s)```python\n(.*?)```", page)
    Path("shop.py").write_text(PRINTING + recipe + A_TIMEOUT)
    command = [sys.executable, "shop.py"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=True)
    assert done.stdout.split() == ["ZeroDivisionError", "TimedOut"]
