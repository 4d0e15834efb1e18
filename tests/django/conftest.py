import pytest


@pytest.fixture(params=["sqlite", "postgres"])
def shop(request, tmp_path):
    from tests.django.shop import Shop  # Here, since it imports Django.

    store = (
        None if request.param == "sqlite" else request.getfixturevalue("postgres").new_database()
    )
    return Shop(tmp_path / "shop", store)
