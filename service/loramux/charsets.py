"""Which encoding a user's text is in."""

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-32", "windows-1252")


def encoding_of(data: bytes) -> str:
    """The name of a codec for `data`, which drops any byte-order mark."""
    import chardet  # slow to import

    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)
    return (found["encoding"] or "utf-8").lower()
