"""Reads an adapter's multipart upload, sending its files to disk as they arrive."""

import asyncio
from pathlib import Path

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from loramux.api.receiver import FileReceiver, upload_too_large
from loramux.api.rest.routing import ApiRequest
from loramux.errors import InvalidInput, TooLarge
from loramux.gateway.names import quoted

_FIELDS = ("task", "labels")
_FRAMING_BYTES = 1 << 20  # allowed for boundaries and part headers
_WRITE_BYTES = 1 << 20  # gathered for each trip to the writing thread


async def receive_form(request: ApiRequest, folder: Path) -> dict[str, bytes]:
    """Writes the parts named `files` into `folder`, and returns the other parts by name."""
    limits = request.gateway.limits
    kind, options = parse_options_header(request.headers.get("content-type"))
    if kind != b"multipart/form-data" or not options.get(b"boundary"):
        raise InvalidInput("Send the adapter as multipart/form-data, with each file in a part named `files`.")

    with FileReceiver(folder, limits.max_adapter_bytes) as receiver:
        form = _Form(receiver, limits.max_body_bytes)
        try:
            await _feed(request, form.parser(options[b"boundary"]))
        except FormParserError as error:
            raise InvalidInput(f"The multipart body is malformed: {error}.") from None
    if not form.complete:
        raise InvalidInput("The multipart body ends before its closing boundary. Send it again.")
    return {name: bytes(value) for name, value in form.fields.items()}


async def _feed(request: ApiRequest, parser: MultipartParser) -> None:
    limits = request.gateway.limits
    allowed = limits.max_adapter_bytes + limits.max_body_bytes + _FRAMING_BYTES
    pending = bytearray()
    async for chunk in request.chunks(allowed, lambda: upload_too_large(limits.max_adapter_bytes)):
        pending += chunk
        if len(pending) >= _WRITE_BYTES:
            await asyncio.to_thread(parser.write, bytes(pending))
            pending.clear()
    await asyncio.to_thread(parser.write, bytes(pending))


class _Form:
    def __init__(self, receiver: FileReceiver, max_field_bytes: int) -> None:
        self.fields: dict[str, bytearray] = {}
        self.complete = False
        self._receiver = receiver
        self._max_field_bytes = max_field_bytes
        self._header_name = self._header_value = self._disposition = b""
        self._field: str | None = None  # None while the part is a file

    def parser(self, boundary: bytes) -> MultipartParser:
        return MultipartParser(
            boundary,
            {
                "on_header_field": self._on_header_name,
                "on_header_value": self._on_header_value,
                "on_header_end": self._on_header_end,
                "on_headers_finished": self._on_part,
                "on_part_data": self._on_data,
                "on_end": self._on_end,
            },
        )

    def _on_header_name(self, data: bytes, start: int, end: int) -> None:
        self._header_name += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._header_value += data[start:end]

    def _on_header_end(self) -> None:
        if self._header_name.lower() == b"content-disposition":
            self._disposition = self._header_value
        self._header_name = self._header_value = b""

    def _on_part(self) -> None:
        _, options = parse_options_header(self._disposition)
        self._disposition = b""
        name = options.get(b"name", b"").decode(errors="replace")
        if name == "files":
            if not options.get(b"filename"):
                raise InvalidInput("Each part named `files` needs a file name. With curl: -F files=@PATH.")
            self._field = None
            self._receiver.begin(options[b"filename"].decode(errors="replace"))
        elif name in self.fields:
            raise InvalidInput(f"The part `{name}` is given more than once.")
        elif name in _FIELDS:
            self._field = name
            self.fields[name] = bytearray()
        else:
            raise InvalidInput(
                f"The part {quoted(name)} is not supported. The parts are `files`, `task` and `labels`; "
                "`base` and `activate` go in the query."
            )

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._field is None:
            self._receiver.write(data[start:end])
            return
        self.fields[self._field] += data[start:end]
        if len(self.fields[self._field]) > self._max_field_bytes:
            raise TooLarge(f"The part `{self._field}` is larger than {self._max_field_bytes:,} bytes.")

    def _on_end(self) -> None:
        self.complete = True
