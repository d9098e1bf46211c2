"""`pq completion`."""

import click
from click.shell_completion import get_completion_class

from pilot.cli.base import command


@command('eval "$(pq completion bash)"', "pq completion fish > ~/.config/fish/completions/pq.fish")
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def completion(shell: str) -> None:
    """Print the script that completes pq's commands and options."""
    completer = get_completion_class(shell)
    assert completer is not None
    root = click.get_current_context().find_root().command
    print(completer(root, {}, "pq", "_PQ_COMPLETE").source())
