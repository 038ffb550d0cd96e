"""The optional JSON files that are saved beside a model's weights."""

import json
from pathlib import Path
from typing import Any


def read_saved_json(path: Path) -> Any:
    """A missing file sets nothing."""
    return json.loads(path.read_bytes()) if path.exists() else {}
