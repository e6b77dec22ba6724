"""Arguments and options that several commands share, and their parsers."""

import csv
import inspect
import os
from annotationlib import Format
from collections.abc import Callable
from datetime import date
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from nightscore.config.profiles import PROFILE_VARIABLE

if TYPE_CHECKING:
    from nightscore.config.formats import ReadSettings
    from nightscore.conversion.importers.options import ImportOptions


def create_date_option(name: str, help_text: str) -> Any:
    """Return an option called `name` that takes an ISO date."""
    return typer.Option(name, parser=_parse_date, metavar="YYYY-MM-DD", help=help_text)


def _parse_date(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a date. Write it as YYYY-MM-DD.") from None


def _select_profile(name: str | None) -> str | None:
    if name:  # as a variable, so that child processes use the same profile
        os.environ[PROFILE_VARIABLE] = name
    return name


ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="The model's name.")]
JobName = Annotated[str | None, typer.Argument(metavar="[JOB]", help="Default: every job.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show Spark's and MLflow's log output.")]
Profile = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        callback=_select_profile,
        help=f"Apply a profile from nightscore.yaml. Default: {PROFILE_VARIABLE}.",
    ),
]
RunDate = Annotated[date | None, create_date_option("--date", "Default: the last complete day.")]
Use = Annotated[
    list[str] | None,
    typer.Option(
        metavar="as-of|current|MODEL=N",
        help="Score with each day's champion, today's champion, or one version. Repeatable.",
    ),
]
ReadOptions = Annotated[
    list[str] | None,
    typer.Option(
        "--read", metavar="KEY=VALUE", help="An option for text files, as in encoding=cp1252."
    ),
]
_Features = Annotated[
    str | None,
    typer.Option(
        metavar="A,B,C", help="The feature names in training order, if the model stores none."
    ),
]
_Missing = Annotated[
    float | None,
    typer.Option(metavar="NUMBER", help="The number that meant a missing value in training."),
]
_Classes = Annotated[
    str | None, typer.Option(metavar="NO,YES", help="The labels of class 0, 1, and so on.")
]
_Levels = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="YAML or JSON with each category's levels, if the model has only codes.",
    ),
]
_Offset = Annotated[
    str | None,
    typer.Option(metavar="COL", help="The column that was the base margin in training."),
]
_Rounds = Annotated[
    Literal["best", "all"] | None,
    typer.Option(help="Use the rounds up to best_iteration, which is the default, or all rounds."),
]


def parse_read_settings(assignments: list[str] | None) -> ReadSettings | None:
    """Return the settings that the `--read KEY=VALUE` options in `assignments` give."""
    if not assignments:
        return None
    from nightscore.config.formats import ReadSettings
    from nightscore.config.parsing import apply_assignments, validate_settings

    return validate_settings(ReadSettings, apply_assignments({}, assignments), "--read")


def add_import_options(command: Callable[..., None]) -> Callable[..., None]:
    """Give `command` the import options, in place of its keyword-only parameter `options`.

    Typer has no option groups: it takes one option from each parameter of a signature.
    """
    group = _get_parameters(_parse_import_options)
    parameters = _get_parameters(command)
    index = [parameter.name for parameter in parameters].index("options")
    parameters[index : index + 1] = group

    @wraps(command)
    def run_command(**arguments: Any) -> None:
        raw_options = {parameter.name: arguments.pop(parameter.name) for parameter in group}
        command(**arguments, options=_parse_import_options(**raw_options))

    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


def _get_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    return list(signature.parameters.values())


def _parse_import_options(
    *,
    features: _Features = None,
    missing: _Missing = None,
    classes: _Classes = None,
    levels: _Levels = None,
    offset: _Offset = None,
    rounds: _Rounds = None,
) -> ImportOptions:
    from nightscore.conversion.importers.options import ImportOptions

    levels_by_feature = None
    if levels:  # the settings' parser is slow to import
        from nightscore.config.parsing import read_yaml

        levels_by_feature = read_yaml(levels)
    labels = _split_list(classes)
    are_integers = all(label.removeprefix("-").isdecimal() for label in labels)
    typed_labels = [*map(int, labels)] if are_integers else labels
    return ImportOptions(
        features=_split_list(features) or None,
        missing=missing,
        classes=typed_labels or None,
        levels=levels_by_feature,
        offset=offset,
        rounds=rounds,
    )


def _split_list(text: str | None) -> list[str]:
    rows = csv.reader((text or "").splitlines(), skipinitialspace=True)
    return [item for row in rows for item in row]
