"""A project: nightscore.yaml, and the model files beside it."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from nightscore.config.inputs import TableInput, TableReference, to_table_input
from nightscore.config.job import JobSettings, SparkSettings
from nightscore.config.locations import Location
from nightscore.config.model import ModelSettings
from nightscore.config.parsing import Name, Settings, check_name, read_yaml, validate_settings
from nightscore.config.profiles import PROFILE_VARIABLE, get_overlay, merge_overlay, split_profiles
from nightscore.config.schedule import ScheduleSettings
from nightscore.errors import SettingsError, suggest_name

SETTINGS_FILE = "nightscore.yaml"
PROJECT_VARIABLE = "NIGHTSCORE_PROJECT"


class RegistrySettings(Settings):
    """Where and under which names MLflow keeps the project's models and experiments."""

    uri: str | None = None
    model_prefix: str = Field("", pattern=r"^[\w.-]*$")
    experiment_prefix: str | None = Field(None, min_length=1)


class ProjectSettings(Settings):
    jobs: dict[Name, JobSettings] = Field(min_length=1)
    tracking: str | None = None
    registry: RegistrySettings = RegistrySettings()
    executor: Literal["auto", "local", "spark"] = "auto"
    spark: SparkSettings = SparkSettings()
    schedule: ScheduleSettings = ScheduleSettings()

    @classmethod
    def suggest_key(cls, key: str) -> str:
        return suggest_name(key, [*cls.model_fields, "profiles"])

    @model_validator(mode="after")
    def _check_outputs_differ(self) -> Self:
        job_by_output: dict[object, str] = {}
        for name, job in self.jobs.items():
            for output in filter(None, [os.path.normpath(job.output_name), job.deliver]):
                other = job_by_output.setdefault(output, name)
                if other != name:
                    raise ValueError(f"jobs {other} and {name} share an output. Give each its own.")
        return self


@dataclass(frozen=True)
class Project:
    """The validated settings of a project, with the overlay of `profile` applied.

    `repr` omits the settings, because they can contain passwords and Airflow logs it.
    """

    root: Path
    settings: ProjectSettings = field(repr=False)
    models: dict[str, ModelSettings] = field(repr=False)
    profile: str | None = None
    profile_names: tuple[str, ...] = ()
    model_documents: dict[str, Any] = field(default_factory=dict, repr=False)  # before validation

    @property
    def state_directory(self) -> Path:
        """The directory of the default MLflow store and of the logs."""
        return self.root / ".nightscore"

    def resolve_location(self, template: str) -> Location:
        """Return the path or URI `template`, relative to the project's root."""
        return Location(template, self.root)

    def resolve_table(self, setting: str | TableReference) -> Location | TableInput:
        """Return the files that `setting` names, or else its catalog table or query."""
        table = to_table_input(setting)
        if table.path is None:
            return table
        return Location(table.path, self.root, table.date_column, self.settings.schedule.timezone)

    def get_model(self, name: str) -> ModelSettings:
        """Return the settings in `models/<name>.yaml`."""
        if name not in self.models:
            hint = suggest_name(name, self.models)
            raise SettingsError(f"There is no models/{name}.yaml in {self.root}. {hint}")
        return self.models[name]

    def get_job_names(self, name: str | None = None) -> list[str]:
        """Return `[name]` if that job exists, or every job if `name` is None."""
        if name is None:
            return list(self.settings.jobs)
        if name not in self.settings.jobs:
            hint = suggest_name(name, self.settings.jobs)
            raise SettingsError(f"There is no job {name!r}. {hint}")
        return [name]

    def get_model_jobs(self, model: str) -> list[str]:
        """Return the names of the jobs that score `model`."""
        return [name for name, job in self.settings.jobs.items() if model in job.models]

    def get_model_keys(self, model: str) -> list[str]:
        """Return the keys of the jobs that score `model`, or of all jobs if none does yet."""
        jobs = self.get_model_jobs(model) or self.get_job_names()
        return list(dict.fromkeys(key for job in jobs for key in self.settings.jobs[job].keys))


def find_project_root() -> Path | None:
    """Return NIGHTSCORE_PROJECT, or the nearest directory upwards that has a settings file."""
    if root := os.environ.get(PROJECT_VARIABLE):
        return Path(root)
    directories = (Path.cwd(), *Path.cwd().parents)
    return next((path for path in directories if (path / SETTINGS_FILE).is_file()), None)


def load_project(root: Path | str | None = None, profile: str | None = None) -> Project:
    """Read and validate the project in `root`, with the overlay of `profile`.

    `root` defaults to `find_project_root()`, and `profile` to NIGHTSCORE_PROFILE.
    """
    root = root or find_project_root()
    if root is None:
        raise SettingsError(
            f"There is no {SETTINGS_FILE} here or above. Go to a project's directory, "
            "or name it with --project."
        )
    root = Path(root).resolve()
    path = root if root.is_file() else root / SETTINGS_FILE
    profile = profile or os.environ.get(PROFILE_VARIABLE) or None
    document, overlays = split_profiles(read_yaml(path), path)
    overlay = get_overlay(overlays, profile, path) if profile else {}
    model_overlays = overlay.pop("models", {})
    suffix = f" (profile {profile})" if profile else ""
    if overlay:
        document = merge_overlay(document, overlay)
    settings = validate_settings(ProjectSettings, document, f"{path}{suffix}")

    files = _list_model_files(path.parent / "models")
    documents = {name: read_yaml(file) for name, file in files.items()}
    for name, model_overlay in model_overlays.items():
        if name not in files:
            hint = suggest_name(str(name), files)
            raise SettingsError(f"{path}{suffix}: there is no models/{name}.yaml. {hint}")
        documents[name] = merge_overlay(documents[name], model_overlay or {})
    models = {
        name: validate_settings(ModelSettings, documents[name], f"{file}{suffix}")
        for name, file in files.items()
    }
    return Project(path.parent, settings, models, profile, tuple(overlays), documents)


def _list_model_files(directory: Path) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for file in sorted(directory.glob("[!.]*")):
        if file.suffix not in (".yaml", ".yml"):
            continue
        try:
            check_name(file.stem)
        except ValueError as error:
            raise SettingsError(f"{file}: {error}") from None
        if file.stem in files:
            raise SettingsError(f"{file}: two files define {file.stem}. Remove one.")
        files[file.stem] = file
    return files
