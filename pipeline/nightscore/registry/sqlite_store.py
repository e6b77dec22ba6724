"""Creates MLflow's SQLite store atomically, and updates its paths when a project has moved."""

import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import unquote

from filelock import FileLock
from mlflow import MlflowClient

from nightscore.tables.files import write_atomically

SQLITE_PREFIX = "sqlite:///"
_LOCK_TIMEOUT_SECONDS = 60
_PATH_COLUMNS = [
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
]


def prepare_sqlite_store(database: Path, artifact_root: Path) -> None:
    """Ensure that `database` is a complete store whose paths point into `artifact_root`."""
    database = database.resolve()
    with FileLock(f"{database}.lock"):
        if not database.exists() or _is_incomplete(database):
            # MLflow's migrations are not transactional, and cannot resume after an interruption.
            with write_atomically(database) as temporary_path:
                uri = f"{SQLITE_PREFIX}{temporary_path}"
                MlflowClient(uri, uri).search_experiments(max_results=1)
        elif artifact_root.is_dir():
            _update_artifact_paths(database, artifact_root)


def _is_incomplete(database: Path) -> bool:
    """MLflow adds the default experiment after its last migration, and never removes it."""
    with closing(sqlite3.connect(database, timeout=_LOCK_TIMEOUT_SECONDS)) as connection:
        tables = {name for (name,) in connection.execute("SELECT name FROM sqlite_master")}
        if tables and "experiments" not in tables:
            return False  # another program's database, or one that MLflow can still complete
        return not any(
            connection.execute(f"SELECT 1 FROM {table} LIMIT 1").fetchone()
            for table in tables & {"experiments", "registered_models"}
        )


def _update_artifact_paths(database: Path, artifact_root: Path) -> None:
    """MLflow stores absolute paths, and has no API that changes them.

    Without this, a moved project would lose its models, and a copy would write into the original.
    """
    if not database.is_relative_to(artifact_root.parent.parent.resolve()):
        return
    new_prefix = f"{artifact_root.as_uri()}/"
    marker = f"/{artifact_root.parent.name}/{artifact_root.name}/"
    with closing(sqlite3.connect(database, timeout=_LOCK_TIMEOUT_SECONDS)) as connection:
        old_prefixes = set()
        for (location,) in connection.execute("SELECT artifact_location FROM experiments"):
            root, separator, name = (location or "").rpartition(marker)
            # Another project may share this store, and its files have not moved here.
            if separator and (artifact_root / unquote(name)).is_dir():
                old_prefixes.add(root + marker)
        for old_prefix in old_prefixes - {new_prefix}:
            for table, column in _PATH_COLUMNS:
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE instr({column}, :old) = 1",
                    {"new": new_prefix, "old": old_prefix},
                )
        connection.commit()
