"""What to type next, once a Ray cluster is up."""

import shlex
from pathlib import Path

from nodeagent.ctl.screen import Json
from nodeagent.ssh.config import SshTarget


def after_up(path: Path, target: SshTarget | None) -> list[str]:
    """`target` is a host that has let us in. A cloud's file is a better way to its hosts."""
    file, way = shlex.quote(str(path)), shlex.quote(str(target or path))
    lines = [
        "From this machine:",
        *_aligned(
            (f"nodeagentctl ray submit {file} script.py", "runs a script"),
            (f"nodeagentctl ray attach {file}", "opens a shell"),
            (f"nodeagentctl ray dashboard {file}", "serves Ray's dashboard"),
            (f'eval "$(nodeagentctl ray env {file})"', "lets `ray job submit` work"),
            (f"nodeagentctl connect {way}", "lets all other commands work"),
        ),
    ]
    needs = [f"the key {target.key}"] if target and target.key else []
    needs += ["the file's ssh_proxy_command"] if target and target.proxy_command else []
    if needs:
        lines.append(
            f"`connect` logs in as `ssh` does, so put {' and '.join(needs)} in ~/.ssh/config."
        )
    return lines


def after_apply(ray: Json, is_remote: bool) -> list[str]:
    cluster = f"--cluster {shlex.quote(ray['name'])}"
    if is_remote:
        where = f"`nodeagentctl ray dashboard {cluster}` serves its dashboard here"
    else:
        where = f"On any of its hosts, the dashboard is at {ray['dashboard']}"
    return [
        f"{where}, and this runs a driver:",
        f"  nodeagentctl ray submit {cluster} --upload . -- python script.py",
    ]


def _aligned(*rows: tuple[str, str]) -> list[str]:
    width = max(len(command) for command, _ in rows)
    return [f"  {command:<{width}}  # {effect}" for command, effect in rows]
