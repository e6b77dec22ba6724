"""Compares a challenger with the champion on rows that neither trained on."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nightscore.config.model import ModelSettings
from nightscore.config.promotion import GateSettings
from nightscore.dataset.batches import LabeledBatch
from nightscore.dataset.hashing import hash_rows
from nightscore.dataset.labels import encode_labels
from nightscore.errors import SettingsError
from nightscore.metrics.bootstrap import PairedBootstrap, compute_confidence_bounds
from nightscore.metrics.definitions import (
    LOSS_METRIC,
    METRICS,
    compute_constant_score,
    compute_metrics,
)
from nightscore.model.model import Model

MAX_SEGMENTS = 100
FORCE_HINT = "To promote it anyway, use --force"
_MAX_REPORTED_FAILURES = 4


@dataclass(frozen=True)
class GateResult:
    """The gate's decision. `metrics` has an entry for each model, the gain and failed segments."""

    passed: bool
    reason: str
    row_count: int = 0
    metrics: dict[str, dict[str, float]] = field(default_factory=dict)


@dataclass(frozen=True)
class _GateInputs:
    """Scores and encoded labels by role: "challenger", then "champion" or "constant"."""

    task: str
    scores: dict[str, np.ndarray]
    y_true: dict[str, np.ndarray]
    weights: np.ndarray
    key_hashes: np.ndarray | None

    def bootstrap_metric(
        self, metric: str, rows: np.ndarray | slice = slice(None)
    ) -> list[np.ndarray]:
        # Rows of one key are correlated, so resampling rows would understate the variance.
        cluster_ids = None if self.key_hashes is None else self.key_hashes[rows]
        bootstrap = PairedBootstrap(self.weights[rows], cluster_ids=cluster_ids)
        return [
            bootstrap.compute_metric(metric, self.task, scores[rows], self.y_true[role][rows])
            for role, scores in self.scores.items()
        ]


def evaluate_gate(
    challenger: Model,
    champion: Model | None,
    batch: LabeledBatch | None,
    settings: ModelSettings,
    keys: Sequence[str],
    constant_score: Sequence[float] | None = None,
) -> GateResult:
    """Decide by `settings.gate` whether `challenger` beats `champion` on the unseen rows `batch`.

    The bootstrap resamples `keys`, if `batch` has them. With no champion, the reference is
    `constant_score`, learned from the challenger's training rows. If that is None, it is the best
    constant for `batch`.
    """
    if batch is not None and batch.weights is not None:
        batch = batch.filter(batch.weights > 0)
    if batch is None or len(batch) < settings.gate.min_rows:
        return GateResult(
            False,
            f"only {len(batch or ()):,} labeled rows were left out of training, and gate.min_rows "
            f"is {settings.gate.min_rows:,}. Widen holdout, or wait for labels. {FORCE_HINT}",
        )
    y_true = {"challenger": encode_labels(batch.table, settings.label, challenger.classes)}
    if len(np.unique(y_true["challenger"])) < 2:
        return GateResult(
            False,
            f"the {len(batch):,} rows left out of training contain fewer than two of the values of "
            f"{settings.label!r} that the challenger knows. Widen holdout. {FORCE_HINT}",
        )
    weights = np.ones(len(batch)) if batch.weights is None else batch.weights
    scores = {"challenger": challenger.predict(batch.table)}
    if champion is None:
        y_true["constant"] = y_true["challenger"]
        scores["constant"] = _predict_constant(
            challenger, constant_score, y_true["constant"], weights
        )
    else:
        y_true["champion"] = encode_labels(batch.table, settings.label, champion.classes)
        if settings.task == "binary" and (y_true["challenger"] != y_true["champion"]).any():
            return GateResult(
                False,
                f"the challenger gives the probability of {challenger.classes[1]!r} and the "
                f"champion that of {champion.classes[1]!r}, so they cannot be compared. "
                f"{FORCE_HINT}",
            )
        scores["champion"] = champion.predict(batch.table)
    has_keys = keys and set(keys) <= set(batch.table.column_names)
    key_hashes = hash_rows(batch.table, keys, is_keyed=True) if has_keys else None
    inputs = _GateInputs(settings.task, scores, y_true, weights, key_hashes)
    return _compare_scores(inputs, batch.table, settings.gate)


def find_feature_type_conflict(models: Iterable[Model]) -> str | None:
    """Describe a column that one of `models` reads as text and another as numbers, if any."""
    features = [feature for model in models for feature in model.features]
    text_names = {feature.name for feature in features if feature.is_text}
    numeric_names = {feature.name for feature in features if not feature.is_text}
    if conflicts := text_names & numeric_names:
        return (
            f"one reads {min(conflicts)!r} as text and another as numbers, "
            "so they cannot be compared"
        )
    return None


def _predict_constant(
    model: Model, constant_score: Sequence[float] | None, y_true: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    if constant_score is None:
        known_rows = y_true >= 0 if model.classes else slice(None)
        constant_score = compute_constant_score(model.task, y_true[known_rows], weights[known_rows])
    if model.task != "multiclass":
        return np.full(len(y_true), constant_score[0])
    probabilities = np.pad(constant_score, (0, len(model.classes) - len(constant_score)))
    return np.tile(probabilities, (len(y_true), 1))


def _compare_scores(inputs: _GateInputs, table: pa.Table, gate: GateSettings) -> GateResult:
    metrics = {
        role: compute_metrics(inputs.task, scores, inputs.y_true[role], inputs.weights)
        for role, scores in inputs.scores.items()
    }
    _, reference_role = inputs.scores
    has_champion = reference_role == "champion"
    loss_metric = METRICS[LOSS_METRIC[inputs.task]]
    gate_metric = METRICS[gate.metric] if gate.metric else loss_metric
    # A constant has no ranking to compare, and a negative margin must not admit a random model.
    metric = gate_metric if has_champion else loss_metric
    margin = gate.margin if has_champion else 0.0
    challenger_values, reference_values = inputs.bootstrap_metric(metric.name)
    gains = metric.compute_gain(challenger_values, reference_values)
    if np.isnan(gains[0]):
        return GateResult(
            False, f"{metric.name} is undefined on these {len(table):,} rows. Widen holdout"
        )
    lower_bound, upper_bound = compute_confidence_bounds(gains, gate.confidence)
    metrics["gain"] = {metric.name: float(gains[0]), "least": lower_bound, "greatest": upper_bound}

    failures = []
    if gains[0] < min(margin, 0):
        failures.append("it is worse")
    elif lower_bound <= margin:
        expected = f"over the margin of {margin:g}" if margin else "statistically significant"
        failures.append(f"the gain ({lower_bound:+.4f} to {upper_bound:+.4f}) is not {expected}")
    remedy = ""
    if failures and not has_champion:
        remedy = _describe_first_model_remedy(inputs, gate, has_gain=gains[0] > 0)
    if gate.floor is not None:
        value = np.array(metrics["challenger"].get(gate_metric.name, np.nan))
        if not gate_metric.compute_gain(value, np.array(gate.floor)) >= 0:
            failures.append(
                f"its {gate_metric.name} of {value:.4f} misses the floor of {gate.floor:g}"
            )
    if has_champion:
        for segment, max_loss, rows in _iter_segments(table, gate):
            gains = metric.compute_gain(*inputs.bootstrap_metric(metric.name, rows))
            if gains[0] < -max_loss and compute_confidence_bounds(gains, gate.confidence)[1] < 0:
                metrics[segment] = {metric.name: float(gains[0])}
                failures.append(f"for {segment} it loses {-gains[0]:.4f}, over {max_loss:g}")
    summary = (
        f"{metric.name} {challenger_values[0]:.4f} against the {reference_role}'s "
        f"{reference_values[0]:.4f} on {len(table):,} rows"
    )
    reason = "; ".join([summary, *failures[:_MAX_REPORTED_FAILURES]])
    return GateResult(not failures, reason + remedy, len(table), metrics)


def _describe_first_model_remedy(inputs: _GateInputs, gate: GateSettings, has_gain: bool) -> str:
    """A rejected first model leaves nothing to score with, so an operator has to act."""
    remedy = "Add features or labeled rows"
    if has_gain:
        sample = "the rows are"
        if inputs.key_hashes is not None:
            sample = f"their {len(np.unique(inputs.key_hashes)):,} keys are"
        remedy = (
            f"It may be better, but {sample} too few to show that. Widen holdout, or lower "
            f"gate.confidence from {gate.confidence:g}"
        )
    return f". There is no champion to score with. {remedy}. {FORCE_HINT}"


def _iter_segments(table: pa.Table, gate: GateSettings) -> Iterator[tuple[str, float, np.ndarray]]:
    """Yield the name, allowed loss and row indices of each segment with `gate.min_rows` rows."""
    for name, max_loss in gate.segments.items():
        column = pc.dictionary_encode(
            table[name].cast(pa.large_string()).combine_chunks(), null_encoding="encode"
        )
        if len(column.dictionary) > MAX_SEGMENTS:
            raise SettingsError(
                f"gate.segments: {name!r} has {len(column.dictionary):,} values, and the limit is "
                f"{MAX_SEGMENTS}. Use a column with fewer values."
            )
        for code, value in enumerate(column.dictionary.to_pylist()):
            rows = np.flatnonzero(column.indices.to_numpy() == code)
            if len(rows) >= gate.min_rows:
                yield f"{name} = {value!r}", max_loss, rows
