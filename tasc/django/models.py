"""The one table that tasc keeps in the project's own databases."""

from django.db import models


class Outbox(models.Model):
    """Jobs that were queued in a transaction, on their way to a store in another database."""

    id = models.CharField(primary_key=True, max_length=36)
    namespace = models.CharField(max_length=200)
    databases = models.TextField()
    """As JSON, the aliases that had a transaction open. Each got this row, and all must commit."""
    body = models.TextField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"jobs from {self.id}"
