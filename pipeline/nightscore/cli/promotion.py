"""Commands that change a model's champion, and list its changes."""

from datetime import date
from typing import Annotated

import typer

from nightscore.cli import formatting
from nightscore.cli.common import EXIT_REJECTED, open_context, print_result
from nightscore.cli.options import AsJson, ModelName, Profile, Verbose, create_date_option

app = typer.Typer()


@app.command()
def promote(
    model: ModelName,
    version: Annotated[int | None, typer.Option(min=1, help="Default: the challenger.")] = None,
    day: Annotated[date | None, create_date_option("--date", "The effective date.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Skip the gate.")] = False,
    profile: Profile = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Run the gate, and make the version the champion if it passes."""
    context = open_context(verbose)
    from nightscore.steps.promote import promote_version

    decision = promote_version(context, model, version_number=version, day=day, force=force)
    print_result(decision, formatting.format_decision(decision), as_json)
    if not decision.promoted:
        raise typer.Exit(EXIT_REJECTED)


@app.command()
def rollback(
    model: ModelName,
    day: Annotated[
        date | None,
        create_date_option("--date", "The effective date. Default: the next day to be scored."),
    ] = None,
    reason: Annotated[str | None, typer.Option(help="The reason, for the history.")] = None,
    profile: Profile = None,
    as_json: AsJson = False,
    verbose: Verbose = False,
) -> None:
    """Restore the previous champion."""
    context = open_context(verbose)
    from nightscore.steps.promote import roll_back_champion

    result = roll_back_champion(context, model, day=day, reason=reason)
    text = (
        f"{model}: withdrew version {result.withdrawn}; "
        f"version {result.champion} is the champion from {result.effective_date}\n"
        "  Published days are unchanged. To rescore some, run "
        f"`nightscore backfill --from D --to D --use {model}={result.champion}`."
    )
    print_result(result, text, as_json)


@app.command()
def history(
    model: ModelName, profile: Profile = None, as_json: AsJson = False, verbose: Verbose = False
) -> None:
    """List every change of a model's champion."""
    context = open_context(verbose)
    from nightscore.steps.status import list_promotions

    entries = list_promotions(context, model)
    lines = [
        f"From {entry.effective_date}: v{entry.version}, {entry.action} at {entry.timestamp} "
        f"by {entry.user}: {entry.reason}"
        for entry in entries
    ]
    print_result(entries, "\n".join(lines) or f"No champion of {model} is recorded yet.", as_json)
