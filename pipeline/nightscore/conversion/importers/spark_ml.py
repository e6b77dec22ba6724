"""Imports the directories that Spark ML, XGBoost4J-Spark and xgboost.spark save."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nightscore.conversion.importers.components import Component
from nightscore.conversion.importers.folding import fold_components
from nightscore.conversion.importers.mllib import MLLIB_LOGISTIC, import_mllib
from nightscore.conversion.importers.options import ImportOptions, check_known_names
from nightscore.conversion.importers.saved_stage import (
    SavedStage,
    convert_threshold,
    read_matrix,
    read_vector,
)
from nightscore.conversion.importers.spark_trees import TREE_MODELS, convert_spark_trees
from nightscore.conversion.importers.tracing import PipelineTrace
from nightscore.conversion.importers.xgboost import read_booster, read_document
from nightscore.errors import ModelError, format_values
from nightscore.model.features import Feature
from nightscore.model.linear import LinearPredictor
from nightscore.model.model import Label, Model
from nightscore.model.predictor import Predictor

_JVM_CLASSIFIER = "XGBoostClassificationModel"
_PYTHON_CLASSIFIER = "SparkXGBClassifierModel"
_JVM_MODELS = (_JVM_CLASSIFIER, "XGBoostRegressionModel")
_PYTHON_MODELS = (_PYTHON_CLASSIFIER, "SparkXGBRegressorModel")
# The parameters of Spark's own models that only affect fitting, name a column, or are read here.
MODEL_STAGE_PARAMS = """
    aggregationDepth bootstrap cacheNodeIds checkpointInterval elasticNetParam family
    featureSubsetStrategy featuresCol fitIntercept impurity labelCol leafCol lossType
    lowerBoundsOnCoefficients lowerBoundsOnIntercepts maxBins maxBlockSizeInMB maxDepth maxIter
    maxMemoryInMB minInfoGain minInstancesPerNode minWeightFractionPerNode numTrees predictionCol
    probabilityCol pruneTree rawPredictionCol regParam seed standardization stepSize subsamplingRate
    threshold thresholds tol upperBoundsOnCoefficients upperBoundsOnIntercepts
    validationIndicatorCol validationTol varianceCol weightCol
"""
_LOGISTIC_FIELDS = "numClasses numFeatures interceptVector coefficientMatrix isMultinomial"


def import_spark_model(directory: Path, options: ImportOptions) -> Model:
    """Import the model stage or pipeline in `directory`, with the import `options`.

    A pipeline's feature stages are folded into the model, which then takes the raw columns.
    """
    importers = {
        "LogisticRegressionModel": _import_logistic_stage,
        **dict.fromkeys([*_JVM_MODELS, *_PYTHON_MODELS], _import_xgboost_stage),
        **dict.fromkeys(TREE_MODELS, _import_tree_stage),
    }
    stages = SavedStage(directory).list_stages()
    while stages and stages[-1].class_name == "IndexToString":
        stages.pop()
    if not stages or stages[-1].class_name not in importers:
        raise ModelError(
            f"The saved stages are {format_values(stage.class_name for stage in stages)}. The last "
            "must be a fitted logistic regression, gradient-boosted trees, random forest, decision "
            "tree or XGBoost model."
        )
    *feature_stages, model_stage = stages
    trace = PipelineTrace(feature_stages)
    model = importers[model_stage.class_name](model_stage, trace, options)
    model = _apply_thresholds(model, model_stage)
    labels = trace.get_labels(model_stage.params.get("labelCol", "label")) or ()
    return replace(model, classes=labels) if len(labels) == len(model.classes) else model


def _apply_thresholds(model: Model, stage: SavedStage) -> Model:
    """Spark predicts the class with the highest ratio of probability to its threshold."""
    thresholds = stage.params.get("thresholds")
    if model.task == "binary":
        threshold = thresholds[1] / sum(thresholds) if thresholds else stage.params.get("threshold")
        return replace(model, threshold=convert_threshold(threshold) or model.threshold)
    if thresholds and min(thresholds) < max(thresholds):
        raise ModelError(
            f"The {stage.class_name} has thresholds={thresholds}, but a multiclass model's label "
            "is its most probable class. Clear `thresholds`, and save the model again."
        )
    return model


def _trace_inputs(
    stage: SavedStage,
    trace: PipelineTrace,
    options: ImportOptions,
    feature_count: int,
    stored_names: Sequence[str] | None = None,
) -> list[Component]:
    columns = stage.params.get("features_cols") or stage.params.get("featuresCols")
    vector_column = stage.params.get("featuresCol", "features")
    if not columns and trace.is_derived(vector_column):
        columns = [vector_column]
    if not columns:
        # Without a name for each entry, the model reads the vector column that it was fitted on.
        names = options.features or stored_names
        if not names or len(names) == 1 < feature_count:
            return Component.from_vector(names[0] if names else vector_column, feature_count)
        columns = options.get_feature_names(stored_names, feature_count)
    components = [component for column in columns for component in trace.get_components(column)]
    if len(components) == 1 < feature_count and components[0].is_raw:
        return Component.from_vector(components[0].feature.name, feature_count)
    if len(components) != feature_count:
        raise ModelError(
            f"The pipeline's inputs give {len(components)} of the model's {feature_count} "
            "features, so one input is a vector already. Assemble the vector upstream, and load "
            "the model's own directory under stages/."
        )
    return components


def _fold_inputs(
    predictor: Predictor,
    classes: Sequence[Label],
    components: Sequence[Component],
    sentinels: tuple[float, ...] = (),
) -> Model:
    features = (Feature("input", sentinels=sentinels),) * predictor.n_features
    return fold_components(Model(features, predictor, tuple(classes)), components)


def _import_logistic_stage(
    stage: SavedStage, trace: PipelineTrace, options: ImportOptions
) -> Model:
    if stage.metadata["class"] == MLLIB_LOGISTIC:
        return import_mllib(stage, options)
    stage.check_params(MODEL_STAGE_PARAMS)
    data = stage.read_data()
    check_known_names(data, _LOGISTIC_FIELDS, f"The {stage.class_name} stage")
    coefficients = read_matrix(data["coefficientMatrix"])
    imputed_values = np.full(coefficients.shape[1], np.nan)
    predictor = LinearPredictor(coefficients, read_vector(data["interceptVector"]), imputed_values)
    components = _trace_inputs(stage, trace, options, predictor.n_features)
    return _fold_inputs(predictor, range(data["numClasses"]), components)


def _import_tree_stage(stage: SavedStage, trace: PipelineTrace, options: ImportOptions) -> Model:
    if ".mllib." in stage.metadata["class"]:
        raise ModelError("The trees of Spark's RDD API are not supported. Use pyspark.ml.")
    stage.check_params(MODEL_STAGE_PARAMS)
    predictor, class_count = convert_spark_trees(stage)
    components = _trace_inputs(stage, trace, options, predictor.n_features)
    return _fold_inputs(predictor, range(class_count), components)


def _import_xgboost_stage(stage: SavedStage, trace: PipelineTrace, options: ImportOptions) -> Model:
    params = stage.params
    if offset := params.get("base_margin_col") or params.get("baseMarginCol"):
        if trace.is_derived(offset):
            raise ModelError(
                f"The pipeline computes the base margin column {offset!r}. Compute it upstream."
            )
        options = replace(options, offset=offset)
    missing = float("nan" if params.get("missing") is None else params["missing"])
    if params.get("allowNonZeroForMissing") and missing != 0:
        raise ModelError(
            "With allowNonZeroForMissing, a zero is missing in some rows and zero in others, so "
            "the scores cannot be reproduced. Retrain the model without that setting."
        )
    if stage.class_name in _PYTHON_MODELS:
        document = json.loads(stage.read_text("model"))
    else:
        document = _read_jvm_document(stage)
        options = replace(options, rounds=options.rounds or "best")
    predictor, classes = read_booster(document, options)
    is_classifier = stage.class_name in (_JVM_CLASSIFIER, _PYTHON_CLASSIFIER)
    if is_classifier and not classes and predictor.link == "sigmoid":
        classes = (0, 1)
    stored_names = document["learner"].get("feature_names")
    components = _trace_inputs(stage, trace, options, predictor.n_features, stored_names)
    sentinels = () if np.isnan(missing) else (missing,)
    return _fold_inputs(predictor, classes, components, sentinels).with_offset(offset or None)


def _read_jvm_document(stage: SavedStage) -> Any:
    path = stage.directory / "data/model"
    if path.exists():
        document = read_document(path)
    else:
        is_classifier = stage.class_name == _JVM_CLASSIFIER
        starts_with_class_count = is_classifier and "xgboostVersion" not in stage.metadata
        offset = 4 if starts_with_class_count else 0
        document = read_document(stage.directory / "data" / stage.class_name, offset)
    # XGBoost4J ignores best_iteration, and applies its own treeLimit.
    attributes = {}
    if tree_limit := stage.params.get("treeLimit"):
        booster = document["learner"]["gradient_booster"]
        parameters = booster.get("gbtree", booster)["model"].get("gbtree_model_param", {})
        round_count = tree_limit // int(parameters.get("num_parallel_tree", 1))
        attributes = {"best_iteration": str(round_count - 1), "best_ntree_limit": str(tree_limit)}
    document["learner"]["attributes"] = attributes
    return document
