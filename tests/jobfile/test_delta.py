"""Finding what two archives share, and making the one from the other."""

import io
import random
import tarfile

import pytest

from nodeagent.jobfile import outline as outlines
from nodeagent.jobfile.delta import NEW, STEP, BadDelta, patched, shared_ranges, write_delta
from nodeagent.jobfile.outline import HASH_BYTES, Outline, OversizedTar


def tar_of(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.GNU_FORMAT) as tar:
        for name, data in sorted(files.items()):
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    return packed.getvalue()


def cost(old, new):
    """The bytes of the questions, and of the delta without its zeros."""
    base, outline = Outline(io.BytesIO(old).read), Outline(io.BytesIO(new).read)
    asked, delta = [], io.BytesIO()
    shared = shared_ranges(outline, lambda hashes: asked.extend(hashes) or base.offsets_of(hashes))
    write_delta(io.BytesIO(new), len(new), shared, delta)
    assert b"".join(patched(io.BytesIO(old), io.BytesIO(delta.getvalue()).read)) == new
    return len(asked) * HASH_BYTES + len(delta.getvalue().replace(b"\0", b""))


@pytest.fixture(scope="module")
def files():
    dice = random.Random(1)
    small = {f"src/{number}.py": dice.randbytes(dice.randrange(900)) for number in range(700)}
    return small | {"weights": dice.randbytes(2**20), "long/" * 40 + "name": b"x"}


@pytest.mark.parametrize(
    ("change", "most"),
    [
        (lambda it: it, 600),
        (lambda it: it | {"src/350.py": b"edited"}, 5000),
        (lambda it: it | {"a new file": b"first of all"}, 5000),
        (lambda it: {name: data for name, data in it.items() if name != "src/7.py"}, 5000),
        (lambda it: {name.replace("weights", "moved"): data for name, data in it.items()}, 8000),
        (lambda it: it | {"weights": it["weights"][:5000] + b"!" + it["weights"][5001:]}, 22000),
    ],
    ids=["none", "edit", "addition", "removal", "rename", "edit inside a large file"],
)
def test_a_small_change_costs_little(files, change, most):
    assert cost(tar_of(files), tar_of(change(files))) < most


@pytest.mark.parametrize("data", [b"", b"no tar", bytes(40_000), b"-7" * 999, b"7" * 99_999])
def test_any_bytes_arrive_as_they_are(data):
    assert cost(data, data + b"more") >= len(b"more")


def test_the_sample_follows_bytes_and_not_the_number_of_files(files):
    def sample(it):
        return set(Outline(io.BytesIO(tar_of(it)).read).summary.sample)

    alone = sample({"weights": files["weights"]})
    assert len(alone & sample(files)) > 8
    assert not alone & sample({"other": b"x" * 9999}) - sample({})


@pytest.mark.parametrize(
    "delta",
    [
        b"short",
        STEP.pack(NEW, 9) + b"less",
        STEP.pack(2, 9),
        STEP.pack(-2, 1),
        STEP.pack(2**63 - 1, 1),
        STEP.pack(0, 0),
        STEP.pack(0, 2**40),
    ],
)
def test_a_damaged_delta_is_refused(delta):
    with pytest.raises(BadDelta):
        list(patched(io.BytesIO(b"base"), io.BytesIO(delta).read))


def test_an_endless_archive_is_given_up(monkeypatch):
    monkeypatch.setattr(outlines, "MAX_LEAVES", 100)
    with pytest.raises(OversizedTar):
        Outline(bytes)
