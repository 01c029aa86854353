import hashlib
import io
import os
import random
import stat
import subprocess
import sys
import tarfile
import threading
import venv

import pytest

from nodeagent.errors import Refusal
from nodeagent.exec import upload
from nodeagent.jobfile import archive


def fill(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def unpacked(folder, work):
    with open(packed := work.with_suffix(".tgz"), "wb") as file:
        archive.pack(folder, file)
    upload.unpack(packed, work, (os.getuid(), os.getgid()), "host", threading.Event())
    return work


def warnings(folder):
    return "\n".join(archive.pack(folder, io.BytesIO()).warnings)


def members(folder):
    buffer = io.BytesIO()
    packed = archive.pack(folder, buffer)
    data = buffer.getvalue()
    with tarfile.open(fileobj=io.BytesIO(data)) as tar:
        found = {member.name: member for member in tar if not member.isdir()}
    assert (packed.digest, packed.size) == (hashlib.sha256(data).hexdigest(), len(data))
    assert packed.files == len(found)
    return found


def test_the_digest_depends_on_content_alone(tmp_path):
    one = fill(tmp_path / "one", {"a": "1", "d/b": "2"})
    two = fill(tmp_path / "two", {"d/b": "2", "a": "1"})
    os.utime(two / "a", (1, 1))
    (two / "a").chmod(0o600)
    assert archive.pack(one, io.BytesIO()) == archive.pack(two, io.BytesIO())
    fill(two, {"a": "3"})
    assert archive.pack(one, io.BytesIO()).digest != archive.pack(two, io.BytesIO()).digest


def test_programs_and_links_are_kept_and_special_files_are_not(tmp_path):
    fill(tmp_path, {"run.sh": "", "d/a": "", ".git/HEAD": ""})
    (tmp_path / "run.sh").chmod(0o700)
    (tmp_path / "d/up").symlink_to("../run.sh")
    (tmp_path / "absolute").symlink_to(tmp_path / "d")
    (tmp_path / "roundabout").symlink_to(f"../{tmp_path.name}/d/a")
    os.mkfifo(tmp_path / "pipe")
    os.mknod(tmp_path / "socket", stat.S_IFSOCK)
    found = members(tmp_path)
    links = {name: member.linkname for name, member in found.items() if member.issym()}
    assert links == {"d/up": "../run.sh", "absolute": "d", "roundabout": "d/a"}
    assert {name: found[name].mode for name in found - links.keys()} == {
        "run.sh": 0o755,
        "d/a": 0o644,
    }


@pytest.mark.parametrize(
    ("target", "uploaded"),
    [
        ("{top}/shared/set", "{top}/shared/set"),
        ("{top}/shared/current", "{top}/shared/current"),
        ("../../shared/current", "{top}/shared/current"),
        ("../..", "{top}"),
        ("../out/../set", "{top}/shared/set"),
        ("../out/file", "../out/file"),
        ("..", ".."),
        ("{top}/code", ".."),
        ("{top}/code/out", "../out"),
        ("{top}/code/ignored/a", "{top}/code/ignored/a"),
        ("../ignored/a", "../ignored/a"),
        ("{top}/code/later", "../later"),
        ("/no/such/place", "/no/such/place"),
        ("nothing", "nothing"),
        ("link", "link"),
        ("{top}/code/d/link", "link"),
    ],
)
def test_a_link_leads_to_the_jobs_copy_or_to_the_same_place_as_here(tmp_path, target, uploaded):
    fill(tmp_path, {"shared/set/file": "", "code/d/a": "", "code/ignored/a": ""})
    folder = fill(tmp_path / "code", {".gitignore": "ignored"})
    (tmp_path / "shared/current").symlink_to("set")
    (folder / "out").symlink_to(tmp_path / "shared/set")
    (folder / "d/link").symlink_to(target.format(top=tmp_path))
    assert set(members(folder)) == {".gitignore", "d/a", "d/link", "out"}
    link = unpacked(folder, tmp_path / "work") / "d/link"
    assert os.readlink(link) == uploaded.format(top=tmp_path)


def test_a_small_venv_works_on_the_host_and_is_activated_only_where_it_was_made(tmp_path):
    folder = fill(tmp_path / "code", {"train.py": "import extra"})
    venv.create(folder / ".venv", symlinks=True)
    (folder / ".venv/.gitignore").unlink(missing_ok=True)
    fill(folder / ".venv/lib", {"python{}.{}/site-packages/extra.py".format(*sys.version_info): ""})
    work = unpacked(folder, tmp_path / "work")

    def succeeds(script):
        return subprocess.run(["sh", "-ec", script], cwd=work, capture_output=True).returncode == 0

    assert succeeds(". .venv/bin/activate; python train.py")
    folder.rename(tmp_path / "not-on-this-host")
    assert succeeds(".venv/bin/python train.py")
    assert not succeeds(". .venv/bin/activate")


@pytest.mark.parametrize("mark", ["pyvenv.cfg", "conda-meta/history"])
@pytest.mark.parametrize(("limit", "most"), [("BYTES", 20_000), ("ENTRIES", 10)])
def test_an_environment_too_large_to_send_is_left_out(tmp_path, monkeypatch, mark, limit, most):
    monkeypatch.setattr(archive, f"MAX_UPLOAD_{limit}", most)
    libraries = {f"env/lib/{n}.so": random.Random(n).randbytes(2000).hex() for n in range(20)}
    fill(tmp_path, {"train.py": "", f"env/{mark}": "", **libraries})
    assert set(members(tmp_path)) == {"train.py"}
    assert "leaves out env: " in warnings(tmp_path)


def test_parents_are_heeded_only_up_to_the_repository_root(tmp_path):
    fill(tmp_path, {".gitignore": "*.py", "repo/.git/HEAD": "", "repo/.gitignore": "/src/*.pt"})
    assert set(members(fill(tmp_path / "repo/src", {"a.py": "", "a.pt": ""}))) == {"a.py"}


def test_a_pattern_that_is_not_ascii_matches_in_any_locale(tmp_path):
    fill(tmp_path, {".gitignore": "données", "données/set": ""})
    code = "from nodeagent.jobfile.archive import *\n"
    code += f"print(pack({str(tmp_path)!r}, open(os.devnull, 'wb')))"
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}
    said = subprocess.check_output([sys.executable, "-c", code], env=env)
    assert said.startswith(b"1 file ")


def test_a_folder_with_nothing_to_send_is_refused(tmp_path):
    with pytest.raises(Refusal, match="no files"):
        members(fill(tmp_path, {".gitignore": "*", "a": ""}))


def test_an_oversize_upload_names_its_largest_files(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_UPLOAD_BYTES", 1000)
    fill(tmp_path, {"a.py": "", "model.pt": random.Random(1).randbytes(5000).hex()})
    with pytest.raises(Refusal, match=r"Largest files: model\.pt .*\.gitignore.*volume"):
        members(tmp_path)


@pytest.mark.parametrize("text", ["rate = 0.001", "r = 1"])
def test_a_file_that_is_saved_after_it_was_listed_is_packed_whole(tmp_path, text):
    path = fill(tmp_path, {"train.py": "rate = 0."}) / "train.py"
    listed = archive.member("train.py", path, path.stat())
    path.write_text(text)
    archive.write([listed], packed := io.BytesIO(), "it", "")
    with tarfile.open(fileobj=io.BytesIO(packed.getvalue())) as tar:
        assert tar.extractfile("train.py").read().decode() == text


def test_a_file_that_becomes_a_pipe_after_it_was_listed_is_refused(tmp_path):
    path = fill(tmp_path, {"data": ""}) / "data"
    listed = archive.member("data", path, path.stat())
    path.unlink()
    os.mkfifo(path)
    with open(path, "r+b", buffering=0), pytest.raises(Refusal, match="data: it changed"):
        archive.write([listed], io.BytesIO(), "it", "")


@pytest.mark.parametrize(("mode", "size"), [("wb", 1), ("wb", 2**18), ("wb", 2**19), ("ab", 9)])
def test_a_file_that_is_rewritten_while_it_is_read_is_never_spliced(tmp_path, mode, size):
    (path := tmp_path / "weights").write_bytes(original := os.urandom(2**18))
    os.utime(path, (0, 0))

    class Meddler(io.BytesIO):
        def write(self, data):
            if self.tell() < 2**16 <= self.tell() + len(data):
                with path.open(mode) as file:
                    file.write(bytes(size))
            return super().write(data)

    if mode == "wb":
        with pytest.raises(Refusal, match="weights: it changed"):
            archive.pack(tmp_path, Meddler())
        return
    archive.pack(tmp_path, packed := Meddler())
    with tarfile.open(fileobj=io.BytesIO(packed.getvalue())) as tar:
        assert tar.extractfile("weights").read() == original != path.read_bytes()
