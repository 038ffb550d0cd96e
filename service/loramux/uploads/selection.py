"""Chooses an adapter's files from a listing, by name alone."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from loramux import adapter_names
from loramux.adapter_names import ADAPTERHUB_WEIGHTS, CONFIG, FUSION_CONFIG, HEAD_CONFIG, HEAD_WEIGHTS
from loramux.errors import InvalidAdapter

_PEFT_WEIGHTS = (adapter_names.WEIGHTS, adapter_names.PICKLED_WEIGHTS)
WEIGHTS = (*_PEFT_WEIGHTS, *ADAPTERHUB_WEIGHTS)
OPTIONAL = (HEAD_CONFIG, adapter_names.MODEL_CONFIG, *adapter_names.SETTINGS_FILES, "loramux.json")
ADAPTER_FILE_NAMES = (CONFIG, *WEIGHTS, *HEAD_WEIGHTS, *OPTIONAL)
BOOKKEEPING = frozenset({"__MACOSX", ".DS_Store", "Thumbs.db", ".git", ".ipynb_checkpoints"})

_SAVE_WITH_PEFT = "Send the folder that PEFT's `save_pretrained` writes."
_SAVE_WITH_EITHER = "Send the folder that PEFT's `save_pretrained` or AdapterHub's `save_adapter` writes."
# What to say when there are no adapter weights but a file has one of these names.
_OTHER_FORMATS = {
    r"adapters\.(safetensors|npz)": f"is in MLX's format, not PEFT's. {_SAVE_WITH_PEFT}",
    r".*\.gguf": f"is in GGUF format, not PEFT's. {_SAVE_WITH_PEFT}",
    r"adapter_model-\d+-of-\d+\.(safetensors|bin)": f"is one of several shards. Save as {WEIGHTS[0]}.",
    r"(pytorch_|tf_|flax_)?model(-\d+-of-\d+)?\.(safetensors|bin|h5|msgpack)(\.index\.json)?": (
        "belongs to a full or merged model, not an adapter. Make one with `loramux extract`, save the PEFT "
        "model without calling `merge_and_unload`, or ask the operator to serve this model as a base."
    ),
    r"data\.pkl": f"is part of a PyTorch weights file that came alone. Send it with its {CONFIG}.",
    r".*\.(zip|tar|tgz|gz|bz2|xz|zst)": "is an archive among other files or inside another. Send it alone.",
}
_NAMES_SHOWN = 10
_CHARACTERS_SHOWN = 120


def select(paths: Iterable[PurePosixPath]) -> dict[str, PurePosixPath]:
    """Map each file that the adapter needs, by its path in the adapter's folder,
    to its place among `paths`, which are relative."""
    listed = [path for path in paths if not is_bookkeeping(path)]
    present = set(listed)
    folder = _adapter_folder(listed)
    if not any(folder / name in present for name in WEIGHTS):
        beside = [path for path in listed if path.parent == folder]
        _refuse_other_formats(beside)
        raise InvalidAdapter(
            f"There are no weights ({' or '.join(WEIGHTS)}) beside {CONFIG}: found {_listing(beside)}."
        )
    # Of each pair, the safetensors file wins. CONFIG says which format is read.
    weights = [
        safe if folder / safe in present else pickled
        for safe, pickled in (_PEFT_WEIGHTS, ADAPTERHUB_WEIGHTS, HEAD_WEIGHTS)
    ]
    chosen = {name: folder / name for name in (CONFIG, *weights, *OPTIONAL) if folder / name in present}
    for path in chosen.values():
        if listed.count(path) > 1:
            raise InvalidAdapter(f"{shown(path)} is there more than once. Send one copy.")
    return chosen


def is_bookkeeping(path: PurePosixPath) -> bool:
    return path.name.startswith("._") or not BOOKKEEPING.isdisjoint(path.parts)


def shown(path: object) -> str:
    """A sender's file name, short and with nothing unprintable, for a message."""
    return repr(str(path)[:_CHARACTERS_SHOWN])


def not_a_regular_file(path: PurePosixPath) -> InvalidAdapter:
    return InvalidAdapter(
        f"{shown(path)} is a link, or a sparse or special file. "
        "Send the file itself (`tar --dereference`, without `--sparse`)."
    )


def _adapter_folder(paths: list[PurePosixPath]) -> PurePosixPath:
    if not paths:
        raise InvalidAdapter(f"There are no files. {_SAVE_WITH_EITHER}")
    if not any(path.name in _PEFT_WEIGHTS for path in paths):
        _refuse_fusion(paths)
    if not any(path.name in WEIGHTS for path in paths):
        _refuse_other_formats(paths)
    folders = {path.parent for path in paths if path.name == CONFIG}
    if not folders:
        raise InvalidAdapter(f"There is no {CONFIG}: found {_listing(paths)}. {_SAVE_WITH_EITHER}")
    # Trainer saves the final adapter above its checkpoints, and that is the one PEFT would load.
    top = min(folders, key=lambda folder: len(folder.parts))
    if all(folder.is_relative_to(top) for folder in folders):
        return top
    raise InvalidAdapter(f"There are several adapters or checkpoints: {_listing(folders)}. Send one of them.")


def _refuse_fusion(paths: list[PurePosixPath]) -> None:
    """Even beside an adapter, which would answer otherwise without it."""
    for path in paths:
        if path.name == FUSION_CONFIG:
            raise InvalidAdapter(
                f"{shown(path)} belongs to an AdapterFusion, which this server does not serve. "
                "Send one adapter's folder."
            )


def _refuse_other_formats(paths: list[PurePosixPath]) -> None:
    for pattern, complaint in _OTHER_FORMATS.items():
        for path in paths:
            if re.fullmatch(pattern, path.name):
                raise InvalidAdapter(f"{shown(path)} {complaint}")


def _listing(paths: Iterable[PurePosixPath]) -> str:
    ordered = sorted(map(str, paths), key=lambda name: (len(name), name))  # checkpoint-500, checkpoint-1000
    rest = len(ordered) - _NAMES_SHOWN
    return ", ".join(map(shown, ordered[:_NAMES_SHOWN])) + (f" and {rest} more" if rest > 0 else "")
