"""Blobs in an S3-compatible bucket. Credentials and region come from boto3's usual places."""

import contextlib
import logging
import shutil
from collections.abc import Iterator
from pathlib import Path

import boto3
import urllib3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from loramux.errors import StartupError, Unavailable
from loramux.store.blobs import disk_errors

log = logging.getLogger(__name__)


class S3Blobs:
    def __init__(self, url: str, endpoint: str | None) -> None:
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix.strip('/')}/" if prefix.strip("/") else ""
        settings = Config(
            connect_timeout=3,
            read_timeout=15,
            retries={"mode": "standard", "total_max_attempts": 2},
            # Many S3-compatible stores lack the newer checksums, and blobs are checked by digest anyway.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        try:
            self._client = boto3.Session().client("s3", endpoint_url=endpoint, config=settings)
        except (BotoCoreError, ValueError) as error:
            raise StartupError(f"Cannot use {url} for blobs: {error}") from None

    def put(self, key: str, source: Path) -> None:
        # One request, good for 5 GB: a multipart upload cut short would leave parts that no listing shows.
        with _as_unavailable(), source.open("rb") as body:
            self._client.put_object(Bucket=self._bucket, Key=self._prefix + key, Body=body)

    def get(self, key: str, destination: Path) -> bool:
        with _as_unavailable():
            try:
                body = self._client.get_object(Bucket=self._bucket, Key=self._prefix + key)["Body"]
            except self._client.exceptions.NoSuchKey:
                return False
            with contextlib.closing(body), destination.open("wb") as file:
                shutil.copyfileobj(body, file, 1 << 20)
        return True

    def keys(self, folder: str) -> list[str]:
        with _as_unavailable():
            pages = self._client.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=f"{self._prefix}{folder}/"
            )
            return [
                item["Key"].removeprefix(self._prefix) for page in pages for item in page.get("Contents", ())
            ]

    def delete(self, key: str) -> None:
        with _as_unavailable():
            self._client.delete_object(Bucket=self._bucket, Key=self._prefix + key)


@contextlib.contextmanager
def _as_unavailable() -> Iterator[None]:
    with disk_errors():
        try:
            yield
        except (BotoCoreError, ClientError, urllib3.exceptions.HTTPError) as error:
            log.warning("blob_store_failed", extra={"reason": str(error)})
            raise Unavailable("The blob store cannot be reached. Try again shortly.") from error
