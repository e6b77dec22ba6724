"""The project and the connections that the steps of one command share."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from nightscore.config.project import Project
from nightscore.execution.base import Executor
from nightscore.execution.factory import create_executor
from nightscore.tables.job_input import JobInput, open_job_input
from nightscore.tables.sinks.base import Sink
from nightscore.tables.sinks.factory import open_sink

if TYPE_CHECKING:
    from nightscore.registry.store import Registry


@dataclass(frozen=True)
class Context:
    """Created once for each command or Airflow task. Each connection opens on first use."""

    project: Project

    @cached_property
    def registry(self) -> Registry:
        from nightscore.registry.store import Registry  # MLflow takes seconds to import

        return Registry(self.project)

    @cached_property
    def executor(self) -> Executor:
        return create_executor(self.project.settings.executor, self.project.settings.spark)

    def open_input(self, job: str) -> JobInput:
        """Return the table that `job` scores."""
        return open_job_input(self.project, job, self.executor.get_spark)

    def open_sink(self, job: str) -> Sink:
        """Return the table that `job` publishes its scores to."""
        return open_sink(self.project, job, self.executor.get_spark)
