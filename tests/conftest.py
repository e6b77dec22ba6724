import os
import shutil

import pytest

import nightscore  # noqa: F401  (turns MLflow's telemetry off)
from nightscore.config.job import SparkSettings
from nightscore.config.project import load_project
from nightscore.execution.spark.session import get_spark
from support import write_project

for name in ("MLFLOW_TRACKING_URI", "NIGHTSCORE_PROJECT"):
    os.environ.pop(name, None)
os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
# Short-lived JVMs spend most of their time in the optimising compiler.
for name in ("SPARK_SUBMIT_OPTS", "SPARK_DAEMON_JAVA_OPTS"):
    os.environ[name] = "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["MLFLOW_CONFIGURE_LOGGING"] = "false"


@pytest.fixture(scope="session")
def spark():
    """The one session of the test process. Steps that ask for Spark get this one too."""
    return get_spark(SparkSettings(master="local[2]", conf={"spark.sql.shuffle.partitions": "4"}))


@pytest.fixture(scope="session")
def empty_store(tmp_path_factory):
    from nightscore.registry.store import Registry

    project = load_project(write_project(tmp_path_factory.mktemp("empty"), {}))
    Registry(project)
    return project.state_directory / "mlflow.db"


@pytest.fixture
def make_project(tmp_path, empty_store):
    """Writes or rewrites a project in tmp_path. Copying a store saves seconds of migrations."""

    def make(models, **settings):
        project = load_project(write_project(tmp_path, models, **settings))
        if not project.state_directory.exists():
            project.state_directory.mkdir()
            shutil.copy(empty_store, project.state_directory)
        return project

    return make
