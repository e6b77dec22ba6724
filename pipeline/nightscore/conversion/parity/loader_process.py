"""Runs `reference_loader` in a new process, with the Python, Java and jars of an export."""

import json
import logging
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from nightscore import logs
from nightscore.config.exports import Export
from nightscore.conversion.parity import reference_loader
from nightscore.errors import ServiceError, SettingsError
from nightscore.execution.spark.session import find_java

_TIMEOUT_SECONDS = 1800
# These variables would attach the new process to the caller's Spark installation or cluster.
_SPARK_VARIABLE_PATTERN = re.compile(
    r"_?PYSPARK_|SPARK_(HOME|CONF_DIR|REMOTE|CONNECT|SCALA)|(HADOOP|YARN)_CONF"
)


def score_in_subprocess(
    requests: list[dict[str, Any]], export: Export, temporary_directory: Path
) -> list[Any]:
    """Return the result of `reference_loader.score_tables` for each of `requests`.

    `export` selects the environment. Files are exchanged through `temporary_directory`.
    """
    if not export.java:
        find_java()
    conf = {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.extraClassPath": os.pathsep.join(_list_jars(export)),
        "spark.ui.enabled": "false",
    }
    job_path = temporary_directory / "job.json"
    job_path.write_text(json.dumps({"conf": conf, "requests": requests}))
    python = export.python or sys.executable
    try:
        process = subprocess.run(
            [python, reference_loader.__file__, job_path],
            env=_build_environment(export) | {"PYSPARK_PYTHON": python},
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ServiceError(f"Cannot verify with {python}: {error}.") from error
    if process.returncode:
        logging.getLogger(__name__).error("The loader failed:\n%s", process.stderr)
        raise ServiceError(_format_failure(export, process.stderr))
    return json.loads((temporary_directory / reference_loader.SCORES_FILE).read_bytes())


def _build_environment(export: Export) -> dict[str, str]:
    environment = {
        name: value for name, value in os.environ.items() if not _SPARK_VARIABLE_PATTERN.match(name)
    }
    if export.python:
        environment.pop("PYTHONPATH", None)
    if export.java:
        environment["JAVA_HOME"] = str(_find_java_home(export.java))
    return environment


def _format_failure(export: Export, stderr: str) -> str:
    reported_lines = stderr.partition(reference_loader.FAILURE_PREFIX)[2].strip().splitlines()
    last_lines = stderr.strip().splitlines()[-1:]
    cause = (reported_lines or last_lines or ["the process was terminated"])[0]
    advice = ""
    if export.target == "xgboost4j":
        advice = (
            " The jars must be of that generation, and built for that Spark. For _2.12 jars, set "
            "the python option to a Python that has PySpark 3.5, and the java option to Java 17."
        )
    elif "getSubject" in cause:  # Hadoop before 3.4.3 calls this method, which Java 24 disabled
        advice = " That PySpark needs an older Java. Set the java option to Java 17."
    return f"The {export.name} loader failed: {cause.rstrip('.')}.{advice}{logs.get_log_hint()}"


def _find_java_home(java: str) -> Path:
    """Return JAVA_HOME for `java`, which is an executable or a Java home directory."""
    executable = shutil.which(java) or shutil.which(Path(java, "bin/java"))
    if executable is None:
        raise SettingsError(
            f"The java option is {java!r}, which is neither an executable nor a directory with "
            "bin/java. Set it to a path such as /usr/lib/jvm/java-17-openjdk-amd64."
        )
    return Path(executable).resolve().parent.parent


def _list_jars(export: Export) -> list[str]:
    if export.target == "xgboost4j" and not export.jars:
        raise SettingsError("Verifying xgboost4j needs its jars. Name them with --jars.")
    jars = []
    for path in map(Path, export.jars):
        matches = [path] if path.is_file() else sorted(path.glob("*.jar"))
        if not matches:
            raise SettingsError(f"There is no jar at {path}. Name a jar, or a directory of jars.")
        jars += [str(match.resolve()) for match in matches]
    return jars
