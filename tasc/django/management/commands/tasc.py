"""`manage.py tasc`: the commands of `tasc`, pointed at the project's runtime."""

import argparse
import itertools
from pathlib import Path
from typing import Any

from django.conf import settings
from django.core.management.base import BaseCommand, CommandParser

from tasc.cli import main
from tasc.django.project import rt
from tasc.runtime import launcher_of

_RUNTIME = "tasc.django:rt"


class Command(BaseCommand):
    help = "Run the project's tasks and jobs (run), or look at them (check, jobs, runs, repl, …)."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND …")

    def handle(self, *args: Any, **options: Any) -> None:
        djangos = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        djangos.add_argument("--settings")  # Django has read these two already.
        djangos.add_argument("--pythonpath")
        _, words = djangos.parse_known_args(options["words"])
        words = [  # With no URL, `--store` means the project's.
            f"--store={_RUNTIME}" if word == "--store" and following.startswith("-") else word
            for word, following in itertools.pairwise([*words, "-"])
        ]
        defaults = {name: {"config": _RUNTIME} for name in ("run", "check")}
        defaults["next"] = {"timezone": settings.TIME_ZONE or "UTC"}
        if not any(word.startswith("--control") for word in words):
            defaults |= {name: {"store": _RUNTIME} for name in ("jobs", "runs", "web")}
        is_on_a_store = any(word.startswith("--store") for word in words)
        control = launcher_of(rt).settings.control
        if isinstance(control, Path) and not is_on_a_store:
            defaults |= {name: {"control": str(control)} for name in ("repl", "tree", "health")}
        main(words, "manage.py tasc", defaults)
