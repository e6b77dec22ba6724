"""Exports XGBoost models for `xgboost.spark` and for each generation of XGBoost4J-Spark."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from nightscore.conversion.exporters import sql, stages
from nightscore.conversion.exporters.base import Exporter, format_missing_values
from nightscore.conversion.exporters.lookups import (
    LookupTables,
    build_lookup_stages,
    replace_categorical_splits,
)
from nightscore.conversion.exporters.portable import build_margin_json, build_portable_json
from nightscore.conversion.exporters.stages import Stage
from nightscore.errors import ModelError
from nightscore.model.booster import XGBoostPredictor
from nightscore.model.features import clip_to_finite
from nightscore.model.forest import Forest

_JVM_PACKAGE = "ml.dmlc.xgboost4j.scala.spark."
_PYTHON_PACKAGE = "xgboost.spark.estimator."
_MAX_MARGIN_STAGES = 100
# A model that xgboost.spark loads has no default parameters, and reads these to score or to save.
_PYTHON_DEFAULT_PARAMS: dict[str, object] = {
    **dict.fromkeys(["callbacks", "early_stopping_rounds", "eval_metric", "objective"]),
    **dict.fromkeys(["tree_method", "xgb_model"]),
    "arbitrary_params_dict": {},
    "device": "cpu",
    "missing": float("nan"),
    "num_workers": 1,
}


class XGBoostExporter(Exporter[XGBoostPredictor]):
    """Encodes features in SQL, and works around each loader's faults (docs/conversion.md)."""

    algorithm = "xgboost"
    targets = ("xgboost-spark", "xgboost4j")

    def build_stages(self, features_column: str) -> list[Stage]:
        if self.export.target == "xgboost-spark":
            pipeline = [self._build_python_encoding(features_column)]
        else:
            pipeline = self._build_jvm_encoding(features_column)
        if self._needs_margin_stages:
            pipeline += self._build_margin_stages(features_column)
        else:
            pipeline.append(self._build_model_stage(features_column))
        if self.threshold_params:
            pipeline.append(self._build_threshold_stage())
        return pipeline

    def build_bare_stage(self, features_column: str) -> Stage:
        _, lookup_tables = self._loadable_model
        if lookup_tables:
            raise ModelError(
                f"A bare {self.export.name} stage cannot score categorical splits. Export the "
                "whole pipeline, or use generation 2.1."
            )
        if self._needs_margin_stages:
            raise ModelError(
                f"A bare {self.export.name} stage gives wrong probabilities for a softmax over "
                f"{self.predictor.n_outputs} classes, which its loader treats as a binary model. "
                "Export the whole pipeline, which scores it correctly."
            )
        return self._build_model_stage(features_column)

    def describe_components(self, feature_index: int) -> list[str]:
        feature = self.features[feature_index]
        if feature.levels is not None:
            name = f"trim({feature.name})" if feature.trims_text else feature.name
            return [f"{name}: position in {list(feature.levels)}, else NaN"]
        return [f"{feature.name}: NaN for {format_missing_values(feature)}"]

    def encode_components(self, feature_index: int, column: pa.ChunkedArray) -> list[np.ndarray]:
        values = np.empty(len(column))
        self.features[feature_index].encode(column, values)
        return [clip_to_finite(values)]

    @property
    def supports_infinity(self) -> bool:
        return not self.predictor.is_linear  # gblinear would add infinities of both signs

    def read_splits(self) -> Forest | None:
        return None if self.predictor.is_linear else self.predictor.read_all_trees()

    @cached_property
    def _loadable_model(self) -> tuple[XGBoostPredictor, LookupTables]:
        """The trees in a form that the loader supports, and the lookup tables that they need."""
        if self.export.generation == "1.7":
            return replace_categorical_splits(self.predictor)
        return self.predictor, {}

    @property
    def _needs_margin_stages(self) -> bool:
        """Every JVM generation inverts a two-class softmax; 3.x loads any classifier as binary."""
        if self.export.target != "xgboost4j":
            return False
        output_count = self.predictor.n_outputs
        return output_count == 2 or (output_count > 2 and self.export.generation == "3")

    def _build_model_stage(self, features_column: str) -> Stage:
        predictor, _ = self._loadable_model
        params = self.get_column_params(features_column)
        if self.threshold_params:  # XGBoost's stage would apply a threshold of 0.5
            params["predictionCol"] = ""
        content = build_portable_json(predictor, is_classifier=self.is_classifier)
        if self.export.target == "xgboost4j":
            _check_no_split_at_infinity(predictor)
            margin_count = predictor.n_outputs if self.is_classifier else 0
            return self._build_jvm_stage(content, params, margin_count)
        if self.model.offset is not None:
            params["base_margin_col"] = self.temporary_prefix + "offset"
        class_name = "SparkXGBClassifierModel" if self.is_classifier else "SparkXGBRegressorModel"
        return Stage(
            _PYTHON_PACKAGE + class_name,
            params,
            files={"model/part-00000": content},
            extra_metadata={"defaultParamMap": _PYTHON_DEFAULT_PARAMS},
        )

    def _build_threshold_stage(self) -> Stage:
        """Apply the threshold to the second raw prediction, which is the margin."""
        params = self.get_column_params(self.output_prefix + "rawPrediction")
        params |= {"probabilityCol": "", "rawPredictionCol": ""}
        coefficients = np.array([[0.0, 1.0]])
        return stages.build_logistic_stage(
            coefficients, np.zeros(1), params | self.threshold_params
        )

    def _build_python_encoding(self, features_column: str) -> Stage:
        inputs = [
            sql.build_tree_input(feature, finite=self.predictor.is_linear)
            for feature in self.features
        ]
        # This loader would overwrite an input column that has an output's name. A placeholder for
        # each output makes such a name ambiguous, so that it fails as with Spark's own models.
        params = self.get_column_params(features_column)
        del params["featuresCol"]
        if self.threshold_params:  # the threshold stage adds this column
            del params["predictionCol"]
        outputs = params.values()
        placeholders = ", ".join(f"0 AS {name}" for name in outputs)
        source = f"(SELECT *, {placeholders} FROM __THIS__) WHERE {' + '.join(outputs)} = 0"
        expressions = {features_column: "array(" + ",\n".join(inputs) + ")"}
        if self.model.offset is not None:
            expressions[self.temporary_prefix + "offset"] = sql.build_offset(self.model.offset)
        return stages.build_sql_stage(expressions, source)

    def _build_jvm_encoding(self, features_column: str) -> list[Stage]:
        """The result is dense, because each generation misreads the zeros of a sparse vector."""
        predictor, lookup_tables = self._loadable_model
        expressions = {
            f"{self.temporary_prefix}{index}": sql.build_tree_input(feature, finite=True)
            for index, feature in enumerate(self.features)
        }
        lookup_stages, lookup_columns = build_lookup_stages(lookup_tables, list(expressions))
        assembled_column = self.temporary_prefix + "assembled"
        return [
            stages.build_sql_stage(expressions),
            *lookup_stages,
            stages.build_assembler([*expressions, *lookup_columns], assembled_column),
            stages.build_densifier(assembled_column, features_column, predictor.n_features),
        ]

    def _build_margin_stages(self, features_column: str) -> list[Stage]:
        """A regressor for each class's margin, then Spark's logistic regression as the softmax."""
        predictor, _ = self._loadable_model
        class_count = predictor.n_outputs
        if class_count > _MAX_MARGIN_STAGES:
            raise ModelError(
                f"{self.export.name} needs one stage for each class. The model has {class_count} "
                f"classes, and the limit is {_MAX_MARGIN_STAGES}. Use generation 2.1, or "
                "xgboost-spark."
            )
        _check_no_split_at_infinity(predictor)
        margin_columns = [f"{self.temporary_prefix}margin_{index}" for index in range(class_count)]
        regressors = [
            self._build_jvm_stage(
                build_margin_json(predictor, index),
                {"featuresCol": features_column, "predictionCol": column},
                margin_count=0,
            )
            for index, column in enumerate(margin_columns)
        ]
        vector_column = self.temporary_prefix + "all"
        softmax = stages.build_logistic_stage(
            np.eye(class_count), np.zeros(class_count), self.get_column_params(vector_column)
        )
        return [*regressors, stages.build_assembler(margin_columns, vector_column), softmax]

    def _build_jvm_stage(self, content: bytes, columns: dict[str, str], margin_count: int) -> Stage:
        """A classifier with `margin_count` margins, or a regressor if `margin_count` is 0."""
        class_name = "XGBoostClassificationModel" if margin_count else "XGBoostRegressionModel"
        objectives = {0: "reg:squarederror", 1: "binary:logistic"}
        objective = objectives.get(margin_count, "multi:softprob")
        params: dict[str, object] = {**columns, "objective": objective, "missing": "NaN"}
        if self.export.generation == "3":
            return Stage(_JVM_PACKAGE + class_name, params, {"data/model": content})
        if margin_count > 1:
            params["numClass"] = margin_count
        # Without a version, the reader expects a class count before the booster's bytes.
        metadata = {"xgboostVersion": f"{self.export.generation}.0"}
        return Stage(_JVM_PACKAGE + class_name, params, {f"data/{class_name}": content}, metadata)


def _check_no_split_at_infinity(predictor: XGBoostPredictor) -> None:
    if predictor.is_linear:
        return
    forest = predictor.read_all_trees()
    thresholds = forest.threshold[forest.numeric_splits]
    if ((thresholds == np.inf) | (thresholds == np.finfo(np.float32).min)).any():
        raise ModelError(
            "The model splits infinite values from all finite values, and XGBoost4J rejects "
            "infinity. Use xgboost-spark, or replace the infinities in the data and retrain."
        )
