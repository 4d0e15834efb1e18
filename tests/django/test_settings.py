"""What follows from a project's settings. It needs no `django.tasks`, and so runs on Django 5.2."""

import sys
import textwrap

import django
import psycopg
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


def test_a_project_that_assumes_a_role_can_queue_in_its_transactions(tmp_path, postgres):
    url = postgres.new_database()
    name = url.rpartition("/")[2]
    with psycopg.connect(url, autocommit=True) as admin:
        admin.execute(f"CREATE ROLE owner_{name}")
        admin.execute(f"CREATE ROLE login_{name} LOGIN PASSWORD 'p' IN ROLE owner_{name}")
        admin.execute(f"GRANT ALL ON SCHEMA public TO owner_{name}")
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": name, "HOST": "127.0.0.1"}
    database |= {"PORT": postgres.port, "USER": f"login_{name}", "PASSWORD": "p"}
    database["OPTIONS"] = {"assume_role": f"owner_{name}"}
    source = """
        from django.db import transaction
        from tasc.django import rt
        rt.job(pool="heavy", name="echo")(lambda x: x)
        pool = rt.client.pool("heavy")
        pool.queue("echo", (1,))
        with transaction.atomic():
            pool.queue("echo", (2,))
        print([job.args for job in pool.jobs()])
    """
    words = "shell", "-v0", "-c", textwrap.dedent(source)
    assert manage(tmp_path, f"DATABASES['default'] = {database}", *words) == "[(1,), (2,)]\n"
