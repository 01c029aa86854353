"""A command pays only for its own module."""

import pytest
from click.testing import CliRunner

from nodeagent.nodeagentctl import _MODULES, cli
from tests.client.test_connection import modules_after


@pytest.mark.parametrize("name", ["status", "exec", "cp", "apply", "doctor"])
def test_a_command_loads_no_other_commands_module(name):
    loaded = modules_after(
        f"from nodeagent.nodeagentctl import cli; cli.get_command(None, {name!r})"
    )
    with_commands = {f"nodeagent.{module}" for module in _MODULES.values()}
    assert loaded & with_commands == {f"nodeagent.{_MODULES[name]}"}


def test_every_command_answers_to_its_name():
    for name in _MODULES:
        assert CliRunner().invoke(cli, [name, "--help"]).output.startswith(f"Usage: cli {name} ")


@pytest.mark.parametrize("group", [[], ["ray"]])
def test_a_list_of_commands_cuts_no_summary_off(group):
    listed = CliRunner().invoke(cli, [*group, "--help"]).output.partition("Commands:")[2]
    assert "dashboard" in listed and "..." not in listed
