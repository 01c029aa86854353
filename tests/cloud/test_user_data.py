"""The file's own UserData reaches cloud-init unchanged, beside our keys."""

import email
import gzip

import pytest
import yaml

from nodeagent.cloud.providers.user_data import LIMIT_BYTES, with_keys

KEYS = ["ssh-rsa AAAA1 me@laptop", "ssh-ed25519 AAAA2"]
SCRIPT = "#!/bin/sh\necho größe"
SETTINGS = "#cloud-config\nssh_authorized_keys: [ssh-rsa THEIRS]"
MULTIPART = (
    'Content-Type: multipart/mixed; boundary="//"\nMIME-Version: 1.0\n\n'
    f"--//\nContent-Type: text/cloud-config\n\n{SETTINGS}\n"
    f"--//\nContent-Type: text/x-shellscript\n\n{SCRIPT}\n--//--\n"
)


def parts_of(data):
    leaves = [part for part in email.message_from_bytes(data).walk() if not part.is_multipart()]
    return [part.get_payload(decode=True).decode() for part in leaves]


@pytest.mark.parametrize(
    ("given", "theirs"),
    [("", []), (SCRIPT, [SCRIPT]), (SETTINGS, [SETTINGS]), (MULTIPART, [SETTINGS, SCRIPT])],
)
def test_their_parts_come_first_and_ours_add_the_keys(given, theirs):
    data = with_keys(given, "ubuntu", KEYS)
    *first, settings, script = parts_of(data)
    assert first == theirs
    assert yaml.safe_load(settings) == {"ssh_authorized_keys": ["ssh-rsa AAAA1", KEYS[1]]}
    assert "runuser -u ubuntu" in script
    assert data.isascii(), "cloud-init drops a part that has raw UTF-8"
    assert data == with_keys(given, "ubuntu", KEYS), "a client token needs the same request"


def test_what_fitted_without_the_keys_is_compressed():
    given = SCRIPT + "\ntrue" * 3200
    data = with_keys(given, "ubuntu", KEYS)
    assert len(data) < LIMIT_BYTES and parts_of(gzip.decompress(data))[0] == given
