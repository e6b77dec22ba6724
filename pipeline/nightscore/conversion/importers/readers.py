"""Reads a model from a file, a directory or an in-memory estimator. Nothing is unpickled."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa

from nightscore.conversion.importers.estimators import import_estimator
from nightscore.conversion.importers.lightgbm import import_lightgbm
from nightscore.conversion.importers.options import (
    DEFAULT_IMPORT_OPTIONS,
    SUPPORTED_MODELS,
    ImportOptions,
)
from nightscore.conversion.importers.saved_objects import read_skops_file
from nightscore.conversion.importers.xgboost import (
    MAX_MODEL_BYTES,
    check_file_size,
    import_xgboost,
    read_document,
)
from nightscore.errors import ModelError, summarize_error
from nightscore.model.model import Model
from nightscore.model.storage import FORMAT_KEY, MLFLOW_MODEL_FILE, parse_model

ORIGINAL_FILE = "nightscore.json"  # the copy of the source model in an export's directory
_PARSE_ERRORS = (
    LookupError,
    TypeError,
    ValueError,
    AttributeError,
    OverflowError,
    RecursionError,
    pa.ArrowException,
)
# A pickle, and the zlib, gzip, bzip2 and xz compression that joblib may apply to one.
_PICKLE_PREFIXES = (b"\x80", b"x\x01", b"x^", b"x\x9c", b"x\xda", b"\x1f\x8b", b"BZh", b"\xfd7zXZ")
# By MLflow flavor, the key of the model's file.
_FLAVOR_FILE_KEYS = {"xgboost": "data", "lightgbm": "data", "sklearn": "pickled_model"}
_CATBOOST_ERROR = f"CatBoost models are not supported. {SUPPORTED_MODELS}"


def read_model(
    path: Path, options: ImportOptions = DEFAULT_IMPORT_OPTIONS, *, display_name: str | None = None
) -> Model:
    """Read the model file or directory at `path`, and apply the import `options`.

    Error messages call the model `display_name`, which defaults to the path.
    """
    with _translate_load_errors(display_name or str(path)):
        if path.is_dir():
            return options.apply(_read_directory(path, options))
        return options.apply(_read_file(path, options))


def read_estimator(estimator: Any, options: ImportOptions = DEFAULT_IMPORT_OPTIONS) -> Model:
    """Copy a fitted `estimator`, or a `Model`, and apply the import `options`."""
    with _translate_load_errors(f"the {type(estimator).__name__}"):
        if isinstance(estimator, Model):
            _check_no_training_options(options)
            return options.apply(estimator)
        return options.apply(import_estimator(estimator, options))


@contextmanager
def _translate_load_errors(subject: str) -> Iterator[None]:
    try:
        yield
    except ModelError as error:
        raise ModelError(f"Cannot load {subject}. {error}") from error
    except OSError as error:
        raise ModelError(f"Cannot load {subject}: {summarize_error(error)}.") from error
    except _PARSE_ERRORS as error:
        raise ModelError(
            f"Cannot load {subject}. The model is damaged or incomplete ({type(error).__name__}: "
            f"{summarize_error(error)}). Save it again."
        ) from error


def _read_file(
    path: Path, options: ImportOptions, container_names: Sequence[str] | None = None
) -> Model:
    """`container_names` are the feature names of a model that has none itself."""
    check_file_size(path)
    with path.open("rb") as stream:
        header = stream.read(8)
    if header.startswith((b"tree\n", b"tree\r\n")):
        return import_lightgbm(path.read_text(encoding="utf-8"), options, container_names)
    if header.startswith(b"PK\x03\x04"):
        return import_estimator(read_skops_file(path, MAX_MODEL_BYTES), options, container_names)
    if header.startswith(b"CBM1"):
        raise ModelError(_CATBOOST_ERROR)
    if header.startswith(_PICKLE_PREFIXES) and not path.name.endswith((".json.gz", ".txt.gz")):
        raise ModelError(
            "The file is a pickle, and loading it would run code. If you trust it, convert it "
            "in Python, and use model.json:\n"
            "  import joblib, nightscore\n"
            f"  nightscore.load(joblib.load({str(path)!r})).save('model.json')"
        )
    document = read_document(path)
    if "oblivious_trees" in document or "features_info" in document:
        raise ModelError(_CATBOOST_ERROR)
    if FORMAT_KEY not in document:
        return import_xgboost(document, options, container_names)
    if options.missing is not None:
        raise ModelError("The model records its own missing values. Omit `missing`.")
    _check_no_training_options(options)
    return parse_model(document)


def _check_no_training_options(options: ImportOptions) -> None:
    for name in ("offset", "rounds"):
        if getattr(options, name) is not None:
            raise ModelError(
                f"`{name}` applies only when a model is first imported. Omit it, or give the "
                "path of the original model."
            )


def _read_directory(directory: Path, options: ImportOptions) -> Model:
    for name in (MLFLOW_MODEL_FILE, ORIGINAL_FILE):
        if (directory / name).is_file():
            return _read_file(directory / name, options)
    if (directory / "MLmodel").is_file():
        return _read_mlflow_model(directory, options)
    if (directory / "metadata").is_dir():
        from nightscore.conversion.importers.spark_ml import import_spark_model

        return import_spark_model(directory, options)
    raise ModelError(
        "The directory contains neither an MLflow model (MLmodel) nor a Spark model (metadata). "
        "Give the path of the model's own directory or file."
    )


def _read_mlflow_model(directory: Path, options: ImportOptions) -> Model:
    from nightscore.config.parsing import read_yaml
    from nightscore.conversion.importers.spark_ml import import_spark_model

    metadata = read_yaml(directory / "MLmodel")
    flavors = metadata["flavors"]
    if "spark" in flavors:
        return import_spark_model(directory / Path(flavors["spark"]["model_data"]).name, options)
    for flavor, key in _FLAVOR_FILE_KEYS.items():
        if flavor in flavors:
            # MLflow itself passes the columns to a model without names in the signature's order.
            path = directory / Path(flavors[flavor][key]).name
            return _read_file(path, options, _get_signature_names(metadata))
    raise ModelError(
        f"The model's MLflow flavors are {', '.join(flavors)}, and only "
        f"{', '.join(_FLAVOR_FILE_KEYS)} and spark can be read without running code. Load the "
        "model yourself, and pass the object to nightscore.load."
    )


def _get_signature_names(metadata: dict[str, Any]) -> list[str] | None:
    inputs = json.loads((metadata.get("signature") or {}).get("inputs") or "[]")
    names = [column.get("name") for column in inputs if column["type"] != "tensor"]
    return names if all(isinstance(name, str) for name in names) else None
