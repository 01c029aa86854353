"""What a command or a variable does that defeats takeover, and that nodeagent cannot mend."""

import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from nodeagent.ray.file.raystart import ray_start_at
from nodeagent.ray.file.shell import is_literal, simple_commands
from nodeagent.textfile import CURLY_QUOTES

_HOOK = "nodeagent could not adjust `ray start`, which takeover needs"
_OURS = {
    "RAY_START_HOOK": f"so {_HOOK}",
    "RAY_REDIS_ADDRESS": "but takeover needs Ray's state in nodeagent's own Redis",
    "RAY_gcs_rpc_server_reconnect_timeout_s": "so workers may exit before a new head is up",
    "RAY_AUTH_": "but every Ray process must use the token that nodeagent makes",
}
_ASSIGNMENT = re.compile(r"(\w+)=(.*)", re.DOTALL)
_DECLARES = ("export", "declare", "echo", "printf", "conda", "mamba")
_ANY_RAY = re.compile(r"ray(\[[\w, -]*\])?(>=?[\d.]+)?")
_MOVING_RAY_IMAGE = re.compile(r"(.*/)?(rayproject|anyscale)/ray[\w-]*(:(latest|nightly)[\w.-]*)?")


def variable_caution(name: str, value: str, advice: str) -> str | None:
    """`advice` is how to add to PYTHONPATH from where it was set."""
    if name == "PYTHONPATH" and not re.search(r"\$\{?PYTHONPATH\b", value):
        return f"overwrites PYTHONPATH, so {_HOOK}; {advice}"
    if name == "RAY_HEAD_IP" and value and is_literal(value):
        return "sets RAY_HEAD_IP to one host, which may not be head after a takeover; remove that"
    effect = _OURS.get("RAY_AUTH_" if name.startswith("RAY_AUTH_") else name)
    return f"sets {name}, {effect}; remove that" if effect else None


def command_cautions(text: str) -> Iterator[str]:
    if re.search(f"(^|[ =])[{CURLY_QUOTES}]|(^| )[\u2013\u2014]-?[a-z]", text):
        yield "has curly quotes or a long dash, which the shell takes as letters; retype them"
    for words in simple_commands(text, shown_too=True):
        start = ray_start_at(words)
        may_start = start is not None or any(word.endswith(".sh") for word in words)
        assignments = [match for word in words if (match := _ASSIGNMENT.fullmatch(word))]
        if may_start or words[0] in _DECLARES or len(assignments) == len(words):
            for match in assignments:
                advice = "write PYTHONPATH=FOLDER:$PYTHONPATH"
                if caution := variable_caution(match[1], match[2], advice):
                    yield caution
        if words[0] == "unset":
            for name in words[1:]:
                if variable_caution(name, "", ""):
                    yield f"unsets {name}, which nodeagent sets for takeover; remove that"
        if start is None:
            start = next((n for n, word in enumerate(words) if "ray start" in word), 0)
        if wrapper := _drops_environment(words[:start]):
            yield f"`{wrapper}` drops the environment, so {_HOOK}; start Ray without it"


def installs_newest_ray(text: str) -> bool:
    return any(
        "install" in words and any(map(_ANY_RAY.fullmatch, words[words.index("install") :]))
        for words in simple_commands(text)
    )


def is_moving_ray_image(image: str) -> bool:
    return _MOVING_RAY_IMAGE.fullmatch(image) is not None


def _drops_environment(before: list[str]) -> str | None:
    programs = [PurePosixPath(word).name for word in before]
    if "sudo" in programs:
        return "sudo"
    if "env" in programs and {"-i", "-", "--ignore-environment"}.intersection(before):
        return "env -i"
    return None
