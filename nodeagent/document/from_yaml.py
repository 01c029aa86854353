"""YAML with line numbers, from the nodes that PyYAML composes. Nothing is guessed or executed."""

import bisect
import re
from collections.abc import Callable
from typing import Any

import yaml

from nodeagent.document.tree import MAX_DEPTH, MAX_VALUES, TOO_DEEP, Document, KeyPath, Value
from nodeagent.textfile import (
    CURLY_QUOTE_ADVICE,
    CURLY_QUOTES,
    MAX_FILE_BYTES,
    ODD_SPACES,
    BadText,
    line_at,
    shown_key,
)

MAX_REPEATS = 100
MAX_CHARACTERS = 2 * MAX_FILE_BYTES

_TOO_LARGE = (
    f"holds more than {MAX_VALUES} values or {MAX_CHARACTERS // 1024} KiB of text, "
    "counting each use of an alias"
)
_NULL = "tag:yaml.org,2002:null"
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "map", "seq")}
_TO_SPACE = str.maketrans(dict.fromkeys(ODD_SPACES, " "))
_QUOTE_IT = "put the value in quotes"
# PyYAML's own sentences quote the text, which may be a secret, and seldom name the fix.
_CAUSES = (
    ("mapping values are not", f"has a colon where none can be; fix the indent, or {_QUOTE_IT}"),
    ("sequence entries are not", "starts a list after a key; put each item on a line of its own"),
    ("could not find expected ':'", "expected 'key: value', with a space after the colon"),
    ("cannot start any token", f"has a value that starts with a reserved character; {_QUOTE_IT}"),
    ("escape", "has an unknown escape in double quotes; use single quotes, or write \\\\"),
    ("quoted scalar", "has a quote that is never closed"),
    ("flow sequence", "has a [ list with a missing comma or ], or an item that needs quotes"),
    ("flow mapping", "has a { map with a missing comma or }, or a value that needs quotes"),
    ("block scalar", f"has text after | or >; start it on the next line, or {_QUOTE_IT}"),
    ("block mapping", "is not lined up with the keys above, or has text after a quote or bracket"),
    ("block collection", "is not lined up with the list above, or has text after a quote"),
    ("document start", "is not lined up with the lines above, or they lack a space after a colon"),
)
_BLAME_THE_OPENING = ("simple key", "quoted scalar", "flow sequence", "flow mapping")


def parse_yaml(text: str, last_wins: bool = False, typed: bool = False) -> Document:
    try:
        return _parse(text, ODD_SPACES, last_wins, typed)
    except BadText:
        if "\t" not in text:
            raise
    _check_tabs(text)
    return _parse(text, ODD_SPACES + "\t", last_wins, typed)


def _check_tabs(text: str) -> None:
    """As in Python, indentation is accepted when it means the same at every tab width."""
    above = ""
    for number, line in enumerate(text.translate(_TO_SPACE).split("\n"), 1):
        content = line.lstrip(" \t")
        if content and not content.startswith("#"):
            indent = line[: -len(content)]
            if not (indent.startswith(above) or above.startswith(indent)):
                raise BadText(number, "mixes tabs and spaces with the line above; use spaces")
            above = indent


def _parse(text: str, blanks: str, last_wins: bool, typed: bool) -> Document:
    try:
        composer = (_TypingComposer if typed else _Composer)(text, blanks)
        root = composer.only_document()
    except yaml.reader.ReaderError as error:
        cause = f"has the control character U+{error.character:04X}"
        raise BadText(line_at(text, error.position), cause) from None
    except yaml.MarkedYAMLError as error:
        raise _explain(text, error) from None
    except (ValueError, OverflowError):
        # PyYAML lets chr() and int() fail on an escape such as "\UFFFFFFFF".
        cause = "has an escape or a number that is out of range"
        raise BadText(composer.get_mark().line + 1, cause) from None
    builder = (_TypingBuilder if typed else _Builder)(last_wins)
    value = builder.value(root, ()) if root else None
    return Document(value, builder.lines, builder.repeats)


def _explain(text: str, error: yaml.MarkedYAMLError) -> BadText:
    said = f"{error.context} {error.problem}"
    at_opening = any(words in said for words in _BLAME_THE_OPENING) and "escape" not in said
    mark = error.context_mark if at_opening else error.problem_mark
    assert mark
    above = text.split("\n")[mark.line - 1] if mark.line else ""
    if "mapping values" in said and re.match(r"\s*\w+[:=]\S", above):
        return BadText(mark.line, "expected 'key: value', with a space after the colon")
    causes = (cause for words, cause in _CAUSES if words in said)
    return BadText(mark.line + 1, next(causes, f"is not valid YAML; if this is text, {_QUOTE_IT}"))


def _line(item: Any) -> int:
    """Of a node or an event."""
    return int(item.start_mark.line) + 1


class _Composer(yaml.BaseLoader):
    """Finds structure in a copy where `blanks` are spaces, and takes content from the original.

    So a tab or a non-breaking space separates and indents, yet survives in quotes and blocks.
    """

    def __init__(self, text: str, blanks: str) -> None:
        self._original = text + "\0"
        self._line_ends = [match.start() for match in re.finditer("\n", text.rstrip())]
        self._nodes = 0
        self._depth = 0
        super().__init__(text.translate(str.maketrans(dict.fromkeys(blanks, " "))))

    def prefix(self, length: int = 1) -> str:
        return self._original[self.pointer : self.pointer + length]

    def get_mark(self) -> yaml.Mark:
        # PyYAML's own count also breaks at U+2028 and U+0085, which editors do not.
        line = bisect.bisect_left(self._line_ends, self.index)
        return yaml.Mark("", self.index, line, self.column, None, 0)

    def only_document(self) -> yaml.Node | None:
        found = None
        documents = 0
        while self.check_node():
            node = self.get_node()
            assert node
            documents += 1
            if documents > MAX_REPEATS:
                raise BadText(_line(node), f"has more than {MAX_REPEATS} lines of ---; remove them")
            if node.tag != _NULL:
                if found:
                    cause = "starts a second document; give each a file of its own"
                    raise BadText(_line(node), cause)
                found = node
        return found

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        self._nodes += 1
        if self._nodes > 2 * MAX_VALUES:  # Keys are nodes too.
            raise BadText(_line(event), _TOO_LARGE)
        if self._depth > MAX_DEPTH:
            raise BadText(_line(event), TOO_DEEP)
        if isinstance(event, yaml.AliasEvent):
            # A node that has not ended would hold itself.
            if event.anchor not in self.anchors or not self.anchors[event.anchor].end_mark:
                raise BadText(_line(event), f"has a * that names no earlier anchor; {_QUOTE_IT}")
        elif event.tag is not None and event.tag not in _TAGS:
            cause = f"has a value that starts with !, which is a tag; {_QUOTE_IT}"
            raise BadText(_line(event), cause)
        else:
            # YAML lets an anchor's name be used again, and PyYAML does not.
            self.anchors.pop(event.anchor, None)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node


_Composer.add_implicit_resolver(_NULL, re.compile(r"(~|null|Null|NULL|)\Z"), None)


class _Builder:
    """Turns nodes into values. An alias is the anchor's node again, so it counts each time."""

    def __init__(self, last_wins: bool) -> None:
        self.lines: dict[KeyPath, int] = {}
        self.repeats: list[BadText] = []
        self._most_repeats = MAX_REPEATS if last_wins else 0
        self._values = 0
        self._characters = 0

    def value(self, node: yaml.Node, path: KeyPath) -> Value:
        line = self.lines.setdefault(path, _line(node))
        self._values += 1
        if len(path) > MAX_DEPTH:
            raise BadText(line, TOO_DEEP)
        if self._values > MAX_VALUES:
            raise BadText(line, _TOO_LARGE)
        if isinstance(node, yaml.ScalarNode):
            return None if node.tag == _NULL else self._scalar(node)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, (*path, index)) for index, item in enumerate(node.value)]
        own: dict[str, Value] = {}
        merged: dict[str, Value] = {}
        for key, (key_node, value_node) in self._members(node).items():
            line = self.lines[*path, key] = _line(key_node)
            value = self.value(value_node, (*path, key))
            if key != "<<" or key_node.style:
                own[key] = value
                continue
            for source in value if isinstance(value, list) else [value]:
                if not isinstance(source, dict):
                    raise BadText(line, "<< merges only maps")
                merged = source | merged
        return merged | own

    def _members(self, mapping: yaml.Node) -> dict[str, tuple[yaml.ScalarNode, yaml.Node]]:
        members: dict[str, tuple[yaml.ScalarNode, yaml.Node]] = {}
        for key_node, value_node in mapping.value:
            line = _line(key_node)
            if not isinstance(key_node, yaml.ScalarNode):
                raise BadText(line, f"has a key that is not text; if this is a value, {_QUOTE_IT}")
            key = self._text(key_node)
            if key in members:
                first = _line(members[key][0])
                repeat = BadText(line, f"{shown_key(key)} is given twice, first on line {first}")
                if len(self.repeats) == self._most_repeats:
                    raise repeat
                self.repeats.append(repeat)
            members[key] = key_node, value_node
        return members

    def _scalar(self, node: yaml.ScalarNode) -> Any:
        return self._text(node)

    def _text(self, node: yaml.ScalarNode) -> str:
        text: str = node.value
        self._characters += len(text)
        if self._characters > MAX_CHARACTERS:
            raise BadText(_line(node), _TOO_LARGE)
        if node.style == '"':
            # An escaped surrogate pair is one character, as in JSON.
            return text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
        if node.style:
            return text
        if text.startswith(tuple(CURLY_QUOTES)):
            raise BadText(_line(node), CURLY_QUOTE_ADVICE)
        return text.translate(_TO_SPACE)


_WHOLE = r"[-+]?(0|[1-9][0-9_]{0,18})"
_TYPES: dict[str, tuple[str, Callable[[str], object]]] = {
    "bool": ("(?i:true|false|yes|no|on|off)", lambda text: text.lower() in ("true", "yes", "on")),
    "int": (_WHOLE, lambda text: int(text.replace("_", ""))),
    "float": (
        rf"({_WHOLE}\.[0-9]*|\.[0-9]+)([eE][-+][0-9]{{1,2}})?",
        lambda text: float(text.replace("_", "")),
    ),
}
"""YAML 1.1's, less those that would change an id: 0123, 0x1f, 12:30 and dates stay text."""


class _TypingComposer(_Composer):
    pass


for _name, (_pattern, _) in _TYPES.items():
    _TypingComposer.add_implicit_resolver(
        f"tag:yaml.org,2002:{_name}", re.compile(rf"(?:{_pattern})\Z"), None
    )


class _TypingBuilder(_Builder):
    def _scalar(self, node: yaml.ScalarNode) -> Any:
        text = self._text(node)
        pattern, convert = _TYPES.get(node.tag.rpartition(":")[2], ("", str))
        return convert(text) if re.fullmatch(pattern, text) else text
