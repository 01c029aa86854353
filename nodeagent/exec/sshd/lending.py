"""Lending the host's OpenSSH to a container, whose image may have none, or another C library.

The files are piped to the container's own shell, so they are written with the task's rights, and
the agent opens no path in the container. Each program is run through the host's loader.
"""

import hashlib
from pathlib import Path

from nodeagent.errors import Refusal
from nodeagent.exec.attempt import LocalAttempt
from nodeagent.exec.racing import first_of, for_ever
from nodeagent.exec.session import STDOUT, Session
from nodeagent.exec.sshd.programs import LOADER, NSS_WRAPPER, SYSTEM_PATH, OpenSshFiles

_KEPT_OUTPUT_BYTES = 1000
_CANNOT_RUN = (126, 127)

# Its arguments are a name for this version, and a SIZE:PATH for each file on its input. It prints
# the folder that has them. With no files it only looks for one. None of the places holds results.
_LEND = f"""set +eux
PATH={SYSTEM_PATH}:$PATH
name=nodeagent-sshd-$1 folder=
shift
for it in /var/tmp/$name.* /tmp/$name.* "$HOME"/.cache/$name.*; do
  # Another user of a mounted /tmp may have made one too.
  [ -O "$it" ] && [ ! -L "$it" ] && [ -e "$it/complete" ] && printf %s "$it" && exit
done
[ $# = 0 ] && exit
umask 077
for place in /var/tmp /tmp "$HOME/.cache"; do
  case $place/ in "$HOME/.cache/") mkdir -p "$place" ;; "$PWD"/*) continue ;; esac
  it=$(mktemp -d "$place/$name.XXXXXX") || continue
  echo '#!/bin/sh' >"$it/probe" && chmod +x "$it/probe" && "$it/probe" && folder=$it && break
  rm -r "$it"
done 2>/dev/null
fail() {{ [ "$folder" ] && rm -r "$folder"; exit 1; }}
[ "$folder" ] || {{ echo "it can run no file from /var/tmp, /tmp or ~/.cache" >&2; fail; }}
mkdir "$folder/lib" || fail
for file; do
  path=$folder/${{file#*:}} size=${{file%%:*}}
  said=$(dd of="$path" bs="$size" count=1 iflag=fullblock 2>&1) &&
    [ "$(wc -c <"$path")" = "$size" ] || {{ echo "$said" >&2; fail; }}
done
chmod -R u+x "$folder" && : >"$folder/complete" && printf %s "$folder" || fail
"""

_LAUNCHER = f"""#!/bin/sh
lib=${{0%/*}}/lib
exec "$lib/{LOADER}" --library-path "$lib" --preload {NSS_WRAPPER} "$lib/${{0##*/}}" "$@"
""".encode()


async def lend(openssh: OpenSshFiles, attempt: LocalAttempt) -> dict[str, Path]:
    """The programs' paths in the container. They are copied only the first time."""
    disk, files = attempt.context.disk, openssh.libraries | openssh.programs
    version = await disk(_version, files)
    if not (folder := await _run(attempt, version, {})):
        contents = {f"lib/{name}": await disk(path.read_bytes) for name, path in files.items()}
        folder = await _run(attempt, version, contents | dict.fromkeys(openssh.programs, _LAUNCHER))
    return {name: Path(folder, name) for name in openssh.programs}


def _version(files: dict[str, Path]) -> str:
    stamps = [(name, path.stat().st_size, path.stat().st_mtime) for name, path in files.items()]
    return hashlib.sha256(_LAUNCHER + repr(sorted(stamps)).encode()).hexdigest()[:12]


async def _run(attempt: LocalAttempt, version: str, contents: dict[str, bytes]) -> str:
    listing = (f"{len(content)}:{name}" for name, content in contents.items())
    command = ("/bin/sh", "-c", _LEND, "sh", version, *listing)
    session = await attempt.open_exec(command, None, bool(contents), {})
    output, errors = bytearray(), bytearray()

    async def read() -> None:
        while chunk := await session.read():
            kept = output if chunk[0] == STDOUT else errors
            kept += chunk[1][: _KEPT_OUTPUT_BYTES - len(kept)]

    try:
        await first_of(read(), _write(session, contents))
        code = await session.wait()
    finally:
        await session.close()
    image = f"{attempt.launch.image} on {attempt.host}"
    if code in _CANNOT_RUN:
        raise Refusal("no_shell", f"The image {image} has no /bin/sh, which SSH into a job needs.")
    if code:
        cause = errors.decode(errors="replace").partition("\n")[0] or f"exit code {code}"
        raise Refusal("no_sshd", f"sshd cannot be copied into the container of {image}: {cause}.")
    return output.decode(errors="replace")


async def _write(session: Session, contents: dict[str, bytes]) -> None:
    for content in contents.values():
        await session.write(content)
    await for_ever()
