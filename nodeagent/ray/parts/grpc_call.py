"""One small gRPC call on a new connection, from a process that has neither Ray nor grpcio."""

from nodeagent.forwarding.streams import StreamPair

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RESET, _SETTINGS = 0, 1, 3, 4
_END_STREAM, _END_HEADERS = 1, 4


async def call(server: StreamPair, method: str, token: str, request: bytes) -> bool:
    """Says whether there was a reply, as against an error. Raises OSError or EOFError."""
    reader, writer = server
    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": method,
        ":authority": "localhost",
        "content-type": "application/grpc",
        "te": "trailers",
        "authorization": f"Bearer {token}",
    }
    literals = b"".join(b"\0" + _short(name) + _short(value) for name, value in headers.items())
    writer.write(
        _PREFACE
        + _frame(_SETTINGS, 0, 0, b"")
        + _frame(_HEADERS, _END_HEADERS, 1, literals)
        + _frame(_DATA, _END_STREAM, 1, b"\0" + len(request).to_bytes(4) + request)
    )
    while True:
        start = await reader.readexactly(9)
        await reader.readexactly(int.from_bytes(start[:3]))
        kind, flags = start[3:5]
        if kind in (_DATA, _RESET) or (kind == _HEADERS and flags & _END_STREAM):
            return kind == _DATA


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


def _short(text: str) -> bytes:
    """HPACK's form for fewer than 127 bytes."""
    return bytes([len(text)]) + text.encode()
