"""The base class of exporters, which express one kind of predictor as stock Spark stages."""

from abc import ABC, abstractmethod
from math import nextafter
from typing import ClassVar

import numpy as np
import pyarrow as pa

from nightscore.config.exports import Export, Target
from nightscore.conversion.exporters.stages import Stage
from nightscore.model.features import Feature
from nightscore.model.forest import Forest
from nightscore.model.model import Model

_OUTPUT_COLUMNS = ("prediction", "probability", "rawPrediction", "predictedLabel")


class Exporter[P](ABC):
    """Builds the stages of `model`, whose predictor is `predictor`, for the loader of `export`."""

    algorithm: ClassVar[str]  # the `algorithm` setting that trains this kind of predictor
    targets: ClassVar[tuple[Target, ...]]  # the first is the default, and needs no jar

    def __init__(self, model: Model, predictor: P, export: Export) -> None:
        self.model = model
        self.predictor = predictor
        self.export = export
        self.features = model.features[: model.predictor.n_features]  # without the offset
        # A hinge model has classes, but its output is not a probability.
        self.is_classifier = bool(model.classes) and model.predictor.link in ("sigmoid", "softmax")
        # Model.threshold is inclusive, and Spark's is exclusive.
        self.threshold_params = (
            {"threshold": nextafter(model.threshold, 0)} if model.threshold else {}
        )
        names = {name.casefold() for name in model.feature_names}
        self.output_prefix = export.prefix
        while any((self.output_prefix + column).casefold() in names for column in _OUTPUT_COLUMNS):
            self.output_prefix += "model_"
        self.temporary_prefix = self.output_prefix + "nightscore_"
        while any(name.startswith(self.temporary_prefix.casefold()) for name in names):
            self.temporary_prefix += "_"

    @property
    def score_column(self) -> str:
        return self.output_prefix + ("probability" if self.is_classifier else "prediction")

    def get_column_params(self, features_column: str) -> dict[str, str]:
        """Return the column parameters of a model stage that reads `features_column`."""
        outputs = _OUTPUT_COLUMNS[: 3 if self.is_classifier else 1]
        params = {f"{name}Col": self.output_prefix + name for name in outputs}
        return {"featuresCol": features_column} | params

    @abstractmethod
    def build_stages(self, features_column: str) -> list[Stage]:
        """Return the stages that encode the raw columns into `features_column`, and score it."""

    @abstractmethod
    def build_bare_stage(self, features_column: str) -> Stage:
        """Return the model stage alone, which reads the vector in `features_column`."""

    @abstractmethod
    def describe_components(self, feature_index: int) -> list[str]:
        """Explain how to encode the feature at `feature_index` in a bare stage's input vector."""

    @abstractmethod
    def encode_components(self, feature_index: int, column: pa.ChunkedArray) -> list[np.ndarray]:
        """Return a bare stage's input components for `column`, which is not a vector column."""

    # The remaining members tell `generate_test_rows` where a loader's errors would show.

    @property
    def supports_infinity(self) -> bool:
        """Whether a row with infinite values has a defined score."""
        return True

    def read_splits(self) -> Forest | None:
        """Return the trees of a tree model."""
        return None

    def get_sensitivity(self, feature_index: int) -> tuple[float, np.ndarray]:
        """Return a typical value of the feature at `feature_index`, and its entries' weights."""
        return 0.0, np.ones(1)


def format_missing_values(feature: Feature) -> str:
    """Return the values that are missing for `feature`, such as `null or -999`."""
    return " or ".join(["null", *(f"{sentinel:g}" for sentinel in feature.sentinels)])
