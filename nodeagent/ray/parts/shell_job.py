"""The job of `ray attach`. It lasts as long as the relay that runs beside it.

The relay holds a pipe of this process open. So the job ends however the relay does, and nothing
depends on a last word from `ray attach`, which may have been killed.
"""

import os
import select

from nodeagent.own_python import own_python
from nodeagent.ray.attachment import offer

RELAY_COMES_WITHIN = 60.0


def hold() -> int:
    out, into = os.pipe()
    relay = (*own_python(), "-m", f"{__package__}.shell_relay")
    print(offer([*relay, f"/proc/{os.getpid()}/fd/{into}"]), flush=True)
    if not select.select([out], [], [], RELAY_COMES_WITHIN)[0]:
        print(f"nodeagent: no one has attached within {RELAY_COMES_WITHIN:g} s.", flush=True)
        return 1
    os.close(into)
    while os.read(out, 1):
        pass
    return 0
