import os

import pytest


@pytest.fixture
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("LORAMUX_")]:
        monkeypatch.delenv(name)
