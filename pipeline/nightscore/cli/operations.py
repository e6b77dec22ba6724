"""Commands that run and maintain the pipeline."""

import signal
from contextlib import suppress
from typing import Annotated

import typer

from nightscore.cli import formatting
from nightscore.cli.common import open_context, open_project, print_result, show_progress
from nightscore.cli.options import AsJson, JobName, Profile, RunDate, Verbose

app = typer.Typer()


@app.command()
def run(
    day: RunDate = None, profile: Profile = None, as_json: AsJson = False, verbose: Verbose = False
) -> None:
    """Train, export, promote, score and monitor one day, without Airflow."""
    context = open_context(verbose)
    from nightscore.steps.daily import run_daily_pipeline, to_step_document
    from nightscore.steps.failures import raise_failures

    results = []
    with show_progress("Scoring") as on_progress:
        for result in run_daily_pipeline(context, day, on_progress):
            results.append(result)
            if not as_json:
                print(formatting.format_step_result(result), flush=True)
    if as_json:
        print_result([*map(to_step_document, results)], "", as_json)
    raise_failures(results)


@app.command()
def up(
    airflow_port: Annotated[int, typer.Option(min=1, max=65535)] = 8080,
    mlflow_port: Annotated[int, typer.Option(min=1, max=65535)] = 5000,
    profile: Profile = None,
    verbose: Verbose = False,
) -> None:
    """Run Airflow and MLflow on this machine until Ctrl-C."""
    project = open_project(verbose)
    print("Starting Airflow and MLflow, which takes up to a minute.", flush=True)
    from nightscore.cli.local_services import USER, run_services

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number == signal.SIGINT or signal.getsignal(number) != signal.SIG_IGN:  # respect nohup
            signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), run_services(project, airflow_port, mlflow_port) as services:
        print(
            f"Airflow  {services.airflow_url}  user {USER}, password {services.password}\n"
            f"MLflow   {services.mlflow_url}\n"
            f"To start the schedule, unpause {project.settings.schedule.name}_daily in Airflow. "
            "Ctrl-C stops both.",
            flush=True,
        )
        services.supervise()
    print("Stopped.")


def _parse_keep(text: str) -> int:
    from nightscore.config.parsing import parse_days

    with suppress(ValueError):
        if day_count := parse_days(text):
            return day_count
    raise typer.BadParameter(f"{text!r} is not a number of days above 0. Write it as 90d.")


@app.command()
def prune(
    job: JobName = None,
    keep: Annotated[
        int | None,
        typer.Option(
            parser=_parse_keep, metavar="DAYS", help="Days to keep, such as 90d. Default: all."
        ),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", help="Delete what is listed.")] = False,
    profile: Profile = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """List old days and orphaned files, and delete them with --yes."""
    context = open_context(verbose)
    from nightscore.steps.prune import execute_pruning, plan_pruning

    plans = [plan_pruning(context, name, keep) for name in context.project.get_job_names(job)]
    print_result(plans, "\n".join(map(formatting.format_pruning_plan, plans)), as_json)
    for plan in plans if yes else ():
        execute_pruning(context, plan)
    if not as_json and any(plan.days or plan.orphans for plan in plans):
        print("Removed." if yes else "Nothing was removed. To do so, add --yes.")
