"""A head reads the same from a plain stream, as Ray's forwarder has, and in the proxy."""

import asyncio

import pytest

from nodeagent.forwarding.http_messages import (
    HELD_BYTES,
    MAX_HEAD_BYTES,
    HeadTooLong,
    HttpMessage,
    read_head,
)
from nodeagent.forwarding.http_reader import HttpReader

GET = b"GET / HTTP/1.1"


@pytest.fixture(params=["stream", "proxy"])
def read(request):
    """Gives the head, and the line that follows it."""

    async def read(sent):
        source = asyncio.StreamReader()
        source.feed_data(sent)
        source.feed_eof()
        if request.param == "proxy":
            source = HttpReader(source, lambda data: None)
        return await read_head(source), await source.readuntil(b"\n")

    return lambda sent: asyncio.run(read(sent))


@pytest.mark.parametrize("end", [b"\r\n", b"\n"])
def test_a_head_ends_at_its_first_empty_line(read, end):
    sent = end.join([b"", b"", GET, b"A: 1", b"B: 2", b"", b"body\n"])
    assert read(sent) == (HttpMessage(GET, (b"A: 1", b"B: 2")), b"body\n")


def test_a_head_that_is_cut_is_not_taken_for_a_whole_one(read):
    with pytest.raises(EOFError):
        read(GET + b"\r\nA: 1\r\n")


def test_a_head_may_fill_the_limit_and_no_more(read):
    header = b"A: ".ljust(MAX_HEAD_BYTES - len(GET) - 6, b"x")
    assert read(b"%s\r\n%s\r\n\r\n\n" % (GET, header))[0].headers == (header,)
    for headers in (header + b"x", header * 2, b"\r\n".join([b"A: " + b"x" * 1000] * 70)):
        with pytest.raises(HeadTooLong):
            read(b"%s\r\n%s\r\n\r\n\n" % (GET, headers))


@pytest.mark.parametrize(
    ("headers", "held"),
    [
        ((), 0),
        ((b"Content-Length: %d" % HELD_BYTES,), HELD_BYTES),
        ((b"Content-Length: %d" % (HELD_BYTES + 1),), None),
        ((b"Content-Length: 1", b"Content-Length: 2"), None),
        ((b"Content-Length: -1",), None),
        ((b"Content-Length: 1", b"Transfer-Encoding: chunked"), None),
        ((b"Content-Length: 1", b"Expect: 100-continue"), None),
    ],
)
def test_only_a_short_body_of_a_sure_length_is_held(headers, held):
    assert HttpMessage(GET, headers).held_length == held
