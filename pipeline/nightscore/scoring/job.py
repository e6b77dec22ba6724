"""One scan: score a table with several models, validate the result, and publish it."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, date, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import pyarrow as pa

from nightscore import __version__
from nightscore.errors import DataError
from nightscore.execution.base import Executor, ProgressCallback
from nightscore.scoring.batch import (
    BatchScorer,
    NamedModel,
    check_unique_names,
    format_nan_score_error,
)
from nightscore.scoring.output import OutputWriter
from nightscore.scoring.percentiles import build_percentile_fields, write_percentiles
from nightscore.scoring.routes import choose_route
from nightscore.scoring.statistics import ScanStatistics
from nightscore.scoring.task import ScoringTask
from nightscore.serialization import stored_as
from nightscore.tables.manifest import Manifest, ModelEntry
from nightscore.tables.readers import (
    DaySelection,
    InputRows,
    get_column_types,
    get_population_types,
    open_input,
)
from nightscore.tables.sinks.base import Precondition, Sink
from nightscore.tables.source import Source

if TYPE_CHECKING:
    from nightscore.config.formats import ReadSettings

# Receives the manifest and the unpublished scores. Returns the manifest to publish, or raises.
type Validator = Callable[[Manifest, Source], Manifest]


@dataclass(frozen=True)
class ScoreResult:
    location: Path | str = stored_as("folder")  # a directory, or a table's name and the day
    manifest: Manifest = stored_as("manifest")


def _reject_nan_scores(manifest: Manifest, _: Source) -> Manifest:
    for model_name, statistics in manifest["statistics"].items():
        if statistics["score"]["missing"]:
            raise DataError(format_nan_score_error(model_name))
    return manifest


def run_scan(
    executor: Executor,
    rows: InputRows,
    models: Sequence[NamedModel],
    keys: Sequence[str],
    sink: Sink,
    *,
    day: date | None = None,
    passthrough: Sequence[str] = (),
    percentiles: Sequence[str] = (),
    read: ReadSettings | None = None,
    metadata: Mapping[str, Any] | None = None,
    validator: Validator = _reject_nan_scores,
    precondition: Precondition | None = None,
    on_progress: ProgressCallback | None = None,
) -> ScoreResult:
    """Score `rows` with `models` on `executor`, and publish the result as `day` of `sink`.

    `rows` is files, which are read with the `read` settings, or a table that only Spark reads.
    The `keys` and `passthrough` columns are copied to the output, and `metadata` to the manifest.
    `percentiles` names the models that also get a percentile column.
    `validator` and `precondition` can prevent the publication. `on_progress` receives task counts.
    Everything that can be checked without Spark is checked before Spark starts.
    """
    start_time = time.perf_counter()
    scorer = BatchScorer(models, [*keys, *passthrough])
    published_models = [named for named in models if not named.is_shadow]
    # A shadow must not change the type of a column that is published, or that a champion reads.
    published_features = [feature for named in published_models for feature in named.model.features]
    column_types = get_population_types(named.model for named in models)
    column_types |= get_column_types(scorer.features, passthrough)
    column_types |= get_column_types(published_features, keys)
    route = choose_route(executor, open_input(rows, column_types, read), scorer)
    input_entry = route.describe_input()
    sink.validate_output(rows if isinstance(rows, str) else rows.name, day)
    percentile_fields = build_percentile_fields(published_models, percentiles)
    output_schema = pa.schema([*scorer.get_output_schema(route.schema), *percentile_fields])
    check_unique_names(output_schema.names)
    with sink.begin_write(day, output_schema, precondition=precondition) as transaction:
        planned_time = time.perf_counter()
        core_count = executor.parallelism  # starts Spark, if the executor uses it
        connected_time = time.perf_counter()
        statistics = ScanStatistics(models, scorer.features, keys, has_sketches=day is not None)
        writer = OutputWriter.from_transaction(
            transaction, len(scorer.keys), scorer.required_columns
        )
        task = ScoringTask(scorer, writer, statistics, percentiles)
        with ThreadPoolExecutor(1) as pool:  # the driver only waits during the scan
            pool.submit(statistics.prepare_attribution, models)
            results = route.run_tasks(task, core_count, on_progress)
        for result in results:
            statistics.merge(result.statistics)
        if not statistics.row_count:
            scope = f" for {rows.day}" if isinstance(rows, DaySelection) else ""
            raise DataError(
                f"{input_entry['location']} has no rows{scope}. Check the job that writes it."
            )
        files = [result.output_file for result in results if result.output_file.row_count]
        if percentiles:
            summaries = {
                name: [result.quantiles[name] for result in results] for name in percentiles
            }
            files = write_percentiles(route.executor, writer, files, summaries)
        entries = {
            **(metadata or {}),
            "rows": statistics.row_count,
            "keys": list(keys),
            "passthrough": list(passthrough),
            "models": {named.name: _describe_model(named) for named in published_models},
            "input": input_entry,
            "route": route.name,
            "route_reason": route.reason,
            "executor": route.executor.name,
            **statistics.to_manifest_entries(models, scorer.features),
            "seconds": {
                "plan": round(planned_time - start_time, 3),
                "spark_start": round(connected_time - planned_time, 3),
                "score": round(time.perf_counter() - connected_time, 3),
            },
            "published_at": datetime.now(UTC).isoformat(timespec="seconds"),
            "nightscore": __version__,
        }
        manifest = validator(cast(Manifest, entries), transaction.open_files(files))
        return ScoreResult(sink.get_location(day), transaction.publish(files, manifest))


def _describe_model(named: NamedModel) -> ModelEntry:
    entry: ModelEntry = {
        "version": named.version,
        "source": named.source,
        "task": named.model.task,
        "classes": list(named.model.classes),
    }
    if named.model.population:
        entry["where"] = named.model.population.predicate
    return entry
