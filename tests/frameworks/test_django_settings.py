"""What follows from a project's settings. It needs no `django.tasks`, and so runs on Django 5.2."""

import sys

import django
import pytest

from tests.cli.programs import run

MANAGE = """
import os, sys
from django.core.management import execute_from_command_line
os.environ["DJANGO_SETTINGS_MODULE"] = "settings"
if __name__ == "__main__":
    execute_from_command_line(sys.argv)
"""
SETTINGS = """
INSTALLED_APPS = ["tasc.django"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db.sqlite3"}}
TASC = {"pools": {"heavy": {"size": 1, "isolation": "process"}}}
"""
MAILING = """
from django.core import mail
from django.test import TestCase
from tasc.django import rt
from tasc.testing import running

@rt.job(pool="heavy")
def send():
    mail.send_mail("Receipt", "Thank you.", "shop@example.com", ["a@example.com"])
    return len(getattr(mail, "outbox", []))

class Mail(TestCase):
    def test(self):
        with running(rt):
            with self.captureOnCommitCallbacks(execute=True):
                job = send.queue()
            assert job.result(20) == 1
"""
CONSOLE = "django.core.mail.backends.console.EmailBackend"


def manage(folder, settings, *words):
    (folder / "manage.py").write_text(MANAGE)
    (folder / "settings.py").write_text(SETTINGS + settings)
    done = run(sys.executable, "manage.py", *words, cwd=folder, patience=60)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    "setting",
    [
        pytest.param(f"EMAIL_BACKEND = {CONSOLE!r}", id="EMAIL_BACKEND"),
        pytest.param(
            f"MAILERS = {{'default': {{'BACKEND': {CONSOLE!r}}}}}",
            id="MAILERS",
            marks=pytest.mark.skipif(django.VERSION < (6, 1), reason="it came with Django 6.1"),
        ),
    ],
)
def test_under_test_a_worker_process_sends_no_mail(tmp_path, setting):
    (tmp_path / "test_mail.py").write_text(MAILING)
    assert "Receipt" not in manage(tmp_path, setting, "test")
