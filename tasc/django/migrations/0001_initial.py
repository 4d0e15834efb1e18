"""Makes the outbox."""

from typing import Any

from django.db import migrations, models


class CreateInEveryDatabase(migrations.CreateModel):
    """A job may be queued in a transaction on any of them, whatever the routers say."""

    def allow_migrate_model(self, connection_alias: Any, model: Any) -> bool:
        return True


class Migration(migrations.Migration):
    initial = True
    operations = (
        CreateInEveryDatabase(
            "Outbox",
            [
                ("id", models.CharField(max_length=36, primary_key=True, serialize=False)),
                ("namespace", models.CharField(max_length=200)),
                ("databases", models.TextField()),
                ("body", models.TextField()),
            ],
            {"default_permissions": ()},
        ),
    )
