"""Starting more of our code on the Python that runs this."""

import sys


def own_python() -> tuple[str, str]:
    """Isolated if this one is, as the packages' commands are: a user's PYTHONPATH, PYTHONHOME or
    site must not reach a child either. The current folder is never searched."""
    return sys.executable, "-I" if sys.flags.isolated else "-P"
