"""Chooses the sink for a job's `output` setting."""

from collections.abc import Callable
from datetime import date
from typing import TYPE_CHECKING

from nightscore.config.project import Project
from nightscore.tables.files import get_local_path
from nightscore.tables.sinks.base import Sink
from nightscore.tables.sinks.catalog import CatalogSink
from nightscore.tables.sinks.parquet import ParquetSink

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


def open_sink(project: Project, job: str, get_spark: Callable[[], SparkSession]) -> Sink:
    """Return the output table of `job` in `project`. Only a catalog table calls `get_spark`."""
    output = project.settings.jobs[job].output
    if isinstance(output, str):
        location = _resolve_location(project, output)
        if directory := get_local_path(location):
            return ParquetSink(directory)
        # An object store has no atomic rename, so a plain URI is a Delta table too.
        return _open_delta_sink(location)
    if output.table:
        staging = ParquetSink.from_location(_resolve_location(project, output.staging))
        return CatalogSink(output.table, output.using, staging.root, get_spark)
    return _open_delta_sink(_resolve_location(project, output.delta or ""))


def _resolve_location(project: Project, template: str) -> str:
    # An output has no {date} field, so any date gives the same location.
    return project.resolve_location(template).for_date(date.min)


def _open_delta_sink(location: str) -> Sink:
    from nightscore.tables.sinks.delta import DeltaSink  # deltalake is slow to import

    return DeltaSink(location)
