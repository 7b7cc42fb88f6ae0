"""Commands that are imported only when they are named. All together would slow the start of each."""

from collections.abc import Callable, Mapping
from typing import Any

import typer
from typer.core import TyperGroup

type Command = Callable[..., None] | typer.Typer


def deferring(load: Callable[[str], Command], panels: Mapping[str, str | None]) -> type[TyperGroup]:
    """A class of group that has a further command for each name in `panels`, which says where the help lists it."""

    class Deferring(TyperGroup):
        def list_commands(self, ctx: Any) -> list[str]:
            return list(dict.fromkeys([*self.commands, *panels]))

        def get_command(self, ctx: Any, cmd_name: str) -> Any:
            known = cmd_name in self.list_commands(ctx)
            for name in [cmd_name] if known else panels:  # After a typo, Typer suggests one of those that are loaded.
                if name not in self.commands:
                    self.add_command(_built(name, load(name), panels[name]))
            return self.commands.get(cmd_name)

    return Deferring


def _built(name: str, command: Command, panel: str | None) -> Any:
    holder = typer.Typer(pretty_exceptions_enable=False)
    if isinstance(command, typer.Typer):
        holder.add_typer(command, name=name, rich_help_panel=panel)
    else:
        holder.command(name, rich_help_panel=panel)(command)
    return typer.main.get_group(holder).commands[name]
