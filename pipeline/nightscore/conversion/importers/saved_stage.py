"""Reads the directory in which Spark ML saved a stage, without a JVM."""

import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from nightscore.conversion.importers.options import check_known_names

_DENSE = 1  # the `type` of a stored vector or matrix


class SavedStage:
    """The stage saved in `directory`."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.metadata = json.loads(self.read_text("metadata"))
        self.class_name: str = self.metadata["class"].rpartition(".")[2]
        self.params = self.metadata.get("defaultParamMap", {}) | self.metadata.get("paramMap", {})

    def check_params(self, supported_params: str) -> None:
        """Raise ModelError unless `supported_params` lists all of the stage's parameters."""
        check_known_names(self.params, supported_params, f"The {self.class_name} stage")

    def read_text(self, name: str) -> bytes:
        """Return the concatenated lines of the text files in the subdirectory `name`."""
        paths = sorted((self.directory / name).glob("part-*"))
        return b"".join(line for path in paths for line in path.read_bytes().splitlines())

    def read_data(self) -> dict[str, Any]:
        """Return the single row of the stage's `data` table."""
        return pq.read_table(self.directory / "data").to_pylist()[0]

    def get_input_columns(self) -> dict[str, str]:
        """Return the input column of each output column, for a stage with one or several."""
        if "inputCols" in self.params:
            return dict(zip(self.params["outputCols"], self.params["inputCols"], strict=True))
        return {self.params["outputCol"]: self.params["inputCol"]}

    def list_stages(self) -> list[SavedStage]:
        """Return the stages of a pipeline or of a search's best model, or else this stage alone."""
        if self.class_name in ("CrossValidatorModel", "TrainValidationSplitModel"):
            return SavedStage(self.directory / "bestModel").list_stages()
        if self.class_name != "PipelineModel":
            return [self]
        directories = sorted((self.directory / "stages").glob("[0-9]*_*"))
        if len(directories) != len(self.params["stageUids"]):
            raise ValueError("a stage is missing")
        return [stage for path in directories for stage in SavedStage(path).list_stages()]


def convert_threshold(threshold: float | None) -> float | None:
    """Convert Spark's exclusive `threshold` to an inclusive one, or its default to None."""
    return None if threshold is None or threshold == 0.5 else math.nextafter(threshold, 1)


def read_vector(stored: dict[str, Any]) -> np.ndarray:
    """Convert the `stored` struct of a dense or sparse Spark vector to an array."""
    if stored["type"] == _DENSE:
        return np.array(stored["values"], float)
    values = np.zeros(stored["size"])
    values[stored["indices"]] = stored["values"]
    return values


def read_matrix(stored: dict[str, Any]) -> np.ndarray:
    """Convert the `stored` struct of a Spark matrix, which is column-major unless transposed."""
    shape = (stored["numRows"], stored["numCols"])
    storage_shape = shape if stored["isTransposed"] else shape[::-1]
    if stored["type"] == _DENSE:
        values = np.array(stored["values"], float).reshape(storage_shape)
    else:
        values = np.zeros(storage_shape)
        major_indices = np.repeat(np.arange(len(values)), np.diff(stored["colPtrs"]))
        values[major_indices, stored["rowIndices"]] = stored["values"]
    return values if stored["isTransposed"] else values.T.copy()
