"""Finding a base's files, and telling one set of weights from another. Imports no torch."""

import fnmatch
import hashlib
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import filter_repo_objects

from loramux.errors import StartupError

_SETTINGS_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja", "*_Dense/model.safetensors"]
_OTHER_FORMATS = ["onnx/*", "openvino/*", "coreml/*", "runs/*", "original/*"]
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")  # in order of preference


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    commit: str | None  # None for a local folder

    @property
    def weight_files(self) -> list[Path]:
        return next((files for pattern in _WEIGHT_FILES if (files := sorted(self.path.glob(pattern)))), [])

    def fingerprint(self) -> str:
        with ThreadPoolExecutor(8) as pool:
            return hashlib.sha256("".join(pool.map(self._hash, self.weight_files)).encode()).hexdigest()

    def _hash(self, file: Path) -> str:
        name = file.resolve().name
        if self.commit and re.fullmatch("[0-9a-f]{64}", name):  # The Hub's cache names a file by its hash.
            return name
        with file.open("rb") as stream:
            return hashlib.file_digest(stream, "sha256").hexdigest()


def locate(model: str, revision: str | None = None) -> Checkpoint:
    """A folder as it is, or a Hub model, downloaded if need be. A cached commit needs no network."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        checkpoint = Checkpoint(folder, None)
    elif model.startswith(("/", ".", "~")):
        raise StartupError(f"The model folder {model} does not exist.")
    else:
        checkpoint = _from_hub(model, revision)
    if not _is_whole(checkpoint):
        raise _not_a_checkpoint(model, is_adapter=(checkpoint.path / "adapter_config.json").exists())
    return checkpoint


def _not_a_checkpoint(model: str, *, is_adapter: bool) -> StartupError:
    hint = " It holds an adapter: upload it instead." if is_adapter else ""
    return StartupError(f"{model} is not a transformers checkpoint: it needs config.json and weights.{hint}")


def _is_whole(checkpoint: Checkpoint) -> bool:
    return (checkpoint.path / "config.json").exists() and bool(checkpoint.weight_files)


def _from_hub(model: str, revision: str | None) -> Checkpoint:
    try:
        cached = _cached(model, revision)
        if cached and cached.commit == revision:
            return cached
        try:
            names = huggingface_hub.list_repo_files(model, revision=revision)
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError):
            raise
        except Exception:
            if cached:  # The Hub is out of reach.
                return cached
            raise
        return _download(model, revision, names)
    except StartupError:
        raise
    except errors.GatedRepoError:
        raise StartupError(f"{model} is gated: accept its terms on the Hub and set HF_TOKEN.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise StartupError(
            f"{model} is neither a folder nor a Hub model (a private one needs HF_TOKEN)."
        ) from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"{model} has no revision {revision}.") from None
    except Exception as error:
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise StartupError(
            f"{model} is not a folder, and could not be fetched from the Hub: {reason}"
        ) from error


def _download(model: str, revision: str | None, names: list[str]) -> Checkpoint:
    """File by file: on a mirror that cannot list a commit, `snapshot_download` fails or gives half a cache."""
    if "config.json" not in names:
        raise _not_a_checkpoint(model, is_adapter="adapter_config.json" in names)
    folder = Path(huggingface_hub.hf_hub_download(model, "config.json", revision=revision)).parent
    commit = folder.name  # for all files, in case the branch moves meanwhile
    settings = filter_repo_objects(names, allow_patterns=_SETTINGS_FILES, ignore_patterns=_OTHER_FORMATS)
    weights = next((found for pattern in _WEIGHT_FILES if (found := fnmatch.filter(names, pattern))), [])
    for name in [*settings, *weights]:  # Weights last, so that an interrupted download never looks whole.
        huggingface_hub.hf_hub_download(model, name, revision=commit)
    return Checkpoint(folder, commit)


def _cached(model: str, revision: str | None) -> Checkpoint | None:
    config = huggingface_hub.try_to_load_from_cache(model, "config.json", revision=revision)
    if not isinstance(config, str):
        return None
    checkpoint = Checkpoint(Path(config).parent, Path(config).parent.name)
    shards = [re.search(r"-of-(\d+)", file.name) for file in checkpoint.weight_files]
    all_shards = all(shard is None or int(shard[1]) == len(shards) for shard in shards)
    has_tokenizer = any(checkpoint.path.glob("tokenizer*")) or any(checkpoint.path.glob("*.model"))
    return checkpoint if _is_whole(checkpoint) and all_shards and has_tokenizer else None
