"""A uniform view of Python estimators, whether in memory or in a skops file.

A skops file is read as data: no class in it is imported, and no object is constructed.
"""

import io
import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nightscore.conversion.importers.options import check_known_names
from nightscore.errors import ModelError

_LIBRARIES = ("sklearn", "xgboost", "lightgbm")
_SCORING_METHODS = {"predict", "predict_proba", "decision_function", "transform", "fit_transform"}
_MAX_SKOPS_PROTOCOL = 2


@dataclass(frozen=True)
class SavedObject:
    """An object of the class `class_name` of the top-level package `library`."""

    library: str
    class_name: str
    state: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.state[name]

    def get(self, name: str, default: Any = None) -> Any:
        """Return the attribute `name`, or `default` if the object has none."""
        return self.state.get(name, default)

    def check_params(self, supported_params: str) -> None:
        """Raise ModelError unless `supported_params` lists all of the object's parameters.

        By scikit-learn's convention, any other attribute starts or ends with an underscore.
        """
        params = [name for name in self.state if "_" not in (name[0], name[-1])]
        check_known_names(params, supported_params, f"The {self.class_name}")


def inspect_object(value: Any) -> SavedObject:
    """Return the view of `value`. A subclass that scores as its library's class counts as that."""
    if isinstance(value, SavedObject):
        return value
    for value_class in type(value).__mro__:
        library = value_class.__module__.partition(".")[0]
        if library in _LIBRARIES:
            return SavedObject(library, value_class.__name__, value.__getstate__() or {})
        if _SCORING_METHODS & vars(value_class).keys():
            break
    return SavedObject(type(value).__module__.partition(".")[0], type(value).__name__, {})


def get_dtype(value: Any) -> np.dtype:
    """Return the dtype that the parameter `value` names. A skops file has only a class's name."""
    return np.dtype(value.class_name if isinstance(value, SavedObject) else value)


def read_skops_file(path: Path, max_bytes: int) -> SavedObject:
    """Return the object in the skops file `path`, which may expand to at most `max_bytes`."""
    try:
        with zipfile.ZipFile(path) as archive:
            if "schema.json" not in archive.namelist():
                raise ModelError(
                    "The file is a ZIP archive, but not a skops file. Extract it, and give the "
                    "path of the model in it."
                )
            size = sum(member.file_size for member in archive.infolist())
            if size > max_bytes:
                raise ModelError(
                    f"The file expands to {size >> 20:,} MB, and the limit is "
                    f"{max_bytes >> 20:,} MB. Train a smaller model."
                )
            schema = json.loads(archive.read("schema.json"))
            if schema["protocol"] > _MAX_SKOPS_PROTOCOL:
                raise ModelError(
                    f"The file has skops protocol {schema['protocol']}, but this release reads up "
                    f"to {_MAX_SKOPS_PROTOCOL}. Upgrade nightscore."
                )
            return inspect_object(_SkopsReader(archive).read_node(schema))
    except zipfile.BadZipFile as error:
        raise ValueError(error) from error


class _SkopsReader:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._files: dict[str, bytes] = {}  # several nodes may refer to one file

    def read_node(self, node: dict[str, Any]) -> Any:
        content: Any = node.get("content")
        match node["__loader__"]:
            case "JsonNode":
                return json.loads(content)
            case "DictNode":
                return {key: self.read_node(value) for key, value in content.items()}
            case "NdArrayNode" if node["type"] == "numpy":
                return np.load(io.BytesIO(self._read_file(node)), allow_pickle=False)[()]
            case "ListNode" | "TupleNode" | "NdArrayNode" if isinstance(content, list):
                return [self.read_node(item) for item in content]
            case "DTypeNode":
                return getattr(self.read_node(content), "dtype", np.dtype(object))
            case "BytesNode" | "BytearrayNode":
                return self._read_file(node)
        has_state = isinstance(content, dict) and content.get("__loader__") == "DictNode"
        state = self.read_node(content) if has_state else {}
        return SavedObject(node["__module__"].partition(".")[0], node["__class__"], state)

    def _read_file(self, node: dict[str, Any]) -> bytes:
        if node["file"] not in self._files:
            self._files[node["file"]] = self._archive.read(node["file"])
        return self._files[node["file"]]
