"""The project's one runtime."""

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Iterator, Mapping

import django.conf
from django.core.exceptions import ImproperlyConfigured

from supervisors import Clock
from tasc.config.declared import Config
from tasc.console import sockets
from tasc.django import databases, outbox, settings
from tasc.django.courier import Courier
from tasc.errors import InvalidSetting
from tasc.launcher import Launcher
from tasc.runtime import Runtime
from tasc.settings.runtime import RuntimeSettings
from tasc.settings.store_url import read_url


class ProjectRuntime(Runtime):
    """Under Django's test runner it has a temporary store, and never the project's."""

    @property
    def _launcher(self) -> Launcher:
        return self._stand_in or (self._for_tests if settings.is_under_test() else self._own)

    @functools.cached_property
    def _for_tests(self) -> Launcher:
        self._folder = tempfile.TemporaryDirectory()
        store = self._own.settings.store and read_url(f"sqlite:///{self._folder.name}/tasc.db")
        own = dataclasses.replace(self._own.settings, store=store, control=None, metrics=None)
        return dataclasses.replace(self._own, settings=own, new_services=(), is_under_test=True)

    def _declare(self, config: Config, clock: Clock | None) -> None:
        super()._declare(config, clock)
        store, namespace = config.runtime.store, config.runtime.namespace
        sockets.keep_to_project(f"{store or django.conf.settings.SETTINGS_MODULE} {namespace}")
        transactions = outbox.DjangoTransactions(namespace)
        services = [Courier] if store else []
        self._own = dataclasses.replace(self._own, transactions=transactions, new_services=services)

    def _with_defaults(self, given: Mapping[str, object]) -> Mapping[str, object]:
        return {**settings.scheduler_defaults(given), **given}

    @contextlib.contextmanager
    def _standing_in(self, settings: RuntimeSettings, clock: Clock) -> Iterator[None]:
        with databases.lending_to_calls(), super()._standing_in(settings, clock):
            yield


try:
    rt: Runtime = ProjectRuntime(**settings.read())
except InvalidSetting as error:
    raise ImproperlyConfigured(f"the setting TASC: {error}") from None
