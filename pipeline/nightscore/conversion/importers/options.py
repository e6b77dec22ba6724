"""Options with which a user supplies what a saved model does not record."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from nightscore.conversion.importers.levels import LevelOptions, check_levels_applied
from nightscore.errors import ModelError, NightscoreWarning, format_values
from nightscore.model.model import Label, Model

SUPPORTED_MODELS = (
    "The supported models are XGBoost, LightGBM, and the gradient boosting, random forests, "
    "decision trees and logistic regression of scikit-learn and Spark ML."
)


@dataclass(frozen=True)
class ImportOptions:
    """The options that `import`, `predict`, `convert` and `nightscore.load` share."""

    features: Sequence[str] | None = None  # the feature names, in training order
    missing: float | None = None  # the number that meant a missing value in training
    classes: Sequence[Label] | None = None  # the labels of class 0, 1, ...
    levels: LevelOptions | None = None  # by column: its levels in training order, or "codes"
    offset: str | None = None  # the column that was the base margin in training
    rounds: Literal["best", "all"] | None = None  # None is "best", with a warning if that drops any

    def __post_init__(self) -> None:
        if self.rounds not in (None, "best", "all"):
            raise ModelError(f"`rounds` is {self.rounds!r}, but must be 'best' or 'all'.")
        # Python callers pass a pandas Index or a NumPy array, whose items JSON cannot store.
        if self.features is not None:
            object.__setattr__(self, "features", list(map(str, self.features)))
        if self.classes is not None:
            object.__setattr__(self, "classes", normalize_labels(self.classes))

    def report_dropped_trees(self, used_count: int, total_count: int) -> None:
        """Warn that `best_iteration` keeps `used_count` of `total_count` trees, unless asked to."""
        if self.rounds is None and used_count < total_count:
            warnings.warn(
                f"best_iteration keeps {used_count:,} of the model's {total_count:,} trees. To "
                "score with all of them, pass --rounds all, or rounds='all' in Python.",
                NightscoreWarning,
                skip_file_prefixes=(str(Path(__file__).parents[2]),),
            )

    def get_feature_names(
        self, stored_names: Sequence[str] | None, feature_count: int
    ) -> list[str]:
        """Return `feature_count` names: the model's `stored_names`, or else `features`."""
        names = list(stored_names or self.features or ())
        if not names:
            raise ModelError(
                "The model has no feature names, and columns are never matched by position. "
                f"Name its {feature_count} features in training order with --features a,b,c, or "
                "in Python with nightscore.load(model, features=[...])."
            )
        if len(names) != feature_count:
            raise ModelError(
                f"The model expects {feature_count} features, but `features` has {len(names)} "
                "names. Give one name for each feature."
            )
        if duplicates := [name for name, count in Counter(names).items() if count > 1]:
            raise ModelError(
                f"The feature {duplicates[0]!r} is named twice. Give each feature a distinct name."
            )
        return names

    def apply(self, model: Model) -> Model:
        """Return `model` with `missing`, `offset` and `classes` applied, and check the rest."""
        names = [name for name in model.feature_names if name != model.offset]
        # A pipeline may drop some of the columns that `features` names.
        used_names = [name for name in self.features or () if name in model.feature_names]
        if self.features and used_names not in (names, model.feature_names):
            raise ModelError(
                f"The model names its own features: {format_values(model.feature_names)}. "
                "Omit `features`."
            )
        check_levels_applied(model.features, self.levels)
        model = add_sentinel(model, self.missing)
        if self.offset is not None:
            model = model.with_offset(self.offset)
        if self.classes:
            if not len(model.classes) == len(self.classes) == len(set(self.classes)):
                raise ModelError(
                    f"The model has {len(model.classes)} classes, but `classes` is "
                    f"{format_values(self.classes)}. Give one distinct label for each class."
                )
            model = replace(model, classes=tuple(self.classes))
        return model


DEFAULT_IMPORT_OPTIONS = ImportOptions()


def check_known_names(names: Iterable[str], supported_names: str, subject: str) -> None:
    """Raise ModelError unless `supported_names` lists all `names`, the fields of `subject`."""
    if unknown_names := sorted(set(names) - set(supported_names.split())):
        raise ModelError(
            f"{subject} has the unknown field or option {format_values(unknown_names)}, which may "
            "change its scores. If you added it, remove it. Otherwise upgrade nightscore, or save "
            "the model with an earlier release."
        )


def add_sentinel(model: Model, missing: float | None) -> Model:
    """Return `model` with `missing` as a sentinel of every numeric feature.

    XGBoost's `missing` is a property of the input matrix, so it is not saved with the trees.
    """
    if missing is None or math.isnan(missing):
        return model
    if any(feature.steps for feature in model.features):
        raise ModelError("The model's pipeline defines its missing values. Omit `missing`.")
    if any(feature.levels and missing in range(len(feature.levels)) for feature in model.features):
        raise ModelError(
            f"With missing={missing:g}, XGBoost treats one level of a category as missing. "
            "Retrain the model with NaN for missing values."
        )
    features = tuple(
        replace(feature, sentinels=tuple({*feature.sentinels, float(missing)}))
        if feature.levels is None
        else feature
        for feature in model.features[: model.predictor.n_features]
    )
    return replace(model, features=features, offset=None).with_offset(model.offset)


def normalize_labels(raw_labels: Iterable[Any]) -> tuple[Label, ...]:
    """Convert scikit-learn's `raw_labels`, which may be floats, to text, integers or Booleans."""
    labels = [label.item() if isinstance(label, np.generic) else label for label in raw_labels]
    integers = [label for label in labels if isinstance(label, int)]
    if len(integers) < len(labels):
        floats = [label for label in labels if isinstance(label, float)]
        integers = [int(label) for label in floats if label.is_integer()]
    return tuple(integers if len(integers) == len(labels) else map(str, labels))
