"""Reads which inputs a training run used."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from nightscore.errors import ServiceError
from nightscore.registry.store import Registry


def read_lineage(registry: Registry, run_id: str) -> list[dict[str, Any]]:
    """Return the inputs that `log_lineage` logged to the run `run_id`, or none if they are gone."""
    try:
        with registry.translate_errors(), TemporaryDirectory() as directory:
            path = registry.client.download_artifacts(run_id, "lineage.json", directory)
            return json.loads(Path(path).read_bytes())["inputs"]
    except ServiceError:  # the version was imported, or its run was deleted
        return []
