"""What Django does with the app as it starts."""

import django
from django.apps import AppConfig
from django.utils.module_loading import autodiscover_modules


class TascConfig(AppConfig):
    name = "tasc.django"
    label = "tasc"

    def ready(self) -> None:
        __import__("tasc.django.project")  # So that a wrong setting is an error at once.
        autodiscover_modules("tasks")
        if django.VERSION >= (6,):
            from tasc.django.queues import serve_queues

            serve_queues()
