"""Each parser as a function of bytes, with inputs that it accepts.

A function returns if its parser gave a result that holds up, and raises one of REFUSALS if the
parser refused. Anything else is a bug. They touch only the folder that they are handed.
"""

import asyncio
import contextlib
import functools
import gzip
import hashlib
import io
import json
import os
import re
import shutil
import signal
import tarfile
import threading
from collections.abc import Callable
from dataclasses import astuple, dataclass
from pathlib import Path
from unittest import mock

import msgpack

from nodeagent import frames, textfile, values
from nodeagent.client.connection import AgentConnection
from nodeagent.cluster import messages as cluster_messages
from nodeagent.cluster.recovery import copy_of
from nodeagent.codec import Codec, Malformed
from nodeagent.ctl import log_copy
from nodeagent.daemon import backup_file, backups
from nodeagent.document.from_json import parse_json
from nodeagent.document.from_toml import parse_toml
from nodeagent.document.reader import parse_document, read_document
from nodeagent.errors import Refusal
from nodeagent.exec import nvidia_smi, upload
from nodeagent.exec.kernel_log import KernelLog, LogCursor
from nodeagent.exec.tree import remove_tree
from nodeagent.exec.xid import parse_message
from nodeagent.exec.xid_history import XidHistory
from nodeagent.history.records import HistoryRow, Rows
from nodeagent.history.summaries import JobSummary
from nodeagent.jobfile import delta
from nodeagent.jobfile.describe import describe, public_keys
from nodeagent.jobfile.envfile import read_env_file
from nodeagent.jobfile.ignore import IgnoreRules
from nodeagent.jobfile.keys import to_spec
from nodeagent.jobfile.outline import Outline
from nodeagent.jobfile.reader import job_file_from
from nodeagent.ledger.records import Stored
from nodeagent.model.spec import JobSpec
from nodeagent.net.address import Address
from nodeagent.net.connection import Connection
from nodeagent.net.handshake import HELLO, Hello, Lane
from nodeagent.net.token import JoinToken, _to_letters
from nodeagent.pools import file
from nodeagent.pools.commands import SetPool
from nodeagent.ray.file import describe as ray_describe
from nodeagent.ray.file import shell
from nodeagent.ray.file.kind import is_cluster_text
from nodeagent.ray.file.reader import parse_cluster_file
from nodeagent.ray.file.rsync import Filter
from nodeagent.settings import load_settings
from nodeagent.ssh.config import SshTarget, read_config
from tests.pools.test_file import POOL
from tests.ray.file.files import SAMPLE, THREE_HOSTS
from tests.ssh_home import path_with_ssh_at_home
from tests.standins import StandInProcess, listing_text, query_text, stand_in_gpus, xid_line

REFUSALS = (Refusal, textfile.BadText, values.BadValue, Malformed)
MAX_REFUSAL_CHARACTERS = 64 * 1024
HANG_SECONDS = 10
"""Of this process's own CPU time, so a busy machine does not count."""


class Hang(BaseException):
    """Not an Exception, which a parser might catch."""


@dataclass(frozen=True)
class Parser:
    read: Callable[[bytes, Path], None]
    samples: tuple[bytes, ...]

    def refusal(self, data, folder):
        """None if it accepts `data`. Raises on any breach of the property."""

        def hung(*_):
            raise Hang

        before = signal.signal(signal.SIGVTALRM, hung)
        signal.setitimer(signal.ITIMER_VIRTUAL, HANG_SECONDS)
        try:
            return self.read(data, folder)
        except REFUSALS as error:
            assert 0 < len(str(error)) < MAX_REFUSAL_CHARACTERS, "a refusal is empty or endless"
            return str(error)
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, before)


PARSERS = {}


def parser(*samples):
    def register(read):
        as_bytes = (each.encode() if isinstance(each, str) else each for each in samples)
        PARSERS[read.__name__] = Parser(read, tuple(as_bytes))
        return read

    return register


def typed(data):
    """As Python hands over an argument."""
    return data.decode(errors="surrogateescape")


def saved(data, path):
    path.write_bytes(data)
    return path


JOB = """\
name: train
image: example/trainer:1.10
command: [python, "train.py", '--lr=1e-3']
gpus: 2
gpu_memory: 40G
cpus: 1.5
nodes: 2
hosts: [n1, n2]
labels: &where {rack: a}
env:
  <<: *where
  NOTE: |
    two
    lines
env_file: [vars]
volumes:
  - ./data:/data:ro
devices: [/dev/fuse]
ulimits: ["nofile=1024:4096"]
user: "1000:1000"
timeout: 1h30m # enough
"""
SERVICE = {
    "name": "web",
    "image": "nginx",
    "command": "serve --port 80 'a b' \"$HOME\"",
    "service": True,
    "replicas": 2,
    "network": "bridge",
    "ports": ["127.0.0.1:8080:80/tcp"],
    "env": ["A=\u00e9"],
    "expose": ["8081:80"],
    "health_port": 80,
    "health_path": "/health",
    "on_lost": "replace",
}
SETTINGS = """\
name = "n1"  # here
bind = '[::]:7846'
advertise = "192.0.2.1"
state_dir = "~/state"
head_priority = 0x10
head_address = \"\"\"192.0.2.100/24\"\"\"
volumes = ["/data:/data:ro"]
env = {A = "b\\n", C = 1.10}
[labels]
gpu.fabric = "a"
"""
SCRIPT = "ulimit -n 9; bash -c 'ray start --head --port=$(a \"b\") --num-cpus 4' 2>&1 # ${c} `d`\n"
CLOUD = """\
provider: {type: aws, region: west}
max_workers: 4
head_node_type: head
available_node_types:
  head: {resources: {CPU: 4, GPU: 1}, node_config: {}}
  gpu: &gpu {min_workers: 1, max_workers: 4, resources: {GPU: 2}, labels: {a: b}}
file_mounts: {~/code: ./code}
cluster_synced_files: [/etc/x]
rsync_exclude: ["**/.git"]
rsync_filter: [.gitignore]
auth: {ssh_user: ada, ssh_private_key: ~/.ssh/key, ssh_proxy_command: "nc %h %p"}
"""
TOKEN = JoinToken("cluster", bytes(32), (Address("192.0.2.1", 7846), Address("fd00::5", 1)))
SPEC = Codec(JobSpec)
CODECS = [HELLO, SPEC, *(it for it in vars(cluster_messages).values() if isinstance(it, Codec))]


# The wire


@parser(HELLO.encode(Hello(1, 1, "c", "n", b"r", Lane.BULK)), SPEC.encode(to_spec(SERVICE)))
def codec(data, folder):
    refusals = []
    for each in CODECS:
        try:
            record = each.decode(data)
        except Malformed as error:
            refusals.append(error)
        else:
            assert each.decode(each.encode(record)) == record
    if len(refusals) == len(CODECS):
        raise max(refusals, key=lambda error: len(str(error)))


@parser(TOKEN.encode(), f"sudo nodeagentctl join '{TOKEN.encode()}'\r\n")
def token(data, folder):
    assert JoinToken.parse(JoinToken.parse(typed(data)).encode()) == JoinToken.parse(typed(data))


@parser(msgpack.packb({"cluster": "c", "key": bytes(32), "at": ["192.0.2.1:1", "[::1]:2"]}))
def token_body(data, folder):
    """With a right checksum, which chance would never find."""
    framed = len(data[:65535]).to_bytes(2, "big") + data[:65535]
    token(
        f"nodeagent1-{_to_letters(framed + hashlib.sha256(framed).digest()[:4])}".encode(), folder
    )


@parser("192.0.2.1", " 192.0.2.1:80", ":7846", "[fd00::5]:1", "::ffff:192.0.2.1")
def address(data, folder):
    parsed = Address.parse(typed(data))
    assert parsed.family and Address.parse(str(parsed)) == parsed


@parser(b"\0\0\0\2ab\0\0\0\0\0\0\0\1c\xff\xff\xff\xff")
def link_frames(data, folder):
    """What is inside TLS gives the same frames and the same end, however it is cut up."""

    def deliver(pieces):
        with mock.patch("asyncio.get_running_loop"):
            connection = Connection(mock.Mock(), Address("127.0.0.1", 1), False, memoryview(b""))
        got, ends = [], []
        connection.on_frame, connection.on_end = got.append, ends.append
        for piece in pieces:
            connection._received += piece
            connection._deliver()
            assert len(connection._received) < 4 + connection.frame_limit
        return got, ends

    got, ends = deliver([data])
    again, ends_again = deliver(data[at : at + 3] for at in range(0, len(data), 3))
    assert (got, list(map(repr, ends))) == (again, list(map(repr, ends_again)))
    assert data.startswith(b"".join(len(frame).to_bytes(4, "big") + frame for frame in got))
    if any(ends):
        raise ends[0]


def log_frame(kind, offset, body):
    return frames.LOG_HEADER.pack(kind, offset, len(body)) + body


@parser(
    log_frame(frames.STDOUT, 5, b"a\nb")
    + log_frame(frames.REMARK, 0, "caf\u00e9".encode())
    + log_frame(frames.END, 0, b"")
)
def log_frames(data, folder):
    client = mock.Mock(path="agent.sock", open=lambda *_, **__: io.BytesIO(data))
    client.lost = functools.partial(AgentConnection.lost, client)
    with mock.patch.multiple(log_copy, _put=len, remark=len):
        log_copy.LogCopy(client, "job", 0, 1, tag=True).run(follow=False)


# What people write


@parser("1.5GiB", "1h30m", "2-03:04:05", "yes", "+010", "2.5e3")
def value(data, folder):
    text = typed(data)
    for read, holds in (
        (values.size, lambda size: 1 <= size <= values.MAX_SIZE),
        (values.duration, lambda seconds: 0 <= seconds <= values.MAX_DURATION),
        (values.switch, lambda switch: switch in (True, False)),
        (functools.partial(values.integer, least=0, most=99), lambda count: 0 <= count <= 99),
        (functools.partial(values.number, least=0, most=1e9), lambda count: 0 <= count <= 1e9),
    ):
        with contextlib.suppress(values.BadValue):
            assert holds(read(text))
    assert "\n" not in values.phrase(text, 128)


@parser(
    *("a: \u00e9\r\nb\n".encode(each) for each in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32"))
)
def text_file(data, folder):
    text = textfile.read_text(saved(data, folder / "text"))
    assert not re.search("[\0\r\ud800-\udfff]", text)


@parser(JOB, CLOUD, 'a:\n\t- !!str &x >-\n\t  b\n\t- *x\n? c\n: "\\u00e9"\n...\n')
def yaml_document(data, folder):
    parse_document(textfile.decode(data), last_wins=len(data) % 2)


@parser(json.dumps(SERVICE, indent=1), '// a\n[-1.5e3, null, /* b */ {"c": [],},]')
def json_document(data, folder):
    """Where Python's own parser reads the text too, they agree, for a body and for a file."""
    text = textfile.decode(data)
    ours = parse_json(text).value
    with contextlib.suppress(ValueError):
        assert ours == json.loads(text, parse_int=str, parse_float=str, parse_constant=str)
    from_file = parse_document(text, is_json=True).value
    assert ours == from_file or "true" in text or "false" in text


@parser(SETTINGS, "[[a.'b']]\nc = [[1979-05-27T07:32:00Z, inf], '''d''']\n")
def toml_document(data, folder):
    text = textfile.decode(data)
    assert all(0 < line <= text.count("\n") + 1 for line in parse_toml(text).lines.values())


@parser(SETTINGS)
def agent_toml(data, folder):
    load_settings({}, {}, saved(data, folder / "agent.toml"))


@parser(JOB, json.dumps(SERVICE))
def job_file(data, folder):
    path = saved(data, folder / "job.yaml")
    saved(b"A=b\n", folder / "vars")
    document = read_document(path)
    if isinstance(document.value, dict) and re.search("[/~]", str(document.value.get("env_file"))):
        return  # It would read a file that is not ours.
    spec = job_file_from(document, path, {}).spec
    assert SPEC.decode(SPEC.encode(spec)) == spec
    assert describe(spec) and json.dumps(public_keys(spec))


@parser(POOL)
def pool_file(data, folder):
    path = saved(data, folder / "file.yaml")
    if file.is_pool(document := read_document(path)):
        spec = file.pool_file_from(document, path).spec
        assert spec.least <= spec.most <= len(spec.hosts)
        codec = cluster_messages.COMMAND
        assert codec.decode(codec.encode(SetPool(spec))).spec == spec
        assert file.describe(spec) and json.dumps(file.public_keys(spec))


@parser('# a\nexport A=b # c\nD=\'e\nf\'\nG="h\\n\\""\nSET\n')
def env_file(data, folder):
    for name, text in read_env_file(saved(data, folder / "env"), {"SET": "1"}).items():
        assert name and "=" not in name and "\0" not in text


@parser(SAMPLE.read_text(), CLOUD)
def cluster_yaml(data, folder):
    is_cluster_text(text := typed(data))
    plan = parse_cluster_file(text).plan
    assert ray_describe.describe(plan) and json.dumps(ray_describe.summary(plan))


def cluster_with(**keys):
    more = "".join(
        f"{key}: {json.dumps(value, ensure_ascii=False)}\n" for key, value in keys.items()
    )
    cluster_yaml((THREE_HOSTS + more).encode(errors="surrogateescape"), None)


@parser(SCRIPT)
def shell_text(data, folder):
    text = typed(data)
    assert all(text.startswith(it.typed, it.offset) and it.typed for it in shell.tokens(text))
    cluster_with(head_start_ray_commands=[text])


@parser("-dit --gpus '\"device=0,1\"' -v $HOME:/a -e A=b --net=host --shm-size 8g")
def run_options(data, folder):
    cluster_with(docker={"image": "a", "container_name": "box", "run_options": [typed(data)]})


GLOBS = "*.py[cod]\n/a/**/b/\n# c\n[![:digit:]a-z]?\\*\n!d/***\n*a*a*b\n"
NAMES = ("/a/x/b", "/x.pyc", "/" + "a" * 200, "/a" * 100)


@parser(GLOBS)
def rsync_patterns(data, folder):
    saved(data, folder / "ignore")
    rules = Filter.of(typed(data).split("\n")[:10], ["ignore"]).entering(folder, "")
    for name in NAMES:
        rules.excludes(name, is_folder=True)


@parser(GLOBS)
def gitignore(data, folder):
    saved(data, folder / ".gitignore")
    rules = IgnoreRules().entering(folder)
    # Short names only: the time that pathspec takes multiplies with each wildcard, as git's does.
    for name in NAMES[:2]:
        rules.ignores(f"{folder}{name}", is_folder=True)


# What other programs write

GPUS = stand_in_gpus(1, processes=[StandInProcess(7, "python")]) + stand_in_gpus(
    1, "mig", mig=["1g.10gb"]
)


@parser(query_text(GPUS), listing_text(GPUS))
def nvidia_smi_output(data, folder):
    """Every figure fits in a message."""
    text = data.decode(errors="replace")
    nvidia_smi.unreachable_bus_ids(text)
    nvidia_smi.is_garbled(text)
    nvidia_smi.parse_single(text)
    listed = [each for instances in nvidia_smi.parse_listing(text).values() for each in instances]
    msgpack.packb([astuple(each) for each in nvidia_smi.parse_query(text) + listed])


@parser(
    f"4,71,9000,-;{xid_line(GPUS[0], 31, pid=7)}\n[ 9.5] {xid_line(GPUS[1], 79)}\n",
    f"May  1 08:00:00 n1 kernel: {xid_line(GPUS[0], 94, 'Contained. RST: Yes, D-RST: No')}\n",
    "kern  :err   : nvidia-nvswitch0: SXid (PCI:0000:c4:00.0): 22003, Fatal, Link 2\n",
)
def kernel_log(data, folder):
    """Whatever is remembered can be stored."""
    history, more = XidHistory(), True
    reader = KernelLog(saved(data, folder / "kern.log"), "boot", LogCursor())
    with contextlib.closing(reader):
        while more:
            lines, more = reader.read()
            for message in filter(None, map(parse_message, lines)):
                history.hear(message)
    history.cursor = reader.cursor
    codec = Codec(XidHistory)
    assert codec.decode(codec.encode(history)) == history
    assert all(len(history.fault_of(bus_id).message) < 300 for bus_id in history.faults)


@parser(backups.pack("cluster", copy_of(Stored()), 1.0))
def backup(data, folder):
    """As it is, and then with a right checksum."""
    with contextlib.suppress(Refusal):
        backups.unpack(data)
    title, newline, rest = data.partition(b"\n")
    backups.unpack(title + newline + hashlib.sha256(rest[32:]).digest() + rest[32:])


def _backup_with_history():
    async def whole():
        async def history():
            summary = JobSummary(1, "", "j ann", b"brief", b"tasks")
            row = HistoryRow("j", "ann", None, "failed", 1.0, 2.0, 1, 4, False, b"record", summary)
            yield Rows((row,))

        ledger = [backups.pack("cluster", copy_of(Stored()), 1.0)]
        return b"".join([part async for part in backup_file.write(ledger, history())])

    return asyncio.run(whole())


@parser(_backup_with_history())
def backup_with_history(data, folder):
    backup_file.read_ledger(io.BytesIO(data))


def tar_of(*entries):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as tar:
        for name, kind, target in entries:
            member = tarfile.TarInfo(name)
            member.type, member.linkname, member.size = kind, target, kind == tarfile.REGTYPE
            tar.addfile(member, io.BytesIO(b"x"))
        return packed.getvalue()


ARCHIVE = tar_of(
    ("d", tarfile.DIRTYPE, ""),
    ("d/\u00e9", tarfile.REGTYPE, ""),
    ("soft", tarfile.SYMTYPE, "../kept"),
    ("hard", tarfile.LNKTYPE, "d/\u00e9"),
)


@parser(delta.STEP.pack(512, 1024) + delta.STEP.pack(delta.NEW, 512) + ARCHIVE[:512])
def upload_delta(data, folder):
    """Whatever it makes has an outline that covers it."""
    with contextlib.suppress(delta.BadDelta):
        made = b"".join(delta.patched(io.BytesIO(ARCHIVE), io.BytesIO(data).read))
        assert {it.starts[-1] for it in Outline(io.BytesIO(made).read).levels} == {len(made)}


@parser(ARCHIVE, gzip.compress(ARCHIVE, mtime=0))
def upload_archive(data, folder):
    """The work folder appears whole or not at all, and nothing beside it changes."""
    if not data.startswith(b"\x1f\x8b"):
        blocks = (data[at : at + 512] for at in range(0, len(data), 512))
        data = gzip.compress(b"".join(map(with_checksum, blocks)), 1)
    (host := folder / "host").mkdir()
    kept, expected = saved(b"kept", host / "kept"), {"kept"}
    archive, user = saved(data, folder / "archive"), (os.getuid(), os.getgid())
    try:
        with mock.patch.object(upload, "UNPACKED_BYTES", 2**20):
            upload.unpack(archive, host / "work", user, "n1", threading.Event())
        expected.add("work")
    finally:
        found = set(os.listdir(host)), kept.read_bytes(), kept.stat().st_nlink
        remove_tree(host)
        assert found == (expected, b"kept", 1)


def with_checksum(block):
    if block[257:262] != b"ustar":
        return block
    return block[:148] + b"%06o\0 " % sum(block[:148] + b" " * 8 + block[156:]) + block[156:]


# Only the values vary. Other keywords could make `ssh -G` run a command or look a name up.
SSH_OPTIONS = {
    "HostName": "%h.test",
    "Port": "23",
    "User": "ada",
    "IdentityFile": '"~/my keys/%r@%h"',
    "IdentityAgent": "~/agent",
    "UserKnownHostsFile": "~/a /b",
    "HostKeyAlias": "alias",
    "ProxyJump": "a,bob@c:23",
    "ConnectTimeout": "3",
}

if shutil.which("ssh"):

    @parser("\n".join(SSH_OPTIONS.values()))
    def ssh_config(data, folder):
        lines = zip(SSH_OPTIONS, data.split(b"\n"), strict=False)
        (folder / ".ssh").mkdir(exist_ok=True)
        config = b"".join(b"%s %s\n" % (key.encode(), text[:900]) for key, text in lines)
        saved(config, folder / ".ssh/config")
        with mock.patch.dict(os.environ, PATH=path_with_ssh_at_home(folder)):
            to = read_config(SshTarget("gpu1"))
        assert 0 < to.port < 65536 and to.connect_within > 0
