"""The clock that every timeout and lease is measured on."""

import sys
import time

if sys.platform == "linux":
    _WITH_SUSPENSION = time.CLOCK_BOOTTIME
else:
    _WITH_SUSPENSION = time.CLOCK_MONOTONIC  # On macOS it goes on during sleep.


def now() -> float:
    """Seconds since boot. Unlike CLOCK_MONOTONIC it counts suspension, so a lease cannot hide."""
    return time.clock_gettime(_WITH_SUSPENSION)
