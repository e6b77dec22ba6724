"""Writes a new project, whose first model has settings inferred from the user's data."""

import json
import os
import re
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import nightscore
from nightscore.config.formats import ReadSettings
from nightscore.config.job import JobSettings
from nightscore.config.locations import Location
from nightscore.config.parsing import validate_settings
from nightscore.config.project import SETTINGS_FILE
from nightscore.dataset.days import InputTable
from nightscore.dataset.window import find_latest_day
from nightscore.errors import SettingsError, is_uri
from nightscore.scaffold.inference import InferredSettings, infer_settings
from nightscore.serialization import stored_as
from nightscore.tables.readers import open_source
from nightscore.tables.row_numbers import ROW_NUMBER

_PROJECT_TEMPLATE = """\
# Paths are relative to this file.
jobs:
  daily:
    # The rows to score. For a new table each day: "data/features/date={{date}}"
    input: {data}
    keys: [{key}] # copied to the scores unchanged
    models: [{name}]
    output: scores/daily
{read}
# tracking: http://localhost:5000 # default: MLFLOW_TRACKING_URI, else SQLite under .nightscore/
# spark: {{master: "local[4]"}} # default: the master of spark-submit, else all local cores
# schedule: {{cron: "0 2 * * *", timezone: UTC}}
"""
_MODEL_TEMPLATE = """\
algorithm: xgboost # or logistic_regression
data: {data}
label: {label}
task: {task} # binary, multiclass or regression
{inferred}
# holdout: 0.2 # validation rows for the metrics and the gate; for dated data also 14d
# window: 90d # for dated data: how many days to train on
# label_delay: 7d # for dated data: how long a label takes to become final
# categorical: [zip_code] # numbers that are codes
# missing: {{income: [-999]}} # values that mean "unknown"
# sample: {{max_rows: 1000000, negatives: 0.1}} # probabilities are corrected for the sampling
# threshold: 0.5 # adds the column {name}_label to the scores
# params: {{max_depth: 6}} # XGBoost's parameter names; `nightscore tune {name}` searches them
"""
_GITIGNORE = ".nightscore/\nscores/\n/report.html\n/top-*\n__pycache__/\n"
_PLACEHOLDER_LOCATION = "data/labeled/date={date}"
_MAX_NAME_LENGTH = 40


@dataclass(frozen=True)
class InitResult:
    """The created project, with `notes` on what was inferred."""

    model: str
    task: str
    key: str
    notes: list[str]
    directory: Path = stored_as("folder")


def create_project(
    directory: Path,
    data: str | None = None,
    label: str | None = None,
    *,
    name: str | None = None,
    key: str | None = None,
    read: ReadSettings | None = None,
) -> InitResult:
    """Create a project in `directory` with one model and one job. No existing file is replaced.

    `data` is a labeled table, relative to the working directory, and `read` says how to parse it.
    Without `data` and `label`, the files contain placeholders. The model's `name` defaults to the
    label's, and the job's `key` is inferred.
    """
    if (data is None) != (label is None):
        raise SettingsError("Give both --data and --label, or neither.")
    name = name or _derive_model_name(label or "")
    directory = directory.expanduser().resolve()
    job = {"input": data or _PLACEHOLDER_LOCATION, "keys": ["id"], "models": [name]}
    validate_settings(JobSettings, job | {"output": "scores"}, "init")
    model_file = f"models/{name}.yaml"
    files = _read_packaged_files()
    for path in (model_file, SETTINGS_FILE, *files):
        if (directory / path).exists():
            raise SettingsError(f"{directory / path} exists already. Choose another directory.")
    if data is None or label is None:
        settings = InferredSettings("label", key=key or "id")
        location = _PLACEHOLDER_LOCATION
        notes = [f"Put your own paths and columns in {SETTINGS_FILE} and {model_file}."]
    else:
        source = open_source(_resolve_latest_day(data), read, {label: None})
        settings = infer_settings(source, label, key)
        location = _rebase_location(data, directory)
        notes = _format_notes(settings)
    key = settings.key or ROW_NUMBER
    table = _to_yaml(location)
    if settings.date_column and "{date" not in location:
        table = f"{{path: {table}, date_column: {_to_yaml(settings.date_column)}}}"
    read_options = _merge_read_options(read, settings)
    read_line = f"read: {_to_yaml(read_options)}\n" if read_options else ""
    files[SETTINGS_FILE] = _PROJECT_TEMPLATE.format(
        data=table,
        key=_to_yaml(key),
        name=_to_yaml(name),
        read=f"    {read_line}" if read_line else "",
    )
    files[model_file] = _MODEL_TEMPLATE.format(
        data=table,
        label=_to_yaml(settings.label),
        task=settings.task,
        name=name,
        inferred=_format_inferred_settings(settings) + read_line,
    )
    if not (directory / ".gitignore").exists():
        files[".gitignore"] = _GITIGNORE
    _write_files(directory, files)
    return InitResult(name, settings.task, key, notes, directory)


def _derive_model_name(label: str) -> str:
    identifier = re.sub(r"\W+", "_", label, flags=re.ASCII).strip("_").lower()
    return identifier[:_MAX_NAME_LENGTH] or "model"


def _read_packaged_files() -> dict[str, str]:
    """Return the text of the DAG and job files, by path within a project."""
    package = Path(nightscore.__file__).parent
    # A wheel contains them inside the package, and a checkout at its top level.
    root = package / "_project" if (package / "_project").is_dir() else package.parent.parent
    return {
        f"{subdirectory}/{file.name}": file.read_text(encoding="utf-8")
        for subdirectory in ("dags", "jobs")
        for file in sorted((root / subdirectory).glob("*.py"))
    }


def _write_files(directory: Path, files: dict[str, str]) -> None:
    try:
        for path, text in files.items():
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            (directory / path).write_text(text, encoding="utf-8")
    except OSError as error:
        raise SettingsError(f"Cannot write {error.filename}: {error.strerror}.") from error


def _resolve_latest_day(data: str) -> str:
    location = Location(data, Path.cwd())
    today = date.today()
    return location.for_date(find_latest_day(InputTable(location, ReadSettings()), today) or today)


def _rebase_location(data: str, directory: Path) -> str:
    """Return `data` relative to `directory`, unless it is a URI or an absolute path outside it."""
    if is_uri(data):
        return data
    user_path = Path(data).expanduser()
    path = user_path.parent.resolve() / user_path.name
    if user_path.is_absolute() and not path.is_relative_to(directory):
        return str(path)
    return os.path.relpath(path, directory)


def _merge_read_options(read: ReadSettings | None, settings: InferredSettings) -> dict[str, Any]:
    options = read.model_dump(exclude_defaults=True) if read else {}
    options |= settings.read
    if settings.null_values:
        options["blank"] = [*options.get("blank", ()), *settings.null_values]
    return options


def _format_notes(settings: InferredSettings) -> list[str]:
    if settings.key is None:
        notes = [f"No column identifies a row, so scores are keyed by {ROW_NUMBER}, from 1."]
    else:
        notes = [f"The key is {settings.key!r}, which is excluded from the features."]
    if settings.date_column:
        notes.append(
            f"The date column is {settings.date_column!r}: training validates on the latest days, "
            "and `score` takes one day's rows. Set label_delay to the days that a label takes."
        )
    notes += [
        f"{name!r} contains dates. If it is the day that each row describes, write data and input "
        f"as {{path: ..., date_column: {_to_yaml(name)}}}."
        for name in settings.date_candidates
    ]
    notes += [f"Excluded {name!r}. {reason}" for name, reason in settings.excluded.items()]
    notes += [
        f"{name!r} repeats, and stays a feature. If it identifies the scored entity, list it under "
        f"`keys` in {SETTINGS_FILE}, so that no entity is in both training and holdout rows."
        for name in settings.repeated_identifiers
        if name != settings.key
    ]
    notes += [f"{value!r} is read as null, as in the label." for value in settings.null_values]
    if settings.positive is not None:
        notes.append(f"The positive class is {settings.positive!r}, the rarer label.")
    return notes


def _format_inferred_settings(settings: InferredSettings) -> str:
    lines = []
    if settings.positive is not None:
        positive = _to_yaml(settings.positive)
        lines.append(f"positive: {positive} # scores are this label's probability")
    comment = "# list here every column that is known only after the outcome"
    lines.append(f"exclude: {comment}" if settings.excluded else f"exclude: [] {comment}")
    lines += [f"  - {_to_yaml(name)} # {reason}" for name, reason in settings.excluded.items()]
    return "".join(f"{line}\n" for line in lines)


def _to_yaml(value: object) -> str:
    """Return `value` as JSON, which is valid YAML and keeps any name a string."""
    return json.dumps(value, ensure_ascii=not str(value).isprintable())
