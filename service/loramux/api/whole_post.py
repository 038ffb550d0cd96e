"""Recognises bytes that are one ordinary POST and nothing more, so that they can be answered and dropped."""

import httptools

_OWN_HANDLING = {b"expect", b"upgrade"}


class WholePostParser:
    """It frames a request with the parser that the server uses, so the two cannot disagree on where one ends."""

    def __init__(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        self._url = b""
        self._headers: dict[bytes, bytes] = {}
        self._begun = 0
        self._whole = False

    def parse(self, data: bytes) -> tuple[bytes, dict[bytes, bytes]] | None:
        """The URL and the headers by lower-case name, of an HTTP/1.1 POST that keeps its connection open."""
        self._url, self._headers, self._begun, self._whole = b"", {}, 0, False
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._whole = False
        if self._whole and self._begun == 1 and _OWN_HANDLING.isdisjoint(self._headers):
            return self._url, self._headers
        self._parser = httptools.HttpRequestParser(self)  # The old one may be inside a request.
        return None

    # The parser calls the rest.

    def on_message_begin(self) -> None:
        self._begun += 1

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value.rstrip(b" \t")

    def on_message_complete(self) -> None:
        parser = self._parser
        self._whole = (
            parser.get_method() == b"POST"
            and parser.get_http_version() == "1.1"
            and parser.should_keep_alive()
        )
