"""Putting what an earlier attempt wrote into a retry's container, before that starts.

Docker unpacks it as root, with the container's volumes mounted. So nothing is sent that lies in a
volume, and nothing at all where a link could have put a volume somewhere else.
"""

import contextlib
import os
import re
import stat
import tarfile
from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import PurePosixPath

from nodeagent.errors import Refusal
from nodeagent.exec.accounts import numeric_user
from nodeagent.exec.docker.container_files import read_entry
from nodeagent.exec.docker.engine import Engine, EngineError
from nodeagent.exec.docker.image_files import look_into
from nodeagent.exec.docker.layer import for_all
from nodeagent.exec.docker.layout import ContainerLayout
from nodeagent.exec.transfer import Batch, Caveat, Data, FileEntry

_KINDS = {stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE}


async def put_back(engine: Engine, container: str, batches: AsyncGenerator[Batch, None]) -> None:
    """Raises Refusal, after which the container may hold a part of the files."""
    entry = await engine.container(container)
    layout, failures = ContainerLayout.of(entry), list[Refusal]()

    async def body(user: tuple[int, int] | None) -> AsyncIterator[bytes]:
        # aiohttp runs this in a task of its own, which may outlive the request. So `batches` is
        # closed here, and its errors are kept apart from the engine's.
        try:
            async with contextlib.aclosing(batches):
                async for block in _tar(batches, layout, user):
                    yield block
        except Refusal as refusal:
            failures.append(refusal)

    try:
        await _require_plain_mounts(engine, layout, entry["Image"], entry["Name"])
        user = await _ids_of(engine, container, entry["Config"]["User"])
        shifted = engine.remapped_root is not None
        await engine.unpack(container, str(layout.top), body(None if shifted else user))
    except (EngineError, tarfile.TarError) as error:
        failures.append(Refusal("not_unpacked", f"Docker did not take them ({error})"))
    if failures:
        raise failures[0]


async def _ids_of(engine: Engine, container: str, user: str) -> tuple[int, int]:
    if ids := numeric_user(user):
        return ids
    name = re.escape(user.partition(":")[0].encode())
    _, passwd = await read_entry(engine, container, "/etc/passwd") or (None, b"")
    if line := re.search(rb"^%b:[^:]*:(\d{1,9}):(\d{1,9}):" % name, passwd, re.MULTILINE):
        return int(line[1]), int(line[2])
    raise Refusal("unknown_user", f"the image's /etc/passwd does not list {user}")


async def _require_plain_mounts(
    engine: Engine, layout: ContainerLayout, image: str, name: str
) -> None:
    if not layout.mounts:
        return
    paths = {path for end in (layout.top, *layout.mounts) for path in (end, *end.parents)}
    for mount in layout.mounts:
        # Whoever can write in the outer one could put a link there at any moment.
        if not layout.mounts.isdisjoint(mount.parents):
            raise Refusal("unsafe_mounts", f"the volume at {mount} lies inside another")
    # In the task's own container, a volume could hide the very link that it was mounted through.
    async with look_into(engine, image, name.lstrip("/")) as files:
        for path in sorted(paths):
            if await files.resolve(path) != path:
                raise Refusal("unsafe_mounts", f"the image's {path} is a link")


async def _tar(
    batches: AsyncIterator[Batch], layout: ContainerLayout, user: tuple[int, int] | None
) -> AsyncIterator[bytes]:
    padding = b""
    async for batch in batches:
        blocks = []
        for piece in batch.pieces:
            if isinstance(piece, FileEntry) and piece.path:
                path = PurePosixPath(*map(os.fsdecode, piece.path))
                if not layout.holds(layout.top / path):
                    raise Refusal("unsafe_mounts", f"{path} would lie in a volume or the system")
                blocks += [padding, _header(path, piece, user)]
                padding = bytes(-piece.size % tarfile.BLOCKSIZE)
            elif isinstance(piece, Data):
                blocks.append(piece.data)
            elif isinstance(piece, Caveat) and piece.missing:
                raise Refusal("not_whole", piece.message)
        yield b"".join(blocks)
    yield padding + bytes(2 * tarfile.BLOCKSIZE)


def _header(path: PurePosixPath, entry: FileEntry, user: tuple[int, int] | None) -> bytes:
    """With no user, whose ids Docker would shift, the file is open to all in the container."""
    member = tarfile.TarInfo(str(path))
    member.type = _KINDS.get(stat.S_IFMT(entry.mode), tarfile.REGTYPE)
    member.mode, member.mtime, member.size = entry.mode & 0o777, entry.mtime_ns / 1e9, entry.size
    member.linkname = os.fsdecode(entry.target)
    if user:
        member.uid, member.gid = user
    else:
        member.mode = for_all(member.mode)
    return member.tobuf()
