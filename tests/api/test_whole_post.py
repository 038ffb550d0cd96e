"""What a flood's refusals take for one whole request, held against h11's reading of the same bytes."""

import random

import h11
import pytest

from loramux.api.whole_post import WholePostParser

PLAIN = b"POST /path HTTP/1.1\r\nHost: h\r\nContent-Length: 2\r\n\r\n{}"


def with_header(line: bytes) -> bytes:
    return PLAIN.replace(b"Host", line + b"\r\nHost")


def read_by_h11(data: bytes):
    """The URL and the headers, if `data` is exactly one request."""
    server = h11.Connection(h11.SERVER)
    server.receive_data(data)
    request = event = server.next_event()
    while event is not h11.NEED_DATA and not isinstance(event, h11.EndOfMessage):
        event = server.next_event()
    whole = event is not h11.NEED_DATA and not server.trailing_data[0]
    return (request.target, dict(request.headers)) if whole else None


def random_post(chance) -> bytes:
    body = chance.choice([b"", b"{}", PLAIN, chance.randbytes(chance.randrange(300))])
    lines = [b"Host: h", b"aUthoriZation:  Bearer %d \t" % chance.randrange(9), b"Connection: keep-alive"]
    if body and chance.random() < 0.3:
        lines.append(b"Transfer-Encoding: chunked")
        body = b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body)
    else:
        lines.append(b"content-length: %d" % len(body))
    chance.shuffle(lines)
    return b"\r\n".join([b"POST /%d HTTP/1.1" % chance.randrange(99), *lines, b"", body])


@pytest.mark.parametrize("seed", range(3))
def test_only_exactly_one_request_is_whole_whatever_came_before(seed):
    chance, parser, wholes = random.Random(seed), WholePostParser(), 0
    for _ in range(500):
        first, second = random_post(chance), random_post(chance)
        cut = chance.choice([len(first), len(first + second), chance.randrange(1, len(first + second))])
        data = (first + second)[:cut]
        expected = read_by_h11(data)
        assert parser.parse(data) == expected, data
        wholes += expected is not None
    assert 100 < wholes < 400


@pytest.mark.parametrize(
    "data",
    [
        b"",
        PLAIN.replace(b"POST", b"PUT"),
        PLAIN.replace(b"1.1", b"1.0"),
        PLAIN + b"\0",
        with_header(b"Connection: close"),
        with_header(b"Expect: 100-continue"),
        with_header(b"Connection: upgrade\r\nUpgrade: h2c"),
        with_header(b"Content-Length: 2"),
        with_header(b"Transfer-Encoding: chunked"),
        with_header(b"No colon"),
    ],
)
def test_what_is_unusual_or_malformed_is_not_taken(data):
    parser = WholePostParser()
    assert parser.parse(data) is None
    assert parser.parse(PLAIN) == (b"/path", {b"host": b"h", b"content-length": b"2"})
