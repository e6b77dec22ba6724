"""Imports logistic regression saved by Spark's RDD API, `pyspark.mllib`."""

import numpy as np

from nightscore.conversion.importers.options import ImportOptions
from nightscore.conversion.importers.saved_stage import SavedStage, convert_threshold, read_vector
from nightscore.errors import ModelError
from nightscore.model.features import Feature
from nightscore.model.linear import LinearPredictor
from nightscore.model.model import Model

MLLIB_LOGISTIC = "org.apache.spark.mllib.classification.LogisticRegressionModel"


def import_mllib(stage: SavedStage, options: ImportOptions) -> Model:
    """Build a model from the saved `stage`. `options` must name its features.

    MLlib stores no coefficients for class 0 of a multiclass model, whose margin is always 0.
    """
    version = stage.metadata["version"]
    if version != "1.0":
        raise ModelError(
            f"The model has MLlib's format version {version}, but only 1.0 is supported. "
            "Upgrade nightscore."
        )
    data = stage.read_data()
    feature_count = stage.metadata["numFeatures"]
    class_count = stage.metadata["numClasses"]
    weights = read_vector(data["weights"]).reshape(class_count - 1, -1)
    if weights.shape[1] not in (feature_count, feature_count + (class_count > 2)):
        raise ValueError(f"{weights.size} weights do not fit {feature_count} features")
    threshold = None
    if class_count == 2:
        intercepts = np.array([data["intercept"]], float)
        threshold = convert_threshold(data["threshold"])
    else:
        weights = np.vstack([np.zeros(weights.shape[1]), weights])
        intercepts = weights[:, feature_count:].sum(axis=1)  # the last column, if it was fitted
    features = _get_features(options, feature_count)
    # MLlib has no result for a missing number, so such a row scores NaN.
    imputed_values = np.array([np.nan if feature.is_number else 0 for feature in features], float)
    predictor = LinearPredictor(weights[:, :feature_count].copy(), intercepts, imputed_values)
    return Model(features, predictor, tuple(range(class_count)), threshold)


def _get_features(options: ImportOptions, feature_count: int) -> tuple[Feature, ...]:
    """A single name for several coefficients names a vector column."""
    if options.features and len(options.features) == 1 < feature_count:
        return (Feature(options.features[0], size=feature_count),)
    return tuple(map(Feature, options.get_feature_names(None, feature_count)))
