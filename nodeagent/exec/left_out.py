"""The system's files, packages and downloads, which a task may write and which are no results."""

from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath

_SYSTEM = {"bin", "dev", "etc", "lib", "lib64", "proc", "run", "sbin", "sys", "tmp", "usr", "var"}
"""Docker and NVIDIA's hook write in these."""
INSTALLED = (
    "bin",
    "conda-meta",
    "envs",
    "etc",
    "include",
    "lib",
    "lib64",
    "pkgs",
    "pyvenv.cfg",
    "share",
    "ssl",
)
"""Of a prefix such as a venv or /opt/conda."""
PACKAGES = {"__pycache__", "dist-packages", "site-packages"}
_DOWNLOADS = {
    "HF_HOME": ("assets", "datasets", "hub", "modules", "stored_tokens", "token", "xet"),
    "HF_TOKEN_PATH": (".", "../stored_tokens"),
    "TORCH_HOME": ("hub",),
}


def download_folders(env: Mapping[str, str], home: PurePosixPath) -> Iterator[str]:
    yield from (str(home / name) for name in ("nltk_data", "tensorflow_datasets"))
    for name, value in env.items():
        if "CACHE" in name:
            yield value
        yield from (f"{value}/{it}" for it in _DOWNLOADS.get(name, ()))


def is_system(path: PurePosixPath) -> bool:
    return len(path.parts) > 1 and path.parts[1] in _SYSTEM
