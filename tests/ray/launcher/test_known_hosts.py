from dataclasses import replace

import asyncssh
import pytest

from nodeagent.ctl.progress import ProgressDisplay
from nodeagent.ray.launcher.config import destination_of
from nodeagent.ray.launcher.fault import HostFault
from nodeagent.ray.launcher.known_hosts import KnownHosts
from nodeagent.ray.launcher.questions import Questions

KEY, OTHER = (asyncssh.generate_private_key("ssh-ed25519").convert_to_public() for _ in range(2))
WORDS, OTHER_WORDS = (key.export_public_key().decode().strip() for key in (KEY, OTHER))


@pytest.fixture
def file(dot_ssh):
    return dot_ssh / "known_hosts"


@pytest.fixture
def gpu1(file):
    return replace(destination_of("gpu1"), known_hosts=(file,), batch=True)


def read(accept_new=False):
    return KnownHosts(accept_new, Questions(board := ProgressDisplay()), board)


@pytest.mark.parametrize(
    "text",
    [
        f"gpu1 {WORDS}",
        f"\ufeffgpu1 {WORDS}\r\n",
        f"  gpu0,gpu1\t{WORDS} caf\udce9\n",
        f"# old\nhalf a line\n|1|broken {WORDS}\ngpu1 {OTHER_WORDS}\ngpu? {WORDS}\n",
        f"GPU1 {WORDS}\n",
    ],
    ids=["plain", "windows", "list", "broken-lines", "capitals"],
)
def test_a_file_as_people_keep_it_vouches_for_the_host(file, gpu1, text):
    file.write_text(text, errors="surrogateescape")
    assert read().about(gpu1).trusts(KEY)
    assert not read().about(replace(gpu1, hostname="other")).trusts(KEY)


@pytest.mark.parametrize(
    ("text", "accept_new", "code"),
    [
        ("", False, "host_key_unknown"),
        (f"gpu*,!gpu1 {WORDS}\n", False, "host_key_unknown"),
        (f"gpu1 {OTHER_WORDS}\n", True, "host_key_changed"),
    ],
    ids=["unknown", "excepted", "changed"],
)
def test_a_key_that_is_refused_is_shown_and_not_recorded(file, gpu1, text, accept_new, code):
    file.write_text(text)
    with pytest.raises(HostFault) as caught:
        read(accept_new).admit(gpu1, KEY)
    assert caught.value.code == code and KEY.get_fingerprint() in caught.value.message
    assert file.read_text() == text


def test_a_revoked_key_is_not_trusted(file, gpu1):
    file.write_text(f"gpu1 {WORDS}\n@revoked * {WORDS} perdue en février\n")
    known = read().about(gpu1)
    assert known.revoked == [KEY] and not known.trusts(KEY)


@pytest.mark.parametrize("hashed", [False, True])
def test_an_accepted_key_gets_a_line_of_its_own(file, gpu1, hashed):
    file.write_text(f"gpu2 {OTHER_WORDS}")
    to = replace(gpu1, port=2222, hash_known_hosts=hashed, strictness="accept-new")
    read().admit(to, KEY)
    assert read().about(to).trusts(KEY) and not read().about(gpu1).trusts(KEY)
    assert read().about(replace(gpu1, hostname="gpu2")).trusts(OTHER)
    assert ("[gpu1]:2222 " in file.read_text()) != hashed


def test_a_host_is_asked_for_the_kind_of_key_that_is_known(file, gpu1):
    key = asyncssh.generate_private_key("ecdsa-sha2-nistp384")
    file.write_bytes(b"gpu1 " + key.export_public_key())
    assert read().about(gpu1).algorithms()[0] == "ecdsa-sha2-nistp384"
