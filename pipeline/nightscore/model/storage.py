"""A model as one JSON document, in the format that docs/formats.md describes."""

import json
from pathlib import Path
from typing import Any

from nightscore.errors import ModelError
from nightscore.model.booster import XGBoostPredictor
from nightscore.model.dtype_rules import DtypeRule
from nightscore.model.features import Feature
from nightscore.model.linear import LinearPredictor
from nightscore.model.model import Model
from nightscore.model.population import Population
from nightscore.model.predictor import Predictor
from nightscore.model.preprocessing import Step
from nightscore.model.trees import TreePredictor

FORMAT_KEY = "nightscore_model"
FORMAT_VERSION = 2
MLFLOW_MODEL_FILE = "data/model.json"  # relative to an MLflow model directory
PREDICTORS: dict[str, type[Predictor]] = {
    XGBoostPredictor.storage_key: XGBoostPredictor,
    LinearPredictor.storage_key: LinearPredictor,
    TreePredictor.storage_key: TreePredictor,
}


def save_model(model: Model, path: Path, extra_entries: dict[str, Any] | None = None) -> None:
    """Write `model` to the file `path`, in the lowest format version that can represent it.

    `extra_entries` are added to the document, and `load_model` ignores them.
    """
    model.check_levels_known()
    rules = (step.dtype for feature in model.features for step in feature.steps if step.dtype)
    rule_indices = {rule: index for index, rule in enumerate(dict.fromkeys(rules))}
    document = {
        FORMAT_KEY: _get_format_version(model),
        "classes": model.classes,
        "threshold": model.threshold,
        "features": [_serialize_feature(feature, rule_indices) for feature in model.features],
        model.predictor.storage_key: model.predictor.to_document(),
    }
    if rule_indices:
        document["dtypes"] = [rule.to_document() for rule in rule_indices]
    if model.offset is not None:
        document["offset"] = model.offset
    if model.population:
        document["where"] = model.population.to_document()
    document |= extra_entries or {}
    path.write_text(json.dumps(document, separators=(",", ":")), encoding="utf-8")


def load_model(path: Path) -> Model:
    """Read the model file `path`. Every registered version's loader imports this function."""
    try:
        return parse_model(json.loads(path.read_bytes()))
    except (ValueError, ModelError) as error:
        raise ModelError(f"Cannot load the model in {path}: {error}") from error


def parse_model(document: dict[str, Any]) -> Model:
    """Build a model from `document`, the parsed JSON of a model file."""
    try:
        if document[FORMAT_KEY] not in range(1, FORMAT_VERSION + 1):
            raise ModelError(
                f"The model has format version {document[FORMAT_KEY]}, but this release reads "
                f"versions up to {FORMAT_VERSION}. Upgrade nightscore."
            )
        if document[FORMAT_KEY] == 1:
            _migrate_version_1(document)
        rules = list(map(DtypeRule.from_document, document.get("dtypes", ())))
        features = tuple(_parse_feature(entry, rules) for entry in document["features"])
        predictor = _parse_predictor(document)
        classes = tuple(document["classes"])
        population = Population.from_document(document["where"]) if "where" in document else None
        threshold = document.get("threshold")
        return Model(features, predictor, classes, threshold, document.get("offset"), population)
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ModelError(f"The model is damaged ({type(error).__name__}: {error}).") from error


def _get_format_version(model: Model) -> int:
    has_float_levels = any(
        isinstance(level, float) for feature in model.features for level in feature.levels or ()
    )
    transforms_values = any(feature.trims_text or feature.steps for feature in model.features)
    if model.offset is not None or model.population or has_float_levels or transforms_values:
        return 2
    return model.predictor.format_version


def _migrate_version_1(document: dict[str, Any]) -> None:
    """A regression model with the objective binary:logitraw keeps predicting its margin."""
    if "xgboost" in document and not document["classes"]:
        objective = document["xgboost"]["learner"]["objective"]
        if objective["name"] == "binary:logitraw":
            objective["name"] = "reg:squarederror"


def _serialize_feature(feature: Feature, rule_indices: dict[DtypeRule, int]) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "name": feature.name,
        "levels": feature.levels,
        "sentinels": feature.sentinels,
    }
    if feature.size:
        entry["size"] = feature.size
    if feature.trims_text:
        entry["trims_text"] = True
    if feature.steps:
        entry["steps"] = [
            (*step[:2], rule_indices[step.dtype], step.rounds_operand) if step.dtype else step[:2]
            for step in feature.steps
        ]
    return entry


def _parse_feature(entry: dict[str, Any], rules: list[DtypeRule]) -> Feature:
    return Feature(
        name=entry["name"],
        levels=None if entry["levels"] is None else tuple(entry["levels"]),
        sentinels=tuple(entry["sentinels"]),
        size=entry.get("size"),
        steps=tuple(_parse_step(step, rules) for step in entry.get("steps", ())),
        trims_text=bool(entry.get("trims_text")),
    )


def _parse_step(entry: list[Any], rules: list[DtypeRule]) -> Step:
    if len(entry) <= 2:
        return Step(*entry)
    operation, operand, rule_index, rounds_operand = entry
    if rules[rule_index].conversion != "float":
        raise ValueError(f"dtypes[{rule_index}] does not give a float type")
    return Step(operation, operand, rules[rule_index], bool(rounds_operand))


def _parse_predictor(document: dict[str, Any]) -> Predictor:
    for key, predictor_class in PREDICTORS.items():
        if key in document:
            return predictor_class.from_document(document[key])
    raise KeyError(" or ".join(PREDICTORS))
