"""Evaluates registered versions on the same rows, which none of them trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date

from nightscore.context import Context
from nightscore.dataset.batches import LabeledBatch
from nightscore.dataset.labels import encode_labels
from nightscore.errors import DataError, ModelError, format_values
from nightscore.metrics.definitions import LOSS_METRIC
from nightscore.metrics.evaluation import evaluate_scores
from nightscore.model.model import Model
from nightscore.model_refs import resolve_models
from nightscore.promotion.gate import find_feature_type_conflict
from nightscore.registry.records import Provenance
from nightscore.registry.store import CHALLENGER, CHAMPION, Registry, Version
from nightscore.serialization import stored_as
from nightscore.steps.training_data import (
    get_default_run_date,
    load_validation_model,
    read_unseen_rows,
)

_DEFAULT_VERSION_COUNT = 5
_MAX_LISTED_VERSIONS = 1000


@dataclass(frozen=True)
class Candidate:
    """One compared version and its metrics."""

    model: str
    version: int
    aliases: list[str]
    metrics: dict[str, float]


@dataclass(frozen=True)
class CompareResult:
    """The compared versions, in order of ascending loss."""

    date: date
    row_count: int = stored_as("rows")
    candidates: list[Candidate] = stored_as("contenders")
    notes: list[str] = stored_as("notes")


def compare_versions(
    context: Context, refs: Sequence[str], day: date | None = None
) -> CompareResult:
    """Evaluate the versions in `refs` on the first one's labeled data as of `day`."""
    project = context.project
    registry = context.registry
    versions = _resolve_versions(context, refs)
    name = versions[0].name
    settings = project.get_model(name)
    day = day or get_default_run_date(project, name)
    models = [(version, load_validation_model(registry, version)) for version in versions]
    for version, model in models:
        label = project.models.get(version.name, settings).label
        if model.task != settings.task or label.casefold() != settings.label.casefold():
            raise ModelError(
                f"{version.uri} is a {model.task} model of {label!r}, but {name} is a "
                f"{settings.task} model of {settings.label!r}. Compare models of one label."
            )
    if conflict := find_feature_type_conflict(model for _, model in models):
        raise ModelError(f"Of these versions, {conflict}. Name versions that read it as one type.")
    batch = read_unseen_rows(context, name, day, models)
    notes = []
    if batch is None:
        batch = read_unseen_rows(context, name, day, models, unpurged_versions=versions)
        notes.append(
            "Some of these versions trained on rows whose label windows overlap these rows, so "
            "their metrics may be too good. A later --date avoids that."
        )
    if batch is None:
        raise DataError(
            f"As of {day}, no labeled row is unseen by all these versions. "
            "Use a later --date, or compare versions that were trained with a holdout."
        )
    aliases = _find_aliases(registry, {version.name for version in versions})
    candidates = [
        Candidate(
            version.name,
            version.number,
            aliases.get(version.uri, []),
            _evaluate_version(version, model, batch, settings.label),
        )
        for version, model in models
    ]
    candidates.sort(key=lambda candidate: candidate.metrics.get(LOSS_METRIC[settings.task], 0))
    notes += [
        f"{version.uri} was trained elsewhere, possibly on these rows."
        for version in versions
        if Provenance.from_version(version) is None
    ]
    return CompareResult(day, len(batch), candidates, notes)


def _evaluate_version(
    version: Version, model: Model, batch: LabeledBatch, label: str
) -> dict[str, float]:
    y_true = encode_labels(batch.table, label, model.classes)
    if model.classes and (y_true < 0).all():
        raise ModelError(
            f"{version.uri} has the classes {format_values(model.classes)}, which are not values "
            f"of {label!r}. Import it with --classes."
        )
    return evaluate_scores(model, model.predict(batch.table), y_true, batch.weights).metrics


def _find_aliases(registry: Registry, names: set[str]) -> dict[str, list[str]]:
    """Return the champion and challenger aliases of the models `names`, by version URI."""
    aliases: dict[str, list[str]] = {}
    for name in names:
        for alias in (CHAMPION, CHALLENGER):
            if version := registry.find_version_by_alias(name, alias):
                aliases.setdefault(version.uri, []).append(alias)
    return aliases


def _resolve_versions(context: Context, refs: Sequence[str]) -> list[Version]:
    """A name alone means its champion and latest versions. Numbers after a name are versions."""
    registry = context.registry
    name, *other_refs = refs
    if name in context.project.models and not other_refs:
        challenger = registry.get_version_by_alias(name, CHALLENGER)
        latest_versions = registry.list_latest_versions(name, _MAX_LISTED_VERSIONS)
        versions = [version for version in latest_versions if version.number <= challenger.number]
        versions = versions[:_DEFAULT_VERSION_COUNT]
        if champion := registry.find_version_by_alias(name, CHAMPION):
            versions.append(champion)
    elif other_refs and all(ref.isdecimal() for ref in other_refs):
        versions = [registry.get_version(name, int(ref)) for ref in other_refs]
    else:
        versions = []
        for model in resolve_models(refs, context.project):
            if model.version is None:
                raise ModelError(f"{model.source} is a file. Register it with `nightscore import`.")
            versions.append(registry.get_version(model.name, model.version))
    return list({version.uri: version for version in versions}.values())
