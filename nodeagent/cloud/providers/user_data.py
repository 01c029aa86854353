"""The user data that has cloud-init authorize our public keys, beside whatever the file gives."""

import email.encoders
import gzip
import hashlib
import json
import shlex
from collections.abc import Sequence
from email.message import Message
from email.mime.multipart import MIMEMultipart
from email.mime.text import MIMEText

from nodeagent.cloud.records import CloudError

LIMIT_BYTES = 16384
# cloud-config's keys go to the image's default user, early. This is for any other `ssh_user`. It is
# named to run last, as the file's own scripts may be what makes that user.
_SCRIPT = """\
#!/bin/sh
runuser -u {user} -- sh -c '
umask 077 && mkdir -p ~/.ssh && cd ~/.ssh && touch authorized_keys || exit
while read -r key; do
    grep -qF -- "$key" authorized_keys || printf "\\n%s\\n" "$key" >> authorized_keys
done' <<'KEYS'
{keys}
KEYS
"""


def with_keys(theirs: str, user: str, keys: Sequence[str]) -> bytes:
    """The same arguments give the same bytes, as a launch that is tried again must send."""
    keys = [" ".join(key.split()[:2]) for key in keys]
    parts = [_their_part(theirs)] if theirs.strip() else []
    settings = MIMEText(f"#cloud-config\nssh_authorized_keys: {json.dumps(keys)}\n", "cloud-config")
    settings["Merge-Type"] = "list(append)+dict(no_replace,recurse_list)+str()"
    script = MIMEText(_SCRIPT.format(user=shlex.quote(user), keys="\n".join(keys)), "x-shellscript")
    script.add_header("Content-Disposition", "attachment", filename="zz-nodeagent-keys")
    boundary = hashlib.sha256(theirs.encode()).hexdigest()[:32]
    data = MIMEMultipart("mixed", boundary, [*parts, settings, script]).as_bytes()
    if len(data) > LIMIT_BYTES:
        data = gzip.compress(data, mtime=0)
    if len(data) > LIMIT_BYTES:
        raise CloudError(
            "bad_cloud_file",
            f"With the cluster's public keys, `UserData` is {len(data)} bytes even when "
            f"compressed, and EC2 takes {LIMIT_BYTES}.",
        )
    return data


def _their_part(text: str) -> Message:
    if "mime-version:" in text[:4096].lower():  # As cloud-init tells.
        message = email.message_from_bytes(text.encode())
        for part in message.walk():
            data = part.get_payload(decode=True)
            if isinstance(data, bytes) and not data.isascii():  # cloud-init would drop it.
                del part["Content-Transfer-Encoding"]
                part.set_payload(data)
                email.encoders.encode_base64(part)
                part.set_param("charset", "utf-8")
        if "Content-Type" in message:
            return message
    return MIMEText(text)  # cloud-init takes a plain part for what its first line says.
