import tempfile

import pytest

from tests.cluster.nodes import Cluster
from tests.cluster.proxy import Proxy
from tests.store.conftest import clock, logs, nodes, url

__all__ = ["clock", "logs", "nodes", "url"]


@pytest.fixture(autouse=True)
def _compile_once(monkeypatch, tmp_path_factory):
    """Where bytecode is not kept, compiling would take most of each node's life."""
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))


@pytest.fixture(params=["sqlite", "postgres"])
def cluster(request):
    """A node's lease is an hour unless a test says otherwise, so that no stall can end it."""
    cluster = Cluster(request.getfixturevalue(f"{request.param}_url"))
    yield cluster
    cluster.close()
    for node in cluster.nodes:  # For the report of a failure.
        print(f"{node.identity} ended with {node.process.returncode}\n{node.stderr}")


@pytest.fixture
def proxy(postgres):
    with Proxy(postgres) as proxy:
        yield proxy


@pytest.fixture
def control():
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        yield f"{folder}/control"
