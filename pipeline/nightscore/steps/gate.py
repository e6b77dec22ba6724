"""Loads two registered versions and their unseen rows, and runs the promotion gate on them."""

from datetime import date
from functools import partial

from nightscore.config.model import ModelSettings
from nightscore.context import Context
from nightscore.errors import SettingsError
from nightscore.model.model import Model
from nightscore.promotion.gate import (
    FORCE_HINT,
    GateResult,
    evaluate_gate,
    find_feature_type_conflict,
)
from nightscore.registry.records import Provenance, has_failed_parity
from nightscore.registry.store import Registry, Version
from nightscore.steps.training_data import load_validation_model, read_unseen_rows


def run_gate(
    context: Context, challenger: Version, champion: Version | None, day: date
) -> GateResult:
    """Compare `challenger` with `champion`, or with a constant, on the labels known on `day`."""
    if challenger.name not in context.project.models:
        raise SettingsError(
            f"There is no models/{challenger.name}.yaml, so the gate has no labeled rows. "
            "Write that file, or skip the gate with --force."
        )
    settings = context.project.get_model(challenger.name)
    if has_failed_parity(challenger):
        return GateResult(False, "its Spark export does not reproduce its scores")
    versions = {"challenger": challenger}
    if champion:
        versions["champion"] = champion
    registry = context.registry
    models = {role: load_validation_model(registry, version) for role, version in versions.items()}
    for role, version in versions.items():
        if mismatch := _find_target_mismatch(registry, version, models[role], settings):
            return GateResult(
                False, f"the {role} {mismatch}, so they cannot be compared. {FORCE_HINT}"
            )
    if conflict := find_feature_type_conflict(models.values()):
        return GateResult(False, f"of the challenger and the champion, {conflict}. {FORCE_HINT}")
    version_models = [(version, models[role]) for role, version in versions.items()]
    segment_columns = list(settings.gate.segments)
    read_rows = partial(
        read_unseen_rows, context, challenger.name, day, version_models, segment_columns
    )
    batch = read_rows()
    if batch is None and champion:
        # A champion that was trained without a purge may have no row yet that is free of overlap.
        # The overlapping rows favor the champion, so a challenger that wins on them is better.
        batch = read_rows(unpurged_versions=[champion])
    provenance = Provenance.from_version(challenger)
    constant_score = provenance.constant if provenance else None
    keys = context.project.get_model_keys(challenger.name)
    if provenance and provenance.scope.is_keyed:
        keys = list(provenance.scope.identity)  # without any column that contains the date
    return evaluate_gate(
        models["challenger"], models.get("champion"), batch, settings, keys, constant_score
    )


def _find_target_mismatch(
    registry: Registry, version: Version, model: Model, settings: ModelSettings
) -> str | None:
    """Describe how the task or label of `version` differs from `settings`, if it does."""
    if model.task != settings.task:
        return f"is a {model.task} model, and the task is now {settings.task}"
    if version.run_id and Provenance.from_version(version):
        label = registry.get_run_params(version.run_id).get("label")
        if label and label.casefold() != settings.label.casefold():
            return f"predicts {label!r}, and the label is now {settings.label!r}"
    return None
