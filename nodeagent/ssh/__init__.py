"""Running commands on other hosts through OpenSSH's own client."""
