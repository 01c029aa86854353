import json
import random
import subprocess
import sys

import pytest

from nodeagent.document.from_json import parse_json
from nodeagent.document.reader import parse_document, read_document
from nodeagent.jobfile.envfile import read_env_file
from nodeagent.jobfile.keys import to_spec
from nodeagent.jobfile.problems import InvalidJob
from nodeagent.jobfile.reader import job_file_from, resolve
from nodeagent.textfile import BadText, InvalidFile

YAML = """\
image: ubuntu
command: echo "a b"
env:
  VERSION: 1.10
  AGENT: 007
  NORWAY: no
ports:
  - 22:22
"""
KEYS = {
    "name": "train",
    "image": "ubuntu",
    "command": ["echo", "a b"],
    "env": {"VERSION": "1.10", "AGENT": "007", "NORWAY": "no"},
    "ports": ["22:22"],
}
JSON = json.dumps(KEYS, indent="\t").replace('"1.10"', "1.10")


@pytest.fixture
def read(tmp_path):
    def read(content, name="train.yaml"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return job_file_from(read_document(path), path, {"HOME": "/home/ada", "MINE": "inherited"})

    return read


@pytest.fixture
def errors(read, tmp_path):
    def errors(*arguments):
        with pytest.raises(InvalidFile) as caught:
            read(*arguments)
        return [error.replace(f"{tmp_path}/", "") for error in caught.value.errors]

    return errors


SAVED = {
    "plain": YAML,
    "crlf": YAML.replace("\n", "\r\n"),
    "bom": YAML.encode("utf-8-sig"),
    "utf-16": YAML.encode("utf-16"),
    "utf-16 with no mark": YAML.encode("utf-16-be"),
    "utf-32": YAML.encode("utf-32"),
    "line ends converted twice": YAML.replace("\n", "\r\r\n"),
    "two files joined": YAML.replace("env:", "\ufeffenv:").encode("utf-8-sig"),
    "an anchor's name used again": YAML.replace(": ubuntu", ": &a ubuntu").replace("007", "&a 007"),
    "tab indents": YAML.replace("  ", "\t"),
    "tabs after colons and values": YAML.replace(": ", ":\t").replace("\n", "\t\n"),
    "non-breaking spaces": YAML.replace(" ", "\xa0"),
    "markers": f"---\n{YAML}---\n",
    "merge": YAML.replace("  AGENT: 007", "  <<: {AGENT: 007, NORWAY: overridden}"),
    "json": JSON,
    "json with colons on the next line": JSON.replace('": ', '"\n: '),
    "json with comments": JSON.replace("\n}", ", // last\n}"),
}


@pytest.mark.parametrize("saved", SAVED)
def test_a_file_gives_the_same_job_however_it_is_saved(read, saved):
    job = read(SAVED[saved])
    assert job.spec == to_spec(KEYS) == to_spec(json.loads(json.dumps(job.document)))
    assert job.warnings == []


def test_tabs_inside_a_script_survive_tab_indentation(read):
    job = read("command: |\n\tcat <<-E\n\t\ta\tb\n\tE\n")
    assert job.spec.launch.command[2] == "cat <<-E\n\ta\tb\nE"


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        ("", 1, "is empty"),
        ("```yaml\ncommand: a\n```\n", 1, "Markdown"),
        ("- a\n", 1, "not a map"),
        ("command: a\ngpus: 1\ngpus: 2\n", 3, "twice, first on line 2"),
        ("command: a\nmemroy:\n", 2, "nearest valid one is memory"),
        ("command: a\nstop grace: 1\n", 2, "nearest valid one is stop_grace"),
        ("image: a\nvolumes:\n  - /a:/a\n\t- /b:/b\n", 4, "mixes tabs and spaces"),
        ("image: a\nvolumes:\n  - /a:/a\n  - /b\n", 4, "SOURCE:TARGET"),
        ("image: a\nname: \u201cx\u201d\n", 2, "curly quotes"),
        ("image: a\ncommand: echo a: b\n", 2, "in quotes"),
        ("gpus:2\nimage: a\n", 1, "space after the colon"),
        ("image: a\ngpus:2\nname: b\n", 2, "space after the colon"),
        ('command: "a\ngpus: 1\n', 1, "never closed"),
        ("command: a\n---\ncommand: b\n", 3, "second document"),
        ("command: a\nenv:\n  A=hunter2\n  B=2\n", 2, "list or a map"),
        ("command: a\nenv:\n  A: *hunter2\n", 3, "in quotes"),
        ("command: a\nenv:\n  A: !hunter2\n", 3, "in quotes"),
        ("command: a\nenv:\n  A: !hunter2!x\n", 3, "in quotes"),
        ("command: a\nenv:\n  - A=1\n  - UNSET\n", 4, "UNSET has no value"),
        ("name: a\ncommand: ! grep a b\n", 2, "in quotes"),
        ("# a\u2028# b\ncommand: a\ngpus: x\n", 3, "whole number"),
        ('command: a\nname: "\\UFFFFFFFF"\n', 2, "out of range"),
        ("command: a\nupload: missing\n", 2, "not a folder"),
        ("command: a\nname: \x07\n", 2, "U+0007"),
        (b"command: a\nname: caf\xe9\n", 2, "UTF-8"),
    ],
)
def test_an_error_has_the_line_and_the_cause(errors, content, line, cause):
    (error,) = errors(content)
    assert error.startswith(f"train.yaml:{line}: ")
    assert cause in error
    assert "hunter2" not in error


def test_broken_json_is_not_reread_as_yaml(errors):
    assert errors('{\n"command": [1 2]}', "a.json") == [
        "a.json:2: is not valid JSON: expected a comma or a closing bracket"
    ]


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ('"gpus": "x"}', "gpus: must be a whole number"),
        ('"command": "b"}', "twice, first on line 3"),
        ('"name": \u201cx\u201d}', "curly quotes"),
        ('"name": "C:\\data"}', "unknown escape"),
        ('"name": "x\n}', "not closed on the same line"),
        ('/* "gpus": 1\n}', "a key in double quotes"),
        ("gpus: 1}", "a key in double quotes"),
        ('"gpus": 1\n\n', "closing bracket"),
    ],
)
def test_an_error_in_json_has_its_line_below_comments(errors, last, cause):
    (error,) = errors(f'{{ /* a\n"b" */\n\t"command": "a", // c\n  {last}', "a.json")
    assert error.startswith("a.json:4: ") and cause in error


@pytest.mark.parametrize("parse", [parse_json, parse_document])
@pytest.mark.parametrize("end", ["}", ",\xa0/* last */ }"])
def test_a_json_string_is_kept_whatever_it_holds(parse, end):
    text = "http://a /* b */ ,] # \t\x7f \x85 \u2028 \xa0\xe9\U0001f600"
    document = parse(f'{{"a":"{text}","b":["\\ud83d\\ude00\\/",1.10,null],"<<":"~"{end}')
    assert document.value == {"a": text, "b": ["\U0001f600/", "1.10", None], "<<": "~"}


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('{"env": {"A": 1, "B": 2, "B": 3}}', "'B' is given twice"),
        ("[" * 34 + "]" * 34, "nested more than 32"),
        (json.dumps([[0] * 100] * 100), "more than 10000 values"),
    ],
    ids=["repeat", "deep", "large"],
)
def test_a_body_has_the_limits_of_a_file(body, cause):
    with pytest.raises(BadText, match=cause):
        parse_json(body)


def test_files_built_to_exhaust_the_reader_are_refused(errors):
    bomb = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(25))
    assert "alias" in errors(bomb)[0]
    assert "anchor" in errors("a: &a [*a]")[0]
    assert "nested" in errors("[" * 100_000)[0]
    assert "nested" in errors("[" * 100_000, "a.json")[0]
    assert "512 KiB" in errors("#" * 600_000)[0]


def test_any_damage_to_a_file_gives_a_document_or_a_line():
    rng = random.Random(1)
    for _ in range(400):
        text = list(rng.choice([YAML, JSON]))
        for _ in range(3):
            text[rng.randrange(len(text))] = rng.choice("\t\n\xa0\x85\"'[]{}:,-?&*!|>%#\\<")
        try:
            parse_document("".join(text))
        except BadText as error:
            assert 1 <= error.line <= text.count("\n") + 1


def test_paths_start_from_the_files_folder(read, tmp_path):
    (tmp_path / "src").mkdir()
    (tmp_path / ".env").write_text("A=file\nB=file\n")
    job = read(
        "image: a\nupload: src\nenv_file: .env\nenv: [B=own, MINE]\n"
        "volumes: [./d:/d:ro, ~/m:/m, src:/s]\n"
    )
    assert job.upload == tmp_path / "src"
    assert job.document == {
        "name": "train",
        "image": "a",
        "env": {"A": "file", "B": "own", "MINE": "inherited"},
        "volumes": [f"{tmp_path}/d:/d:ro", "/home/ada/m:/m", "src:/s"],
    }
    (warning,) = job.warnings
    assert "train.yaml:5: volumes: src names a Docker volume" in warning


def test_a_relative_workdir_lies_in_the_upload_or_else_beside_the_file(read, tmp_path):
    assert read("command: a\nworkdir: ./src\nupload: .").spec.launch.workdir == "src"
    assert read("command: a\nworkdir: ./src").spec.launch.workdir == f"{tmp_path}/src"


def test_errors_of_a_file_and_its_env_file_come_together(errors, tmp_path):
    (tmp_path / ".env").write_text("A=1\nB: hunter2\n")
    assert errors("command: a\ngpus: many\nenv_file: .env\n") == [
        "train.yaml:2: gpus: must be a whole number from 0 to 1024, not 'many'",
        "train.yaml:3: env_file: .env:2: expected NAME=VALUE",
    ]


def test_flags_are_resolved_like_a_file(tmp_path):
    flags = {"command": ("ls",), "env": ("A", "B=2"), "env_file": (), "upload": ".", "gpus": None}
    resolved = {"command": ["ls"], "env": {"A": "1", "B": "2"}}
    assert resolve(flags, tmp_path, {"A": "1"}) == (resolved, tmp_path)
    with pytest.raises(InvalidJob, match="A has no value and is not set"):
        resolve(flags, tmp_path, {})


def test_env_files_are_read_as_people_write_them(tmp_path):
    text = """# note\n\nexport A = one two # why\nB='$x # y'\nC="l1\nl2\\n\\""\nD=\nE=a#b=c\nMINE"""
    (tmp_path / "e").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    wanted = {"A": "one two", "B": "$x # y", "C": 'l1\nl2\n"', "D": "", "E": "a#b=c", "MINE": "m"}
    assert read_env_file(tmp_path / "e", {"MINE": "m"}) == wanted


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        (r'"C:\bin\a"', r"C:\bin\a"),
        (r'"C:\\new\\"', "C:\\new\\"),
        (r"'\\server\new\'", "\\\\server\\new\\"),
        (r"\\server\new", r"\\server\new"),
        (r'"pa\$\$word ${HOME}"', "pa$$word ${HOME}"),
        ('"one \\\ntwo"', "one two"),
        (r"""'{"a": "\"b\""}'""", r'{"a": "\"b\""}'),
        (" # to be filled in", ""),
        ("#fff", "#fff"),
    ],
)
def test_an_env_value_keeps_its_backslashes_and_dollars(tmp_path, typed, value):
    (tmp_path / "e").write_text(f"A={typed}\nB='1'\nC=\"2\"\n")
    assert read_env_file(tmp_path / "e", {"HOME": "/"}) == {"A": value, "B": "1", "C": "2"}


def test_blank_lines_count_toward_the_line_of_an_env_error(tmp_path):
    (tmp_path / "e").write_text("A=1\n\n \n$env:B=2\n")
    with pytest.raises(InvalidFile, match="/e:4: expected NAME=VALUE"):
        read_env_file(tmp_path / "e", {})


@pytest.mark.parametrize("bad", ["hunter2", 'B="hunter2', "B='a'hunter2", "=hunter2", "B=\u201cx"])
def test_a_bad_env_line_is_named_but_not_shown(tmp_path, bad):
    (tmp_path / "e").write_text(f"A='1\n2'\n{bad}\n")
    with pytest.raises(InvalidFile, match="/e:3: ") as caught:
        read_env_file(tmp_path / "e", {})
    assert "hunter2" not in caught.value.errors[0].partition(":3: ")[2]


def test_yaml_and_dotenv_are_imported_only_to_read_a_file():
    check = "import sys, nodeagent.jobfile.reader; assert not {'yaml', 'dotenv'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", check], check=True)
