"""JSON, with the comments and trailing commas that editors allow."""

import json
import re
from collections import Counter

from nodeagent.document.tree import MAX_VALUES, TOO_DEEP, Document, Value, check_limits
from nodeagent.textfile import CURLY_QUOTE_ADVICE, CURLY_QUOTES, BadText, shown_key

# An atomic group, because `*+` after a group can match wrongly in Debian 12's Python 3.11.2.
# What is never closed matches too, or it would be scanned again from each mark in it.
_STRING = r'"(?>(?:[^"\\\n]+|\\.)*)"?'
_COMMENT_OR_ODD_SPACE = re.compile(rf"(?s:/\*.*?\*/)|//.*|[^\S\n ]|({_STRING}|/\*(?s:.*))")
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")
_KEY = re.compile(rf"{_STRING}(?=(\s*:)?)")
_ADVICE = {
    "Expecting value": "expected a value; text goes in double quotes",
    "Expecting property name": "expected a key in double quotes",
    "Expecting ','": "expected a comma or a closing bracket",
    "Extra data": "expected the end of the file",
    "Invalid \\": "has an unknown escape; write a backslash as \\\\",
    "Invalid control": "has a double quote that is not closed on the same line",
    "Unterminated": "has a double quote that is not closed on the same line",
}


def parse_json(text: str, most_values: int = MAX_VALUES) -> Document:
    """Fast, for a request's body: it finds no lines. Numbers stay text. Raises BadText."""
    try:
        try:
            value: Value = _DECODER.decode(text)
        except json.JSONDecodeError:
            # Looking for comments takes longer than parsing, and programs send none.
            value = _DECODER.decode(_standard_json(text))
    except RecursionError:
        raise BadText(None, TOO_DEEP) from None
    check_limits(value, most_values)
    return Document(value)


def json_as_yaml(text: str) -> str:
    """The same values on the same lines, for PyYAML, which keeps lines. Raises BadText."""
    text = _standard_json(text).encode("ascii", "backslashreplace").decode()
    # Without the ?, YAML wants a key to be short and to have its colon on the same line.
    return _KEY.sub(lambda string: f"? {string[0]}" if string[1] else string[0], text)


def _standard_json(text: str) -> str:
    """The same values on the same lines, as the standard spells them. Raises BadText."""
    text = _COMMENT_OR_ODD_SPACE.sub(_blanked, text)
    text = _TRAILING_COMMA.sub(_blanked, text).rstrip() or "null"
    try:
        json.loads(text, parse_int=str)
    except RecursionError:
        raise BadText(None, TOO_DEEP) from None
    except json.JSONDecodeError as error:
        if text.startswith(tuple(CURLY_QUOTES), error.pos):
            raise BadText(error.lineno, CURLY_QUOTE_ADVICE) from None
        advice = (said for words, said in _ADVICE.items() if error.msg.startswith(words))
        raise BadText(error.lineno, f"is not valid JSON: {next(advice, error.msg)}") from None
    return text


def _blanked(match: re.Match[str]) -> str:
    """A string stays, with its control characters escaped. Of the rest only line ends do."""
    if string := match[1]:
        return re.sub("[\x01-\x1f\x7f]", lambda control: f"\\u{ord(control[0]):04x}", string)
    return " " + "\n" * match[0].count("\n")


def _object(pairs: list[tuple[str, Value]]) -> dict[str, Value]:
    members = dict(pairs)
    if len(members) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise BadText(None, f"{shown_key(key)} is given twice")
    return members


_DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_int=str, parse_float=str, parse_constant=str
)
