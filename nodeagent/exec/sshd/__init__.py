"""OpenSSH's server as a command beside a task, speaking on its standard input and output."""
