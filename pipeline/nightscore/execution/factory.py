"""Chooses the executor for the `executor` setting."""

import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from nightscore.execution.base import Executor, ExecutorName
from nightscore.execution.local import LocalExecutor
from nightscore.execution.spark.executor import SparkExecutor
from nightscore.execution.spark.session import find_running_session

if TYPE_CHECKING:
    from nightscore.config.job import SparkSettings

# spark-submit sets PYSPARK_GATEWAY_PORT for the Python program that it launches.
_SPARK_VARIABLES = ("SPARK_REMOTE", "MASTER", "PYSPARK_GATEWAY_PORT")
_SUBMIT_ARGUMENT_PATTERN = r"--(master|remote|properties-file)\b|spark\.(master|remote)="
_CONFIG_FILE_PATTERNS = {
    "spark-defaults.conf": rb"(?m)^\s*spark\.(master|remote)[\s=:]",
    "spark-env.sh": rb"(?m)^\s*(export\s+)?(MASTER|SPARK_REMOTE)=",
}


def create_executor(
    mode: ExecutorName | Literal["auto"] = "auto", spark_settings: SparkSettings | None = None
) -> Executor:
    """Return the executor for `mode`, without importing or starting Spark.

    "auto" chooses Spark if a session is running, or if `spark_settings`, the environment or
    Spark's configuration files name a master. Otherwise it chooses local threads.
    """
    if mode == "spark" or (mode == "auto" and _is_spark_configured(spark_settings)):
        return SparkExecutor(spark_settings)
    return LocalExecutor(spark_settings)


def _is_spark_configured(settings: SparkSettings | None) -> bool:
    if settings and (settings.master or settings.conf.keys() & {"spark.master", "spark.remote"}):
        return True
    if any(map(os.environ.get, _SPARK_VARIABLES)):
        return True
    if re.search(_SUBMIT_ARGUMENT_PATTERN, os.environ.get("PYSPARK_SUBMIT_ARGS", "")):
        return True
    return find_running_session() is not None or _has_master_in_config_files()


def _has_master_in_config_files() -> bool:
    directory = _find_config_directory()
    return directory is not None and any(
        os.access(directory / name, os.R_OK) and re.search(pattern, (directory / name).read_bytes())
        for name, pattern in _CONFIG_FILE_PATTERNS.items()
    )


def _find_config_directory() -> Path | None:
    """Return the directory that Spark's launcher would read its configuration from."""
    if directory := os.environ.get("SPARK_CONF_DIR"):
        return Path(directory)
    if spark_home := os.environ.get("SPARK_HOME"):
        return Path(spark_home, "conf")
    package = find_spec("pyspark")
    return Path(package.origin).with_name("conf") if package and package.origin else None
