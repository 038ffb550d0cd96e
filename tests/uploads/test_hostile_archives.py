"""Damage and bombs get clean refusals, in bounded memory."""

import bz2
import gzip
import lzma
import random
import struct
import subprocess
import sys
import tarfile
import zipfile
import zlib

import pytest

from loramux.errors import InvalidAdapter, TooLarge
from tests.uploads.packing import (
    ADAPTER,
    PACKERS,
    gathered,
    tar_of,
    under,
    unpack_in_this_process,
    write,
    zip_of,
)

MIB = 1 << 20


def damage(archive: bytes, chance: random.Random) -> bytes:
    start = chance.randrange(len(archive))
    end = start + chance.choice([1, 2, 8, 600])
    before, part, after = archive[:start], archive[start:end], archive[end:]
    flipped = bytes([part[0] ^ 1 << chance.randrange(8)]) + part[1:]
    middles = [
        flipped,
        flipped,
        chance.randbytes(len(part)),
        bytes(len(part)),
        b"\xff" * len(part),
        b"",
        part * 2,
    ]
    return chance.choice([before, *(before + middle + after for middle in middles)])


@pytest.mark.parametrize("kind", PACKERS)
def test_a_damaged_archive_is_refused_or_gives_the_right_files(tmp_path, monkeypatch, kind):
    unpack_in_this_process(monkeypatch)
    archive, chance, refused = PACKERS[kind](under("top/", ADAPTER)), random.Random(kind), 0
    for attempt in range(200):
        scratch = tmp_path / str(attempt)
        try:
            files = gathered(scratch, {"upload": damage(archive, chance)})
        except (InvalidAdapter, TooLarge) as error:
            refused += 1
            assert str(error).isprintable()
            assert not list(scratch.glob("out/*"))
        else:
            assert files.keys() == ADAPTER.keys()
            assert files == ADAPTER or kind == "tar"  # a bare tar has no checksum on its contents
    assert refused > 50


def test_a_tar_cut_between_two_files_is_refused(tmp_path):
    archive = tar_of(ADAPTER)
    with pytest.raises(InvalidAdapter, match="ends early"):
        gathered(tmp_path, {"a.tar": archive[: archive.rindex(b"././@PaxHeader")]})


def header(name: str, size: int, kind: bytes = tarfile.REGTYPE) -> bytes:
    member = tarfile.TarInfo(name)
    member.size, member.type = size, kind
    return member.tobuf(tarfile.GNU_FORMAT)


def gzipped_zeros(start: bytes, mebibytes: int) -> bytes:
    return gzip.compress(start) + gzip.compress(bytes(MIB)) * mebibytes


def zip_with_weights(packed: bytes, method: int, declared_size: int) -> bytes:
    """A zip whose weights are `packed`, whatever that unpacks to."""
    files = {"adapter_config.json": b"{}", "adapter_model.safetensors": packed}
    archive = bytearray(zip_of(files, zipfile.ZIP_STORED))
    record = archive.rindex(b"PK\x01\x02")
    struct.pack_into("<H", archive, record + 10, method)
    struct.pack_into("<I", archive, record + 24, declared_size)
    return bytes(archive)


def deflated_zeros(mebibytes: int) -> bytes:
    compressor = zlib.compressobj(wbits=-15)
    return (compressor.compress(bytes(MIB)) + compressor.flush(zlib.Z_FULL_FLUSH)) * mebibytes


def lzma_wanting_3_gib() -> bytes:
    packed = lzma.compress(tar_of(ADAPTER), lzma.FORMAT_ALONE, preset=0)
    return packed[:1] + struct.pack("<I", 3 << 30) + packed[5:]


BOMBS = {
    "zip": (lambda: zip_with_weights(deflated_zeros(3000), 8, 3000 * MIB), "TooLarge"),
    "zip-lying-size": (lambda: zip_with_weights(deflated_zeros(3000), 8, 100), "InvalidAdapter"),
    "zip-bzip2-lying-size": (
        lambda: zip_with_weights(bz2.compress(bytes(200 * MIB)), 12, 100),
        "InvalidAdapter",
    ),
    "zip-many-entries": (lambda: zip_of({str(n): b"" for n in range(45_000)}, 0), "TooLarge"),
    "tar-weights": (lambda: gzipped_zeros(header("adapter_model.bin", 3000 * MIB), 3000), "TooLarge"),
    "tar-extra": (lambda: gzipped_zeros(header("optimizer.pt", 3000 * MIB), 3000), "TooLarge"),
    "tar-padding": (lambda: gzipped_zeros(tar_of(ADAPTER), 3000), "TooLarge"),
    "tar-long-name": (lambda: gzipped_zeros(header("n", 900 * MIB, b"L"), 900), "InvalidAdapter"),
    "tar-extended-header": (lambda: gzipped_zeros(header("n", 900 * MIB, b"x"), 900), "InvalidAdapter"),
    "tar-chained-headers": (lambda: gzip.compress(header("n", 0, b"x") * 5000), "InvalidAdapter"),
    "tar-many-entries": (lambda: gzip.compress(header("n", 0) * 1000) * 1000, "TooLarge"),
    "tar-negative-size": (lambda: header("a", 0) + header("b", -512) + bytes(1024), "InvalidAdapter"),
    "lzma-dictionary": (lzma_wanting_3_gib, "InvalidAdapter"),
}

UNDER_A_CAP = """
import resource, sys
from pathlib import Path
from loramux.errors import LoramuxError
from loramux.uploads import gather

caps = {resource.RLIMIT_DATA: 128 << 20, resource.RLIMIT_FSIZE: 1 << 20, resource.RLIMIT_CPU: 5}
for limit, most in caps.items():
    resource.setrlimit(limit, (most, most))
try:
    gather(Path(sys.argv[1]), Path(sys.argv[2]), 64 << 20)
except LoramuxError as error:
    print(type(error).__name__)
"""


@pytest.mark.parametrize("case", BOMBS)
def test_a_bomb_is_refused_under_caps_on_memory_disk_and_work(tmp_path, case):
    build, refusal = BOMBS[case]
    staged = write(tmp_path / "staged", {"upload": build()})
    command = [sys.executable, "-c", UNDER_A_CAP, staged, tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.strip() == refusal, result.stderr


def test_unpacking_limits_its_own_memory(tmp_path):
    with pytest.raises(InvalidAdapter, match="more than 256 MiB of memory"):
        gathered(tmp_path, {"upload": lzma_wanting_3_gib()})


def test_unpacking_stops_at_its_deadline(tmp_path, monkeypatch):
    monkeypatch.setattr("loramux.uploads.staging._UNPACK_SECONDS", 0)
    with pytest.raises(TooLarge, match="seconds to unpack"):
        gathered(tmp_path, {"upload": zip_of(ADAPTER)})
    assert not list((tmp_path / "out").iterdir())
