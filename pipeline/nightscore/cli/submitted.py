"""The command lines of the files in jobs/, which spark-submit runs. Users' copies import these."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from nightscore.cli.common import run_app
from nightscore.cli.formatting import format_export_result
from nightscore.cli.options import Profile, Use
from nightscore.cli.scoring import ScoreDate, run_plan, run_score_command
from nightscore.config.project import load_project
from nightscore.context import Context

Root = Annotated[Path, typer.Option("--project", help="The project's directory.")]


def score(
    root: Root,
    day: ScoreDate = None,
    job: Annotated[str | None, typer.Option(help="Default: every job.")] = None,
    use: Use = None,
    plan: Annotated[
        Path | None, typer.Option(exists=True, help="A file of days and versions, from a DAG.")
    ] = None,
    profile: Profile = None,
) -> None:
    """Score one day, or the days of a plan."""
    from nightscore.steps.plan import ScoringPlan

    context = Context(load_project(root))
    if plan:
        run_plan(context, ScoringPlan.model_validate_json(plan.read_bytes()))
    else:
        run_score_command(context, job, day, use or [])


def convert(
    root: Root,
    model: Annotated[str, typer.Option()],
    version: Annotated[int, typer.Option()],
    profile: Profile = None,
) -> None:
    """Export a registered version, and verify that the export gives the same scores."""
    from nightscore.steps.export import export_version

    print(format_export_result(export_version(Context(load_project(root)), model, version)))


def run(command: Callable[..., None]) -> None:
    """Run `command`, which is `score` or `convert`, with this process's arguments."""
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.command()(command)
    run_app(app)
