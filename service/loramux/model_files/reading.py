"""Text and JSON files, which may be damaged or hostile."""

import json
from pathlib import Path
from typing import Any

from loramux.errors import InvalidModelFile

_MAX_SETTINGS_BYTES = 8 << 20
_MAX_TOKENIZER_BYTES = 64 << 20
_LFS_POINTER = b"version https://git-lfs"


def read_text(file: Path) -> str:
    limit = _MAX_TOKENIZER_BYTES if file.name == "tokenizer.json" else _MAX_SETTINGS_BYTES
    if file.stat().st_size > limit:
        raise InvalidModelFile(f"{file.name} is larger than {limit >> 20} MiB.")
    refuse_pointer(file)
    content = file.read_bytes()
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise InvalidModelFile(f"{file.name} is not UTF-8 text.") from None


def read_json(file: Path, kind: type[dict] | type[list] = dict) -> Any:
    """An absent file reads as empty."""
    if not file.exists():
        return kind()
    try:
        content = json.loads(read_text(file))
        json.dumps(content, ensure_ascii=False).encode()  # Finds lone surrogates.
    except (ValueError, RecursionError) as error:
        raise InvalidModelFile(f"{file.name} is not valid JSON: {str(error)[:200]}") from None
    if not isinstance(content, kind):
        raise InvalidModelFile(f"{file.name} must hold a JSON {'object' if kind is dict else 'array'}.")
    return content


def refuse_pointer(file: Path) -> None:
    with file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise InvalidModelFile(
                f"{file.name} is a Git LFS pointer, not the file itself. Run `git lfs pull`."
            )
