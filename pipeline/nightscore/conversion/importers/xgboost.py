"""Imports XGBoost's own model files, from release 1.0 on."""

import json
import shlex
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from nightscore.conversion.importers.levels import assign_levels, find_max_codes
from nightscore.conversion.importers.options import (
    SUPPORTED_MODELS,
    ImportOptions,
    add_sentinel,
    normalize_labels,
)
from nightscore.conversion.importers.ubjson import parse_ubjson
from nightscore.errors import ModelError
from nightscore.model.booster import XGBoostPredictor
from nightscore.model.features import Feature, Levels
from nightscore.model.model import Label, Model

MAX_MODEL_BYTES = 1 << 30
# The header of the legacy binary format ends in reserved bytes, which are zero.
_LEGACY_HEADER_SIZE = 136
_LEGACY_RESERVED_SIZE = 56
_UBJSON_LENGTH_MARKERS = (b"i", b"U", b"I", b"l", b"L")
# By the `type` of an unsigned level array. UBJSON has only signed types wider than a byte.
_UNSIGNED_BITS = {10: 8, 12: 16, 14: 32, 16: 64}
_UNKNOWN_FORMAT = (
    "The file is not a model of XGBoost, LightGBM or skops. Save an XGBoost or LightGBM model with "
    f"save_model; the output of dump_model lacks what scoring needs. {SUPPORTED_MODELS}"
)


def check_file_size(path: Path) -> None:
    """Raise ModelError if the file `path` is too large to be read as a model."""
    size = path.stat().st_size
    if size > MAX_MODEL_BYTES:
        raise ModelError(
            f"The file has {size >> 20:,} MB, and the limit is {MAX_MODEL_BYTES >> 20:,} MB. "
            "Check that it is a model, or train a smaller one."
        )


def read_document(path: Path, offset: int = 0) -> Any:
    """Parse the JSON or UBJSON that starts at byte `offset` of the file `path`.

    The format is detected from the first bytes, as XGBoost detects it.
    """
    check_file_size(path)
    with path.open("rb") as stream:
        stream.seek(offset)
        header = stream.read(_LEGACY_HEADER_SIZE)
        reserved = header[_LEGACY_HEADER_SIZE - _LEGACY_RESERVED_SIZE :]
        if header.startswith(b"binf") or reserved == bytes(_LEGACY_RESERVED_SIZE):
            raise ModelError(_format_legacy_binary_error(path, offset))
        if not header.lstrip().startswith(b"{"):
            raise ModelError(_UNKNOWN_FORMAT)
        return parse_document(header + stream.read())


def parse_document(content: bytes) -> Any:
    """Parse `content`, which is JSON or UBJSON."""
    # In UBJSON, the opening brace is followed by the type of the first key's length.
    if content[1:2] in _UBJSON_LENGTH_MARKERS:
        return parse_ubjson(content)
    return from_json(content)  # twice as fast as `json.loads`


def read_booster(
    document: Any, options: ImportOptions
) -> tuple[XGBoostPredictor, tuple[Label, ...]]:
    """Return the predictor in the XGBoost `document`, read with `options`, and its classes."""
    if "learner" not in document:
        raise ModelError(_UNKNOWN_FORMAT)
    labels = _get_wrapper_settings(document).get("classes_") or ()
    if options.rounds == "all":
        document["learner"].get("attributes", {}).pop("best_iteration", None)
    total_tree_count = _count_trees(document)
    predictor = XGBoostPredictor.from_document(document)
    options.report_dropped_trees(_count_trees(document), total_tree_count)
    if options.offset is not None:  # XGBoost uses a base margin instead of base_score
        predictor = predictor.with_base_margin(0)
    if not predictor.objective.startswith(("binary:", "multi:")):
        return predictor, ()
    class_count = max(2, predictor.n_outputs)
    if len(labels) == class_count:
        return predictor, normalize_labels(labels)
    return predictor, tuple(range(class_count))


def import_xgboost(
    document: Any, options: ImportOptions, container_names: Sequence[str] | None = None
) -> Model:
    """Build a model from the XGBoost `document` and the import `options`.

    `container_names`, such as those of an MLflow signature, apply if the document has no names.
    """
    missing = _get_wrapper_settings(document).get("missing")
    predictor, classes = read_booster(document, options)
    stored_names = document["learner"].get("feature_names") or container_names
    names = options.get_feature_names(stored_names, predictor.n_features)
    features = _read_features(predictor, names, options)
    return add_sentinel(Model(features, predictor, classes), missing)


def _read_features(
    predictor: XGBoostPredictor, names: list[str], options: ImportOptions
) -> tuple[Feature, ...]:
    learner = predictor.document["learner"]
    version = predictor.document.get("version", [])
    encodings = learner["gradient_booster"]["model"].pop("cats", {}).get("enc") or [{}] * len(names)
    type_codes = learner.get("feature_types") or [None] * len(names)
    max_codes = {}
    if not predictor.is_linear:
        max_codes = find_max_codes(predictor.forest or predictor.read_all_trees())
    features = []
    for index, (name, encoding) in enumerate(zip(names, encodings, strict=True)):
        if encoding.get("values") or encoding.get("offsets"):
            features.append(Feature(name, _read_levels(name, encoding, version)))
        elif index in max_codes or (type_codes[index] == "c" and predictor.is_linear):
            features.append(Feature(name, has_unknown_levels=True))
        else:
            # A category that no tree splits on needs no levels.
            features.append(Feature(name, () if type_codes[index] == "c" else None))
    return assign_levels(features, options.levels, max_codes)


def _count_trees(document: Any) -> int:
    booster = document["learner"].get("gradient_booster", {})
    return len(booster.get("gbtree", booster).get("model", {}).get("trees", ()))


def _format_legacy_binary_error(path: Path, offset: int) -> str:
    code = (
        f"import sys, xgboost; raw = bytearray(open(sys.argv[1], 'rb').read()[{offset}:]); "
        "xgboost.Booster(model_file=raw).save_model('model.json')"
    )
    return (
        "The file is in the binary format that XGBoost 3.1 dropped. Save it as model.json with:\n"
        "  python3 -m venv old-xgboost && old-xgboost/bin/pip install xgboost==3.0.5\n"
        f'  old-xgboost/bin/python -c "{code}" {shlex.quote(str(path))}'
    )


def _get_wrapper_settings(document: Any) -> dict[str, Any]:
    """Return the settings that the scikit-learn wrapper of XGBoost 1.x saved in `document`."""
    attributes = document.get("learner", {}).get("attributes", {})
    return json.loads(attributes.get("scikit_learn", "{}"))


def _read_levels(name: str, encoding: dict[str, Any], version: list[int]) -> Levels:
    if "offsets" not in encoding:
        bits = _UNSIGNED_BITS.get(encoding.get("type", 0))
        return tuple(int(value) % 2**bits if bits else int(value) for value in encoding["values"])
    text = bytes(byte % 256 for byte in encoding["values"])
    # Those releases measured the names in characters, and then stored that many bytes.
    if version < [3, 4] and not text.isascii():
        raise ModelError(
            f"XGBoost before 3.4 corrupts category names that are not ASCII, and {name!r} has one. "
            "Train the model with XGBoost 3.4 or `nightscore train`, or rename the categories."
        )
    return tuple(text[start:stop].decode() for start, stop in pairwise(encoding["offsets"]))
