import pytest

from nodeagent.ray.file.rsync import Filter


@pytest.mark.parametrize(
    ("pattern", "left_out", "copied"),
    [
        ("*.pyc", "/a/b.pyc", "/a/b.pyc.txt"),
        ("/build", "/build", "/a/build"),
        ("a/b", "/x/a/b", "/xa/b"),
        ("a/*", "/a/b", "/a"),
        ("**/.git", "/.git", "/a.git"),
        ("**/.git/**", "/a/.git/b/c", "/a/.git"),
        ("log?", "/log1", "/log"),
        ("[!a-c]x", "/dx", "/bx"),
        ("[[:digit:]]", "/7", "/d"),
    ],
)
def test_a_pattern_matches_as_in_rsync(pattern, left_out, copied):
    rules = Filter.of([pattern], [])
    assert rules.excludes(left_out, is_folder=False)
    assert not rules.excludes(copied, is_folder=False)


def test_a_trailing_slash_matches_only_folders():
    rules = Filter.of(["data/"], [])
    assert [rules.excludes("/data", is_folder) for is_folder in (True, False)] == [True, False]


def test_the_first_match_wins():
    assert not Filter.of(["+ a.log", "*.log"], []).excludes("/a.log", False)
    assert Filter.of(["*.log", "+ a.log"], []).excludes("/a.log", False)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_ignore_file_is_anchored_to_its_folder_and_brings_nothing_back(tmp_path, encoding):
    (tmp_path / ".gitignore").write_bytes("/out\r\n#note\r\n*.log\r\n!a.log\r\n".encode(encoding))
    rules = Filter.of([], [".gitignore"]).entering(tmp_path, "/sub")
    names = ["/sub/out", "/sub/deep/out", "/sub/#note", "/sub/a.log"]
    assert [name for name in names if rules.excludes(name, False)] == ["/sub/out", "/sub/a.log"]
