"""Commands that score."""

from datetime import date
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from nightscore.cli import formatting
from nightscore.cli.common import open_context, print_result, show_progress, start_log
from nightscore.cli.options import (
    AsJson,
    JobName,
    Profile,
    ReadOptions,
    Use,
    Verbose,
    add_import_options,
    create_date_option,
    parse_read_settings,
)
from nightscore.errors import PublishBlockedError

if TYPE_CHECKING:
    from nightscore.context import Context
    from nightscore.conversion.importers.options import ImportOptions
    from nightscore.steps.plan import ScoringPlan
    from nightscore.steps.score import JobResult

app = typer.Typer()

ScoreDate = Annotated[
    date | None,
    create_date_option(
        "--date",
        "Score this day, with its champions. Default: the last complete day, with today's.",
    ),
]


@app.command()
def score(
    job: JobName = None,
    day: ScoreDate = None,
    use: Use = None,
    profile: Profile = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Score one day, check it, and publish it."""
    run_score_command(open_context(verbose), job, day, use or [], as_json)


@app.command()
def backfill(
    first_day: Annotated[date, create_date_option("--from", "The first day.")],
    last_day: Annotated[date, create_date_option("--to", "The last day, inclusive.")],
    job: JobName = None,
    use: Use = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Also score days that are up to date.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the days.")] = False,
    profile: Profile = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Score a range of past days, without training or promoting."""
    context = open_context(verbose)
    from nightscore.steps.backfill import plan_backfill

    plan = plan_backfill(context, job, first_day, last_day, use=use or (), overwrite=overwrite)
    try:
        run_plan(context, plan, dry_run=dry_run, deliver=True, as_json=as_json)
    except PublishBlockedError:
        raise PublishBlockedError("Each blocked day is listed above, with its reason.") from None


@app.command()
def release(
    day: Annotated[date, create_date_option("--date", "The blocked day.")],
    job: JobName = None,
    profile: Profile = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Publish a day that a check has blocked."""
    context = open_context(verbose)
    from nightscore.steps.score import release_jobs

    with show_progress("Scoring") as on_progress:
        results = release_jobs(context, job, day, on_progress)
    _print_score_results(results, as_json)


@app.command()
def deliver(
    job: JobName = None,
    day: Annotated[
        date | None, create_date_option("--date", "One day. Default: the latest published day.")
    ] = None,
    first_day: Annotated[date | None, create_date_option("--from", "The first of several.")] = None,
    last_day: Annotated[date | None, create_date_option("--to", "The last, inclusive.")] = None,
    profile: Profile = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Copy published days to the job's Postgres table again."""
    context = open_context(verbose)
    from nightscore.steps.deliver import DeliveryResult, deliver_range
    from nightscore.steps.failures import raise_failures

    results = deliver_range(context, job, first_day, last_day, day=day)
    delivered = [result for result in results if isinstance(result, DeliveryResult)]
    if delivered or as_json:
        print_result(delivered, "\n".join(map(str, delivered)), as_json)
    raise_failures(results)


@app.command()
@add_import_options
def predict(
    models: Annotated[
        list[str],
        typer.Option("--model", metavar="REF", help="A registered model, or a path. Repeatable."),
    ],
    location: Annotated[str, typer.Option("--input", metavar="PATH", help="A file or directory.")],
    keys: Annotated[
        list[str], typer.Option("--key", metavar="COL", help="A column to keep. Repeatable.")
    ],
    output: Annotated[str, typer.Option(metavar="DIR", help="The directory for the scores.")],
    executor: Annotated[
        Literal["auto", "local", "spark"],
        typer.Option(help="With auto, local threads unless a Spark cluster is configured."),
    ] = "auto",
    reasons: Annotated[
        int, typer.Option(help="Add this many columns that raise each row's score most.")
    ] = 0,
    read: ReadOptions = None,
    *,
    options: ImportOptions,
    profile: Profile = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Score any table with any models, without a project."""
    start_log(verbose)
    from nightscore.execution.factory import create_executor
    from nightscore.steps.predict import predict_to_directory

    with show_progress("Scoring") as on_progress:
        result = predict_to_directory(
            models,
            location,
            keys,
            output,
            executor=create_executor(executor),
            options=options,
            read=parse_read_settings(read),
            reason_count=reasons,
            on_progress=on_progress,
        )
    print_result(result, formatting.format_score_result(result), as_json)


def run_score_command(
    context: Context, job: str | None, day: date | None, use: list[str], as_json: bool = False
) -> None:
    """Score `day` of `job`, or of every job, with the versions that `use` selects, and print."""
    from nightscore.steps.score import score_jobs

    with show_progress("Scoring") as on_progress:
        results = score_jobs(context, job, day, use=use, on_progress=on_progress)
    _print_score_results(results, as_json)


def run_plan(
    context: Context,
    plan: ScoringPlan,
    *,
    dry_run: bool = False,
    deliver: bool = False,
    as_json: bool = False,
) -> None:
    """Execute `plan` unless `dry_run` is set, print each day, and `deliver` the scored ones."""
    from nightscore.steps.score import deliver_scored_days, execute_plan, raise_failed_days

    days = []
    with show_progress("Scoring") as on_progress:
        for day in plan.days if dry_run else execute_plan(context, plan, on_progress):
            days.append(day)
            if not as_json:
                print(day, flush=True)
    documents = [day.to_result() for day in days]
    print_result(documents, formatting.format_day_counts(days, dry_run), as_json)
    deliveries = deliver_scored_days(context, days) if deliver else []
    _print_deliveries(deliveries, as_json)
    raise_failed_days(days, deliveries)


def _print_score_results(results: list[JobResult], as_json: bool) -> None:
    from nightscore.scoring.job import ScoreResult
    from nightscore.steps.failures import raise_failures

    scored = [result for result in results if isinstance(result, ScoreResult)]
    if scored or as_json:
        print_result(scored, "\n".join(map(formatting.format_score_result, scored)), as_json)
    _print_deliveries(results, as_json)
    raise_failures(results)


def _print_deliveries(results: list[JobResult], as_json: bool) -> None:
    from nightscore.steps.deliver import DeliveryResult

    for result in results:
        if isinstance(result, DeliveryResult) and not as_json:
            print(result, flush=True)
