"""The distributions of a model's features and scores in training. See docs/formats.md."""

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from nightscore.errors import ModelError
from nightscore.model.histograms import Bins, Histogram

FORMAT_KEY = "nightscore_baseline"
FORMAT_VERSION = 1
BASELINE_FILE = "baseline.json"  # relative to an MLflow model directory


@dataclass(frozen=True)
class ColumnBaseline:
    """One column's distribution. The field names are stored keys.

    The daily fields exist because one day of a column such as the weekday never resembles all days.
    """

    bins: Bins
    names: list[str]  # of the bins
    histogram: Histogram
    commonest: float  # the most frequent value's fraction of the non-missing values
    importance: float = 1.0  # the feature's fraction of the model's total importance
    daily_psi: float = 0.0  # the PSI that single training days reach against all days
    days: int = 1  # the number of training days; undated rows count as one
    is_empty_on_some_days: bool = False
    is_constant_on_some_days: bool = False


@dataclass(frozen=True)
class DailyRange:
    """The lowest and the highest value that single training days gave a feature's statistics."""

    fills: list[float]  # the fraction of rows with a value that is neither null nor unseen
    magnitudes: list[float]  # as in a manifest; empty for a category, or with too few values


@dataclass(frozen=True)
class Baseline:
    """The distribution of each feature, by name, and of the score."""

    features: dict[str, ColumnBaseline]
    score: ColumnBaseline
    daily_ranges: dict[str, DailyRange] = field(default_factory=dict)  # by feature; optional
    # By column: its mean contribution to each margin. Optional.
    mean_contributions: dict[str, list[float]] = field(default_factory=dict)
    # The names of a lower and a higher feature, whose order holds in every row. Optional.
    ordered_pairs: list[list[str]] = field(default_factory=list)

    def save(self, directory: Path) -> None:
        """Write the baseline into the MLflow model `directory`."""
        document = {FORMAT_KEY: FORMAT_VERSION, **asdict(self)}
        (directory / BASELINE_FILE).write_text(json.dumps(document), encoding="utf-8")


def load_baseline(directory: Path) -> Baseline | None:
    """Return the baseline in the MLflow model `directory`, or None if the model has none."""
    path = directory / BASELINE_FILE
    if not path.is_file():
        return None
    try:
        document = json.loads(path.read_bytes())
        if document[FORMAT_KEY] != FORMAT_VERSION:
            raise ModelError(
                f"{path} has format version {document[FORMAT_KEY]}, which a newer nightscore "
                "wrote. Upgrade nightscore."
            )
        features = {name: _parse_column(entry) for name, entry in document["features"].items()}
        ranges = {
            name: DailyRange(**entry) for name, entry in document.get("daily_ranges", {}).items()
        }
        means = document.get("mean_contributions", {})
        pairs = document.get("ordered_pairs", [])
        return Baseline(features, _parse_column(document["score"]), ranges, means, pairs)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ModelError(f"{path} is damaged. Restore the file, or retrain the model.") from error


def _parse_column(entry: dict[str, Any]) -> ColumnBaseline:
    bins = Bins(**{key: tuple(values) for key, values in entry["bins"].items()})
    return replace(ColumnBaseline(**entry), bins=bins, histogram=Histogram(**entry["histogram"]))
