"""The registry follows MLflow's own configuration, and survives interruptions."""

import sqlite3
from contextlib import closing

import pytest
from mlflow import MlflowClient
from mlflow.store.db import utils as database_utils
from mlflow.store.model_registry.sqlalchemy_store import SqlAlchemyStore

from nightscore.config.project import load_project
from nightscore.context import Context
from nightscore.errors import ModelError, SettingsError
from nightscore.model_refs import resolve_models
from nightscore.registry.connection import get_registry_uri, is_database_uri
from nightscore.registry.history import HistoryEntry, append_entry, read_history
from nightscore.registry.store import HISTORY_TAG, Registry
from nightscore.steps.promote import roll_back_champion
from operations.fixtures import (
    get_champion_number,
    make_linear_model,
    offset_day,
    promote_new_version,
    register_version,
)
from support import DAY, write_project


@pytest.fixture
def project(make_project):
    project = make_project({})
    promote_new_version(project, 0.5, offset_day(-1))
    promote_new_version(project, 1, DAY)
    return project


def test_registry_uri_variable_selects_registry(make_project, empty_store, monkeypatch):
    project = make_project({})
    empty_store.copy(project.root / "registry.db")
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", f"sqlite:///{project.root}/registry.db")
    promote_new_version(project, 1, DAY)
    client = MlflowClient(Registry(project).uri)
    assert client.get_model_version_by_alias("churn", "champion").version == 1
    assert resolve_models(["churn"], project)[0].version == 1
    monkeypatch.delenv("MLFLOW_REGISTRY_URI")
    assert Registry(project).find_model("churn") is None


@pytest.mark.parametrize("uri", ["databricks", "databricks://prod", "http://127.0.0.1:1"])
def test_default_registry_uri_matches_mlflow(tmp_path, uri):
    project = load_project(write_project(tmp_path, {}, tracking=uri))
    assert get_registry_uri(project) == MlflowClient(uri)._registry_uri


def test_only_databases_get_local_artifact_paths():
    assert all(map(is_database_uri, ["sqlite:///a.db", "postgresql+psycopg://h/d", "mysql://h/d"]))
    assert not any(
        map(is_database_uri, ["azureml://h/x", "arn:aws:sagemaker:r:1:s/n", "https://h"])
    )


def test_prefixes_give_qualified_names_and_need_no_order_by(make_project, monkeypatch):
    search = SqlAlchemyStore.search_model_versions

    def search_without_order(
        self, filter_string=None, max_results=1, order_by=None, page_token=None
    ):
        assert not order_by  # as in Unity Catalog
        return search(self, filter_string, 2, ["version_number ASC"], page_token)

    monkeypatch.setattr(SqlAlchemyStore, "search_model_versions", search_without_order)
    prefixes = {"model_prefix": "main.ml.", "experiment_prefix": "/Shared/scores/"}
    project = make_project({}, registry=prefixes)
    for strength in (0.1, 0.2, 0.3):
        promote_new_version(project, strength, DAY)
    registry = Registry(project)
    assert registry.client.get_model_version_by_alias("main.ml.churn", "champion").version == 3
    assert registry.client.get_experiment_by_name("/Shared/scores/churn")
    assert [version.number for version in registry.list_latest_versions("churn", 2)] == [3, 2]
    for ref in ("churn", "models:/churn/3", "models:/main.ml.churn@champion"):
        assert resolve_models([ref], project)[0].version == 3


def test_history_writes_are_synchronous_under_async_logging(project, monkeypatch):
    monkeypatch.setenv("MLFLOW_ENABLE_ASYNC_LOGGING", "true")
    monkeypatch.setenv("MLFLOW_ASYNC_LOGGING_BUFFERING_SECONDS", "2")
    registry = Registry(project)
    history = read_history(registry, "churn")
    entries = [
        HistoryEntry.from_version("promoted", registry.get_version("churn", number), DAY, "test")
        for number in (1, 2)
    ]
    assert [append_entry(registry, history, entry) for entry in entries] == [True, False]
    assert get_champion_number(project) == 1


def test_rollback_reason_is_stored_completely_or_rejected(project):
    with pytest.raises(SettingsError, match="Shorten --reason"):
        roll_back_champion(Context(project), "churn", reason="x" * 6000)
    assert get_champion_number(project) == 2
    reason = "\U0001f525" * 1000
    roll_back_champion(Context(project), "churn", reason=reason)
    assert read_history(Registry(project), "churn").entries[-1].reason == reason


def test_truncated_history_entry_is_readable(project):
    registry = Registry(project)
    text = (
        '{"format": 1, "action": "rolled back", "version": 1, "digest": null, '
        '"holds_from": "2024-03-11", "reason": "\\ud83d\\udd25\\ud8'
    )
    registry.client.log_param(registry.find_model("churn").tags[HISTORY_TAG], "000002", text)
    assert read_history(registry, "churn").get_version_on(offset_day(1)) == 1


def test_missing_champion_error_mentions_force(make_project):
    project = make_project({})
    register_version(project, make_linear_model(1))
    with pytest.raises(ModelError, match=r"nightscore promote churn.*--force"):
        resolve_models(["churn"], project)


def test_interrupted_store_creation_leaves_no_store(tmp_path, monkeypatch):
    def interrupt(engine):
        raise KeyboardInterrupt

    project = load_project(write_project(tmp_path, {}))
    monkeypatch.setattr(database_utils, "_upgrade_db", interrupt)
    with pytest.raises(KeyboardInterrupt):
        Registry(project)
    assert not list(project.state_directory.rglob("mlflow.db"))


def test_half_created_store_is_created_again(make_project):
    project = make_project({})
    with closing(sqlite3.connect(project.state_directory / "mlflow.db")) as connection:
        connection.executescript(
            "DELETE FROM experiments; DELETE FROM alembic_version; DROP TABLE model_versions"
        )
    assert register_version(project, make_linear_model(1)) == 1
