"""What commands are made of: help with examples, `--json`, and groups that load on demand."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any

import click

from pilot.model.errors import did_you_mean

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def examples(*lines: str) -> str:
    """An epilog that click leaves unwrapped."""
    title = "Example:" if len(lines) == 1 else "Examples:"
    return "\n".join(["\b", title, *(f"  {line}" for line in lines)])


def command(*example_lines: str, **settings: Any) -> Callable[[Callable[..., Any]], click.Command]:
    """`click.command`, with examples at the end of its help."""
    return click.command(epilog=examples(*example_lines), **settings)


class LazyGroup(click.Group):
    """Imports only the command that runs, since engines call `pq` in loops."""

    def __init__(
        self, name: str, members: Mapping[str, str | click.Command], **settings: Any
    ) -> None:
        """`members` maps each name to a command, or to its `MODULE:ATTRIBUTE` in `commands`."""
        super().__init__(name, **settings)
        self.members = members

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if not args and not ctx.resilient_parsing:
            ctx.fail(ctx.get_help())  # before 8.2, click would count this as success
        return super().parse_args(ctx, args)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.members)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        member = self.members.get(cmd_name)
        if not isinstance(member, str):
            return member
        module, attribute = member.split(":")
        found: click.Command = getattr(
            importlib.import_module(f"pilot.cli.commands.{module}"), attribute
        )
        return found

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name = args[0]
        if name not in self.members and not name.startswith("-") and not ctx.resilient_parsing:
            ctx.fail(f"No such command '{name}'.{did_you_mean(name, self.members)}")
        return super().resolve_command(ctx, args)
