"""Finds an adapter's own files in a folder, an archive or a Hub repository, so that extras are never sent."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from loramux import uploads
from loramux.cli import terminal
from loramux.errors import InvalidInput, NotFound, Unavailable

# The server has its own limit. This one only keeps an archive from filling the caller's disk.
MAX_UNPACKED_BYTES = 32 << 30
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:/([^@]+))?(?:@(.+))?")  # owner/name[/folder][@revision]


@contextmanager
def local_adapter(path: Path) -> Iterator[dict[str, Path]]:
    if not path.exists():
        raise InvalidInput(f"{path} is not there.")
    if path.name in uploads.ADAPTER_FILE_NAMES and path.is_file():
        path = path.parent
    if path.is_dir():
        files = uploads.adapter_files(path)
        if (folder := files["adapter_config.json"].parent) != path:
            terminal.notice(f"Using the adapter in {folder}.")
        yield files
        return
    with tempfile.TemporaryDirectory() as scratch:
        uploads.unpack(path, Path(scratch), MAX_UNPACKED_BYTES)
        yield uploads.adapter_files(Path(scratch))


@contextmanager
def any_adapter(source: str) -> Iterator[dict[str, Path]]:
    """A path wins over a Hub id. A mistyped path inside a folder that exists is not looked for on the Hub."""
    path = Path(source).expanduser()
    match = _HUB_ID.fullmatch(source.removeprefix("hf://").rstrip("/"))
    if match and (source.startswith("hf://") or not Path(path.parts[0]).exists()):
        yield _from_hub(*match.groups())
        return
    if match and not path.exists():
        raise InvalidInput(
            f"{source} is not there. For the Hub repository of that name, write hf://{source}."
        )
    with local_adapter(path) as files:
        yield files


def _from_hub(repository: str, folder: str | None, revision: str | None) -> dict[str, Path]:
    import huggingface_hub as hub
    from huggingface_hub import errors

    try:
        info = hub.model_info(repository, revision=revision)
        paths = [PurePosixPath(file.rfilename) for file in info.siblings or []]
        chosen = uploads.select(path for path in paths if path.is_relative_to(folder or ""))
        # One commit for all files, in case the branch moves meanwhile.
        return {
            name: Path(hub.hf_hub_download(repository, str(path), revision=info.sha))
            for name, path in chosen.items()
        }
    except errors.RevisionNotFoundError:
        raise NotFound(f"The Hub repository {repository} has no revision {revision!r}.") from None
    except errors.RepositoryNotFoundError:
        raise NotFound(
            f"{repository} is neither a path here nor a Hub repository that you can read. "
            "For a private or gated one, run `hf auth login`."
        ) from None
    except (OSError, errors.HTTPError, errors.HFValidationError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise Unavailable(
            f"{repository} is not a path here, and fetching it from the Hub failed: {cause}"
        ) from error
