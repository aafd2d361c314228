"""`gpuctl help`."""

from typing import Annotated, Any

import typer

from gpuctl import terminal
from gpuctl.protocol.wire import Refusal


def _verbs(context: typer.Context) -> list[str]:
    group: Any = context.find_root().command
    return list(group.commands)


def help_(
    context: typer.Context,
    words: Annotated[list[str] | None, typer.Argument(metavar="[COMMAND]", autocompletion=_verbs)] = None,
) -> None:
    """Describe a command and its options, or list the commands.

    \b
    gpuctl help submit
    """
    about: Any = context.find_root()
    for word in words or ():
        command = getattr(about.command, "commands", {}).get(word)
        if command is None:
            what = f"cannot describe `{about.command_path} {word}`: there is no such command"
            raise Refusal(what, "list the commands with `gpuctl help`", "usage")
        about = typer.Context(command, parent=about, info_name=word)
    terminal.emit(about.get_help() + "\n")
