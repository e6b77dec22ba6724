"""Changes to a model's settings for one command, such as `--set params.max_depth=8`."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace

from nightscore.config.model import ModelSettings
from nightscore.config.parsing import apply_assignments, validate_settings
from nightscore.config.project import Project


def apply_overrides(project: Project, name: str, assignments: Sequence[str]) -> Project:
    """Return `project` with `assignments` applied to the settings of the model `name`."""
    project.get_model(name)
    if not assignments:
        return project
    document = apply_assignments(deepcopy(project.model_documents[name]), assignments)
    settings = validate_settings(ModelSettings, document, "--set")
    return replace(project, models=project.models | {name: settings})
