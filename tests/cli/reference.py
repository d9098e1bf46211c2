"""Writes docs/commands.md from the commands' own help: `python -m tests.cli.reference`."""

import click

from pilot.cli.tree import pq
from tests.support import REPOSITORY

PAGE = REPOSITORY / "docs" / "commands.md"

_OPENING = """\
# Commands

This page is each command's `--help`; `python -m tests.cli.reference` writes it again.
[Jobs](jobs.md) explains the ideas, the exit codes and the JSON.
"""


def contexts(command=pq, name="pq", parent=None):
    """A context for every command and group, in the order of the help."""
    settings = command.context_settings | {"terminal_width": 96}
    context = click.Context(command, parent, name, **settings)
    yield context
    if isinstance(command, click.Group):
        for member in command.list_commands(context):
            yield from contexts(command.get_command(context, member), member, context)


def page():
    sections = (f"## {c.command_path}\n\n```text\n{c.get_help()}\n```\n" for c in contexts())
    return "\n".join([_OPENING, *sections])


if __name__ == "__main__":
    PAGE.write_text(page())
