"""The project's experiments and runs in MLflow's tracking store."""

import os
import sqlite3
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mlflow.entities import Metric, Param, Run
from mlflow.exceptions import MlflowException
from mlflow.utils.validation import MAX_PARAM_VAL_LENGTH
from sqlalchemy.exc import SQLAlchemyError

from nightscore.config.project import Project, RegistrySettings
from nightscore.errors import ServiceError, redact_secrets, summarize_error
from nightscore.registry.connection import (
    connect_client,
    get_registry_uri,
    get_tracking_uri,
    is_database_uri,
)


@contextmanager
def ignore_error_codes(*codes: str) -> Iterator[None]:
    """Suppress an MlflowException whose error code is among `codes`."""
    try:
        yield
    except MlflowException as error:
        if error.error_code not in codes:
            raise


class TrackingStore:
    """A connection to MLflow. Each model has one experiment, which methods take as `name`."""

    def __init__(self, project: Project | None) -> None:
        self.uri = get_tracking_uri(project)
        self.registry_uri = get_registry_uri(project)
        self.settings = project.settings.registry if project else RegistrySettings()
        state_directory = project.state_directory if project else Path(".nightscore").resolve()
        self._artifact_root = state_directory / "artifacts"
        with self.translate_errors():
            self.client = connect_client(self.uri, self.registry_uri, self._artifact_root)

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Raise a failure of MLflow or its database as a ServiceError without secrets."""
        try:
            yield
        except ModuleNotFoundError as error:
            raise ServiceError(
                f"MLflow needs {error.name} for this store. Install it, or nightscore's "
                "`postgres` or `s3` extra."
            ) from error
        except (MlflowException, SQLAlchemyError, sqlite3.Error, OSError) as error:
            uris = " and ".join(dict.fromkeys([self.uri, self.registry_uri]))
            raise ServiceError(
                redact_secrets(f"MLflow at {uris} failed: {summarize_error(error)}. ")
                + "Check the tracking setting, and that the store is up."
            ) from error

    @contextmanager
    def start_run(
        self, name: str, run_name: str, tags: dict[str, str] | None = None
    ) -> Iterator[str]:
        """Yield the id of a new run in the experiment `name`, and mark it finished or failed."""
        with self.translate_errors():
            run = self.client.create_run(self.get_experiment_id(name), run_name=run_name, tags=tags)
            status = "FAILED"
            try:
                yield run.info.run_id
                status = "FINISHED"
            finally:
                self.client.set_terminated(run.info.run_id, status)

    def log_run_data(
        self, run_id: str, params: Mapping[str, Any], metrics: Mapping[str, float]
    ) -> None:
        """Log `params`, without secrets and cut to MLflow's limit, and `metrics` to the run."""
        texts = {key: redact_secrets(str(value)) for key, value in params.items()}
        timestamp = int(time.time() * 1000)
        with self.translate_errors():
            self.client.log_batch(
                run_id,
                metrics=[Metric(key, value, timestamp, 0) for key, value in metrics.items()],
                params=[Param(key, text[:MAX_PARAM_VAL_LENGTH]) for key, text in texts.items()],
                synchronous=True,  # whatever MLFLOW_ENABLE_ASYNC_LOGGING says: the gate reads them
            )

    def log_artifacts(self, run_id: str, directory: Path | str, artifact_path: str) -> None:
        """Copy the files in `directory` to `artifact_path` in the run."""
        with self.translate_errors():
            self.client.log_artifacts(run_id, str(directory), artifact_path)

    def get_run_params(self, run_id: str) -> dict[str, str]:
        """Return the parameters of the run."""
        with self.translate_errors():
            return self.client.get_run(run_id).data.params

    def get_run_metrics(self, run_id: str) -> dict[str, float]:
        """Return the latest value of each metric of the run."""
        with self.translate_errors():
            return self.client.get_run(run_id).data.metrics

    def search_runs(self, name: str, condition: str) -> list[Run]:
        """Return the latest 1,000 runs of `name` that match `condition`, newest first."""
        with self.translate_errors():
            experiment = self.client.get_experiment_by_name(self._get_experiment_name(name))
            if experiment is None:
                return []
            return list(self.client.search_runs([experiment.experiment_id], condition))

    def get_run_url(self, run_id: str) -> str | None:
        """Return the run's address in MLflow's web UI, or None if that UI is unknown."""
        base_url = os.environ.get("NIGHTSCORE_MLFLOW_PAGE") or self.uri
        if not base_url.startswith("http"):
            return None
        with self.translate_errors():
            experiment_id = self.client.get_run(run_id).info.experiment_id
        parts = urlsplit(base_url)
        host = parts.netloc.rpartition("@")[2]
        base_url = f"{parts.scheme}://{host}{parts.path.rstrip('/')}"
        return f"{base_url}/#/experiments/{experiment_id}/runs/{run_id}"

    def get_experiment_id(self, name: str) -> str:
        """Return the id of the experiment for `name`, creating it if necessary."""
        experiment_name = self._get_experiment_name(name)
        if experiment := self.client.get_experiment_by_name(experiment_name):
            return experiment.experiment_id
        # A server chooses the artifact location. With only a database, MLflow would use ./mlruns.
        location = (self._artifact_root / name).as_uri() if is_database_uri(self.uri) else None
        # Without the tag, MLflow's UI opens in its view for language models.
        tags = {"mlflow.experimentKind": "custom_model_development"}
        with ignore_error_codes("RESOURCE_ALREADY_EXISTS"):  # created by a concurrent process
            self.client.create_experiment(experiment_name, location, tags)
        if experiment := self.client.get_experiment_by_name(experiment_name):
            return experiment.experiment_id
        raise MlflowException(f"cannot create the experiment {experiment_name}")

    def _get_experiment_name(self, name: str) -> str:
        if prefix := self.settings.experiment_prefix:
            return prefix + name
        if self.uri.startswith("databricks"):  # an absolute path in an existing workspace directory
            return f"/Shared/nightscore-{name.replace('/', '-')}"
        return f"nightscore/{name}"
