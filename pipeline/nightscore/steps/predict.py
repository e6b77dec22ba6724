"""Scores any input with any models, without a project. Only registered models import MLflow."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from nightscore.config.limits import MAX_REASON_COUNT
from nightscore.conversion.importers.options import DEFAULT_IMPORT_OPTIONS, ImportOptions
from nightscore.errors import SettingsError
from nightscore.execution.base import Executor, ProgressCallback
from nightscore.execution.factory import create_executor
from nightscore.model_refs import resolve_models
from nightscore.scoring.job import ScoreResult, run_scan
from nightscore.tables.sinks.parquet import ParquetSink

if TYPE_CHECKING:
    from nightscore.config.formats import ReadSettings
    from nightscore.config.project import Project


def predict_to_directory(
    refs: Sequence[str],
    location: str,
    keys: Sequence[str],
    output: str,
    *,
    project: Project | None = None,
    executor: Executor | None = None,
    read: ReadSettings | None = None,
    options: ImportOptions = DEFAULT_IMPORT_OPTIONS,
    reason_count: int = 0,
    on_progress: ProgressCallback | None = None,
) -> ScoreResult:
    """Score the table at `location` with the models `refs`, and replace the directory `output`.

    The `keys` columns are copied to the output. `read` applies to a text input, and `options` to
    model files. `executor` defaults to the automatic choice. `on_progress` receives task counts.
    `reason_count` adds that many reasons for each model.
    Registered models come from `project`, by default the one that contains the working directory.
    """
    for name in ("missing", "offset"):
        if getattr(options, name) is not None and len(refs) > 1:
            raise SettingsError(
                f"--{name} would change all {len(refs)} models. Import each model with its own "
                "value, or score them separately."
            )
    if not 0 <= reason_count <= MAX_REASON_COUNT:
        raise SettingsError(f"--reasons is {reason_count}. Give 0 to {MAX_REASON_COUNT}.")
    models = resolve_models(refs, project, options=options)
    models = [replace(named, reason_count=reason_count) for named in models]
    sink = ParquetSink.from_location(output)
    executor = executor or create_executor()
    return run_scan(executor, location, models, keys, sink, read=read, on_progress=on_progress)
