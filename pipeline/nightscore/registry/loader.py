"""What MLflow imports to load a registered model. A copy is stored with each version."""

import sys
from pathlib import Path
from typing import Any


class _Pyfunc:
    def __init__(self, model: Any) -> None:
        self._model = model

    def predict(self, table: Any, params: Any = None) -> Any:
        return self._model.predict(table)


def _load_pyfunc(path: str) -> _Pyfunc:
    # Last on the path, so that an installed nightscore takes precedence over the bundled copy.
    sys.path.append(str(Path(__file__).with_name("bundled")))
    from nightscore.model.storage import load_model

    return _Pyfunc(load_model(Path(path)))
