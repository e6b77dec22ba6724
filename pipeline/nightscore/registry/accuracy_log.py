"""Realized accuracy, stored in MLflow.

Each model of a job has one run. The step of each metric is the scored day, as YYYYMMDD.
"""

import datetime
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from mlflow.entities import Metric

from nightscore.errors import ModelError
from nightscore.metrics.definitions import PRIMARY_METRIC
from nightscore.registry.store import Registry
from nightscore.serialization import stored_as

FORMAT_VERSION = "1"
LABEL_COVERAGE = "label_coverage"
_SUMMARY_METRICS = (
    *PRIMARY_METRIC.values(),
    "mae",
    "log_loss",
    "calibration_error",
    "top_decile_lift",
)
_JOB_TAG = "nightscore.accuracy"
_FORMAT_TAG = "nightscore.format"


@dataclass(frozen=True)
class AccuracyRecord:
    """The metrics of one model's published scores on one day."""

    job: str
    model: str
    date: datetime.date
    version: int
    row_count: int = stored_as("rows")  # rows that have both a score and a label
    # Includes `holdout_<primary metric>` if nightscore trained the version.
    metrics: dict[str, float] = stored_as("figures")
    source_digest: int = stored_as("source")  # changes when the scores or the labels change

    @property
    def primary_metric(self) -> str | None:
        """The name of the task's primary metric, or None if it is undefined on this day."""
        return next((name for name in PRIMARY_METRIC.values() if name in self.metrics), None)

    @property
    def label_coverage(self) -> float | None:
        """The fraction of the day's scores that found a label. Older records lack it."""
        return self.metrics.get(LABEL_COVERAGE)

    @property
    def summary_metrics(self) -> dict[str, float]:
        """The metrics that a one-line summary shows."""
        return {name: self.metrics[name] for name in _SUMMARY_METRICS if name in self.metrics}

    def __str__(self) -> str:
        summary = ", ".join(f"{name} {value:.4f}" for name, value in self.summary_metrics.items())
        text = f"{self.model} v{self.version} on {self.date}: {summary} "
        text += f"on {self.row_count:,} labeled rows"
        if self.label_coverage is None:
            return text
        return f"{text}, {self.label_coverage:.1%} of the scores"


class AccuracyLog:
    """The accuracy records of `model` in `job`. Projects that share a store differ in name."""

    def __init__(self, registry: Registry, project_name: str, job: str, model: str) -> None:
        self._registry = registry
        self._job = job
        self._model = model
        self._job_id = f"{project_name}.{job}"
        # Two concurrent first writers create two runs, so all matching runs are read.
        self._runs = registry.search_runs(model, f"tags.`{_JOB_TAG}` = '{self._job_id}'")
        for run in self._runs:
            if run.data.tags[_FORMAT_TAG] != FORMAT_VERSION:
                raise ModelError(
                    f"The accuracy log of {model} has format {run.data.tags[_FORMAT_TAG]}, "
                    "which a newer nightscore wrote. Upgrade nightscore."
                )

    def read_records(self) -> list[AccuracyRecord]:
        """Return the latest complete record of each day, oldest day first."""
        values_by_write: dict[tuple[int, int], dict[str, float]] = defaultdict(dict)
        with self._registry.translate_errors():
            for run in self._runs:
                for name in run.data.metrics:
                    for point in self._registry.client.get_metric_history(run.info.run_id, name):
                        values_by_write[point.step, point.timestamp][name] = point.value
        values_by_step = {
            step: values
            for (step, _), values in sorted(values_by_write.items())
            if "source" in values
        }
        return [self._parse_record(step, values) for step, values in values_by_step.items()]

    def write_records(self, records: Sequence[AccuracyRecord]) -> None:
        """Append `records`, which supersede earlier records of the same days."""
        timestamp = int(time.time() * 1000)
        points = [
            Metric(name, value, timestamp, int(f"{record.date:%Y%m%d}"))
            for record in records
            for name, value in _flatten_record(record).items()
        ]
        with self._registry.translate_errors():
            if not self._runs:
                tags = {_JOB_TAG: self._job_id, _FORMAT_TAG: FORMAT_VERSION}
                run_name = f"realised accuracy, {self._job}"
                with self._registry.start_run(self._model, run_name, tags) as run_id:
                    self._runs = [self._registry.client.get_run(run_id)]
            self._registry.client.log_batch(self._runs[0].info.run_id, metrics=points)

    def _parse_record(self, step: int, values: dict[str, float]) -> AccuracyRecord:
        version = int(values.pop("version"))
        row_count = int(values.pop("rows"))
        source_digest = int(values.pop("source"))
        day = datetime.date.fromisoformat(str(step))
        return AccuracyRecord(
            self._job, self._model, day, version, row_count, values, source_digest
        )


def _flatten_record(record: AccuracyRecord) -> dict[str, float]:
    # `source` is written last, so a record that has it is complete.
    return record.metrics | {
        "version": record.version,
        "rows": record.row_count,
        "source": record.source_digest,
    }
