"""A model as an MLflow pyfunc, which loads even where nightscore is not installed."""

import shutil
import warnings
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import mlflow
from mlflow.models import ModelSignature
from mlflow.types import ColSpec, Schema
from mlflow.types.schema import AnyType, Array, DataType

import nightscore
from nightscore.model.model import Model
from nightscore.model.storage import MLFLOW_MODEL_FILE, save_model

_PACKAGE = Path(nightscore.__file__).parent


def save_pyfunc(model: Model, directory: Path) -> None:
    """Write `model` to `directory` as an MLflow model, with a copy of the scoring code."""
    with TemporaryDirectory() as temporary, warnings.catch_warnings():
        # An example would put a row of someone's data in the registry.
        warnings.filterwarnings("ignore", ".*An input example was not provided")
        data = Path(temporary, Path(MLFLOW_MODEL_FILE).name)
        save_model(model, data)
        loader = shutil.copy(
            _PACKAGE / "registry/loader.py", Path(temporary, "nightscore_loader.py")
        )
        bundled = Path(temporary, "bundled/nightscore")
        shutil.copytree(_PACKAGE / "model", bundled / "model", ignore=lambda *_: ["__pycache__"])
        for name in ("__init__.py", "errors.py"):
            shutil.copy(_PACKAGE / name, bundled)
        mlflow.pyfunc.save_model(
            str(directory),
            loader_module="nightscore_loader",
            data_path=str(data),
            code_paths=[str(loader), str(bundled.parent)],
            signature=_build_signature(model),
            pip_requirements=_list_requirements(model),
        )


def _list_requirements(model: Model) -> list[str]:
    names = ["numba", "numpy", "pyarrow", *(["duckdb"] if model.population else [])]
    pins = [f"{name}=={version(name)}" for name in names]
    return pins + model.predictor.get_requirements()


def _build_signature(model: Model) -> ModelSignature:
    # MLflow would reject int64 for a double, and a null in an integer. The model checks types.
    inputs = Schema([ColSpec(AnyType(), name) for name in model.input_names])
    output = Array(DataType.double) if model.task == "multiclass" else DataType.double
    return ModelSignature(inputs, Schema([ColSpec(output)]))
