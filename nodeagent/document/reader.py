"""Reads a YAML or JSON file, whichever it is."""

from pathlib import Path

from nodeagent.document.from_json import json_as_yaml
from nodeagent.document.tree import Document
from nodeagent.textfile import BadText, InvalidFile, read_text


def read_source(path: Path) -> str:
    """Raises InvalidFile."""
    try:
        return read_text(path)
    except BadText as error:
        raise InvalidFile([error.at(path)]) from None


def read_document(path: Path, text: str | None = None) -> Document:
    """`text` is for a caller that has read the file, which may be a pipe. Raises InvalidFile."""
    text = read_source(path) if text is None else text
    try:
        return parse_document(text, is_json=path.suffix.lower() == ".json")
    except BadText as error:
        raise InvalidFile([error.at(path)]) from None


def parse_document(
    text: str, last_wins: bool = False, is_json: bool = False, typed: bool = False
) -> Document:
    """Raises BadText, for a repeated key too unless `last_wins`.

    Every value is text, unless `typed`: that is for what another program is to read.
    """
    # PyYAML is slow to import, and most commands read no file.
    from nodeagent.document.from_yaml import parse_yaml

    if is_json or text.lstrip().startswith("{"):
        try:
            text = json_as_yaml(text)
        except BadText:
            # What fails as JSON may still be YAML in braces.
            if is_json:
                raise
    return parse_yaml(text, last_wins, typed)
