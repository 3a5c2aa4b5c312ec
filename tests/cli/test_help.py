"""The commands that convert, analyse, export and query explain each of their arguments."""

import pytest
import typer

from wdsproc.cli.main import app


def commands_under(command):
    inner = getattr(command, "commands", {}).values()
    return [command, *(found for subcommand in inner for found in commands_under(subcommand))]


@pytest.mark.parametrize("name", ["pack", "reshard", "fit", "goal", "dedup", "export", "query"])
def test_every_command_and_argument_has_help(name):
    for command in commands_under(typer.main.get_command(app).commands[name]):
        assert command.help.endswith("."), command.name
        for parameter in command.params:
            assert (parameter.help or "").endswith("."), (command.name, parameter.name)
