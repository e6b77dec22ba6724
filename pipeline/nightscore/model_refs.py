"""Resolves a model reference, such as `churn@challenger` or a path, to one fixed model."""

import re
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from nightscore.conversion.importers.options import DEFAULT_IMPORT_OPTIONS, ImportOptions
from nightscore.conversion.importers.readers import read_model
from nightscore.errors import ModelError
from nightscore.model.baseline import load_baseline
from nightscore.scoring.batch import NamedModel

if TYPE_CHECKING:
    from nightscore.config.project import Project
    from nightscore.registry.store import Registry, Version

_REGISTRY_REFERENCE = re.compile(
    r"models:/(?P<name>[^/@]+)(?:/(?P<version_number>\d+)|@(?P<alias>[\w-]+))"
    r"|(?P<short_name>[\w-]+)(?:@(?P<short_alias>[\w-]+))?"
)


def resolve_models(
    refs: Sequence[str | Path],
    project: Project | None = None,
    *,
    options: ImportOptions = DEFAULT_IMPORT_OPTIONS,
) -> list[NamedModel]:
    """Load the model that each of `refs` names, and apply the import `options` to it.

    Registered models come from the registry of `project`, which defaults to the project that
    contains the working directory.
    """

    @cache
    def get_registry() -> Registry:
        # MLflow takes seconds to import, and a model file does not need it.
        from nightscore.config.project import find_project_root, load_project
        from nightscore.registry.store import Registry

        return Registry(project or (load_project() if find_project_root() else None))

    models = []
    for ref in refs:
        match = _REGISTRY_REFERENCE.fullmatch(ref) if isinstance(ref, str) else None
        if match is None:
            models.append(load_path(Path(ref), options))
        else:
            version = _find_version(get_registry(), match)
            models.append(load_version(get_registry(), version, options))
    return models


def load_version(
    registry: Registry, version: Version, options: ImportOptions = DEFAULT_IMPORT_OPTIONS
) -> NamedModel:
    """Load `version` from `registry`, and apply the import `options` to it.

    The download is by number and never by alias, so the version in the output is the one that
    scored.
    """
    with registry.download_version(version) as directory:
        model = read_model(directory, options, display_name=version.uri)
        baseline = load_baseline(directory)
    if options != DEFAULT_IMPORT_OPTIONS:
        baseline = None  # options can rename the features and classes that it describes
    return NamedModel(version.name, model, version.uri, version.number, baseline)


def load_path(path: Path, options: ImportOptions = DEFAULT_IMPORT_OPTIONS) -> NamedModel:
    """Load the model file or directory at `path`, and apply the import `options` to it."""
    path = path.expanduser()
    if not path.exists():
        raise ModelError(
            f"There is no model at {path}. Give the path of a model file, or a registered model "
            "as churn, churn@challenger or models:/churn/3."
        )
    return NamedModel(path.absolute().stem, read_model(path, options), str(path.resolve()))


def _find_version(registry: Registry, match: re.Match[str]) -> Version:
    name = match["name"] or match["short_name"]
    try:
        if match["version_number"]:
            return registry.get_version(name, int(match["version_number"]))
        alias = match["alias"] or match["short_alias"] or "champion"
        return registry.get_version_by_alias(name, alias)
    except ModelError as error:
        # A bare name is never read as a path: a stale export with that name could replace a model.
        if Path(match[0]).exists():
            raise ModelError(f"{error} For the path of that name, write ./{match[0]}.") from None
        raise
