import sys
from pathlib import Path

import pytest

from tests.config.stage import MODULE


@pytest.fixture(autouse=True)
def _imports_are_undone(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name, module in list(sys.modules.items()):
        if Path(vars(module).get("__file__") or "").is_relative_to(tmp_path):
            del sys.modules[name]


@pytest.fixture
def write(tmp_path):
    """Saves a config file, with `shop.py` beside it."""

    def write(content, folder="", module=MODULE):
        path = tmp_path / folder / "tasc.toml"
        path.parent.mkdir(exist_ok=True)
        path.with_name("shop.py").write_text(module, "utf-8")
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write
