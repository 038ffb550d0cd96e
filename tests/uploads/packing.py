"""Builds the folders and archives that clients send."""

import io
import pickle
import random
import tarfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from loramux.errors import LoramuxError
from loramux.uploads import gather
from loramux.uploads.archives import extract, zstd

Files = dict[str, bytes]
LIMIT = 1 << 20
ADAPTER: Files = {
    "adapter_config.json": b'{"peft_type": "LORA", "r": 8}',
    "adapter_model.safetensors": random.Random(0).randbytes(700),
    "config.json": b'{"id2label": {"0": "no", "1": "yes"}}',
}


def under(folder: str, files: Files) -> Files:
    return {folder + name: content for name, content in files.items()}


def zip_of(files: Files, method: int = zipfile.ZIP_DEFLATED) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return packed.getvalue()


def tar_of(files: Files, compression: str = "", extra: tarfile.TarInfo | None = None) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=f"w:{compression}") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mtime = len(content), 1.5  # a fraction makes an extended header
            archive.addfile(member, io.BytesIO(content))
        if extra:
            archive.addfile(extra)
    return packed.getvalue()


PACKERS: dict[str, Callable[[Files], bytes]] = {
    "zip": zip_of,
    "zip-stored": partial(zip_of, method=zipfile.ZIP_STORED),
    "zip-bzip2": partial(zip_of, method=zipfile.ZIP_BZIP2),
    "zip-lzma": partial(zip_of, method=zipfile.ZIP_LZMA),
    "tar": tar_of,
    "tar-gzip": partial(tar_of, compression="gz"),
    "tar-bzip2": partial(tar_of, compression="bz2"),
    "tar-xz": partial(tar_of, compression="xz"),
    "tar-zstd": lambda files: zstd.compress(
        tar_of(files), options={zstd.CompressionParameter.checksum_flag: 1}
    ),
}


def write(folder: Path, files: Files) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def unpack_in_this_process(monkeypatch) -> None:
    """For tests of hundreds of archives, where starting a process for each would take most of the time."""

    def run(command, **_):
        archive, destination, max_bytes = command[-3:]
        try:
            extract(Path(archive), Path(destination), int(max_bytes))
        except LoramuxError as error:
            return pickle.dumps(error)

    monkeypatch.setattr("subprocess.check_output", run)


def gathered(scratch: Path, files: Files, max_bytes: int = LIMIT) -> Files:
    gather(write(scratch / "staged", files), scratch / "out", max_bytes)
    return {path.name: path.read_bytes() for path in (scratch / "out").iterdir()}
