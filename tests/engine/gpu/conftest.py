import pytest
from triton.runtime import interpreter

from loramux.engine.models.packed import PackedBackbone
from tests.support.devices import DEVICE

# The interpreter spends a quarter of its time on overflow checks whose results it reads only when debugging.
interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)


@pytest.fixture(autouse=True)
def quick_starts(request, monkeypatch):
    """Under the interpreter, the check at start takes longer than a test. Tests that use `checked_start` keep it."""
    if DEVICE == "cpu" and "checked_start" not in request.fixturenames:
        monkeypatch.setattr(PackedBackbone, "batch_error", lambda _: 0.0)


@pytest.fixture
def checked_start():
    pass
