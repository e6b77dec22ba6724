"""Writes an audience: the highest-scoring rows of a published day, optionally with reasons."""

import re
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from math import ceil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nightscore.config.inputs import to_table_input
from nightscore.config.locations import Location
from nightscore.config.project import Project
from nightscore.context import Context
from nightscore.errors import DataError, SettingsError, format_values, redact_secrets, suggest_name
from nightscore.execution.base import ProgressCallback
from nightscore.model_refs import resolve_models
from nightscore.scoring.audience import SuppressionList, assign_control_group
from nightscore.scoring.batch import get_proba_column
from nightscore.scoring.input_lookup import find_input_rows
from nightscore.scoring.reasons import ReasonBuilder
from nightscore.scoring.top_k import TopKSelector
from nightscore.serialization import stored_as
from nightscore.tables.csv_export import write_csv
from nightscore.tables.files import get_local_path, translate_write_errors, write_atomically
from nightscore.tables.keys import KeyNormalizer
from nightscore.tables.manifest import Manifest, ModelEntry, hash_manifest
from nightscore.tables.readers import get_column_types, get_population_types, open_input
from nightscore.tables.sinks.base import Sink
from nightscore.tables.splits import get_schema

MAX_ROWS = 50_000_000
MAX_ROWS_WITH_REASONS = 2_000_000  # the driver keeps all their features in memory


@dataclass(frozen=True)
class TopResult:
    model: str
    version: int
    date: date
    row_count: int = stored_as("rows")
    total_row_count: int = stored_as("of_rows")
    lowest_score: float = stored_as("lowest_score")
    output_path: Path = stored_as("file")
    # By column, the CSV fields that were prefixed with an apostrophe.
    escaped_counts: dict[str, int] = stored_as("marked")
    # Rows that rank above the end of the audience, and were skipped.
    duplicate_count: int = stored_as("duplicates")
    excluded_count: int = stored_as("excluded")
    control_count: int | None = stored_as("control")


def write_top_rows(
    context: Context,
    name: str,
    output_path: Path | None = None,
    *,
    day: date | None = None,
    job: str | None = None,
    count: int | None = None,
    percent: float | None = None,
    label: str | None = None,
    reason_count: int = 0,
    exclude: str | None = None,
    control_fraction: float | None = None,
    on_progress: ProgressCallback | None = None,
) -> TopResult:
    """Write the `count` or `percent` highest-scoring rows of the model `name` to `output_path`.

    `day` defaults to the newest published day, and `job` to the only job that scores the model.
    `label` is the class to rank by, for a multiclass model. `reason_count` adds that many reasons
    to each row, and `on_progress` receives the count of rows explained. `exclude` is the location
    of a table of keys to skip. `control_fraction` of all keys are marked in a column `is_control`.
    """
    job = _find_job(context.project, name, job)
    if output_path and output_path.suffix.lower() not in (".parquet", ".csv"):
        raise SettingsError(
            f"Cannot infer the format of --out {output_path}. End its name in .parquet or .csv."
        )
    if control_fraction is not None and not 0 < control_fraction < 1:
        raise SettingsError(
            f"--control is {control_fraction}. Give a fraction between 0 and 1, such as 0.1."
        )
    _check_selection(count, percent)
    sink = context.open_sink(job)
    day, manifest = _find_published_day(sink, job, name, day)
    model_entry = manifest["models"][name]
    output_path = output_path or Path(f"top-{name}-{day}.parquet")
    _check_outside_tables(context.project, output_path, day)
    class_index = _get_class_index(name, model_entry, label)
    score_column = name if class_index is None else get_proba_column(name)
    selector = TopKSelector(manifest["keys"], manifest["passthrough"], score_column, class_index)
    suppressed = SuppressionList.from_location(exclude, manifest["keys"]) if exclude else None
    rows = sink.open_day(day)
    histogram = selector.build_histogram(context.executor, rows)
    scored_count = int(histogram.sum())
    if not scored_count:
        raise DataError(f"No row of {job} {day} has a score from {name}. Score the day again.")
    count = _compute_row_count(scored_count, count, percent, reason_count)
    selection = selector.select_rows(
        context.executor, rows, histogram, count, suppressed.find_matches if suppressed else None
    )
    table = selection.table
    if hash_manifest(sink.read_manifest(day)) != hash_manifest(manifest):
        raise DataError(f"{job} {day} was published again while it was read. Run this again.")
    if not len(table):
        raise DataError(f"--exclude lists every row of {job} {day}, so the audience is empty.")
    extra_columns = {"rank": pa.array(np.arange(1, len(table) + 1))}
    control_count = None
    if control_fraction:
        is_control = assign_control_group(table, manifest["keys"], name, control_fraction)
        extra_columns["is_control"] = pa.array(is_control)
        control_count = int(is_control.sum())
    if reason_count:
        extra_columns |= _compute_reasons(
            context, job, day, model_entry, selector, table, reason_count, on_progress
        )
    escaped_counts = _write_table(_append_columns(table, extra_columns, name), output_path)
    return TopResult(
        model=name,
        version=model_entry["version"],
        date=day,
        row_count=len(table),
        total_row_count=scored_count,
        lowest_score=table[score_column][-1].as_py(),
        output_path=output_path,
        escaped_counts=escaped_counts,
        duplicate_count=selection.duplicate_count,
        excluded_count=selection.excluded_count,
        control_count=control_count,
    )


def _append_columns(table: pa.Table, columns: dict[str, pa.Array], prefix: str) -> pa.Table:
    """Append `columns`, adding `prefix` to a name that a key or passthrough column already has."""
    for column_name, values in columns.items():
        while column_name.casefold() in map(str.casefold, table.column_names):
            column_name = f"{prefix}_{column_name}"
        table = table.append_column(column_name, values)
    return table


def _write_table(table: pa.Table, output_path: Path) -> dict[str, int]:
    with translate_write_errors(output_path), write_atomically(output_path) as temporary_path:
        if output_path.suffix.lower() == ".csv":
            return write_csv(table, temporary_path)
        pq.write_table(table, temporary_path)
        return {}


def _find_job(project: Project, name: str, job: str | None) -> str:
    jobs = project.get_job_names(job) if job else project.get_model_jobs(name)
    if not jobs:
        names = [model for settings in project.settings.jobs.values() for model in settings.models]
        raise SettingsError(f"No job scores {name!r}. {suggest_name(name, names)}")
    if len(jobs) > 1:
        raise SettingsError(
            f"The jobs {format_values(jobs)} all score {name}. Choose one with --job."
        )
    return jobs[0]


def _check_outside_tables(project: Project, output_path: Path, day: date) -> None:
    """A file within one of the project's tables would be read as its data, or overwrite some."""
    jobs = project.settings.jobs.values()
    models = project.models.values()
    inputs = [
        *(job.input for job in jobs),
        *(model.data for model in models),
        *(model.labels.data or model.labels.events for model in models if model.labels),
    ]
    input_paths = (to_table_input(table).path for table in inputs if table)
    templates = [*(job.output_name for job in jobs), *filter(None, input_paths)]
    for template in templates:
        if _is_within_table(output_path.resolve(), project.resolve_location(template), day):
            raise SettingsError(
                f"{output_path} is within the table {redact_secrets(template)}. "
                "Choose another --out."
            )


def _is_within_table(path: Path, table: Location, day: date) -> bool:
    """Match any date: a path component that depends on the date may have other digits."""
    day_path = get_local_path(table.for_date(day))
    # After 400 days, the year, the month and the day all differ.
    later_path = get_local_path(table.for_date(day + timedelta(days=400)))
    if not day_path or not later_path or len(path.parts) < len(day_path.parts):
        return False
    components = zip(path.parts, day_path.parts, later_path.parts, strict=False)
    return all(
        actual == expected or (expected != later and _mask_digits(actual) == _mask_digits(expected))
        for actual, expected, later in components
    )


def _mask_digits(text: str) -> str:
    return re.sub(r"\d", "0", text)


def _find_published_day(sink: Sink, job: str, name: str, day: date | None) -> tuple[date, Manifest]:
    latest_day = sink.get_latest_day()
    day = day or latest_day
    manifest = sink.read_manifest(day) if day else None
    if not day or not manifest:
        hint = f"The newest is {latest_day}." if latest_day else "Run `nightscore score`."
        raise DataError(f"{job} has published no scores{f' for {day}' if day else ''}. {hint}")
    if name not in manifest["models"]:
        raise DataError(
            f"{job} {day} was not scored by {name}. {suggest_name(name, manifest['models'])}"
        )
    return day, manifest


def _check_selection(count: int | None, percent: float | None) -> None:
    if (count is None) == (percent is None):
        raise SettingsError("Give the number of rows with either --n or --percent.")
    if count is not None and count < 1:
        raise SettingsError(f"--n is {count}. Give at least 1.")
    if percent is not None and not 0 < percent <= 100:
        raise SettingsError(f"--percent is {percent}. Give a number above 0, up to 100.")


def _compute_row_count(
    total_count: int, count: int | None, percent: float | None, reason_count: int
) -> int:
    if count is None:
        count = ceil(Decimal(str(percent)) * total_count / 100)  # in floats, 7% of 100 exceeds 7
    count = min(count, total_count)
    limit = MAX_ROWS_WITH_REASONS if reason_count else MAX_ROWS
    if count > limit:
        condition = " with --reasons" if reason_count else ""
        raise SettingsError(
            f"The selection has {count:,} rows, and the limit is {limit:,}{condition}. "
            "Lower --n or --percent."
        )
    return count


def _get_class_index(name: str, model_entry: ModelEntry, label: str | None) -> int | None:
    if model_entry["task"] != "multiclass":
        if label is not None:
            raise SettingsError(f"--class needs a multiclass model, and {name} is not. Remove it.")
        return None
    classes = list(map(str, model_entry["classes"]))
    if label not in classes:
        raise SettingsError(
            f"{name} is multiclass, so --class must name the class to rank by. "
            f"{suggest_name(label or '', classes)}"
        )
    return classes.index(label)


def _compute_reasons(
    context: Context,
    job: str,
    day: date,
    model_entry: ModelEntry,
    selector: TopKSelector,
    audience: pa.Table,
    reason_count: int,
    on_progress: ProgressCallback | None,
) -> dict[str, pa.Array]:
    [named] = resolve_models([model_entry["source"]], context.project)
    rows = open_input(
        context.open_input(job).resolve(day),
        get_population_types([named.model]) | get_column_types(named.model.features, selector.keys),
        context.project.settings.jobs[job].read,
    )
    key_schema = get_schema(context.executor, rows, selector.keys)
    keys = KeyNormalizer.from_schemas(key_schema, audience.schema)
    scores = audience[selector.score_column].to_numpy()
    inputs = find_input_rows(
        context.executor, rows, keys, named.model, audience, scores, selector.class_index
    )
    builder = ReasonBuilder(named.model, min(reason_count, inputs.num_columns))
    batches = []
    for start in range(0, len(inputs), builder.chunk_rows):
        chunk = inputs.slice(start, builder.chunk_rows)
        columns = builder.build_columns(chunk, np.full(len(chunk), selector.class_index or 0))
        batches.append(pa.record_batch(columns, pa.schema(builder.fields)))
        if on_progress:
            on_progress(start + len(chunk), len(inputs))
    reasons = pa.Table.from_batches(batches, pa.schema(builder.fields))
    return dict(zip(reasons.column_names, reasons.columns, strict=True))
