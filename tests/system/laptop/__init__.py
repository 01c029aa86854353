"""Work from a machine with no agent, through real sshd."""
