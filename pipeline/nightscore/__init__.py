"""Train on one machine, score hundreds of millions of rows on Spark, every day."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nightscore.api.project import Project
    from nightscore.api.scoring import load, score
    from nightscore.api.training import train
    from nightscore.errors import NightscoreError
    from nightscore.model.model import Model

__version__ = "0.2.0"
__all__ = ["Model", "NightscoreError", "Project", "load", "score", "train"]

# MLflow starts its telemetry on import, so this must come before any module that imports it.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")

_MODULE_BY_NAME = {
    "Model": "nightscore.model.model",
    "NightscoreError": "nightscore.errors",
    "Project": "nightscore.api.project",
    "load": "nightscore.api.scoring",
    "score": "nightscore.api.scoring",
    "train": "nightscore.api.training",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, to keep `--help`, DAG parsing and Spark workers fast.
    if name in _MODULE_BY_NAME:
        return getattr(import_module(_MODULE_BY_NAME[name]), name)
    raise AttributeError(f"module 'nightscore' has no attribute {name!r}")
