"""The child process that joins one instance. joining.py says how it is spoken to."""

import base64
import contextlib
import os
import sys
import threading
from pathlib import Path

from nodeagent.client.connection import route
from nodeagent.cloud.enrol import await_login, set_up, target_of
from nodeagent.cloud.joining import NEWS, ORDER, JoinNews, JoinOrder
from nodeagent.errors import Refusal
from nodeagent.files import write_durably
from nodeagent.provision.installer import Installer
from nodeagent.provision.packages import Packages
from nodeagent.ssh.client import SshClient
from nodeagent.ssh.errors import HostError
from nodeagent.ssh.shell import RemoteShell

BOOTS_WITHIN = 600.0
_KEPT_OUTPUT = 8192


class _Nobody:
    """There is no terminal."""

    can_ask = False

    def turn(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def ask(self, *lines: str, secret: bool = False) -> str:
        return ""

    def remark(self, text: str) -> None:
        pass


def main() -> None:
    order = ORDER.decode(base64.b64decode(sys.stdin.buffer.readline()))
    threading.Thread(target=_end_with_input, daemon=True).start()
    try:
        with contextlib.closing(SshClient(_Nobody())) as ssh:
            _join(order, ssh)
    except Refusal as refusal:
        output = refusal.output if isinstance(refusal, HostError) else b""
        _tell(JoinNews(refusal.message, refusal.code, output[-_KEPT_OUTPUT:]))
    except OSError as error:
        _tell(JoinNews(f"{error}.", "join_failed"))


def _join(order: JoinOrder, ssh: SshClient) -> None:
    spec, instance = order.spec, order.instance
    if instance.private_ip is None:
        raise HostError("no_route", f"The cloud gives {instance.id} no private address.")
    key = ssh.processes.folder / "launch-key"
    write_durably(key, spec.launch_secret.encode())
    shell = RemoteShell(
        ssh, target_of(spec, instance, instance.private_ip, key, Path(order.folder))
    )
    # Less than the whole time, so that the login's own error is the one that is told.
    await_login(shell, min(BOOTS_WITHIN, order.within * 0.8))
    installer = Installer(shell, lambda step: _tell(JoinNews(step)))
    set_up(installer, spec, instance.host, Packages.kept())
    agent = installer.connect(start=True)
    installer.join_group(shell.target)
    _tell(JoinNews("joining"))
    agent.post(route("join"), {"token": order.token})


def _tell(news: JoinNews) -> None:
    sys.stdout.buffer.write(base64.b64encode(NEWS.encode(news)) + b"\n")
    sys.stdout.buffer.flush()


def _end_with_input() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    main()
