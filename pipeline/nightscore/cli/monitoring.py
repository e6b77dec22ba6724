"""Commands that report on the published scores, and select rows from them."""

from datetime import date
from pathlib import Path
from typing import Annotated

import typer

from nightscore.cli import formatting
from nightscore.cli.common import open_context, print_result, show_progress
from nightscore.cli.options import (
    AsJson,
    JobName,
    ModelName,
    Profile,
    RunDate,
    Verbose,
    create_date_option,
)

app = typer.Typer()


@app.command()
def status(
    days: Annotated[int, typer.Option(min=1, help="How many recent days to list.")] = 7,
    profile: Profile = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Show the champions, the published days, the gaps and the alerts."""
    context = open_context(verbose)
    from nightscore.steps.status import get_status

    result = get_status(context, days)
    print_result(result, formatting.format_status(result), as_json)


@app.command()
def monitor(
    job: JobName = None,
    day: RunDate = None,
    since: Annotated[
        date | None, create_date_option("--from", "The first day to measure. Default: the last 30.")
    ] = None,
    profile: Profile = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Measure published scores against matured labels, and list alerts."""
    context = open_context(verbose)
    from nightscore.steps.monitor import LOOKBACK_DAY_COUNT
    from nightscore.steps.monitor_jobs import monitor_jobs

    day = day or context.project.settings.schedule.get_last_complete_day()
    result = monitor_jobs(context, job, day, since)
    lines = [*map(str, [*result.measured, *result.unmeasured])]
    if not lines:
        hint = f" That is of the last {LOOKBACK_DAY_COUNT} days; for earlier ones, give --from."
        lines = [f"No published day has new labels that matured by {day}.{'' if since else hint}"]
    print_result(result, "\n".join(lines + [f"Alert: {alert}" for alert in result.alerts]), as_json)


@app.command()
def report(
    day: RunDate = None,
    output_path: Annotated[
        Path | None,
        typer.Option("--out", metavar="FILE", help="Default: report.html in the project."),
    ] = None,
    days: Annotated[int, typer.Option(min=1, max=3660, help="How many days to chart.")] = 365,
    profile: Profile = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Write an HTML page on the day's health and the recent trends."""
    context = open_context(verbose)
    from nightscore.steps.report import write_report

    result = write_report(context, output_path or context.project.root / "report.html", day, days)
    lines = [f"{result.date}: {result.verdict}", *map(str, result.alerts)]
    print_result(result, "\n  ".join(lines) + f"\nWrote {result.path}", as_json)


@app.command()
def top(
    model: ModelName,
    day: Annotated[
        date | None, create_date_option("--date", "Default: the latest published day.")
    ] = None,
    count: Annotated[int | None, typer.Option("--n", min=1, help="The number of rows.")] = None,
    percent: Annotated[
        float | None, typer.Option(help="The percentage of rows, rounded up, instead of --n.")
    ] = None,
    output_path: Annotated[
        Path | None,
        typer.Option(
            "--out",
            metavar="FILE",
            help="A .parquet or .csv file. Default: top-MODEL-DATE.parquet.",
        ),
    ] = None,
    reasons: Annotated[
        int, typer.Option(min=0, help="Add this many features that raise each row's score most.")
    ] = 0,
    label: Annotated[
        str | None, typer.Option("--class", help="The class to rank by, for a multiclass model.")
    ] = None,
    exclude: Annotated[
        str | None, typer.Option(metavar="FILE", help="A table of keys to leave out.")
    ] = None,
    control: Annotated[
        float | None,
        typer.Option(metavar="FRACTION", help="Mark this fraction of keys as `is_control`."),
    ] = None,
    job: Annotated[str | None, typer.Option(help="The job, if several score the model.")] = None,
    profile: Profile = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Write the highest-scoring rows of a published day."""
    context = open_context(verbose)
    from nightscore.steps.top import write_top_rows

    with show_progress("Computing reasons", "rows") as on_progress:
        result = write_top_rows(
            context,
            model,
            output_path,
            day=day,
            job=job,
            count=count,
            percent=percent,
            label=label,
            reason_count=reasons,
            exclude=exclude,
            control_fraction=control,
            on_progress=on_progress,
        )
    lines = [
        f"Wrote {result.row_count:,} of {result.total_row_count:,} rows to {result.output_path}",
        f"{model} v{result.version} on {result.date}, down to a score of {result.lowest_score:.6g}",
        *(
            f"{value_count:,} values of {name!r} got a leading ', so that no spreadsheet runs them."
            for name, value_count in result.escaped_counts.items()
        ),
    ]
    if result.duplicate_count:
        lines.append(f"Skipped {result.duplicate_count:,} duplicated rows.")
    if exclude:
        lines.append(f"Skipped {result.excluded_count:,} rows that --exclude lists.")
    if result.control_count is not None:
        lines.append(f"{result.control_count:,} rows are in the control group (is_control).")
    print_result(result, "\n  ".join(lines), as_json)
