"""Exports a model as XGBoost's own `Booster` object."""

import json
from collections.abc import Sequence
from typing import Any

import pandas as pd
import xgboost

from nightscore.errors import ModelError
from nightscore.model.booster import XGBoostPredictor
from nightscore.model.features import Feature
from nightscore.model.model import Model

_FORBIDDEN_NAME_CHARACTERS = frozenset("[]<")


def build_booster(model: Model) -> xgboost.Booster:
    """Return a booster that matches a DataFrame's columns and categories to those of `model`.

    If XGBoost forbids a feature's name, the booster has no names, and takes columns by position.
    """
    if not isinstance(model.predictor, XGBoostPredictor):
        raise ModelError(
            f"to_xgboost() needs an XGBoost model, but this is {model.predictor.display_name}."
        )
    document = json.loads(json.dumps(model.predictor.to_document()))
    learner = document["learner"]
    features = model.features[: model.predictor.n_features]
    names = [feature.name for feature in features]
    if len(set(names)) < len(names) or any(feature.steps for feature in features):
        raise ModelError(
            "to_xgboost() cannot return this model, because it transforms a column, or encodes "
            "it as several features. Use the booster of the pipeline that it was imported from."
        )
    has_valid_names = _FORBIDDEN_NAME_CHARACTERS.isdisjoint("".join(names))
    learner["feature_names"] = names if has_valid_names else []
    if any(feature.levels for feature in features) and "c" in learner.get("feature_types", ()):
        learner["gradient_booster"]["model"]["cats"] = _encode_levels(features)
    return xgboost.Booster(model_file=bytearray(json.dumps(document), "utf-8"))


def _encode_levels(features: Sequence[Feature]) -> dict[str, Any]:
    """The layout is private to XGBoost, so it is taken from a model of one row."""
    columns = {
        f"f{index}": pd.Categorical.from_codes([0], list(feature.levels))
        if feature.levels
        else [0.0]
        for index, feature in enumerate(features)
    }
    matrix = xgboost.DMatrix(pd.DataFrame(columns), label=[0], enable_categorical=True, nthread=1)
    document = json.loads(xgboost.train({"nthread": 1}, matrix, 1).save_raw("json"))
    return document["learner"]["gradient_booster"]["model"]["cats"]
