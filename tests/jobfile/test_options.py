"""An option is a field and one declaration, and all else follows from those."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import MISSING, fields, is_dataclass
from pathlib import Path

import pytest

import nodeagent
from nodeagent.jobfile.keys import submitted_spec
from nodeagent.jobfile.options import OPTIONS
from nodeagent.jobfile.problems import InvalidJob
from nodeagent.levels import LEVEL
from nodeagent.model.spec import level_of
from tests import release

NEW_FIELD = "    quiet_for: float | None = field(default=None, metadata=since(7))\n"
NEW_OPTION = """\
    Option("quiet_for", Launch, values.duration, "TIME", "How long it may be quiet.", short="-q",
           heading="Quiet for", text=format_duration, conflict=_needs_image, admin=True),
"""
JUDGE = """
from nodeagent.jobfile.keys import submitted_spec
from nodeagent.jobfile.privilege import admin_only
from nodeagent.model.spec import level_of

for keys in ({}, {"quiet_for": "1m"}):
    spec = submitted_spec({"image": "a"} | keys)
    print(spec.launch.quiet_for, admin_only(spec), level_of(spec))
"""


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    """Runs in a copy of the package where two files have been edited to add `quiet_for`."""
    root = tmp_path_factory.mktemp("package")
    package = shutil.copytree(nodeagent.__path__[0], root / "nodeagent")
    for name, before, lines in (
        ("model/launch.py", "    stop_gently: ", NEW_FIELD),
        ("jobfile/options.py", '    Option("stop_grace", ', NEW_OPTION),
    ):
        source = (package / name).read_text()
        assert source.count(before) == 1
        (package / name).write_text(source.replace(before, lines + before))
    (root / "job.yaml").write_text("image: a\nquiet_for: 90\n")

    def run(*words):
        command = [sys.executable, *words]
        done = subprocess.run(command, cwd=root, input="", capture_output=True, text=True)
        return done.stdout + done.stderr

    return run


def ctl(python, *words):
    return python("-m", "nodeagent.nodeagentctl", "--socket", "no.sock", *words)


def test_a_new_option_gets_its_flag_and_help(python):
    assert re.search(r"-q, --quiet-for TIME +How long it may be quiet\.", ctl(python, "run", "-h"))
    assert "--quiet-for: 'soon' is not a duration" in ctl(python, "run", "-q", "soon", "true")
    assert "--quiet-for: applies only to a container" in ctl(python, "run", "-q", "5", "true")


def test_a_new_option_gets_its_key_and_is_shown_by_check(python):
    assert "Quiet for: 1m30s" in ctl(python, "check", "job.yaml").splitlines()
    assert json.loads(ctl(python, "check", "--json", "job.yaml"))["job"]["quiet_for"] == 90


def test_a_new_option_gets_its_permission_and_level(python):
    assert python("-c", JUDGE).splitlines() == ["None [] 1", "60.0 ['quiet_for'] 7"]


@pytest.mark.parametrize("option", OPTIONS.values(), ids=OPTIONS)
def test_the_manual_has_each_option_with_its_flags(option):
    manual = (Path(__file__).parents[2] / "docs/job-files.md").read_text()
    (flags,) = re.findall(rf"^\| `{option.key}` \|([^|]*)\|", manual, re.MULTILINE)
    long = option.help and f"--{(option.flag or option.key).replace('_', '-')}"
    assert re.findall(r"`(--?\w[\w-]*)`", flags) == list(filter(None, [option.short, long]))


def uses_of(option):
    """Each valid job that sets the option to one of some typical values."""
    typed = ["1", "2", "8G", "host", "a=1", "/a:/a", "core=1", "a && b", "0" * 64, "8080:80"]
    for value in typed + (option.metavar or "").split("|"):
        for company in (
            {},
            {"gpus": 1, "nodes": 2},
            {"health_port": 1},
            {"placement": "every-node"},
        ):
            for kind in ("job", "service"):
                try:
                    keys = {"image": "a", "kind": kind, **company, option.key: value}
                    spec = submitted_spec(keys)
                except InvalidJob:
                    continue
                if option.is_set(spec):
                    yield spec


def stored_fields(record):
    """As `Class.field`, those that are encoded and that make it another job."""
    for each in fields(record):
        value = getattr(record, each.name)
        default = each.default if each.default_factory is MISSING else each.default_factory()
        if each.compare and value != default:
            yield f"{type(record).__name__}.{each.name}"
            for item in value if isinstance(value, tuple) else [value]:
                yield from stored_fields(item) if is_dataclass(item) else ()


@pytest.fixture(scope="module")
def released_fields():
    return set(re.findall(r"(\w+\.\w+):", release.read("tests/released_records.txt")))


@pytest.mark.parametrize("key", [key for key, option in OPTIONS.items() if option.record])
def test_a_job_needs_a_new_level_just_when_the_last_release_would_drop_a_field(
    key, released_fields
):
    specs = list(uses_of(OPTIONS[key]))
    assert specs, "uses_of needs a value that suits this option"
    for spec in specs:
        is_new = not set(stored_fields(spec)) <= released_fields
        assert (release.LEVEL < level_of(spec) <= LEVEL) == is_new


def test_inheritance_needs_a_level_of_the_ledger_but_not_of_the_host():
    spec = submitted_spec({"command": "a && b", "inherited": {}})
    assert (level_of(spec), level_of(spec, inheriting=False)) == (2, 1)


def test_the_model_loads_neither_parsers_nor_heavy_libraries():
    script = "import sys, nodeagent.model.spec; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"click", "yaml", "nodeagent.jobfile"}.isdisjoint(loaded)
