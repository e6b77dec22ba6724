"""Traces a saved Spark pipeline's feature stages from each vector component to its raw column."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NoReturn

import numpy as np

from nightscore.conversion.importers.components import Component
from nightscore.conversion.importers.saved_stage import SavedStage, read_vector
from nightscore.errors import ModelError
from nightscore.model.features import Feature
from nightscore.model.preprocessing import Operation, Step

# The parameters that only affect fitting, or that `PipelineTrace` reads.
FEATURE_STAGE_PARAMS = """
    dropLast handleInvalid inputCol inputCols missingValue outputCol outputCols relativeError
    strategy stringOrderType withMean withStd
"""


class PipelineTrace:
    """Reads only the `stages` that a requested column depends on. Others may be of any class."""

    def __init__(self, stages: Sequence[SavedStage]) -> None:
        self._producers: dict[str, SavedStage] = {}
        self._components: dict[str, list[Component]] = {}
        for stage in stages:
            params = stage.params
            outputs = params.get("outputCols") or [params.get("outputCol")]
            if outputs == [None]:
                if not params.get("predictionCol"):  # such as SQL, which may rewrite any column
                    _reject_stage(stage)
                keys = ("predictionCol", "probabilityCol", "rawPredictionCol")
                outputs = [params.get(key) for key in keys]
            self._producers |= dict.fromkeys(outputs, stage)

    def is_derived(self, column: str) -> bool:
        """Return whether a stage produces `column`."""
        return column in self._producers

    def get_labels(self, column: str) -> tuple[str, ...] | None:
        """Return the labels of the StringIndexer that produces `column`, if one does."""
        stage = self._producers.get(column)
        if stage is None or stage.class_name != "StringIndexerModel":
            return None
        data = stage.read_data()
        if "labelsArray" not in data:
            return tuple(data["labels"])
        return tuple(data["labelsArray"][_get_output_index(stage, column)])

    def get_components(self, column: str) -> list[Component]:
        """Return the components of `column`, which may be a raw column or a derived one."""
        if column not in self._producers:
            return [Component.from_column(column)]
        stage = self._producers[column]
        tracers: dict[str, Callable[[SavedStage, str], list[Component]]] = {
            "VectorAssembler": self._trace_assembler,
            "StringIndexerModel": self._trace_indexer,
            "OneHotEncoderModel": self._trace_one_hot_encoder,
            "ImputerModel": self._trace_imputer,
            "StandardScalerModel": self._trace_scaler,
        }
        if stage.class_name not in tracers:
            _reject_stage(stage)
        if column not in self._components:
            stage.check_params(FEATURE_STAGE_PARAMS)
            self._components[column] = tracers[stage.class_name](stage, column)
        return self._components[column]

    def _trace_assembler(self, stage: SavedStage, column: str) -> list[Component]:
        sources = stage.params["inputCols"]
        return [component for source in sources for component in self.get_components(source)]

    def _trace_indexer(self, stage: SavedStage, column: str) -> list[Component]:
        source = stage.get_input_columns()[column]
        if self.is_derived(source):
            _reject_stage(stage)
        levels = self.get_labels(column) or ()
        unseen_code = len(levels) if stage.params.get("handleInvalid") == "keep" else np.nan
        codes = np.array([*range(len(levels)), unseen_code, unseen_code], float)
        return [Component(Feature(source, levels), codes)]

    def _trace_one_hot_encoder(self, stage: SavedStage, column: str) -> list[Component]:
        source = stage.get_input_columns()[column]
        [component] = self.get_components(source)
        size = stage.read_data()["categorySizes"][_get_output_index(stage, column)]
        keeps_invalid = stage.params.get("handleInvalid") == "keep"
        codes = component.level_values
        if codes is None:
            if self.is_derived(source):
                _reject_stage(stage)
            component = Component(Feature(source, tuple(range(size))))
            invalid_code = size if keeps_invalid else np.nan
            codes = np.array([*range(size), invalid_code, invalid_code], float)
        width = size + keeps_invalid - stage.params.get("dropLast", True)
        return [
            replace(component, level_values=np.where(np.isnan(codes), np.nan, codes == code))
            for code in range(width)
        ]

    def _trace_imputer(self, stage: SavedStage, column: str) -> list[Component]:
        source = stage.get_input_columns()[column]
        imputed_value = stage.read_data()[source]
        # Spark casts the imputed value to the column's type, which the saved stage does not record.
        # A median or a mode already has that type.
        if stage.params.get("strategy", "mean") == "mean" and not imputed_value.is_integer():
            raise ModelError(
                f"The Imputer fills {source!r} with {imputed_value:g}, or with "
                f"{int(imputed_value)} if the column has an integer type, and does not record the "
                "type. Fit it with strategy='median', or impute the column upstream."
            )
        # With any other `missingValue`, Spark would not impute NaN.
        if self.is_derived(source) or not np.isnan(float(stage.params.get("missingValue", "NaN"))):
            _reject_stage(stage)
        return [Component.from_column(source).add_steps(Step("impute", imputed_value))]

    def _trace_scaler(self, stage: SavedStage, column: str) -> list[Component]:
        source = stage.get_input_columns()[column]
        data = stage.read_data()
        deviations = read_vector(data["std"])
        components = self.get_components(source)
        if not self.is_derived(source):
            components = Component.from_vector(source, len(deviations))
        if len(components) != len(deviations):
            _reject_stage(stage)
        if stage.params.get("withMean", False):
            components = _add_step(components, "add", -read_vector(data["mean"]))
        if stage.params.get("withStd", True):
            scales = np.divide(1, deviations, out=np.zeros_like(deviations), where=deviations != 0)
            components = _add_step(components, "multiply", scales)
        return components


def _add_step(
    components: list[Component], operation: Operation, operands: np.ndarray
) -> list[Component]:
    return [
        component.add_steps(Step(operation, operand))
        for component, operand in zip(components, operands.tolist(), strict=True)
    ]


def _get_output_index(stage: SavedStage, column: str) -> int:
    return list(stage.get_input_columns()).index(column)


def _reject_stage(stage: SavedStage) -> NoReturn:
    raise ModelError(
        f"The pipeline's {stage.class_name} stage cannot be reproduced exactly. Compute that "
        "stage's columns upstream, and load the model's own directory under stages/ with its "
        "feature names."
    )
