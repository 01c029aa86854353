"""Which of a shell's variables a process gets when it is submitted from another machine.

Most of them describe that machine. But a job that lost `LR=0.1` would succeed at something else, so
it gets those that its code reads, and the settings of common libraries.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from pathlib import Path

from nodeagent.jobfile import shell

MOST_MODULES = 500
_OF_LIBRARIES = """
    CUDA_* CUBLAS_* CUDNN_* NVIDIA_TF32_OVERRIDE NCCL_* TORCH* PYTORCH_* TRITON_* XLA_* JAX_* OMP_*
    MKL_* OPENBLAS_* HF_* TRANSFORMERS_* TOKENIZERS_* ACCELERATE_* VLLM_* WANDB_* MLFLOW_* HYDRA_*
    TF_CPP_* TF_CUDNN_* TF_DETERMINISTIC_OPS TF_ENABLE_* TF_FORCE_* TF_XLA_*
    PYTHONHASHSEED PYTHONOPTIMIZE PYTHONWARNINGS PYTHONFAULTHANDLER
"""
_OF_EACH_MACHINE = """
    PATH SHELL LANG LC_* TMPDIR LD_* DYLD_* VIRTUAL_ENV CONDA_* PYTHONHOME *_PROXY *_proxy
"""
_OF_A_DESKTOP = """
    __CF* XPC_* COMMAND_MODE SECURITYSESSIONID LaunchInstanceID HOMEBREW_* WSL* WT_* XDG_* GNOME_*
    GTK_* QT_* DESKTOP_* TERM_* ITERM_* VTE_* WINDOWID COLORFGBG LSCOLORS EDITOR VISUAL PAGER LESS*
    MANPATH INFOPATH PYTHONPATH VIRTUAL_ENV_* _CE_* _CONDA_* NVM_* ZSH
"""
"""Not worth a word when they stay behind."""
_VARIABLE = re.compile(r"""(?:\$\{?|\benv:|["'](?=\w+["']))(\w+)""")
_IMPORT = re.compile(
    r"^[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([\w\s,]*|[\w., \t]+)", re.M
)
_LOOPBACK = re.compile(r"\b(localhost|127\.0\.0\.1)\b")

ReadScript = Callable[[str, Path | None], str]


class ShellVariables:
    """It reads a command's files once, however many jobs name them."""

    def __init__(self, environ: Mapping[str, str], read: ReadScript) -> None:
        self._read, self._read_by = read, dict[tuple[Path, str], set[str]]()
        home = (environ.get("HOME") or os.path.expanduser("~")).rstrip("/") + "/"
        self._known = {*shell.withheld(environ), *(plain := shell.passed_on(environ))}
        self._known -= {name for name in self._known if _matches(name, _OF_EACH_MACHINE)}
        self._portable = {
            name: value
            for name, value in plain.items()
            if name in self._known and not _LOOPBACK.search(value)
            if home == "/" or not any(f"{it}/".startswith(home) for it in value.split(":"))
        }
        self.notable = {it for it in self._known & set(plain) if not _matches(it, _OF_A_DESKTOP)}
        """Those that a job would get from a shell on a host, and that might matter to it."""
        self._settings = {
            name
            for name, value in self._portable.items()
            if _matches(name, _OF_LIBRARIES) and not (value[:1] == "/" and os.path.exists(value))
        }

    def for_job(
        self, scripts: Iterable[tuple[str, str]], folder: Path, given: Mapping[str, str]
    ) -> tuple[dict[str, str], list[str]]:
        """What it gets beside `given`, and the names that it reads and does not get.

        `scripts` are names in `folder`, each with its text.
        """
        wanted = set(self._settings)
        for name, text in scripts:
            wanted.update(_VARIABLE.findall(text))
            if name.endswith(".py"):
                if (folder, name) not in self._read_by:
                    modules = "\n".join(self._modules(folder / name, folder))
                    self._read_by[folder, name] = set(_VARIABLE.findall(modules)) & self._known
                wanted |= self._read_by[folder, name]
        names = sorted((wanted & self._known) - set(given))
        passed = {name: self._portable[name] for name in names if name in self._portable}
        return passed, [name for name in names if name not in passed]

    def _modules(self, script: Path, folder: Path) -> Iterator[str]:
        """The texts of the project's own files that it imports, at any depth."""
        roots = dict.fromkeys([script.parent, folder, folder / "src"])
        found = [script]
        for path in found:
            yield (text := self._read(str(path), None))
            for module in _imported(text, path, roots):
                if len(found) < MOST_MODULES and module not in found and os.path.isfile(module):
                    found.append(module)


def _imported(text: str, path: Path, roots: Iterable[Path]) -> Iterator[Path]:
    """Where its modules might be."""
    for package, names in _IMPORT.findall(text):
        dots = len(package) - len(package.lstrip("."))
        for place in path.parents[dots - 1 : dots] if dots else roots:
            for name in re.findall(r"[\w.]+", names):
                module = place
                for part in filter(None, f"{package}.{name}".split(".")):
                    yield module / f"{part}.py"
                    if not os.path.isdir(module := module / part):
                        break
                    yield module / "__init__.py"


def _matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())
