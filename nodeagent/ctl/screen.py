"""Text for a terminal. Whatever came from a person or a job is shown, never acted on."""

import json
import re
import shutil
import sys
import unicodedata
from datetime import UTC, datetime
from typing import Any

import click

Json = Any
"""What the API answered."""

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def plain(text: object) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))


def say(text: str, **style: Any) -> None:
    click.echo(click.style(plain(text), **style) if style else plain(text))


def remark(text: str) -> None:
    """Progress and errors, which stay out of a pipe."""
    for line in text.split("\n"):
        click.echo(plain(line), err=True)


def show_json(value: Json) -> None:
    click.echo(json.dumps(value, indent=2))


def span(start: datetime | str | None, end: datetime | str | None = None) -> str:
    """The time from `start` to `end` or to now, in its two largest units."""
    if start is None:
        return "-"
    since, until = (
        datetime.fromisoformat(moment) if isinstance(moment, str) else moment
        for moment in (start, end or datetime.now(UTC))
    )
    return duration((until - since).total_seconds())


def duration(length: float) -> str:
    """A number of seconds, in its two largest units."""
    seconds = max(int(length), 0)
    for large, small, names in ((86400, 3600, "dh"), (3600, 60, "hm"), (60, 1, "ms")):
        if seconds >= large:
            return f"{seconds // large}{names[0]}{seconds % large // small}{names[1]}"
    return f"{seconds}s"


def with_age(item: Json, until: datetime | str | None = None) -> str:
    since = item.get("since")
    return str(item["message"]) + (f" (for {span(since, until)})" if since else "")


def age_of(as_of: datetime | str) -> str:
    """For what nobody vouches for any longer."""
    return f"as of {span(as_of)} ago"


def width_of(text: str) -> int:
    if text.isascii():
        return len(text)
    wide = sum(unicodedata.east_asian_width(char) in "WF" for char in text)
    return len(text) + wide - sum(bool(unicodedata.combining(char)) for char in text)


def columns() -> int:
    """A pipe has no end, so that each line stays whole for grep."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else sys.maxsize


def wrap(text: str, width: int, indent: str = "") -> list[str]:
    """Lines after the first are indented. A word that is longer than a line stays whole."""
    if width_of(text) <= width:
        return [text]
    lines: list[str] = []
    for word in re.findall(r" *[^ ]+", text):
        if lines and width_of(lines[-1] + word) <= width:
            lines[-1] += word
        else:
            lines.append(indent + word.lstrip() if lines else word)
    return lines or [""]


def paragraph(text: str, indent: int = 0, **style: Any) -> None:
    """As `say`, but on a terminal it breaks between words."""
    for line in wrap(plain(text), columns(), " " * indent):
        say(line, **style)
