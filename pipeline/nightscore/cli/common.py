"""What every command does: open the project, log, report progress, print, and exit."""

import atexit
import gc
import json
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nightscore import __version__, logs
from nightscore.cli.options import Profile
from nightscore.errors import (
    NightscoreError,
    NightscoreWarning,
    PublishBlockedError,
    redact_secrets,
)
from nightscore.serialization import to_document

if TYPE_CHECKING:
    from nightscore.config.project import Project
    from nightscore.context import Context

_GC_THRESHOLDS = (200_000, 20, 100)
EXIT_ERROR = 1
EXIT_REJECTED = 3
EXIT_BLOCKED = 4


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"nightscore {__version__}")
        raise typer.Exit


def apply_global_options(
    project: Annotated[
        Path | None,
        typer.Option(help="The project's directory. Default: this one, or the nearest above it."),
    ] = None,
    profile: Profile = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train on one machine, score hundreds of millions of rows on Spark, every day."""
    if project:
        os.environ["NIGHTSCORE_PROJECT"] = str(project.resolve())


def open_project(verbose: bool) -> Project:
    """Load the project, and send log output to its log file unless `verbose` is set."""
    from nightscore.config.project import load_project

    project = load_project()
    start_log(verbose, project.state_directory)
    return project


def open_context(verbose: bool) -> Context:
    """Return the command's context. Call this before importing a step, so that imports log too."""
    project = open_project(verbose)
    from nightscore.context import Context

    return Context(project)


def start_log(verbose: bool, state_directory: Path | None = None) -> None:
    """Log to a file in `state_directory`, by default the user's, unless `verbose` is set."""
    if verbose:
        return
    if state_directory is None:
        state_home = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
        state_directory = Path(state_home, "nightscore")
    logs.log_to_file(state_directory / "logs" / f"{date.today()}.log")
    log_warning = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *location: Any) -> None:
        if issubclass(category, NightscoreWarning):
            print(f"Note: {message}", file=sys.stderr)
        log_warning(message, category, *location)

    warnings.showwarning = show_warning  # type: ignore[assignment]


def print_result(result: Any, text: str, as_json: bool) -> None:
    """Print `result` as JSON if `as_json` is set, and otherwise `text`."""
    print(json.dumps(to_document(result), indent=2, default=str) if as_json else text, flush=True)


def tune_garbage_collector() -> None:
    """Collect less often, and not at exit. Imports and models create millions of live objects."""
    gc.set_threshold(*_GC_THRESHOLDS)
    atexit.register(gc.freeze)


def run_app(app: typer.Typer, name: str | None = None) -> None:
    """Run `app`. An error that the user can fix prints one message, with no traceback."""
    tune_garbage_collector()
    try:
        app(prog_name=name)
    except NightscoreError as error:
        is_blocked = isinstance(error, PublishBlockedError)
        prefix = "Blocked" if is_blocked else "Error"
        print(f"{prefix}: {redact_secrets(str(error))}", file=sys.stderr)
        sys.exit(EXIT_BLOCKED if is_blocked else EXIT_ERROR)


@contextmanager
def show_progress(title: str, unit: str = "tasks") -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that draws a bar on a terminal, or else prints a line for each tenth."""
    bar = None
    last_tenth = 0

    def update_progress(completed: int, total: int) -> None:
        nonlocal bar, last_tenth
        if sys.stderr.isatty():
            bar = bar or _start_progress_bar(title)
            bar.update(bar.task_ids[0], completed=completed, total=total)
        elif completed and (tenth := 10 * completed // total) != last_tenth:
            last_tenth = tenth
            print(f"{title}: {completed} of {total} {unit}", file=sys.stderr, flush=True)

    try:
        yield update_progress
    finally:
        if bar:
            bar.stop()


def _start_progress_bar(title: str) -> Any:
    from rich.console import Console
    from rich.progress import Progress

    bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
    bar.add_task(title)
    bar.start()
    return bar
