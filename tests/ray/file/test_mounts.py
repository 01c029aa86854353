import tarfile
from pathlib import Path

import pytest

from nodeagent.ray.cli.rollout import packed_mounts
from nodeagent.ray.file.mounts import dry_run
from nodeagent.ray.file.reader import read_cluster_file
from nodeagent.textfile import InvalidFile
from tests.ray.file.files import THREE_HOSTS, read

KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\nnot a real one\n"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text="x", encoding="utf-8"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, encoding)


def packed(file):
    with packed_mounts(file) as (archive, _):
        archive.seek(0)
        with tarfile.open(fileobj=archive) as tar:
            return {member.name: member for member in tar}


def test_each_mount_is_packed_under_its_number_less_what_is_excluded():
    for name in ("src/a.py", "src/a.log", "src/.git/HEAD", "one.txt"):
        write(name)
    write("src/.gitignore", "*.log")
    Path("src/link").symlink_to("a.py")
    rules = "rsync_exclude: ['**/.git']\nrsync_filter: [.gitignore]"
    members = packed(read(f"file_mounts: {{~/src: src, /etc/one: one.txt}}\n{rules}"))
    assert set(members) == {"0", "0/.gitignore", "0/a.py", "0/link", "1"}
    assert members["0/link"].linkname == "a.py"


def test_private_keys_stay_behind_and_are_named():
    write("src/any_name", KEY)
    write("src/windows.pem", KEY, "utf-16")
    write("src/login", "in no known format")
    write("src/login.pub", "ssh-ed25519 AAAA")
    file = read("file_mounts: {/app: src}\nauth: {ssh_private_key: src/login}")
    assert set(packed(file)) == {"0", "0/login.pub"}
    [warning] = dry_run(file)[1]
    assert all(name in warning for name in ("never copied", "any_name", "windows.pem", "login"))


def test_a_file_with_aws_credentials_does_not_copy_itself():
    write("train.py")
    provider = "{type: aws, region: west, aws_credentials: {aws_secret_access_key: s3cret}}"
    write("c.yaml", f"provider: {provider}\nfile_mounts: {{'~': .}}")
    file = read_cluster_file(Path("c.yaml")).for_launch()
    assert set(packed(file)) == {"0", "0/train.py"}
    assert "c.yaml is not copied, as it has provider.aws_credentials" in dry_run(file)[1][0]


def test_a_missing_source_stops_the_upload_but_only_warns_in_a_dry_run():
    file = read("file_mounts: {/app: gone}")
    with pytest.raises(InvalidFile, match=r"c\.yaml:5: file_mounts\./app: there is no file"):
        packed(file)
    assert "`up` and `apply` need it" in dry_run(file)[1][0]


def test_a_missing_synced_file_is_skipped():
    write("here")
    assert set(packed(read("cluster_synced_files: [gone, here]"))) == {"1"}


def test_a_source_is_looked_for_here_and_then_beside_the_file():
    write("project/c.yaml", THREE_HOSTS + "file_mounts: {/app: src}")
    write("project/src/beside")
    file = read_cluster_file(Path("project/c.yaml"))
    assert "0/beside" in packed(file)
    write("src/here")
    assert "0/here" in packed(file)
