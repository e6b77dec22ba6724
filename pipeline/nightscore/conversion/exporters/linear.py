"""Exports logistic regression for Spark ML."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from nightscore.conversion.exporters import sql, stages
from nightscore.conversion.exporters.base import Exporter, format_missing_values
from nightscore.conversion.exporters.stages import Stage
from nightscore.errors import ModelError
from nightscore.model.linear import LinearPredictor, get_coefficient_slices


class LinearExporter(Exporter[LinearPredictor]):
    """Imputes numbers in SQL, one-hot encodes categories, and scores the assembled vector."""

    algorithm = "logistic_regression"
    targets = ("spark-ml",)

    def build_stages(self, features_column: str) -> list[Stage]:
        return [*self._build_encoding(features_column), self.build_bare_stage(features_column)]

    def build_bare_stage(self, features_column: str) -> Stage:
        params = self.get_column_params(features_column) | self.threshold_params
        coefficients = self.predictor.coefficients
        if self.model.offset is not None:  # the last component of the vector
            coefficients = np.append(coefficients, [[1.0]], axis=1)
        return stages.build_logistic_stage(coefficients, self.predictor.intercepts, params)

    def describe_components(self, feature_index: int) -> list[str]:
        feature = self.features[feature_index]
        if feature.size:
            return [f"{feature.name}: its {feature.size:,} entries"]
        if feature.levels is not None:
            return [f"{feature.name}: 1 for {level!r}, else 0" for level in feature.levels]
        imputed_value = self.predictor.fills[feature_index]
        return [f"{feature.name}: {imputed_value} for {format_missing_values(feature)}"]

    def encode_components(self, feature_index: int, column: pa.ChunkedArray) -> list[np.ndarray]:
        feature = self.features[feature_index]
        values = np.empty(len(column))
        feature.encode(column, values)
        if feature.levels is not None:
            return [values == code for code in range(len(feature.levels))]
        return [np.where(np.isfinite(values), values, self.predictor.fills[feature_index])]

    def get_sensitivity(self, feature_index: int) -> tuple[float, np.ndarray]:
        if feature_index == len(self.features):
            return super().get_sensitivity(feature_index)
        coefficients = self.predictor.coefficients[:, self._coefficient_slices[feature_index]]
        return np.nan_to_num(self.predictor.fills[feature_index]), np.abs(coefficients).max(axis=0)

    @cached_property
    def _coefficient_slices(self) -> list[slice]:
        return get_coefficient_slices(self.features)

    def _build_encoding(self, features_column: str) -> list[Stage]:
        features = self.features
        if len(self.model.features) == 1 and features[0].size:
            # An assembler would create metadata for each of what may be a million entries.
            expression = sql.build_linear_input(features[0], 0)
            return [stages.build_sql_stage({features_column: expression})]
        expressions = {}
        assembler_inputs = []
        level_counts = {}
        size_hints = []
        for index, feature in enumerate(features):
            if feature.levels == ():
                continue
            name = f"{self.temporary_prefix}{index}"
            expressions[name] = sql.build_linear_input(feature, self.predictor.fills[index])
            assembler_inputs.append(f"{name}_levels" if feature.levels else name)
            if feature.levels:
                level_counts[name] = len(feature.levels)
            elif feature.size:
                size_hints.append(stages.build_size_hint(name, feature.size))
        if self.model.offset is not None:
            expressions[self.temporary_prefix + "offset"] = sql.build_offset(self.model.offset)
            assembler_inputs.append(self.temporary_prefix + "offset")
        if not expressions:
            raise ModelError(
                "The model has no coefficients, and Spark needs at least one. "
                "Train it on other features."
            )
        encoding = [stages.build_sql_stage(expressions)]
        if level_counts:
            outputs = [f"{name}_levels" for name in level_counts]
            encoding.append(
                stages.build_one_hot_encoder([*level_counts], outputs, [*level_counts.values()])
            )
        return [*encoding, *size_hints, stages.build_assembler(assembler_inputs, features_column)]
