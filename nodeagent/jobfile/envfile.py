"""Env files: NAME=VALUE lines, with comments, `export` and quotes. Nothing is expanded."""

import io
import re
from collections.abc import Mapping
from pathlib import Path

from dotenv.parser import Binding, parse_stream

from nodeagent.document.reader import read_source
from nodeagent.jobfile.pairs import variable
from nodeagent.jobfile.problems import MAX_PROBLEMS
from nodeagent.textfile import CURLY_QUOTE_ADVICE, CURLY_QUOTES, InvalidFile
from nodeagent.values import BadValue

# dotenv reads escapes as Python does, which spoils "C:\bin", '\\server' and "pa\$\$word". So it
# is shown no backslash but that of \". The others become NUL, which no text file has.
_HIDDEN = "\0"
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\n": "", _HIDDEN: "\\", "$": "$", "`": "`"}


def read_env_file(path: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """A bare NAME takes its value from `environ`. The last of a name wins. Raises InvalidFile."""
    text = re.sub(r'\\\\|\\(?!")', lambda found: _HIDDEN * len(found[0]), read_source(path))
    variables = {}
    errors: list[str] = []
    for binding in parse_stream(io.StringIO(text)):
        try:
            if binding.key or binding.error:
                variables[binding.key or ""] = _value(binding, environ)
        except BadValue as error:
            # A binding starts with the blank lines above it.
            typed, line = binding.original
            line += typed.removesuffix(typed.lstrip()).count("\n")
            errors.append(f"{path}:{line}: {error.message}")
            if len(errors) == MAX_PROBLEMS:
                break
    if errors:
        raise InvalidFile(errors)
    return variables


def _value(binding: Binding, environ: Mapping[str, str]) -> str:
    name, value = binding.key, binding.value
    typed = binding.original.string.partition("=")[2]
    first = typed.lstrip()[:1]
    if binding.error and first in ("'", '"'):
        raise BadValue("has a quote that is never closed, or text after the closing quote")
    if name is None or not re.fullmatch(r"[\w.-]+", name):
        raise BadValue("expected NAME=VALUE")
    if value is None:
        if name not in environ:
            raise BadValue("has no =, and names no variable that is set in your environment")
        return variable(name, environ[name])
    if first and first in CURLY_QUOTES:
        raise BadValue(CURLY_QUOTE_ADVICE)
    if first == '"':
        value = re.sub(f"(?s){_HIDDEN}(.)", lambda it: _ESCAPES.get(it[1], it[0]), value)
    elif re.match(r"\s+#", typed):
        value = ""  # dotenv 0.21 takes the comment for the value.
    return variable(name, value.replace(_HIDDEN, "\\"))
