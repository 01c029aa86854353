"""`run_options`: text for the host's shell, in which we read what is literal."""

import bisect
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nodeagent import values
from nodeagent.ray.file.cautions import variable_caution
from nodeagent.ray.file.section import Section
from nodeagent.ray.file.shell import is_literal, tokens
from nodeagent.textfile import CURLY_QUOTE_ADVICE, CURLY_QUOTES, shown_key

_SWITCHES = (
    *("--rm", "--detach", "--interactive", "--tty", "--publish-all"),
    *("--privileged", "--init", "--read-only", "--sig-proxy", "-d", "-i", "-t", "-P", "-q"),
)
_NEED_VALUES = ("-v", "--volume", "-e", "--env", "--env-file", "--gpus", "--shm-size")
_RUN_BY_US = "nodeagent starts, restarts and removes the container itself"
_HOST_NETWORK = "the container is always on the host's network"
_DROPPED = {
    **dict.fromkeys(("--rm", "--restart", "-d", "--detach", "--detach-keys"), _RUN_BY_US),
    **dict.fromkeys(("-i", "--interactive", "-t", "--tty", "--sig-proxy"), _RUN_BY_US),
    **dict.fromkeys(
        ("--net", "--network", "-p", "--publish", "-P", "--publish-all"), _HOST_NETWORK
    ),
    "--pid": "the head and the worker each need their own process ids, or `ray stop` ends both",
    "--name": "the name comes from container_name",
}


@dataclass(frozen=True, slots=True)
class RunOption:
    index: int
    """Of its first word."""
    flag: str
    """Empty for a stray word."""
    value: str
    words: tuple[str, ...]

    @property
    def is_kept(self) -> bool:
        return self.flag not in _DROPPED and self.flag != "--gpus"


def read_options(*lists: Section) -> tuple[str, int | None]:
    """Their text, and the number of GPUs, which is None for all or where they do not say."""
    items = [item for entry in lists for item in entry.read_items(values.text)]
    starts = list(itertools.accumulate((len(text) + 1 for _, text in items), initial=0))
    words: list[tuple[Section, str]] = []
    typed = []
    for token in tokens(" ".join(text for _, text in items)):
        entry = items[bisect.bisect_right(starts, token.offset) - 1][0]
        if not token.closed or (len(token.typed) - len(token.typed.rstrip("\\"))) % 2:
            entry.refuse("has a quote or bracket that is never closed, or ends in a backslash")
        elif re.search(f"(^|[=:])[{CURLY_QUOTES}]", token.typed):
            entry.refuse(CURLY_QUOTE_ADVICE)
        elif token.is_word:
            words.append((entry, token.text))
            typed.append(token.typed)
            continue
        elif token.typed == "\n":
            continue
        else:
            cause = "which the shell would not pass to Docker; quote it, or fill in the placeholder"
            entry.refuse(f"has {token.typed[0]!r}, {cause}")
        return "", None
    gpus = None
    for option in run_options([word for _, word in words]):
        entry, flag, value = words[option.index][0], option.flag, option.value
        if not flag and is_literal(value):
            cause = "is no option and no option's value, so Docker would take it as the image"
            entry.refuse(f"{shown_key(value)} {cause}")
        elif flag in _NEED_VALUES and not value:
            entry.refuse(f"{flag} has no value")
        elif flag in _DROPPED and (flag[:5], value) != ("--net", "host"):
            entry.warn(f"{flag} is dropped: {_DROPPED[flag]}")
        elif flag == "--gpus":
            gpus = _gpu_count(entry, value)
        elif flag in ("-e", "--env"):
            advice = "put `export PYTHONPATH=FOLDER:$PYTHONPATH &&` before `ray start` instead"
            # $PYTHONPATH here would be the host's, so no value keeps the container's.
            if caution := variable_caution(value.partition("=")[0], "", advice):
                entry.warn(caution)
    return " ".join(typed), gpus


def kept(words: Sequence[str]) -> list[str]:
    """Of options that the host's shell has split and expanded, those for `docker create`.

    `--gpus` is not among them: a container gets the GPUs that its task was given.
    """
    return [word for option in run_options(words) if option.is_kept for word in option.words]


def kept_options(text: str) -> list[str]:
    """For people to read: those that reach Docker as they are, with no variable's value."""
    lines = []
    for option in run_options([token.text for token in tokens(text)]):
        if option.is_kept:
            secret = option.flag in ("-e", "--env")
            public = re.sub("(?s)=.*", "=...", option.value) if secret else option.value
            lines.append(f"{option.flag} {public}".strip())
    return lines


def run_options(words: Sequence[str]) -> Iterator[RunOption]:
    pending = list(enumerate(words))[::-1]
    while pending:
        index, word = pending.pop()
        if bundle := re.fullmatch(r"(?s)-([ditPq]+)([a-zA-Z].*)", word):
            for letter in dict.fromkeys(bundle[1]):
                yield RunOption(index, f"-{letter}", "", (f"-{letter}",))
            pending.append((index, f"-{bundle[2]}"))
        elif match := re.fullmatch(r"(?s)(--[^=]+|-[a-zA-Z])=?(.*)", word):
            flag, value = match.groups()
            follows = pending and not re.match("-[a-zA-Z-]", pending[-1][1])
            if word == flag and flag not in _SWITCHES and follows:
                value = pending.pop()[1]
                yield RunOption(index, flag, value, (flag, value))
            else:
                yield RunOption(index, flag, value, (word,))
        else:
            yield RunOption(index, "", word, (word,))


def _gpu_count(entry: Section, value: str) -> int | None:
    request = value.replace('"', "").replace("'", "")
    if not is_literal(request):
        entry.warn("--gpus is known only on the host, so a worker takes all of its host's GPUs")
    elif match := re.search(r"(?:^|,)device=([^=]+?)(?:,\w+=|$)", request):
        if match[1] != "all":
            number = len(set(match[1].split(",")) - {""})
            entry.warn(f"--gpus becomes a count of {number}: nodeagent picks which GPUs, by UUID")
            return number
    elif match := re.search(r"(?:^|(?:^|,)count=)([0-9]{1,4})(?:,\w+=|$)", request):
        return int(match[1])
    return None
