"""Starts, finds and stops the process's Spark session."""

import os
import re
import shutil
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from nightscore import logs
from nightscore.errors import ServiceError, SettingsError, redact_secrets, summarize_error

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from nightscore.config.job import SparkSettings

CONNECT_PREFIX = "sc://"
_DEFAULT_CONNECT_PORT = 15002
_CONNECT_TIMEOUT_SECONDS = 15
_DEFAULT_CONF = {
    "spark.app.name": "nightscore",
    "spark.sql.execution.arrow.maxRecordsPerBatch": "65536",
}
_LOCAL_DEFAULT_CONF = _DEFAULT_CONF | {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.ui.enabled": "false",
    "spark.python.unix.domain.socket.enabled": "true",
    # A socket's path is limited to about 100 bytes, which TMPDIR can exceed.
    "spark.python.unix.domain.socket.dir": "/tmp",
}
_LAUNCH_KEY_PREFIXES = ("spark.master", "spark.driver.", "spark.jars", "spark.submit.")


def get_spark(settings: SparkSettings | None = None) -> SparkSession:
    """Return the running session, or start one.

    A new session takes its master from `settings`, else from spark-submit, else runs locally.
    """
    if session := find_running_session():
        return session
    conf = dict(settings.conf) if settings else {}
    master = settings.master if settings else None
    url = master or os.environ.get("SPARK_REMOTE", "")
    if url.startswith(CONNECT_PREFIX):
        return _connect_session(url, conf)
    if master:
        conf["spark.master"] = master
    launch_conf = {"spark.ui.showConsoleProgress": "false"} | get_launch_conf(conf)
    find_java()
    try:
        return _start_session(conf, launch_conf)
    except Exception as error:
        cause = summarize_error(error)
        raise ServiceError(
            redact_secrets(
                f"Spark did not start: {cause}. Check the `spark` settings.{logs.get_log_hint()}"
            )
        ) from error


def find_running_session() -> SparkSession | None:
    """Return this thread's or the process's session, without importing PySpark."""
    if "pyspark.sql" not in sys.modules:
        return None
    from pyspark.errors import PySparkRuntimeError
    from pyspark.sql import SparkSession

    with suppress(PySparkRuntimeError):
        return SparkSession.active()
    return None


def _start_session(user_conf: dict[str, str], launch_conf: dict[str, str]) -> SparkSession:
    from pyspark import SparkConf, SparkContext
    from pyspark.sql import SparkSession

    with logs.redirect_subprocess_output():
        # Only the JVM knows the settings from spark-submit and spark-defaults.conf.
        SparkContext._ensure_initialized(conf=SparkConf().setAll(list(launch_conf.items())))
    conf = SparkConf().setAll(list(user_conf.items()))
    is_local = conf.get("spark.master", "local").startswith("local")
    for key, value in (_LOCAL_DEFAULT_CONF if is_local else _DEFAULT_CONF).items():
        conf.setIfMissing(key, value)
    if python := conf.get("spark.pyspark.python", None):
        # PySpark reads only the variable, which spark-submit would have set from the property.
        os.environ["PYSPARK_PYTHON"] = python
    elif is_local:
        os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    return SparkSession.builder.config(conf=conf).getOrCreate()


def _connect_session(url: str, conf: dict[str, str]) -> SparkSession:
    from pyspark.sql import SparkSession

    address = urlsplit(url.partition(";")[0])  # a token may follow the semicolon
    try:
        # Probe the port first, because the client would retry for ten minutes.
        endpoint = (address.hostname, address.port or _DEFAULT_CONNECT_PORT)
        socket.create_connection(endpoint, _CONNECT_TIMEOUT_SECONDS).close()
        return SparkSession.builder.remote(url).config(map=dict(conf)).getOrCreate()
    except (OSError, ImportError, ValueError) as error:
        raise ServiceError(
            f"Cannot use Spark Connect at {address.netloc}: {summarize_error(error)}. Check "
            "spark.master, that the server is up, and that nightscore has its `connect` extra."
        ) from error


def stop_spark() -> None:
    """Stop the running session, if there is one, which releases its cluster resources."""
    if session := find_running_session():
        session.stop()


def is_remote(spark: SparkSession) -> bool:
    """Return whether `spark` is a Spark Connect session."""
    return ".connect." in type(spark).__module__


def get_launch_conf(conf: dict[str, str]) -> dict[str, str]:
    """Return the entries of `conf` that the JVM needs at launch, on its command line."""
    launch_conf = {key: conf[key] for key in conf if key.startswith(_LAUNCH_KEY_PREFIXES)}
    for key, value in launch_conf.items():
        # The query of an ivy: URI only selects dependencies.
        uris = [uri for uri in re.split(r",(?=\w+://)", value) if not uri.startswith("ivy://")]
        if any(redact_secrets(uri) != uri for uri in uris):
            raise SettingsError(
                f"{key} contains a URI with a password or a query, which would appear in the "
                "process list and in logs. Move the setting to Spark's spark-defaults.conf."
            )
    return launch_conf


def find_java() -> None:
    """Set JAVA_HOME to the Java that `make setup` downloaded, if any. Raise if there is no Java."""
    bundled_java = Path(sys.prefix, "java/lib/jvm")
    if bundled_java.is_dir():
        os.environ["JAVA_HOME"] = str(bundled_java)
    if not os.environ.get("JAVA_HOME") and not shutil.which("java"):
        raise ServiceError(
            "Spark needs Java, and none was found. Install Java 25 (on Debian or Ubuntu: "
            "sudo apt-get install openjdk-25-jre-headless), or set JAVA_HOME."
        )


def quote_identifier(*parts: str) -> str:
    """Return `parts` as one dotted Spark SQL identifier, whatever characters they contain."""
    return ".".join("`" + part.replace("`", "``") + "`" for part in parts)
