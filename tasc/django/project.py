"""The project's one runtime."""

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Iterator, Mapping

import django.conf
from django.core.exceptions import ImproperlyConfigured

from supervisors import Clock
from tasc.config.declarations import Config
from tasc.console.control import keep_to_project
from tasc.django.databases import (
    is_under_test,
    lending_to_calls,
    runtime_arguments,
    scheduler_defaults,
)
from tasc.django.outbox import Courier, DjangoTransactions
from tasc.errors import InvalidSetting
from tasc.launcher import Launcher
from tasc.options import RuntimeSettings, read_url
from tasc.runtime import Runtime


class ProjectRuntime(Runtime):
    """Under Django's test runner it has a temporary store, and never the project's."""

    @property
    def _launcher(self) -> Launcher:
        return self._stand_in or (self._for_tests if is_under_test() else self._own)

    @functools.cached_property
    def _for_tests(self) -> Launcher:
        self._folder = tempfile.TemporaryDirectory()
        store = self._own.settings.store and read_url(f"sqlite:///{self._folder.name}/tasc.db")
        own = dataclasses.replace(self._own.settings, store=store, control=None, metrics=None)
        return dataclasses.replace(self._own, settings=own, new_services=(), is_under_test=True)

    def _declare(self, config: Config, clock: Clock | None) -> None:
        super()._declare(config, clock)
        store, namespace = config.runtime.store, config.runtime.namespace
        keep_to_project(f"{store or django.conf.settings.SETTINGS_MODULE} {namespace}")
        transactions = DjangoTransactions(namespace)
        services = [Courier] if store else []
        self._own = dataclasses.replace(self._own, transactions=transactions, new_services=services)

    def _with_defaults(self, given: Mapping[str, object]) -> Mapping[str, object]:
        return {**scheduler_defaults(given), **given}

    @contextlib.contextmanager
    def _standing_in(self, settings: RuntimeSettings, clock: Clock) -> Iterator[None]:
        with lending_to_calls(), super()._standing_in(settings, clock):
            yield


try:
    rt: Runtime = ProjectRuntime(**runtime_arguments())
    """The project's runtime, made from the settings `DATABASES` and `TASC`."""
except InvalidSetting as error:
    raise ImproperlyConfigured(f"the setting TASC: {error}") from None
