"""Ray's commands in nodeagentctl."""
