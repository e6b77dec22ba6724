"""Writes a model as a Spark pipeline of stock stages: the encoding, then the loader's own model."""

import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nightscore.config.exports import Export
from nightscore.conversion.exporters import sql, stages
from nightscore.conversion.exporters.base import Exporter
from nightscore.conversion.exporters.linear import LinearExporter
from nightscore.conversion.exporters.stages import Stage
from nightscore.conversion.exporters.xgboost import XGBoostExporter
from nightscore.conversion.importers.readers import ORIGINAL_FILE
from nightscore.errors import ModelError, NightscoreWarning, SettingsError
from nightscore.model.booster import XGBoostPredictor
from nightscore.model.linear import LinearPredictor
from nightscore.model.model import Model
from nightscore.model.storage import save_model

EXPORTERS: dict[type, type[Exporter[Any]]] = {
    LinearPredictor: LinearExporter,
    XGBoostPredictor: XGBoostExporter,
}


@dataclass(frozen=True)
class ExportLayout:
    """How to load an export and read its scores. The field names are keys of `convert --json`."""

    class_name: str  # the class whose `load` reads the directory
    score_column: str
    features_column: str | None  # the vector column of a bare stage; None for a pipeline


def get_default_export(model: Model) -> Export:
    """Return the export of `model` that needs no jar."""
    return Export(target=_get_exporter_class(model).targets[0])


def check_export_target(export: Export, algorithm: str) -> None:
    """Raise SettingsError unless `export` supports the models that `algorithm` trains."""
    for exporter_class in EXPORTERS.values():
        if exporter_class.algorithm == algorithm:
            _check_target(export, exporter_class, algorithm)


def create_exporter(model: Model, export: Export | None = None) -> Exporter[Any]:
    """Return the exporter of `model` for `export`, which defaults to `get_default_export`."""
    model.check_levels_known()
    export = export or get_default_export(model)
    exporter_class = _get_exporter_class(model)
    _check_target(export, exporter_class, repr(model))
    return exporter_class(model, model.predictor, export)


def write_export(
    model: Model, export: Export, directory: Path, *, bare: bool = False
) -> ExportLayout:
    """Write `model` into `directory` for the loader of `export`.

    The result is a PipelineModel that takes the raw columns or, with `bare`, its model stage alone.
    """
    exporter = create_exporter(model, export)
    if model.population:
        warnings.warn(
            "An export scores every row. Apply the model's `where` to its input yourself: "
            f"{model.population.predicate}",
            NightscoreWarning,
            stacklevel=2,
        )
    if model.offset is not None and (bare or export.target == "xgboost4j"):
        raise ModelError(
            f"The model adds the column {model.offset!r} to its margin, which xgboost4j and a bare "
            f"stage cannot do. Export the whole pipeline for {exporter.targets[0]}."
        )
    if bare:
        # This name keeps a default VectorAssembler, whose output may be sparse, from being used.
        features_column = "dense_features" if export.target == "xgboost4j" else "features"
        stage = exporter.build_bare_stage(features_column)
        stage.write(directory, f"{stage.short_class_name}_nightscore")
        layout = ExportLayout(stage.class_name, exporter.score_column, features_column)
    else:
        stages.write_pipeline(_build_pipeline(exporter), directory)
        layout = ExportLayout(stages.PIPELINE_CLASS, exporter.score_column, None)
    save_model(model, directory / ORIGINAL_FILE)
    return layout


def _get_exporter_class(model: Model) -> type[Exporter[Any]]:
    if type(model.predictor) not in EXPORTERS:
        raise ModelError(
            f"No Spark loader takes {model!r}: only XGBoost models and logistic regression can be "
            "exported. Score it on Spark with nightscore.score or `nightscore predict`."
        )
    for feature in model.features:
        if feature.steps:
            raise ModelError(
                f"The model's pipeline transforms {feature.name!r} in a way that no export "
                "reproduces. Score it on Spark with nightscore.score or `nightscore predict`."
            )
    return EXPORTERS[type(model.predictor)]


def _check_target(export: Export, exporter_class: type[Exporter[Any]], subject: str) -> None:
    if export.target not in exporter_class.targets:
        raise SettingsError(
            f"The target {export.target} does not support {subject}. "
            f"Use {' or '.join(exporter_class.targets)}."
        )


def _build_pipeline(exporter: Exporter[Any]) -> list[Stage]:
    pipeline = exporter.build_stages(exporter.temporary_prefix + "features")
    classes = exporter.model.classes
    if exporter.is_classifier and classes != tuple(range(len(classes))):
        prefix = exporter.output_prefix
        label = sql.build_label_lookup(prefix + "prediction", classes)
        pipeline.append(stages.build_sql_stage({prefix + "predictedLabel": label}))
    return pipeline
