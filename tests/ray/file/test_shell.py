import subprocess

import pytest

from nodeagent.ray.file.shell import simple_commands, tokens


@pytest.mark.parametrize(
    "text",
    ["a  'b c'\td", r'"a \"b\" \x" c\ d', '-v "/a":"/b" ""', "a\\\nb \\\n c", '"it\'s" a#b'],
)
def test_literal_words_are_those_that_bash_finds(text):
    printed = subprocess.check_output(["bash", "-c", rf"printf '%s\0' {text}"], text=True)
    assert [token.text for token in tokens(text)] == printed.split("\0")[:-1]


@pytest.mark.parametrize("word", ["$(a (b) | c ')')", "`a b`", "${A:-a b}", '"$(a "b c")"'])
def test_an_expansion_stays_one_word(word):
    assert [token.typed for token in tokens(f"{word} z")] == [word, "z"]


@pytest.mark.parametrize("text", ["'a", '"a', "$(a", "`a"])
def test_an_open_quote_is_noticed(text):
    assert [token.closed for token in tokens(text)] == [False]


def test_commands_are_split_at_operators_and_found_inside_quotes():
    found = list(simple_commands("a 1 && b; bash -c 'c 2' # d"))
    assert found == [["a", "1"], ["b"], ["bash", "-c", "c 2"], ["c", "2"]]


def test_text_that_is_only_printed_is_no_command():
    assert list(simple_commands("echo 'ray start'")) == []
