"""Reaching a cluster.yaml's hosts from a machine that has no agent."""

import warnings

# asyncssh names ciphers that newer versions of cryptography warn about, which no user can mend.
warnings.filterwarnings("ignore", module=r"asyncssh\.")
