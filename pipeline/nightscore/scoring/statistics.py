"""The mergeable statistics that tasks collect while they score."""

import pickle
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nightscore.model.baseline import ColumnBaseline
from nightscore.model.explainer import Explainer
from nightscore.model.features import Feature
from nightscore.model.histograms import Bins, HistogramAccumulator, get_histogram_values
from nightscore.model.population import Population
from nightscore.scoring.attribution import compute_margin_change, create_feature_sample
from nightscore.scoring.members import BatchMembers
from nightscore.scoring.ordered_pairs import iter_reversed_pairs
from nightscore.scoring.shadows import ScorePairSample
from nightscore.scoring.sketches import KeySample, MagnitudeAccumulator
from nightscore.tables.manifest import HistogramEntry, StatisticsEntry

if TYPE_CHECKING:
    from nightscore.scoring.batch import NamedModel

_PROBABILITY_BINS = Bins(edges=tuple(index / 10 for index in range(1, 10)))


class FeatureStatistics:
    """The histogram of `feature` on the bins of each of `baselines`, and its magnitude."""

    def __init__(
        self,
        feature: Feature,
        baselines: Sequence[ColumnBaseline | None],
        has_magnitude: bool = True,
    ) -> None:
        self.feature = feature
        self._histogram = HistogramAccumulator(feature.n_levels, map(_get_bins, baselines))
        self._magnitude = MagnitudeAccumulator() if has_magnitude and feature.is_number else None

    def update(self, values: np.ndarray, unseen_count: int, excluded_count: int = 0) -> None:
        """Count one batch's encoded `values`, of which `unseen_count` are unseen.

        `excluded_count` of the NaN values stand for rows that must not be counted.
        """
        self._histogram.count(values, unseen_count)
        self._histogram.discard_missing(excluded_count)
        if self._magnitude:
            self._magnitude.update(values)

    def merge(self, other: FeatureStatistics) -> None:
        """Add the statistics `other`, which are of different rows."""
        self._histogram.add(other._histogram)
        if self._magnitude and other._magnitude:
            self._magnitude.merge(other._magnitude)

    def to_entry(self, baseline: ColumnBaseline | None) -> HistogramEntry:
        """Return the manifest's entry for `baseline`, which is one of the constructor's."""
        entry = _build_entry(self._histogram, _get_bins(baseline), baseline)
        if self._magnitude:
            entry["magnitude"] = self._magnitude.to_entry()
        return entry


class ScanStatistics:
    """Histograms of the `features` and scores of `models`, and null counts of the `keys`.

    A feature that several models share is counted once for each of their populations, on the
    union of their bins. The object is cheap to pickle. `has_sketches` adds what only the checks
    need: the magnitude of each numeric feature, and samples of the keys and of the features.
    """

    def __init__(
        self,
        models: Sequence[NamedModel],
        features: Sequence[Feature],
        keys: Sequence[str],
        *,
        has_sketches: bool = True,
    ) -> None:
        baselines: dict[Feature, dict[Population | None, list[ColumnBaseline | None]]] = {
            feature: defaultdict(list) for feature in features
        }
        for named in models:
            for feature in named.model.features:
                baseline = _get_feature_baseline(named, feature)
                baselines[feature][named.model.population].append(baseline)
        self.row_count = 0
        self._null_key_counts = dict.fromkeys(keys, 0)
        self._key_sample = KeySample() if has_sketches and keys else None
        self._populations = [named.model.population for named in models]
        self._features = [
            {
                population: FeatureStatistics(feature, population_baselines, has_sketches)
                for population, population_baselines in baselines[feature].items()
            }
            for feature in features
        ]
        self._scores = [
            HistogramAccumulator(named.model.n_classes, [_get_score_bins(named)])
            for named in models
        ]
        self._feature_samples = {
            named.model.population: create_feature_sample(len(features))
            for named in models
            if has_sketches and _get_training_means(named)
        }
        # The current batch's sampled rows, and the array that receives their values.
        self._sampled_rows: dict[Population | None, tuple[np.ndarray, np.ndarray]] = {}
        champion_indices = {
            named.name: index for index, named in enumerate(models) if not named.is_shadow
        }
        self._shadow_samples = {
            index: ScorePairSample(champion_indices[named.name])
            for index, named in enumerate(models)
            if named.is_shadow
        }

    def prepare_attribution(self, models: Sequence[NamedModel]) -> list[Explainer]:
        """Return the explainers that `to_manifest_entries` will need, which each model caches."""
        attributed_models = filter(_get_training_means, models if self._feature_samples else ())
        return [named.model.explainer for named in attributed_models]

    def copy_for_task(self, task_index: int) -> Self:
        """Return an independent copy for the task `task_index` to update."""
        copy: Self = pickle.loads(pickle.dumps(self))  # several times as fast as `deepcopy`
        for sample in [*copy._shadow_samples.values(), *copy._feature_samples.values()]:
            sample.limit_capacity(task_index)
        return copy

    def begin_batch(self, members: BatchMembers, row_count: int) -> None:
        """Prepare for the features of a batch of `row_count` rows, with its `members`."""
        for population, sample in self._feature_samples.items():
            member_count = row_count - members.count_excluded(population)
            self._sampled_rows[population] = sample.add_batch(member_count)

    def update_feature(
        self, members: BatchMembers, feature_index: int, values: np.ndarray, unseen_count: int
    ) -> None:
        """Count one batch's encoded `values` of a feature, of which `unseen_count` are unseen."""
        for population, statistics in self._features[feature_index].items():
            statistics.update(
                members.mask_values(values, population),
                members.count_unseen(statistics.feature, population, unseen_count),
                members.count_excluded(population),
            )
            if population in self._sampled_rows:
                row_indices, sampled_values = self._sampled_rows[population]
                sampled_values[feature_index] = values[
                    members.locate_members(row_indices, population)
                ]

    def update_rows(
        self, columns: Mapping[str, pa.Array], scores: Sequence[np.ndarray], members: BatchMembers
    ) -> None:
        """Count one batch's rows, given its key `columns`, each model's `scores`, and `members`."""
        self.row_count += len(scores[0])
        self._sampled_rows.clear()
        for key in self._null_key_counts:
            self._null_key_counts[key] += pc.is_null(columns[key], nan_is_null=True).true_count
        if self._key_sample:
            self._key_sample.update([columns[key] for key in self._null_key_counts])
        model_values = list(map(get_histogram_values, scores))
        for index, accumulator in enumerate(self._scores):
            accumulator.count(members.select_values(model_values[index], self._populations[index]))
        for index, sample in self._shadow_samples.items():
            sample.update(model_values[sample.champion_index], model_values[index])

    def merge(self, other: ScanStatistics) -> None:
        """Add the statistics `other`, which are of different rows."""
        self.row_count += other.row_count
        for key, count in other._null_key_counts.items():
            self._null_key_counts[key] += count
        if self._key_sample and other._key_sample:
            self._key_sample.merge(other._key_sample)
        for population, feature_sample in self._feature_samples.items():
            feature_sample.merge(other._feature_samples[population])
        for by_population, other_by_population in zip(self._features, other._features, strict=True):
            for population, statistics in by_population.items():
                statistics.merge(other_by_population[population])
        for accumulator, other_accumulator in zip(self._scores, other._scores, strict=True):
            accumulator.add(other_accumulator)
        for index, sample in self._shadow_samples.items():
            sample.merge(other._shadow_samples[index])

    def to_manifest_entries(
        self, models: Sequence[NamedModel], features: Sequence[Feature]
    ) -> dict[str, Any]:
        """Return the manifest's entries. `models` and `features` are the constructor's."""
        feature_statistics = dict(zip(features, self._features, strict=True))
        unseen_counts: Counter[str] = Counter()
        statistics: dict[str, StatisticsEntry] = {}
        shadows = {}
        for index, named in enumerate(models):
            score_baseline = named.baseline.score if named.baseline else None
            score = _build_entry(self._scores[index], _get_score_bins(named), score_baseline)
            if named.is_shadow:
                is_multiclass = bool(named.model.n_classes)
                agreement = self._shadow_samples[index].compute_agreement(by_class=is_multiclass)
                shadows[named.name] = {"version": named.version, **agreement, "score": score}
                continue
            entries = {}
            for feature in named.model.features:
                member_statistics = feature_statistics[feature][named.model.population]
                entry = member_statistics.to_entry(_get_feature_baseline(named, feature))
                entries[feature.name] = entry
                if entry["unseen"] > unseen_counts[feature.name]:
                    unseen_counts[feature.name] = entry["unseen"]
            statistics[named.name] = {"score": score, "features": entries}
            feature_sample = self._feature_samples.get(named.model.population)
            means = _get_training_means(named)
            if named.baseline and means and feature_sample and feature_sample.values.size:
                sample = dict(zip(features, feature_sample.values, strict=True))
                change = compute_margin_change(named.model, means, sample)
                statistics[named.name]["margin_change"] = change
                columns = {
                    item.name: sample[item] for item in named.model.features if not item.steps
                }
                for lower, higher in iter_reversed_pairs(named.baseline.ordered_pairs, columns):
                    entries[lower].setdefault("exceeds", []).append(higher)
        return {
            "unseen_categories": dict(unseen_counts),
            "null_keys": {key: count for key, count in self._null_key_counts.items() if count},
            **({"key_sample": self._key_sample.to_entry()} if self._key_sample else {}),
            "statistics": statistics,
            "shadows": shadows,
        }


def get_default_score_bins(task: str, class_count: int) -> Bins:
    """Return the score bins for a model of `task` with `class_count` classes and no baseline."""
    if task == "multiclass":
        return Bins(codes=tuple(range(class_count)))
    return _PROBABILITY_BINS if task == "binary" else Bins()


def _get_training_means(named: NamedModel) -> dict[str, list[float]]:
    return named.baseline.mean_contributions if named.baseline and not named.is_shadow else {}


def _get_feature_baseline(named: NamedModel, feature: Feature) -> ColumnBaseline | None:
    return named.baseline.features.get(feature.name) if named.baseline else None


def _get_bins(baseline: ColumnBaseline | None) -> Bins:
    return baseline.bins if baseline else Bins()


def _get_score_bins(named: NamedModel) -> Bins:
    if named.baseline:
        return named.baseline.score.bins
    return get_default_score_bins(named.model.task, len(named.model.classes))


def _build_entry(
    accumulator: HistogramAccumulator, bins: Bins, baseline: ColumnBaseline | None
) -> HistogramEntry:
    histogram = accumulator.histogram(bins)
    psi = round(histogram.psi(baseline.histogram), 6) if baseline else None
    return {
        "counts": histogram.counts,
        "missing": histogram.missing,
        "unseen": histogram.unseen,
        "only": histogram.only,
        "psi": psi,
    }
