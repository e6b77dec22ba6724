"""Commands that set up a project and train its models."""

from datetime import date
from pathlib import Path
from shlex import quote
from typing import TYPE_CHECKING, Annotated

import typer

from nightscore.cli import formatting
from nightscore.cli.common import (
    EXIT_ERROR,
    open_context,
    open_project,
    print_result,
    show_progress,
    start_log,
)
from nightscore.cli.options import (
    AsJson,
    ModelName,
    Profile,
    ReadOptions,
    Verbose,
    create_date_option,
    parse_read_settings,
)

if TYPE_CHECKING:
    from nightscore.context import Context

app = typer.Typer()

AsOfDate = Annotated[
    date | None,
    create_date_option("--date", "Use the data as of this day. Default: the latest with labels."),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting for this run. Repeatable."),
]


@app.command()
def init(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="The new project's directory.")],
    data: Annotated[str | None, typer.Option(metavar="PATH", help="A labeled table.")] = None,
    label: Annotated[str | None, typer.Option(metavar="COL", help="The column to predict.")] = None,
    name: Annotated[str | None, typer.Option(help="The model's name. Default: the label.")] = None,
    key: Annotated[
        str | None, typer.Option(metavar="COL", help="The column that identifies a row.")
    ] = None,
    read: ReadOptions = None,
    as_json: AsJson = False,
) -> None:
    """Create a project, with model settings inferred from a table."""
    from nightscore.scaffold.project import create_project

    result = create_project(
        directory, data, label, name=name, key=key, read=parse_read_settings(read)
    )
    summary = [
        f"Wrote {result.directory}, with the {result.task} model {result.model}.",
        *result.notes,
    ]
    commands = [
        f"cd {quote(str(directory))}",
        "nightscore check",
        f"nightscore train {result.model}",
    ]
    print_result(result, "\n  ".join(summary) + "\n  ".join(["\nNext:", *commands]), as_json)


@app.command()
def check(
    day: AsOfDate = None, profile: Profile = None, as_json: AsJson = False, verbose: Verbose = False
) -> None:
    """Check the settings, data and services, without changing anything."""
    from nightscore.config.project import load_project

    project = load_project()
    start_log(verbose)  # outside the project, which this command must not change
    from nightscore.context import Context
    from nightscore.steps.check import check_project

    diagnostics = list(check_project(Context(project), day))
    lines = [f"{item.level:<7}  {item.subject}: {item.message}" for item in diagnostics]
    print_result(diagnostics, "\n".join(lines), as_json)
    if any(item.level == "error" for item in diagnostics):
        raise typer.Exit(EXIT_ERROR)


@app.command()
def train(
    model: ModelName,
    day: AsOfDate = None,
    overrides: Overrides = None,
    register: Annotated[bool, typer.Option(help="With --no-register, only log the run.")] = True,
    profile: Profile = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Train a model, and register it as the challenger."""
    from nightscore.execution.partitioned.mpi import run_as_root

    with run_as_root() as is_root:
        if not is_root:
            return
        context = _open_context_with_overrides(verbose, model, overrides)
        from nightscore.steps.train import train_model, train_without_registering

        result = (train_model if register else train_without_registering)(context, model, day)
    sections = [
        formatting.format_train_result(result),
        *map(formatting.format_table, result.tables.values()),
        f"Plots and full tables: MLflow run {result.run_id}",
    ]
    print_result(result, "\n\n".join(sections), as_json)


@app.command()
def tune(
    model: ModelName,
    trials: Annotated[int, typer.Option(min=1, help="How many parameter sets to try.")] = 30,
    day: AsOfDate = None,
    overrides: Overrides = None,
    profile: Profile = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Search for better parameters, and print them as YAML."""
    context = _open_context_with_overrides(verbose, model, overrides)
    from nightscore.steps.tune import tune_model

    with show_progress(f"Tuning {model}", "trials") as on_progress:
        result = tune_model(context, model, trials, day, on_progress)
    print_result(result, formatting.format_tune_result(result), as_json)


@app.command()
def compare(
    refs: Annotated[
        list[str],
        typer.Argument(metavar="REF...", help="As in: churn; churn 2 3; churn@challenger other."),
    ],
    day: AsOfDate = None,
    profile: Profile = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Evaluate versions on rows that none of them trained on."""
    context = open_context(verbose)
    from nightscore.steps.compare import compare_versions

    result = compare_versions(context, refs, day)
    print_result(result, formatting.format_compare_result(result), as_json)


def _open_context_with_overrides(verbose: bool, model: str, overrides: list[str] | None) -> Context:
    project = open_project(verbose)
    from nightscore.config.overrides import apply_overrides
    from nightscore.context import Context

    return Context(apply_overrides(project, model, overrides or []))
