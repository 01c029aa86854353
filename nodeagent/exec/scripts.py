"""Commands that were written as one string of shell syntax."""

from dataclasses import replace

from nodeagent.model.launch import Launch

_BASH_OR_ELSE_SH = ("/bin/sh", "-c", 'exec "$(command -v bash || echo /bin/sh)" "$@"', "sh")
"""People write what they type, which is bash. Only the host or the image knows if it has one."""


def with_shells(launch: Launch) -> Launch:
    if launch.script:
        launch = replace(launch, command=_in_shell(launch.command[-1]))
    if (health := launch.health) and health.script:
        launch = replace(launch, health=replace(health, command=_in_shell(health.command[-1])))
    return launch


def _in_shell(script: str) -> tuple[str, ...]:
    """Of several lines, the first that fails ends the script."""
    return (*_BASH_OR_ELSE_SH, "-ec" if "\n" in script else "-c", script)
