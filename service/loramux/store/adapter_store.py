"""Adapters' files in the blob store. Every method blocks.

uploads/BLOB_ID.zip                      what a caller sent, on its way from a gateway to an engine
tenants/TENANT_ID/DIGEST/BLOB_ID.zip     a version; DIGEST is the SHA-256 of the zip
"""

import contextlib
import hashlib
import logging
import shutil
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from loramux.config import Config
from loramux.errors import StartupError, Unavailable
from loramux.store.blob_lifecycle import Garbage
from loramux.store.blobs import Blobs, FolderBlobs
from loramux.store.scratch import Scratch

log = logging.getLogger(__name__)


class AdapterStore:
    def __init__(self, blobs: Blobs, scratch: Scratch) -> None:
        self.blobs = blobs
        self.scratch = scratch

    def stage(self, blob_id: str, files: Path) -> str:
        """Store an upload where every engine can read it. Returns its digest."""
        with self.scratch.folder() as work:
            digest = _pack(files, work / "blob")
            self.blobs.put(_upload_key(blob_id), work / "blob")
        return digest

    @contextlib.contextmanager
    def staged(self, blob_id: str, digest: str) -> Iterator[Path]:
        """A folder of a staged upload's files, checked against the digest."""
        with self.scratch.folder() as work:
            if not self.blobs.get(_upload_key(blob_id), work / "blob"):
                raise Unavailable(
                    "The engine cannot see the upload. Every node must share one `store.blobs`."
                )
            if _digest(work / "blob") != digest:
                raise Unavailable("The upload was damaged on its way through the blob store. Send it again.")
            yield _unpack(work / "blob")

    def unstage(self, blob_id: str) -> None:
        self.blobs.delete(_upload_key(blob_id))

    def put_version(self, tenant_id: str, blob_id: str, files: Path) -> tuple[str, int]:
        """Store a version's files durably. Returns the digest and the size in bytes."""
        with self.scratch.folder() as work:
            digest = _pack(files, work / "blob")
            self.blobs.put(_version_key(tenant_id, digest, blob_id), work / "blob")
            return digest, (work / "blob").stat().st_size

    def list_versions(self, tenant_id: str | None) -> set[tuple[str, str]]:
        """The tenant id and digest of every version's blob, of one tenant or of all. Reads no blob."""
        paths = (
            key.split("/") for key in self.blobs.keys(f"tenants/{tenant_id}" if tenant_id else "tenants")
        )
        return {(parts[1], parts[2]) for parts in paths if len(parts) == 4}

    def copy_out(
        self, tenant_id: str, digest: str, destination: Path
    ) -> Literal["sound", "damaged", "missing"]:
        """Copy out a version's zip, from any of the tenant's copies that matches the digest."""
        damaged: set[str] = set()
        for _ in range(2):  # A copy that is listed may be replaced before it is read.
            for key in set(self.blobs.keys(f"tenants/{tenant_id}/{digest}")) - damaged:
                if self.blobs.get(key, destination):
                    if _digest(destination) == digest:
                        return "sound"
                    damaged.add(key)
        return "damaged" if damaged else "missing"

    def download(self, tenant_id: str, digest: str, destination: Path) -> None:
        """`copy_out`, but a damaged or missing blob raises `Unavailable`."""
        if (state := self.copy_out(tenant_id, digest, destination)) == "sound":
            return
        log.error(f"blob_{state}", extra={"tenant_id": tenant_id, "digest": digest})
        raise Unavailable(
            f"The stored weights of this version are {state}. Upload the same files again to mend them."
        )

    @contextlib.contextmanager
    def fetch(self, tenant_id: str, digest: str) -> Iterator[Path]:
        """A folder of a version's files, checked against the digest."""
        with self.scratch.folder() as work:
            self.download(tenant_id, digest, work / "blob")
            yield _unpack(work / "blob")

    def erase(self, blob: Garbage) -> None:
        self.unstage(blob.id)
        if blob.digest is not None:
            self.blobs.delete(_version_key(blob.tenant_id, blob.digest, blob.id))
            return
        # An engine may have stored it, and died before it reported the digest.
        for key in self.blobs.keys(f"tenants/{blob.tenant_id}"):
            if key.endswith(f"/{blob.id}.zip"):
                self.blobs.delete(key)

    def close(self) -> None:
        self.scratch.close()


def open_adapter_store(config: Config) -> AdapterStore:
    return AdapterStore(open_blobs(config), Scratch(config.data_dir / "scratch"))


def open_blobs(config: Config, create: bool = True) -> Blobs:
    """`create` makes the folder if it is not there."""
    place = config.store.blobs or str(config.data_dir / "blobs")
    if place.startswith("s3://"):
        try:
            from loramux.store.s3 import S3Blobs
        except ImportError:
            raise StartupError("S3 needs an extra: pip install 'loramux[s3]'.") from None
        return S3Blobs(place, config.store.s3_endpoint)
    if "://" in place:
        raise StartupError(f"`store.blobs` must be a folder or s3://BUCKET/PREFIX, not {place}.")
    root = Path(place).expanduser()
    try:
        if create:
            root.mkdir(mode=0o700, parents=True, exist_ok=True)
        return FolderBlobs(root)
    except OSError as error:
        raise StartupError(f"Cannot use {place} for blobs: {error.strerror}.") from None


def _upload_key(blob_id: str) -> str:
    return f"uploads/{blob_id}.zip"


def _version_key(tenant_id: str, digest: str, blob_id: str) -> str:
    return f"tenants/{tenant_id}/{digest}/{blob_id}.zip"


def _pack(folder: Path, destination: Path) -> str:
    """Zip a folder so that the same files always give the same bytes. Returns the digest."""
    with zipfile.ZipFile(destination, "w") as archive:
        for path in sorted(path for path in folder.rglob("*") if path.is_file()):
            entry = zipfile.ZipInfo(path.relative_to(folder).as_posix())  # dated 1980, and not compressed
            entry.external_attr = 0o100644 << 16
            entry.file_size = path.stat().st_size
            with path.open("rb") as source, archive.open(entry, "w") as target:
                shutil.copyfileobj(source, target, 1 << 20)
    return _digest(destination)


def _unpack(path: Path) -> Path:
    """Replace one of our own zips, already checked, by a folder of its files."""
    folder = path.with_name("files")
    folder.mkdir()
    with zipfile.ZipFile(path) as archive:
        archive.extractall(folder)
    path.unlink()
    return folder


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
