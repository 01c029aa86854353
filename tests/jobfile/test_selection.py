"""What an upload holds, against what real git would add."""

import io
import os
import random
import shutil
import subprocess
import tarfile

import pytest

from nodeagent.errors import Refusal
from nodeagent.jobfile import archive
from tests.jobfile.test_archive import fill, members, warnings

PROJECT = {
    ".gitignore": "data/\n*.pt\n",
    "train.py": "",
    "pkg/data/loader.py": "",
    "pkg/data/set.csv": "",
    "pkg/model.pt": "",
}
SENT = {".gitignore", "train.py", "pkg/data/loader.py"}


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """git reads no settings but the test's."""
    for name in [name for name in os.environ if name.startswith(("GIT_", "XDG_", "SUDO_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    settings = "[user]\nname=Ada\nemail=ada@example.org\n[protocol]\nallow=always\n"
    return fill(tmp_path / "home", {".gitconfig": settings})


def git(folder, *words):
    done = subprocess.run(["git", *words], cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr
    return os.fsdecode(done.stdout)


def repository(folder, files, *tracked):
    git(fill(folder, files), "init", "-q")
    if tracked:
        git(folder, "add", "--force", *tracked)
        git(folder, "commit", "-qm", "first")
    return folder


def added(folder):
    git(folder, "add", "--all")
    return set(git(folder, "ls-files", "-z").split("\0")[:-1])


def names(folder):
    return set(members(folder))


def folders(folder):
    archive.pack(folder, packed := io.BytesIO())
    with tarfile.open(fileobj=io.BytesIO(packed.getvalue())) as tar:
        return {member.name for member in tar if member.isdir()}


@pytest.fixture
def project(tmp_path):
    return repository(tmp_path / "project", PROJECT, *SENT)


def test_tracked_files_arrive_though_ignored_and_so_do_new_ones_that_are_not(project, home):
    fill(home, {".config/git/ignore": "*.swp"})
    fill(project, {".git/info/exclude": "notes", "notes": "", "a.swp": "", "new/file.py": ""})
    assert names(project) == SENT | {"new/file.py"} == added(project)
    assert not warnings(project)


def test_a_subfolder_is_sent_as_its_repository_sees_it(project):
    fill(project, {"pkg/new.py": ""})
    assert names(project / "pkg") == {"data/loader.py", "new.py"}
    assert names(project / "pkg/data") == {"loader.py"}


def test_tracked_files_are_sent_as_they_are_on_disk_now(tmp_path):
    files = dict.fromkeys(("deleted", "now-folder", "now-link/secret", "now-pipe", "kept"), "")
    folder = repository(tmp_path / "project", files | {".gitignore": "*.pt"}, ".")
    for name in ("deleted", "now-folder", "now-pipe"):
        (folder / name).unlink()
    os.mkfifo(folder / "now-pipe")
    fill(folder, {"now-folder/a": "", "now-folder/a.pt": ""})
    (folder / "now-link").rename(tmp_path / "outside")
    (folder / "now-link").symlink_to(tmp_path / "outside")
    found = members(folder)
    (folder / "now-pipe").unlink()
    assert set(found) == {".gitignore", "kept", "now-folder/a", "now-link"} == added(folder)
    assert found["now-link"].issym()


def test_each_submodule_and_nested_repository_goes_by_its_own_rules(project, tmp_path):
    outer = repository(tmp_path / "outer", {".gitignore": "*.py\n/vendor\n/old", "a.py": ""})
    git(outer, "submodule", "add", "-q", "--force", project, "vendor/module")
    fill(outer, {"vendor/module/new.pt": "", "vendor/stray": ""})
    for name in ("nested", "old"):
        shutil.copytree(project, outer / name)
    inner = {f"{prefix}/{name}" for prefix in ("vendor/module", "nested") for name in SENT}
    assert names(outer) == {".gitignore", ".gitmodules", *inner}
    git(outer, "submodule", "deinit", "-q", "--force", "--all")
    assert "vendor/module" in folders(outer)


def test_a_plain_folder_may_hold_repositories(project, tmp_path):
    fill(tmp_path, {".gitignore": "home\n*.py"})
    assert names(tmp_path) == {".gitignore", *(f"project/{name}" for name in SENT)}


def test_a_worktree_has_its_own_index_and_a_sparse_checkout_only_what_is_there(project, tmp_path):
    git(project, "worktree", "add", "-q", tree := tmp_path / "tree")
    fill(project, {".git/info/exclude": "notes"})
    git(fill(tree, {"notes": "", "small.pt": ""}), "add", "--force", "small.pt")
    assert names(tree) == SENT | {"small.pt"}
    git(tree, "sparse-checkout", "set", "--cone", "--sparse-index", "other")
    assert names(tree) == {".gitignore", "train.py", "small.pt"}


@pytest.mark.skipif(os.geteuid(), reason="needs root to give the repository away")
@pytest.mark.parametrize("kind", ["clone", "worktree"])
def test_another_users_repository_is_read_and_its_settings_are_not(project, tmp_path, kind):
    folder = project
    if kind == "worktree":
        git(project, "worktree", "add", "-q", folder := tmp_path / "tree")
    fill(project, {".git/info/exclude": "notes"})
    fill(folder, {"pkg/notes": ""})
    git(project, "config", "core.fsmonitor", f"touch {tmp_path}/ran")
    git(project, "config", "core.excludesFile", fill(tmp_path, {"theirs": "new.py"}) / "theirs")
    subprocess.run(["chown", "-R", "4242", project, folder], check=True)
    assert names(fill(folder, {"new.py": ""})) == SENT | {"new.py"}
    assert names(folder / "pkg") == {"data/loader.py"}
    assert not warnings(folder) and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("rules", ["*", "/*\n!/.bashrc", "*\n!*/\n!.bashrc", "code/"])
def test_a_repository_of_dotfiles_has_no_say_in_a_folder_that_it_ignores(home, rules):
    repository(home, {".gitignore": rules, ".bashrc": ""}, ".bashrc")
    folder = fill(home / "code/project", PROJECT)
    assert names(folder) == {".gitignore", "train.py"}


def test_a_folder_whose_files_are_each_ignored_is_still_refused(project):
    with pytest.raises(Refusal, match="no files"):
        names(fill(project / "weights", {"a.pt": ""}))


def test_without_git_the_ignore_files_decide_and_a_warning_says_so(project, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    fill(project, {".git/info/exclude": "notes", "notes": "", "pkg/a.py": ""})
    assert names(project) == {".gitignore", "train.py", "pkg/a.py"}
    assert names(project / "pkg") == {"a.py"}
    assert names(project / "pkg/data") == {"loader.py", "set.csv"}
    assert "(it is not installed), so whatever matches .gitignore is left out" in warnings(project)


def test_a_damaged_repository_is_named_in_a_warning(project):
    fill(project, {".git/index": "damaged"})
    assert names(project) == {".gitignore", "train.py"}
    assert "index" in warnings(project)


def test_the_variables_of_a_hook_do_not_lead_to_another_repository(project, home, monkeypatch):
    repository(home, {})
    monkeypatch.setenv("GIT_DIR", str(home / ".git"))
    monkeypatch.setenv("GIT_INDEX_FILE", str(home / ".git/index"))
    assert names(project) == SENT


def test_odd_names_arrive_unchanged(tmp_path):
    odd = ["a b", "new\nline", "tab\t", '"q"', "-rf", ":(top)x", "*", "\\", "é", "\udcff"]
    folder = repository(tmp_path / "project", {f"{name}/{name}": "" for name in odd}, ".")
    fill(folder, {".gitignore": "?*-out", **{f"{name}-new": "" for name in odd}})
    for name in odd:
        (folder / f"{name}-empty").mkdir()
        (folder / f"{name}-out").mkdir()
    assert folders(folder) == {*odd, *(f"{name}-empty" for name in odd)}
    assert names(folder) == added(folder)


@pytest.mark.parametrize("in_repository", [True, False])
def test_empty_folders_are_kept_unless_they_are_ignored(tmp_path, in_repository):
    files = {"ckpt/old.pt": "", ".venv/pyvenv.cfg": "", ".venv/.gitignore": "*"}
    folder = fill(tmp_path / "project", PROJECT | files)
    for name in ("out/a/b", "out/data/c"):
        (folder / name).mkdir(parents=True)
    if in_repository:
        git(folder, "init", "-q")
    assert folders(folder) == {"pkg", "ckpt", "out", "out/a", "out/a/b"}


def test_what_git_tracks_in_a_large_environment_is_sent(project, monkeypatch):
    monkeypatch.setattr(archive, "MAX_UPLOAD_BYTES", 20_000)
    fill(project, {"env/pyvenv.cfg": "", "env/lib/ours.py": "", "env/lib/big.so": "x" * 20_000})
    git(project, "add", "env/lib/ours.py")
    assert names(project) == SENT | {"env/lib/ours.py"}
    assert "leaves out env: " in warnings(project)


@pytest.mark.parametrize("saved", ["*.csv\r\nout\r\n".encode("utf-16"), b"*.csv\rout\r"])
def test_an_ignore_file_that_git_cannot_read_still_counts(tmp_path, saved):
    files = dict.fromkeys(("a.py", "d/a.csv", "out/new", "out/tracked"), "")
    folder = repository(tmp_path / "project", files, "out/tracked")
    (folder / ".gitignore").write_bytes(saved)
    assert names(folder) == {".gitignore", "a.py", "out/tracked"}


@pytest.mark.parametrize(
    "saved",
    [
        b"*\n!*/\n!*.py\n!.git*\n",
        b"data/**\n!data/**/\n!data/**/*.py\n!data/.gitkeep\n",
        b"# caf\xe9\r\n*.csv\r\n",
        "*.csv\r\n".encode("utf-16"),
    ],
)
def test_common_rules_hold_in_no_repository(tmp_path, saved):
    kept = {"a.py", "data/.gitkeep", "data/set/b.py"}
    folder = fill(tmp_path / "project", dict.fromkeys((*kept, "data/set/c.csv"), ""))
    (folder / ".gitignore").write_bytes(saved)
    assert names(folder) == {".gitignore", *kept}


@pytest.mark.parametrize("in_repository", [True, False])
def test_any_rules_leave_out_what_git_would(tmp_path, in_repository):
    prefixes = ["", "a/", "a/b/", "a/b/a/", "b/"]
    files = {
        prefix + name: "" for prefix in prefixes for name in ("x.log", "y.py", " s", "t ", "#h")
    }
    folder = fill(tmp_path / "project", files)
    store = folder / ".git" if in_repository else tmp_path / "store"
    own = (f"--git-dir={store}", f"--work-tree={folder}")
    git(folder, *own, "init", "-q")
    if in_repository:
        git(folder, "add", "a/b/x.log")
    patterns = ["*", "*/", "a", "a/", "/b", "b/", "a/*", "a/**", "a/**/", "**/b", "a/**/y.py", "**"]
    patterns += ["*.log", "*.log  ", "/y.py", "[xy].*", " s", "t\\ ", "\\#h", "#h", "y.py/", "x\\"]
    rng = random.Random(1)
    for _ in range(15 if in_repository else 60):
        rules = {
            name: "".join(f"{rng.choice(['', '!'])}{p}\n" for p in rng.sample(patterns, 4))
            for name in (".gitignore", "a/.gitignore")
        }
        rules[".gitignore"] += "!/.gitignore\n"
        wanted = git(fill(folder, rules), *own, "ls-files", "-zco", "--exclude-standard")
        assert names(folder) == set(wanted.split("\0")[:-1]), rules
