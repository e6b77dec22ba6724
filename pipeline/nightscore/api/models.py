"""The model object that `nightscore.train` and `nightscore.load` return."""

import json
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import pyarrow as pa

from nightscore.errors import DataError
from nightscore.model.inputs import read_columns
from nightscore.model.model import Model
from nightscore.model.storage import save_model

if TYPE_CHECKING:
    import pandas as pd
    import xgboost

_REPORT_KEY = "training_report"


@dataclass(frozen=True, eq=False, repr=False)
class TrainedModel(Model):
    """A model, with the `report` of `nightscore.train`. Any other model's report is empty."""

    report: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_model(cls, model: Model, report: dict[str, Any]) -> Self:
        """Return `model` with `report`, whose keys are `metrics`, `tables` and `notes`."""
        values = {member.name: getattr(model, member.name) for member in fields(Model)}
        return cls(**values, report=report)

    @property
    def metrics(self) -> dict[str, float]:
        """The metrics on the holdout."""
        return self.report.get("metrics", {})

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """Training's tables by name, such as `importances` and `deciles`."""
        import pandas as pd

        return {name: pd.DataFrame(rows) for name, rows in self.report.get("tables", {}).items()}

    @property
    def notes(self) -> list[str]:
        """Training's remarks, such as which columns are not features."""
        return self.report.get("notes", [])

    def save(self, path: str | Path) -> None:
        """Write the model and its report to `path` as JSON. The path is a model reference."""
        extra_entries = {_REPORT_KEY: self.report} if self.report else None
        save_model(self, Path(path).expanduser(), extra_entries)

    def evaluate(self, table: Any, label: str, *, weight: str | None = None) -> dict[str, float]:
        """Return training's metrics on `table`, a pandas DataFrame or an Arrow table.

        `label` and `weight` are column names. Rows without a label, or outside the model's
        population, are ignored.
        """
        from nightscore.dataset.batches import LabeledBatch, check_has_labels, check_has_weight
        from nightscore.dataset.labels import encode_labels
        from nightscore.metrics.evaluation import evaluate_scores

        names = list(dict.fromkeys([*self.input_names, label, *([weight] if weight else [])]))
        columns = pa.table(read_columns(table, names).arrays, names=names)
        if self.population is not None:
            columns = columns.filter(self.population.compute_mask(columns))
        rows = LabeledBatch.from_table(columns, label, weight)
        check_has_labels(len(rows), rows.unlabeled_count, label, "the table")
        check_has_weight(rows.weights, weight)
        y_true = encode_labels(rows.table, label, self.classes)
        is_unknown = y_true < 0
        if self.classes and (is_unknown.any() if self.task == "binary" else is_unknown.all()):
            value = rows.table[label][int(is_unknown.argmax())].as_py()
            raise DataError(
                f"The label {label!r} contains {value!r}, but the model's classes are "
                f"{list(self.classes)}. Map the label to those values."
            )
        return evaluate_scores(self, self.predict(rows.table), y_true, rows.weights).metrics

    def to_xgboost(self) -> xgboost.Booster:
        """Return the model as an `xgboost.Booster`, with its feature names and category levels.

        The booster has no sentinels, and rejects unseen levels: replace both with NaN. It does not
        trim text or apply `where`, and takes an offset as the matrix's `base_margin`.
        """
        from nightscore.conversion.exporters.booster import build_booster

        return build_booster(self)


def read_report(path: Path) -> dict[str, Any]:
    """Return the report that `TrainedModel.save` wrote to the model file `path`, if it has one."""
    content = path.read_bytes()
    return json.loads(content).get(_REPORT_KEY, {}) if _REPORT_KEY.encode() in content else {}
