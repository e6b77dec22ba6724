"""Resolves MLflow's URIs, and connects to its stores with a timeout."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path

import mlflow
from mlflow import MlflowClient
from mlflow.store.db.db_types import DATABASE_ENGINES
from sqlalchemy import NullPool, create_engine, make_url
from sqlalchemy.exc import ArgumentError

from nightscore.config.project import Project
from nightscore.errors import ModelError, SettingsError
from nightscore.registry.sqlite_store import SQLITE_PREFIX, prepare_sqlite_store

TIMEOUT_SECONDS = 15.0


def get_tracking_uri(project: Project | None) -> str:
    """Return the `tracking` setting, or else MLFLOW_TRACKING_URI, or else the project's store."""
    uri = (project and project.settings.tracking) or os.environ.get("MLFLOW_TRACKING_URI")
    if project:
        return _resolve_uri(uri or f"{SQLITE_PREFIX}{project.state_directory}/mlflow.db", project)
    if uri or mlflow.is_tracking_uri_set():
        return uri or mlflow.get_tracking_uri()
    raise ModelError(
        "A registered model needs a registry. Work in a project's directory, or set "
        "MLFLOW_TRACKING_URI. For a model file, give its path."
    )


def get_registry_uri(project: Project | None) -> str:
    """Return the `registry.uri` setting, or else the URI that MLflow's own client would use."""
    if project is None:
        return mlflow.get_registry_uri()
    uri = project.settings.registry.uri or os.environ.get("MLFLOW_REGISTRY_URI")
    if uri:
        return _resolve_uri(uri, project)
    tracking_uri = get_tracking_uri(project)
    scheme, separator, profile = tracking_uri.partition(":")
    return f"databricks-uc{separator}{profile}" if scheme == "databricks" else tracking_uri


def is_database_uri(uri: str) -> bool:
    """Return whether MLflow opens `uri` as a SQL database, with no server in between."""
    return uri.partition(":")[0].partition("+")[0] in DATABASE_ENGINES


def connect_client(tracking_uri: str, registry_uri: str, artifact_root: Path) -> MlflowClient:
    """Return a client whose stores have answered. `artifact_root` is the project's own."""
    # MLflow's default retries wait minutes for a store that is down, or that never answers.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    for uri in dict.fromkeys([tracking_uri, registry_uri]):
        if uri.startswith(SQLITE_PREFIX):
            prepare_sqlite_store(Path(uri.removeprefix(SQLITE_PREFIX)), artifact_root)
        elif is_database_uri(uri):
            _check_database_answers(uri)
    client = MlflowClient(tracking_uri, registry_uri)
    if is_database_uri(registry_uri):  # no timeout, since MLflow may first create the tables
        client.search_registered_models(max_results=1)
    else:
        _call_with_timeout(lambda: client.search_registered_models(max_results=1))
    return client


def _resolve_uri(uri: str, project: Project) -> str:
    if uri.startswith(SQLITE_PREFIX):
        return f"{SQLITE_PREFIX}{project.root / uri.removeprefix(SQLITE_PREFIX)}"
    return uri


def _check_database_answers(uri: str) -> None:
    try:
        url = make_url(uri)
    except ValueError, ArgumentError:  # the error's text may contain part of a password
        raise SettingsError(
            "The MLflow URI has no valid port. Write it as scheme://user:password@host:port/"
            "database, with any @, : or / in the password percent-encoded."
        ) from None
    engine = create_engine(url, poolclass=NullPool)
    _call_with_timeout(lambda: engine.connect().close())


def _call_with_timeout(function: Callable[[], object]) -> None:
    """Bound one call. The drivers' own timeouts differ by dialect, or apply to every request."""
    future: Future[object] = Future()

    def call_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    # A daemon thread, unlike a pool's thread, does not delay the exit of the process.
    thread = threading.Thread(target=call_function, daemon=True)
    thread.start()
    thread.join(TIMEOUT_SECONDS)
    if not future.done():
        raise TimeoutError(f"no answer in {TIMEOUT_SECONDS:g} s")
    future.result()
