"""Splits shell text into words, well enough to read what is literal. It expands nothing."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass

MAX_NESTING = 3

_BETWEEN = re.compile(r"(?:[ \t]|\\\n)+|(?P<mark>#[^\n]*|[0-9]?[<>]+&?|&>+|[;&|()\n])")
_QUOTING = re.compile(r"""'([^']*)'|"((?>[^"\\]+|\\.)*)"|\\(.)""", re.DOTALL)
_REDIRECTION = re.compile("[0-9&]?[<>]")
_CLOSERS = {"'": "'", '"': '"', "`": "`", "$(": ")", "${": "}"}
_SHOWS_TEXT = ("echo", "printf", "grep", "pgrep", "pkill", "sed")


@dataclass(frozen=True, slots=True)
class Token:
    typed: str
    offset: int
    is_word: bool = True
    """Otherwise it is an operator, a line end or a comment."""
    closed: bool = True

    @property
    def text(self) -> str:
        """Without its quotes."""
        return _QUOTING.sub(_unquoted, self.typed)


def _unquoted(match: re.Match[str]) -> str:
    if match[2] is not None:
        return re.sub(r'\\(["\\$`])', r"\1", match[2])
    return match[1] if match[1] is not None else match[3].strip("\n")


def tokens(text: str) -> Iterator[Token]:
    offset = 0
    while offset < len(text):
        if between := _BETWEEN.match(text, offset):
            if between["mark"]:
                yield Token(between[0], offset, is_word=False)
            offset = between.end()
        else:
            end, closed = _word_end(text, offset)
            yield Token(text[offset:end], offset, closed=closed)
            offset = end


def _word_end(text: str, offset: int) -> tuple[int, bool]:
    awaited: list[str] = []
    while offset < len(text):
        char, pair = text[offset], text[offset : offset + 2]
        inside = awaited[-1] if awaited else None
        step = 1
        if char == inside:
            awaited.pop()
        elif inside == "'":
            pass
        elif char == "\\":
            step = 2
        elif pair in ("$(", "${"):
            awaited.append(_CLOSERS[pair])
            step = 2
        elif char in _CLOSERS and (char, inside) != ("'", '"'):
            awaited.append(char)
        elif char == "(" and inside == ")":
            awaited.append(")")
        elif not inside and char in " \t\n;&|()<>":
            break
        offset += step
    return min(offset, len(text)), not awaited


def _commands(text: str, shown_too: bool = False) -> Iterator[list[Token]]:
    words: list[Token] = []
    for token in (*tokens(text), Token("\n", len(text), is_word=False)):
        if token.is_word:
            words.append(token)
        elif words and not _REDIRECTION.match(token.typed):
            if shown_too or words[0].text not in _SHOWS_TEXT:
                yield words
            words = []


def simple_commands(text: str, shown_too: bool = False, depth: int = 0) -> Iterator[list[str]]:
    """The words of each, and of those in quotes, as after `bash -c`.

    `shown_too` adds text that is only printed, which may be on its way into ~/.bashrc.
    """
    for command in _commands(text, shown_too):
        words = [word.text for word in command]
        yield words
        for word in words:
            if depth < MAX_NESTING and " " in word and not re.match(r"[\w-]+=", word):
                yield from simple_commands(word, shown_too, depth + 1)


def without(text: str, unwanted: Callable[[list[str]], Collection[int]], depth: int = 0) -> str:
    """Cuts words from the commands that `simple_commands` finds. `unwanted` gives the indexes."""
    edits = []
    for words in _commands(text):
        cut = unwanted([word.text for word in words])
        for index, word in enumerate(words):
            quote, inner = word.typed[0], word.typed[1:-1]
            if index in cut:
                edits.append((word, ""))
            elif quote in "'\"" and word.typed[1:].endswith(quote) and depth < MAX_NESTING:
                edits.append((word, quote + without(inner, unwanted, depth + 1) + quote))
    pieces, end = [], 0
    for word, typed in edits:
        before = text[end : word.offset]
        pieces += [before if typed else re.sub(r"(?<!\s) $", "", before), typed]
        end = word.offset + len(word.typed)
    return "".join((*pieces, text[end:]))


def is_literal(word: str) -> bool:
    return "$" not in word and "`" not in word
