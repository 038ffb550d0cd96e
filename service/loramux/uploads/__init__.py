"""Finds an adapter's own files in whatever a client sent. What the files hold is checked elsewhere."""

from loramux.uploads.selection import ADAPTER_FILE_NAMES, select
from loramux.uploads.staging import adapter_files, gather, replace_adapter, unpack

__all__ = ["ADAPTER_FILE_NAMES", "adapter_files", "gather", "replace_adapter", "select", "unpack"]
