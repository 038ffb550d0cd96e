"""Reading an adapter's files, which may be damaged or hostile, and writing them back in one plain form."""

import hashlib
import json
import shutil
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from loramux.adapter_names import CONFIG, MODEL_CONFIG, PICKLED_WEIGHTS, SETTINGS_FILES, WEIGHTS
from loramux.errors import InvalidAdapter
from loramux.model_files.reading import refuse_pointer

_MAX_TENSORS = 100_000
_FLOAT_TYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)


def digest(folder: Path, names: Iterable[str]) -> str:
    """A hash of the named files that exist."""
    total = hashlib.sha256()
    for name in names:
        if (folder / name).exists():
            with (folder / name).open("rb") as file:
                total.update(name.encode() + hashlib.file_digest(file, "sha256").digest())
    return total.hexdigest()


def read_tensors(folder: Path, names: Sequence[str] = (WEIGHTS, PICKLED_WEIGHTS)) -> dict[str, Tensor]:
    """From the first file that exists: finite floating-point tensors, on the CPU, in the types they were saved in."""
    file = next((folder / name for name in names if (folder / name).exists()), None)
    if file is None:
        raise InvalidAdapter(f"There is no {' or '.join(names)}.")
    refuse_pointer(file)
    tensors = _read_safetensors(file) if file.suffix == ".safetensors" else _read_pickle(file)
    if not 0 < len(tensors) <= _MAX_TENSORS:
        raise InvalidAdapter(f"{file.name} holds {len(tensors) or 'no'} tensors. {_save_again(file)}")
    # A pickle can describe a huge tensor as a view of a few bytes. Tied tables are the legitimate case.
    if sum(tensor.numel() * tensor.element_size() for tensor in tensors.values()) > 4 * file.stat().st_size:
        raise InvalidAdapter(f"{file.name} describes tensors far larger than the file.")
    for name, tensor in tensors.items():
        if tensor.dtype not in _FLOAT_TYPES:
            raise InvalidAdapter(f"Tensor {name} is of type {tensor.dtype}; only floating point is served.")
        if not tensor.isfinite().all():
            raise InvalidAdapter(
                f"Tensor {name} holds NaN or Inf: its training diverged. Use an earlier checkpoint."
            )
    return tensors


def write_folder(
    folder: Path,
    config: dict[str, Any],
    tensors: dict[str, Tensor],
    model_config: dict[str, Any],
    source: Path,
) -> None:
    """The same content always gives the same bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / CONFIG, config)
    write_json(folder / MODEL_CONFIG, model_config)
    separate = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    safetensors.torch.save_file(separate, folder / WEIGHTS, metadata={"format": "pt"})
    copy_present(source, folder, SETTINGS_FILES)


def write_json(file: Path, content: dict[str, Any]) -> None:
    """Empty content makes no file."""
    if content:
        file.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")


def copy_present(source: Path, folder: Path, names: Iterable[str]) -> None:
    for name in names:
        if (source / name).exists():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source / name, folder / name)


def _read_safetensors(file: Path) -> dict[str, Tensor]:
    try:
        return safetensors.torch.load_file(file)
    except Exception as error:
        raise InvalidAdapter(
            f"{file.name} is truncated or damaged ({str(error)[:200]}). Copy it again."
        ) from None


def _read_pickle(file: Path) -> dict[str, Tensor]:
    try:
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                if sum(member.file_size for member in archive.infolist()) > 2 * file.stat().st_size:
                    raise InvalidAdapter(
                        f"{file.name} unpacks to far more than its size; torch does not write that."
                    )
        content = torch.load(file, map_location="cpu", weights_only=True)
    except InvalidAdapter:
        raise
    except Exception as error:
        if "GLOBAL" not in str(error):
            raise InvalidAdapter(f"{file.name} is truncated or damaged. Copy it again.") from None
        content = None
    if not isinstance(content, dict) or not all(_is_named_tensor(*item) for item in content.items()):
        raise InvalidAdapter(
            f"{file.name} is a pickle that holds something other than tensors, which is never loaded. "
            + _save_again(file)
        )
    return {name: tensor.detach() for name, tensor in content.items()}


def _save_again(file: Path) -> str:
    method = "save_pretrained" if file.name in (WEIGHTS, PICKLED_WEIGHTS) else "save_adapter"
    return f"Save the adapter again with `{method}`."


def _is_named_tensor(name: object, tensor: object) -> bool:
    plain = isinstance(tensor, Tensor) and tensor.layout == torch.strided and tensor.device.type == "cpu"
    return plain and isinstance(name, str) and name.isprintable()
