"""The project's one runtime."""

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Iterator

import django.conf
from django.core.exceptions import ImproperlyConfigured
from django.db import connection, transaction

from supervisors import Clock
from tasc.config.declared import Config
from tasc.console import sockets
from tasc.django import databases, settings
from tasc.errors import InvalidSetting
from tasc.jobs.transaction import Transaction
from tasc.launcher import Launcher
from tasc.runtime import Runtime
from tasc.settings.runtime import RuntimeSettings
from tasc.settings.store_url import StoreUrl, read_url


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
        return dataclasses.replace(self._own, settings=own, is_under_test=True)

    def _declare(self, config: Config, clock: Clock | None) -> None:
        super()._declare(config, clock)
        store, namespace = config.runtime.store, config.runtime.namespace
        sockets.keep_to_project(f"{store or django.conf.settings.SETTINGS_MODULE} {namespace}")
        own_database = settings.default_store() if connection.vendor == "postgresql" else None
        find = functools.partial(_find_transaction, own_database)
        self._own = dataclasses.replace(self._own, find_transaction=find)

    @contextlib.contextmanager
    def _standing_in(self, settings: RuntimeSettings, clock: Clock) -> Iterator[None]:
        with databases.lending_to_calls(), super()._standing_in(settings, clock):
            yield


def _find_transaction(own_database: str | None, store: StoreUrl) -> Transaction | None:
    if not connection.in_atomic_block:
        return None
    return Transaction(connection if store.secret == own_database else None, transaction.on_commit)


try:
    rt: Runtime = ProjectRuntime(**settings.read())
except InvalidSetting as error:
    raise ImproperlyConfigured(f"the setting TASC: {error}") from None
