"""The operators that run a project's steps and Spark jobs."""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import BaseOperator, BaseOperatorLink
from airflow.sdk.exceptions import AirflowException, AirflowFailException

from nightscore.config.project import Project
from nightscore.errors import NightscoreError, ServiceError, redact_secrets
from nightscore.execution.factory import create_executor
from nightscore.execution.spark.session import (
    CONNECT_PREFIX,
    find_java,
    get_launch_conf,
    stop_spark,
)


class StepOperator(PythonOperator):
    """Runs a step. An error in the settings, data or model is not retried, since it would recur."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__(**{"show_return_value_in_logs": False, **arguments})

    def execute_callable(self) -> Any:
        try:
            return super().execute_callable()
        except ServiceError as error:
            raise AirflowException(redact_secrets(str(error))) from None
        except NightscoreError as error:
            raise AirflowFailException(redact_secrets(str(error))) from None
        finally:
            stop_spark()  # where tasks share a process, the next job would wait for its cores


class MlflowLink(BaseOperatorLink):
    name = "MLflow run"

    def get_link(self, operator: Any, *, ti_key: Any) -> str:
        return str(operator.run_url or "")


class LinkedStepOperator(StepOperator):
    """A step whose result has the URL of an MLflow run under the key `page`."""

    operator_extra_links = (MlflowLink(),)
    run_url: str | None = None

    def execute_callable(self) -> Any:
        result = super().execute_callable()
        self.run_url = result["page"]
        return result


class SparkSubmitJob(BaseOperator):
    """Runs `jobs/<script>` with spark-submit, or with Python if the project's executor is local.

    A dictionary in `options` is passed as a JSON file.

    The driver reads the project's directory, so it runs in client mode. The master comes from the
    project or from Spark's own defaults, so no Airflow connection or Spark provider is involved.
    """

    template_fields = ("options",)

    def __init__(self, *, project: Project, script: str, options: Any, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.project = project
        self.script = script
        self.options = options
        settings = project.settings.spark
        # The job reads the other settings itself, which keeps secrets off the command line.
        self.launch_conf = get_launch_conf(settings.conf)
        # The job also connects to a Connect server itself, since that address may hold a token.
        if settings.master and not settings.master.startswith(CONNECT_PREFIX):
            self.launch_conf["spark.master"] = settings.master
        self._process: subprocess.Popen[str] | None = None

    def build_command(self, temporary_directory: Path) -> list[str]:
        """Return the command that runs the job, and write the files that it names."""
        script = self.project.root / "jobs" / self.script
        if not script.is_file():
            raise AirflowFailException(f"There is no {script}. Deploy jobs/ with dags/.")
        command = [*self._build_launcher(), str(script), f"--project={self.project.root}"]
        if self.project.profile:
            command.append(f"--profile={self.project.profile}")
        for option, value in self.options.items():
            if isinstance(value, dict):
                path = temporary_directory / f"{option}.json"
                path.write_text(json.dumps(value), encoding="utf-8")
                value = str(path)
            command.append(f"--{option}={value}")
        return command

    def execute(self, context: Any) -> None:
        search_path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        environment = {"PYSPARK_DRIVER_PYTHON": sys.executable, **os.environ, "PATH": search_path}
        with TemporaryDirectory() as directory:
            self._process = subprocess.Popen(
                self.build_command(Path(directory)),
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
            )
            try:
                error = self._forward_output(self._process)
                exit_code = self._process.wait()
            finally:
                self.on_kill()
        if exit_code:
            raise error or AirflowException(f"{self.script} exited with {exit_code}. See the log.")

    def on_kill(self) -> None:
        if self._process:
            self._process.terminate()  # the JVM's shutdown hook stops the Spark application

    def _build_launcher(self) -> list[str]:
        """Return the start of the command. The worker decides, since it has Spark's defaults."""
        settings = self.project.settings
        if create_executor(settings.executor, settings.spark).name == "local":
            return [sys.executable, "-u"]
        find_java()
        command = ["spark-submit", "--deploy-mode=client", f"--name={self.dag_id}.{self.task_id}"]
        for key, value in self.launch_conf.items():
            command += ["--conf", f"{key}={value}"]
        return command

    def _forward_output(self, process: subprocess.Popen[str]) -> Exception | None:
        """Log the job's output until it ends, and return the last error that it printed."""
        error: Exception | None = None
        for line in map(str.rstrip, process.stdout or ()):
            self.log.info("%s", line)
            if line.startswith("Error: "):
                error = AirflowException(line.removeprefix("Error: "))
            elif line.startswith("Blocked: "):  # a retry would scan the same rows again
                error = AirflowFailException(line)
        return error
