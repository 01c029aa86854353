"""Tells the forms of `ray submit` apart.

    ray submit [OPTIONS] [--] COMMAND...
    ray submit [OPTIONS] FILE [OPTIONS] SCRIPT [--] [ARGS...]
    ray submit [OPTIONS] FILE [OPTIONS] -- COMMAND...

The first word is a FILE if no `--` comes before it, and it cannot be a program: its name ends as
a cluster.yaml's does, or it is such a file here, and not executable.
"""

import os
from collections.abc import Sequence
from pathlib import Path

import click

from nodeagent.errors import Refusal

_ENDINGS = (".yaml", ".yml", ".json")
_SHORT_FLAGS_OF_RAY = ("-n", "-p")
_FLAGS_OF_RAY = (
    *("--start", "--stop", "--screen", "--tmux", "--cluster-name", "--no-config-cache"),
    *("--port-forward", "--args", "--disable-usage-stats", "--extra-screen-args"),
)
"""Ray takes these for itself even after SCRIPT, and leaves all others to the script."""


class SubmitCommand(click.Command):
    """Its function also gets `file`, and `is_script`, which says what `command` begins with."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options, ended, words = self._split(ctx, args)
        file = None
        if words and not ended and _is_cluster_file(words[0]):
            file = words[0]
            more, ended, words = self._split(ctx, words[1:])
            options += more
            if not (words or {*options} & {*ctx.help_option_names}):
                raise click.UsageError(f"Name a script to run on the cluster of {file}.", ctx)
        # Ray's own `ray submit FILE -- script.py` sends the script.
        is_script = bool(file and words) and (not ended or _is_python_file(words[0]))
        if is_script and not ended:
            flags, words[1:] = _without_flags_of_ray(ctx, words[1:])
            options += flags
        left = super().parse_args(ctx, [*options, "--", *words])
        ctx.params.update(file=file and Path(file), is_script=is_script)
        return left

    def _split(self, ctx: click.Context, args: Sequence[str]) -> tuple[list[str], bool, list[str]]:
        """The leading options, whether `--` ended them, and the rest."""
        found = self.make_parser(ctx).parse_args(list(args))[0].get("command")
        words = list(found) if isinstance(found, tuple | list) else []
        options = list(args[: len(args) - len(words)])
        ended = options[-1:] == ["--"]
        return options[:-1] if ended else options, ended, words


def _is_cluster_file(word: str) -> bool:
    is_file = os.path.isfile(word)
    if word.lower().endswith(_ENDINGS):
        return not (is_file and os.access(word, os.X_OK)) or _has_keys_of_ray(word)
    return is_file and not os.access(word, os.X_OK) and _has_keys_of_ray(word)


def _has_keys_of_ray(path: str) -> bool:
    from nodeagent.document.reader import read_source
    from nodeagent.ray.file.kind import is_cluster_text

    try:
        return is_cluster_text(read_source(Path(path)))
    except Refusal:
        return False


def _is_python_file(word: str) -> bool:
    return word.endswith(".py") and os.path.isfile(word)


def _without_flags_of_ray(ctx: click.Context, words: list[str]) -> tuple[list[str], list[str]]:
    """Ray's flags among a script's arguments, and those arguments without the first `--`."""
    end = words.index("--") if "--" in words else len(words)
    flags, arguments, given = [], [], iter(words[:end])
    takes_value = {
        name
        for each in ctx.command.params
        if isinstance(each, click.Option) and not each.is_flag
        for name in each.opts
    }
    for word in given:
        if word in _SHORT_FLAGS_OF_RAY:
            remedy = "put it before SCRIPT, or after `--` if it is for the script"
            raise click.UsageError(f"Ray would take {word} for its own option; {remedy}.", ctx)
        if word.partition("=")[0] not in _FLAGS_OF_RAY:
            arguments.append(word)
        else:
            flags += [word, next(given, "")] if word in takes_value else [word]
    return flags, arguments + words[end + 1 :]
