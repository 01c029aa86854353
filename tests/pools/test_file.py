import pytest

from nodeagent.document.reader import read_document
from nodeagent.pools.file import describe, is_pool, pool_file_from, public_keys
from nodeagent.pools.records import Shape
from nodeagent.textfile import InvalidFile

POOL = """\
kind: pool
name: lab
hosts: [a1, a2, a3]
shape: {cpus: 32, memory: 256G, gpus: 4, labels: {rack: r1}}
min: 1
idle_timeout: 10m
start: power --password=secret on "$NODEAGENT_HOST"
stop: [power-off]
"""


@pytest.fixture
def read(tmp_path):
    def read(old="", new="", encoding="utf-8", ends="\n"):
        file = tmp_path / "pool.yaml"
        file.write_text(POOL.replace(old, new), encoding, newline=ends)
        parsed = read_document(file)
        assert is_pool(parsed)
        return pool_file_from(parsed, file)

    return read


def test_a_pool_file_is_read_and_its_commands_are_never_shown(read):
    pool = read()
    spec = pool.spec
    assert (spec.hosts, spec.least, spec.most, spec.idle_timeout) == (("a1", "a2", "a3"), 1, 3, 600)
    assert spec.shape == Shape(32, 256 << 30, 4, labels={"rack": "r1"})
    assert (spec.start[:2], spec.stop, pool.warnings) == (("/bin/sh", "-c"), ("power-off",), [])
    assert "secret" not in repr([pool, describe(spec), public_keys(spec)])
    assert read(encoding="utf-16", ends="\r\n").spec == read("kind: pool\n").spec == spec
    assert read("[a1, a2, a3]", "a1, a2 a3").spec == spec


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("min: 1", "min: 4", "5: min: is 4, but hosts has 3 names"),
        ("min: 1", "min: 2\nmax: 1", "5: min: is 2, which is above max (1)"),
        ("min: 1", "min_workers: 1", "5: min_workers: unknown key; the nearest valid one is min"),
        ("min: 1", "gpus: 1", "5: gpus: unknown key; indent it under shape"),
        ("gpus: 4", "gpu: 4", "4: shape: gpu: unknown key; the nearest valid one is gpus"),
        ("gpus: 4", "gpu_model: H100", "4: shape: describes GPUs, so it needs their number"),
        ("stop:", "stpo:", "8: stpo: unknown key; the nearest valid one is stop"),
        ("stop: [power-off]", "", "1: stop: is missing"),
        ("[a1, a2, a3]", "a[1-3]", "3: hosts: has a range or a pattern"),
        ("[a1, a2, a3]", "a1..a3", "3: hosts: has a range or a pattern"),
        ("[a1, a2, a3]", "|\n  - a1\n  - a2", "3: hosts: '-' is not a node's name"),
        ("[a1, a2, a3]", '""', "3: hosts: is empty; list the node name of each host"),
        ("a3", "a1", "3: hosts: has a1 twice"),
        ("a3", "192.0.2.3", "3: hosts: 192.0.2.3 is an address"),
        ("10m", "soon", "6: idle_timeout: 'soon' is not a duration"),
        ("kind: pool", "kind: pools", "1: kind: must be pool"),
    ],
)
def test_a_mistake_is_named_once_with_its_line(read, old, new, complaint):
    with pytest.raises(InvalidFile) as caught:
        read(old, new)
    (error,) = caught.value.errors
    assert f"pool.yaml:{complaint}" in error


@pytest.mark.parametrize(
    ("old", "new", "warning"),
    [
        ("[power-off]", "[power-off, $NODEAGENT_HOST]", "does not expand"),
        ("[power-off]", "[power-off, --host=$NODEAGENT_HOST]", "does not expand"),
        ('"$NODEAGENT_HOST"', '"$NODEAGENT_NODE"', "has $NODEAGENT_NODE, which is not set"),
        ("min: 1", "start_timeout: 15", "start_timeout: has no unit"),
        ("a2", "a2.example.org", "a2.example.org joins as a2"),
        ("[power-off]", "./power-off", "full path"),
        ("10m", "10", "in seconds"),
    ],
)
def test_what_was_probably_not_meant_gets_a_warning(read, old, new, warning):
    (said,) = read(old, new).warnings
    assert warning in said


@pytest.mark.parametrize(
    "stop",
    [
        "[sudo, bash, -ec, 'power-off $NODEAGENT_HOST']",
        'NODEAGENT_SOCKET=/a; ctl --socket $NODEAGENT_SOCKET "$NODEAGENT_POOL"',
    ],
)
def test_a_variable_that_a_shell_will_expand_gets_no_warning(read, stop):
    assert read("[power-off]", stop).warnings == []
