"""The REST API, with every failure as one line."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self
from urllib.parse import quote

import httpx

from loramux.errors import InvalidInput, LoramuxError

_CONNECT_SECONDS = 10
_SILENCE_SECONDS = 900  # longer than the server's own deadline, so that its message arrives first


class RequestFailed(LoramuxError):
    def __init__(self, message: str, status: int | None = None, retry_after: float = 0) -> None:
        super().__init__(message)
        self.status = status  # None if no answer came
        self.retry_after = retry_after  # seconds


def route(*segments: object) -> str:
    """A path under /v1. No name can reach another route, as `keys/..` would reach the tenant."""
    for segment in map(str, segments):
        if segment in ("", ".", "..") or "/" in segment or not segment.isprintable():
            raise InvalidInput(f"{segment!r} is not a name. Names have letters, digits, '.', '_' and '-'.")
    return "/v1/" + "/".join(quote(str(segment), safe="@") for segment in segments)


class Client:
    def __init__(self, url: str, key: str | None) -> None:
        key = (key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InvalidInput("The key has characters that no key has. Check --key or LORAMUX_KEY.")
        try:
            address = httpx.URL((url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1"))
        except httpx.InvalidURL as error:
            raise InvalidInput(f"--url {url!r} is not an address: {error}.") from None
        if not address.host:
            raise InvalidInput(f"--url {url!r} names no host.")
        self._address = address.copy_with(userinfo=b"")  # for messages
        self._has_key = bool(key)
        self._http = httpx.Client(
            base_url=address,
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(_SILENCE_SECONDS, connect=_CONNECT_SECONDS),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=None),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    @contextmanager
    def stream(self, method: str, path: str, body: Any = None, **options: Any) -> Iterator[httpx.Response]:
        """A successful response whose body is not yet read."""
        if body is not None:  # httpx's own encoder fails on a lone surrogate, which the server can name
            options |= {"content": json.dumps(body), "headers": {"content-type": "application/json"}}
        try:
            with self._http.stream(method, path, **options) as response:
                if not response.is_success:
                    response.read()
                    raise self._refusal(response)
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout, httpx.UnsupportedProtocol) as error:
            raise RequestFailed(
                f"Cannot reach {self._address} ({error}). Start `loramux serve`, or set --url or LORAMUX_URL."
            ) from error
        except httpx.RequestError as error:
            raise RequestFailed(
                f"The connection to {self._address} failed: {error or 'it timed out'}"
            ) from error

    def exchange(
        self, method: str, path: str, body: Any = None, **options: Any
    ) -> tuple[Any, httpx.Response]:
        with self.stream(method, path, body, **options) as response:
            response.read()
        try:
            return (None if response.status_code == 204 else response.json()), response
        except ValueError:
            raise self._refusal(response) from None

    def call(self, method: str, path: str, body: Any = None, **options: Any) -> Any:
        return self.exchange(method, path, body, **options)[0]

    def items(self, path: str, page_size: int = 100, filters: dict[str, Any] | None = None) -> Iterator[Any]:
        """The items of every page."""
        query = {"page_size": page_size, **(filters or {})}
        while True:
            page = self.call("GET", path, params=query)
            yield from page["items"]
            if not page["next_page_token"]:
                return
            query["page_token"] = page["next_page_token"]

    def events(self, path: str, body: dict[str, Any]) -> Iterator[Any]:
        with self.stream("POST", path, body | {"stream": True}) as response:
            for line in response.iter_lines():
                if line.startswith("data:") and (data := line.removeprefix("data:").strip()) != "[DONE]":
                    event = json.loads(data)
                    if "error" in event:
                        raise RequestFailed(_message_in(event))
                    yield event

    def _refusal(self, response: httpx.Response) -> RequestFailed:
        status = response.status_code
        try:
            message = _message_in(response.json())
        except (ValueError, LookupError, TypeError):
            message = f"{self._address} answered {status}, and not as loramux does. Check --url."
        if status == 401 and not self._has_key:
            message = "The server needs a key. Pass --key or set LORAMUX_KEY."
        wait = response.headers.get("retry-after", "")
        return RequestFailed(message, status, float(wait) if wait.isdecimal() else 0)


def _message_in(body: Any) -> str:
    error = body["error"]
    return error if isinstance(error, str) else error["message"]  # the OpenAI routes nest it
