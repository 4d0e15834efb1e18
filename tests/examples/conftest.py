import sys

import pytest


@pytest.fixture(autouse=True)
def _in_another_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # A config file adds its folder.
