"""The project's models, versions and aliases in MLflow's model registry."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import mlflow
from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.entities.model_registry.model_version_search import ModelVersionSearch
from mlflow.utils.file_utils import local_file_uri_to_path

from nightscore.errors import ModelError, suggest_name
from nightscore.model.baseline import Baseline
from nightscore.model.model import Model
from nightscore.model.storage import MLFLOW_MODEL_FILE, save_model
from nightscore.registry.flavor import save_pyfunc
from nightscore.registry.tracking import TrackingStore, ignore_error_codes

VALIDATION_MODEL_FILE = "validation_model.json"  # in a refitted version's MLflow directory
CHAMPION = "champion"
CHALLENGER = "challenger"
DIGEST_TAG = "nightscore.digest"  # on a version; equal for equal models
HISTORY_TAG = "nightscore.history"  # on a model; the run that stores its promotion history
_PAGE_SIZE = 1000


@dataclass(frozen=True)
class Version:
    """A registered version. `name` is the model's name without `registry.model_prefix`."""

    name: str
    number: int
    run_id: str | None
    tags: Mapping[str, str]

    @property
    def uri(self) -> str:
        return f"models:/{self.name}/{self.number}"


class Registry(TrackingStore):
    """A connection to MLflow's tracking store and model registry."""

    def find_model(self, name: str) -> RegisteredModel | None:
        """Return the registered model `name`, or None if there is none."""
        with self.translate_errors(), ignore_error_codes("RESOURCE_DOES_NOT_EXIST"):
            return self.client.get_registered_model(self._qualify(name))
        return None

    def check_model_exists(self, name: str) -> None:
        """Raise ModelError unless the model `name` is registered."""
        if self.find_model(name):
            return
        with self.translate_errors():
            models = self.client.search_registered_models(max_results=_PAGE_SIZE)
        names = [model.name.removeprefix(self.settings.model_prefix) for model in models]
        hint = f" {suggest_name(name, names)}" if names else ""
        raise ModelError(
            f"No model {name!r} is registered.{hint} To add it, run `nightscore train {name}`."
        )

    def get_version(self, name: str, number: int) -> Version:
        """Return version `number` of the model `name`, or raise ModelError."""
        codes = ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE")
        with self.translate_errors(), ignore_error_codes(*codes):
            version = self.client.get_model_version(self._qualify(name), str(number))
            return _convert_version(name, version)
        self.check_model_exists(name)
        raise ModelError(f"{name} has no version {number}. See its versions in MLflow.")

    def find_version_by_alias(self, name: str, alias: str) -> Version | None:
        """Return the version of the model `name` that has `alias`, or None."""
        model = self.find_model(name)
        number = model and model.aliases.get(alias)
        return self.get_version(name, int(number)) if number else None

    def get_version_by_alias(self, name: str, alias: str) -> Version:
        """Return the version of the model `name` that has `alias`, or raise ModelError."""
        if version := self.find_version_by_alias(name, alias):
            return version
        self.check_model_exists(name)
        remedy = {
            CHAMPION: f"Run `nightscore promote {name}`, with --force if the gate rejects it.",
            CHALLENGER: f"Run `nightscore train {name}`.",
        }.get(alias, "Check the alias.")
        raise ModelError(f"{name} has no {alias}. {remedy}")

    def list_latest_versions(self, name: str, count: int) -> list[Version]:
        """Return up to `count` versions, newest first. `name` must have passed `check_name`."""
        versions: list[ModelVersion] = []
        token = None
        with self.translate_errors():
            while True:  # Unity Catalog has no order_by
                condition = f"name = '{self._qualify(name)}'"
                page = self.client.search_model_versions(condition, _PAGE_SIZE, page_token=token)
                versions += page
                if not (token := page.token):
                    break
        versions.sort(key=lambda version: -int(version.version))
        return [
            self.get_version(name, int(version.version))
            if isinstance(version, ModelVersionSearch)  # which has no tags
            else _convert_version(name, version)
            for version in versions[:count]
        ]

    def set_alias(self, version: Version, alias: str) -> None:
        """Point `alias` at `version`."""
        name = self._qualify(version.name)
        with self.translate_errors():
            self.client.set_registered_model_alias(name, alias, str(version.number))

    def set_tag(self, version: Version, key: str, value: str) -> None:
        """Set the tag `key` of `version`."""
        name = self._qualify(version.name)
        with self.translate_errors():
            self.client.set_model_version_tag(name, str(version.number), key, value)

    def set_model_tag(self, name: str, key: str, value: str) -> None:
        """Set the tag `key` of the registered model `name`."""
        with self.translate_errors():
            self.client.set_registered_model_tag(self._qualify(name), key, value)

    @contextmanager
    def download_version(self, version: Version) -> Iterator[Path]:
        """Yield the MLflow model directory of `version`. It may be the stored one: do not write."""
        name = self._qualify(version.name)
        if self.registry_uri.startswith("databricks"):  # only this form gets storage credentials
            uri = f"models:/{name}/{version.number}"
        else:
            with self.translate_errors():
                uri = self.client.get_model_version_download_uri(name, str(version.number))
        if uri.startswith(("/", "file:///")):
            path = Path(local_file_uri_to_path(uri))
            if not path.exists():
                raise ModelError(
                    f"The files of {version.uri} are not at {path}. Restore them, or use an "
                    "MLflow server to share models between machines."
                )
            yield path
            return
        with TemporaryDirectory() as directory:
            with self.translate_errors():
                downloaded_path = mlflow.artifacts.download_artifacts(
                    uri, dst_path=directory, tracking_uri=self.uri, registry_uri=self.registry_uri
                )
            yield Path(downloaded_path)

    def register_model(
        self,
        name: str,
        model: Model,
        run_id: str,
        tags: Mapping[str, str],
        baseline: Baseline | None = None,
        validation_model: Model | None = None,
    ) -> Version:
        """Log `model` to the run, and register it as the challenger of `name`.

        `baseline` and `validation_model`, the model from before a refit, are stored with it.
        """
        with self.translate_errors(), TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory, "model")
            save_pyfunc(model, directory)
            if baseline:
                baseline.save(directory)
            if validation_model:
                save_model(validation_model, directory / VALIDATION_MODEL_FILE)
            self.log_artifacts(run_id, directory, "model")
            if not self.find_model(name):
                # Creating a model is atomic, so concurrent processes agree on one history.
                with ignore_error_codes("RESOURCE_ALREADY_EXISTS"):
                    model_tags = {HISTORY_TAG: self.create_history_run(name)}
                    self.client.create_registered_model(self._qualify(name), model_tags)
            digest = hashlib.sha256((directory / MLFLOW_MODEL_FILE).read_bytes()).hexdigest()
            source = f"{self.client.get_run(run_id).info.artifact_uri}/model"
            created = self.client.create_model_version(
                self._qualify(name), source, run_id, {**tags, DIGEST_TAG: digest[:32]}
            )
        version = _convert_version(name, created)
        self.set_alias(version, CHALLENGER)
        return version

    def create_history_run(self, name: str) -> str:
        """Create the run that stores the promotion history of `name`, and return its id."""
        with self.start_run(name, "promotion history (do not delete)") as run_id:
            return run_id

    def _qualify(self, name: str) -> str:
        return name if "." in name else self.settings.model_prefix + name


def _convert_version(name: str, version: ModelVersion) -> Version:
    return Version(name, int(version.version), version.run_id or None, version.tags)
