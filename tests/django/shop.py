"""A copy of the example Django project, run by its own commands."""

import json
import os
import shutil
import sys
import textwrap

import django
import psycopg
import pytest

from tests.cli.programs import EXAMPLES, Program, run

needs_django_6 = pytest.mark.skipif(django.VERSION < (6,), reason="Django 6 needs Python 3.12")
on_postgres = pytest.mark.parametrize("shop", ["postgres"], indirect=True)
on_sqlite = pytest.mark.parametrize("shop", ["sqlite"], indirect=True)


class Shop:
    def __init__(self, folder, store):
        self.folder, self.store, self.env = folder, store, dict(os.environ)
        shutil.copytree(EXAMPLES / "django_shop", folder)
        if store is not None:
            parts = psycopg.conninfo.conninfo_to_dict(store)
            parts["database"] = parts.pop("dbname")
            self.env |= {f"PG{key.upper()}": value for key, value in parts.items()}
        self.manage("migrate")

    def append(self, name, text):
        with (self.folder / "shop" / name).open("a") as file:
            file.write(textwrap.dedent(text))

    def manage(self, *words, status=0):
        done = run(sys.executable, "manage.py", *words, cwd=self.folder, env=self.env, patience=60)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr * (status != 0 or words[0] == "test")

    def shell(self, source):
        return self.manage("shell", "-v0", "-c", textwrap.dedent(source)).splitlines()

    def start(self, *words):
        return Program(sys.executable, "-u", *words, cwd=self.folder, env=self.env)

    def node(self):
        return self.start("manage.py", "tasc", "run")

    def jobs(self):
        return [
            each["status"] for each in json.loads(self.manage("tasc", "jobs", "--json"))["jobs"]
        ]
