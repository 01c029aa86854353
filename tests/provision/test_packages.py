"""Which package file `up` and the head give to a host."""

import json
import os
import subprocess

import pytest

from nodeagent import __version__
from nodeagent.errors import Refusal
from nodeagent.provision import packages
from nodeagent.provision.packages import ORDINARY, STANDALONE, Packages


def build(folder, package=ORDINARY, version=__version__, architecture=None):
    architecture = architecture or ("amd64" if package == STANDALONE else "all")
    (control := folder / "tree/DEBIAN/control").parent.mkdir(0o755, parents=True, exist_ok=True)
    control.write_text(f"Package: {package}\nVersion: {version}\nArchitecture: {architecture}\n")
    path = folder / f"{package}_{version}_{architecture}.deb"
    words = ["dpkg-deb", "-Zxz", "-z0", "--nocheck", "--build", folder / "tree", path]
    subprocess.run(words, check=True, capture_output=True)
    return path


def test_each_host_gets_the_package_that_its_python_and_architecture_allow(tmp_path):
    ordinary, amd64 = build(tmp_path), build(tmp_path, STANDALONE)
    arm64 = build(tmp_path, STANDALONE, architecture="arm64")
    for given in ([tmp_path], [ordinary], [amd64, ordinary]):
        found = Packages.find(given)
        assert found.preferred
        assert found.for_host((3, 11), "amd64").path == ordinary
        assert found.for_host((3, 9), "amd64").path == amd64
        assert found.for_host((3, 10), "arm64").path == arm64
        assert found.for_host((), "amd64").path == amd64
        assert found.for_host((), "riscv64").path == ordinary
        with pytest.raises(Refusal, match=r"riscv64 host has Python 3\.10.*nodeagent-standalone_"):
            found.for_host((3, 10), "riscv64")


def test_versions_are_never_mixed(tmp_path):
    ordinary, _ = build(tmp_path, version="2.0"), build(tmp_path, STANDALONE, "1.0")
    assert [deb.path for deb in Packages.find([ordinary]).debs] == [ordinary]
    with pytest.raises(Refusal, match=r"versions 1\.0 and 2\.0"):
        Packages.find([tmp_path])


def test_what_is_no_package_of_ours_is_refused_by_name(tmp_path):
    other, cut, text = build(tmp_path, "hello"), tmp_path / "cut.deb", tmp_path / "text.deb"
    cut.write_bytes(other.read_bytes()[:150])
    text.write_text("<html>Not found</html>")
    causes = {
        other: "holds hello",
        cut: "is damaged",
        text: "is not a Debian package",
        tmp_path: "has no package of nodeagent",
    }
    for path, cause in causes.items():
        with pytest.raises(Refusal, match=f"{path}: {cause}"):
            Packages.find([path])


def test_a_file_that_nobody_named_is_taken_only_from_its_user(tmp_path, monkeypatch):
    ordinary, planted = build(tmp_path), build(tmp_path, STANDALONE)
    if os.getuid() == 0:
        os.chown(planted, 12345, 12345)
    else:
        monkeypatch.setattr(os, "getuid", lambda: 12345)
    assert [deb.path for deb in Packages.find([ordinary]).debs] == [ordinary]


def test_with_no_flag_this_versions_packages_in_the_clone_are_the_last_resort(
    tmp_path, monkeypatch
):
    dist, record = tmp_path / "my clone/dist", tmp_path / "site/nodeagent-1.dist-info"
    record.mkdir(parents=True)
    (record / "direct_url.json").write_text(
        json.dumps({"url": dist.parent.as_uri(), "dir_info": {}})
    )
    monkeypatch.syspath_prepend(record.parent)
    assert Packages.find([]) == Packages()
    current, _ = build(dist), build(dist, STANDALONE, "0.0.1")
    found = Packages.find([])
    assert ([deb.path for deb in found.debs], found.preferred) == ([current], False)


def test_a_head_that_was_upgraded_does_not_hand_out_its_old_packages(tmp_path, monkeypatch):
    monkeypatch.setattr(packages, "KEPT_FOLDER", tmp_path)
    build(tmp_path, version="0.0.1")
    assert Packages.kept() == Packages()
    current = build(tmp_path)
    assert Packages.kept().for_host((3, 11), "amd64").path == current
