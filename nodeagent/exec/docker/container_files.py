"""Reading the files of a container that need not be running."""

import contextlib
import http.client
import io
import os
import socket
import tarfile
from collections.abc import Generator, Iterator
from pathlib import PurePosixPath
from urllib.parse import urlencode

from nodeagent.exec.docker.engine import Engine, EngineDown, EngineError, reaching_engine
from nodeagent.exec.transfer import BATCH_BYTES

MAX_BYTES = 4 << 20
_HEADER_BYTES = 64 << 10
_SILENT_SECONDS = 600.0


@contextlib.contextmanager
def reading_archive(if_cut_short: str) -> Iterator[None]:
    try:
        with reaching_engine():
            yield
    except (tarfile.TarError, http.client.HTTPException) as error:
        raise EngineDown(if_cut_short) from error


async def read_entry(
    engine: Engine, container: str, path: str
) -> tuple[tarfile.TarInfo, bytes] | None:
    """The entry at `path`, with its content if it is a file that is small enough.

    Raises TarError.
    """
    if (packed := await engine.pack(container, path, MAX_BYTES + _HEADER_BYTES)) is None:
        return None
    with tarfile.open(fileobj=io.BytesIO(packed), mode="r:") as tar:
        if (entry := tar.next()) is None:
            raise tarfile.ReadError("the archive is empty")
    return entry, packed[entry.offset_data : entry.offset_data + entry.size]


def members(
    engine: Engine, container: str, path: PurePosixPath
) -> Generator[tuple[PurePosixPath, tarfile.TarInfo, tarfile.TarFile], None, None]:
    """`path` and all below it. Blocks, since tarfile cannot read from the event loop."""
    connection = http.client.HTTPConnection("docker")
    connection.sock = socket.socket(socket.AF_UNIX)
    with contextlib.closing(connection):
        connection.sock.settimeout(_SILENT_SECONDS)
        connection.sock.connect(engine.socket)
        query = urlencode({"path": os.fsencode(path)})
        connection.request("GET", f"/v{engine.version}/containers/{container}/archive?{query}")
        # Docker holds the container's lock until the answer is closed.
        with connection.getresponse() as answer:
            if answer.status != 200:
                raise EngineError(answer.status, f"Docker does not give {path}")
            with tarfile.open(fileobj=answer, mode="r|", bufsize=BATCH_BYTES) as tar:
                for member in tar:
                    yield path.parent / member.name, member, tar
            answer.read()
