"""The command line. Commands import their step when they run, so that `--help` is fast."""

from typing import Any

import typer
from typer.core import TyperGroup

from nightscore.cli import conversion, monitoring, operations, promotion, scoring, training
from nightscore.cli.common import apply_global_options, run_app

_SECTIONS = {
    "Set up and train": training.app,
    "Import and export models": conversion.app,
    "Promote": promotion.app,
    "Score": scoring.app,
    "Operate": operations.app,
    "Monitor and act": monitoring.app,
}


class _SectionedGroup(TyperGroup):
    """Lists the commands in `--help` by section."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, section in _SECTIONS.items():
            commands = typer.main.get_group(section).commands
            rows = [
                (name.ljust(width), item.get_short_help_str(99)) for name, item in commands.items()
            ]
            with formatter.section(title):
                formatter.write_dl(rows)


app = typer.Typer(
    cls=_SectionedGroup,
    callback=apply_global_options,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for section_app in _SECTIONS.values():
    app.add_typer(section_app)


def main() -> None:
    run_app(app, "nightscore")
