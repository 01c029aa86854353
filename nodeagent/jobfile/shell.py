"""What a process that is started by `run` takes from the submitter's shell."""

import hashlib
import itertools
import os
import re
import resource
import shutil
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from nodeagent.files import current_umask
from nodeagent.jobfile import pairs
from nodeagent.jobfile.inherit import MOST_PATHS, SOFT_LIMITS
from nodeagent.model.launch import DIGESTED_BYTES, Inherited, Launch, NamedPath
from nodeagent.values import BadValue

_OF_THE_LOGIN = """
    _ HOME USER LOGNAME MAIL HOSTNAME PWD OLDPWD SHLVL PS[0-9] PROMPT_COMMAND LS_COLORS HISTFILE
    TERM TERM_PROGRAM* TERMCAP COLORTERM COLUMNS LINES TMUX TMUX_PANE STY VSCODE_* GIT_ASKPASS
    DISPLAY WAYLAND_DISPLAY XAUTHORITY DBUS_* XDG_RUNTIME_DIR XDG_SESSION_* GPG_TTY KRB5CCNAME SSH_*
    SUDO_* INVOCATION_ID JOURNAL_STREAM SYSTEMD_EXEC_PID NOTIFY_SOCKET MAKEFLAGS MAKELEVEL MFLAGS
"""
_GIVEN_ANEW = """
    NODEAGENT_* CUDA_VISIBLE_DEVICES NVIDIA_VISIBLE_DEVICES PET_* MASTER_ADDR MASTER_PORT NODE_RANK
"""
_OF_AN_OUTER_JOB = {
    "NODEAGENT_JOB_ID": "*_SOCKET_IFNAME NCCL_SOCKET_FAMILY",
    "SLURM_JOB_ID": "SLURM_* PMI_* PMIX_*",
    "TORCHELASTIC_RUN_ID": "TORCHELASTIC_* RANK LOCAL_RANK GROUP_RANK ROLE_RANK *WORLD_SIZE",
}
"""By the variable that shows that `run` is called from such a job."""
_ENVIRONMENTS = ("VIRTUAL_ENV", "CONDA_PREFIX")
_PASSWORD_NAME = re.compile(r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|WEBHOOK|_PWD$", re.IGNORECASE)
_TOKEN_NAME = re.compile(r"(TOKEN|KEY|AUTH|COOKIE)(_|$)|(^|_)(PASS|PAT)$", re.IGNORECASE)
_SECRET_VALUE = re.compile(
    r"(https?://|://[^/\s:]*:)[^/\s]*@|(?i:password=)|PRIVATE KEY"
    r"|^(hf_|sk-|gh[opsu]_|glpat-|xox.-)[\w-]{16}"
)
_PIECE_OF_A_WORD = re.compile(r"""[^\s=;&|<>()'"]+""")
SYSTEM_FOLDERS = ("/bin/", "/sbin/", "/usr/", "/snap/", "/etc/")
"""Where each host has files of its own."""


def passed_on(environ: Mapping[str, str]) -> dict[str, str]:
    return {name: environ[name] for name in _passable(environ) if not _is_secret(name, environ)}


def capture(launch: Launch, uploads: bool, environ: Mapping[str, str]) -> Inherited:
    """All but the variables, which are the same for every job: `passed_on` gives those."""
    limits = {name: getattr(resource, f"RLIMIT_{name.upper()}") for name in SOFT_LIMITS}
    folder = None if uploads or launch.workdir else _folder(environ)
    paths = (it for it in dict.fromkeys(possible_paths(launch.command)) if _is_own(it, folder))
    return Inherited(
        env={},
        umask=current_umask(),
        limits={name: resource.getrlimit(which)[0] for name, which in limits.items()},
        programs=() if "PATH" in launch.env else _programs(launch.command[0], environ),
        folder=folder,
        named=tuple(map(_named_path, itertools.islice(paths, MOST_PATHS))),
    )


def withheld(environ: Mapping[str, str]) -> list[str]:
    """Variables that look like secrets. The ledger and its backups get one only when asked to."""
    return sorted(name for name in _passable(environ) if _is_secret(name, environ))


def mentioned(names: list[str], launch: Launch, inherited: Inherited) -> list[str]:
    """Those that the command has in its words, or in the files that it names."""
    files = (_start_of(each.path) for each in inherited.named if each.digest and names)
    text = b"\n".join([*map(os.fsencode, launch.command), *files])
    return [name for name in names if name.encode() in text]


def is_from_active_environment(program: str, environ: Mapping[str, str]) -> bool:
    """Whether the shell would take it from a venv or a conda environment."""
    roots = tuple(f"{environ[name]}/" for name in _ENVIRONMENTS if environ.get(name))
    found = None if "/" in program else shutil.which(program, path=environ.get("PATH", ""))
    return bool(found and found.startswith(roots))


def possible_paths(command: tuple[str, ...]) -> Iterator[str]:
    """Also within `--config=a.yaml` and a shell's script, and the files behind `-m a.b`."""
    if os.path.basename(command[0]) == "make":
        yield "Makefile"
    for index, word in enumerate(command):
        pieces = list(dict.fromkeys([word, *_PIECE_OF_A_WORD.findall(word)[:256]]))
        if index and command[index - 1] == "-m":
            pieces += [word.replace(".", "/") + ending for ending in (".py", "/__main__.py")]
        # A bare program comes from PATH, whatever lies here under its name.
        yield from (piece for piece in pieces if piece.isprintable() and (index or "/" in piece))


def _passable(environ: Mapping[str, str]) -> Iterator[str]:
    outer = (names for mark, names in _OF_AN_OUTER_JOB.items() if mark in environ)
    left_out = " ".join([_OF_THE_LOGIN, _GIVEN_ANEW, *outer]).split()
    for name, value in environ.items():
        try:
            pairs.variable(name, value)
        except BadValue:
            continue
        if not any(fnmatchcase(name, pattern) for pattern in left_out):
            yield name


def _is_secret(name: str, environ: Mapping[str, str]) -> bool:
    value = environ[name]
    # The path of a key is not the key.
    if not value or (value.startswith("/") and os.path.exists(value)):
        return False
    is_token = _TOKEN_NAME.search(name) and not re.fullmatch(r"\d{1,7}|<.*>|\[\w+\]", value)
    return bool(is_token or _PASSWORD_NAME.search(name) or _SECRET_VALUE.search(value))


def _programs(program: str, environ: Mapping[str, str]) -> tuple[str, ...]:
    """The active environment's Python, and the program if it is the submitter's own."""
    roots = [environ[name] for name in _ENVIRONMENTS if environ.get(name)]
    pythons = [path for root in roots if os.path.exists(path := f"{root}/bin/python")]
    found = None if "/" in program else shutil.which(program, path=environ.get("PATH", ""))
    own = [found] if found and not found.startswith(SYSTEM_FOLDERS) else []
    return tuple(path for path in dict.fromkeys([*pythons[:1], *own]) if path.startswith("/"))


def _folder(environ: Mapping[str, str]) -> str:
    if _is_here(environ.get("HOME", "")):
        return ""
    # An automounted path is the same on every host, and the real one behind it may not be.
    return environ["PWD"] if _is_here(environ.get("PWD", "")) else os.getcwd()


def _is_here(path: str) -> bool:
    return path.startswith("/") and os.path.isdir(path) and os.path.samefile(path, ".")


def _is_own(path: str, folder: str | None) -> bool:
    """Whether the job means the submitter's file. Other absolute paths may differ by design."""
    if not os.path.isabs(path):
        return folder is not None and os.path.exists(path)
    is_code = path.endswith((".py", ".sh")) or (folder and path.startswith(f"{folder}/"))
    return bool(is_code) and not path.startswith(SYSTEM_FOLDERS) and os.path.isfile(path)


def _named_path(path: str) -> NamedPath:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):
        return NamedPath(path)
    digest = hashlib.sha256(_start_of(path)).hexdigest()
    folder_inode = os.stat(os.path.dirname(path) or ".").st_ino
    return NamedPath(path, digest, folder_inode, max(0, os.stat(path).st_ctime_ns))


def _start_of(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(DIGESTED_BYTES)
