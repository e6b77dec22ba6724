"""The daily train, gate and score loop, on generated histories whose probabilities are known.

It calls the functions that the `train` and `promote` steps call, with default settings, on Parquet
files. MLflow would take most of the time, so only the outage scenario registers its champions: the
checks that keep broken days out of training compare them with the champion's baseline.
"""

import json
import shutil
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from harness import CACHE_DIRECTORY, Measurement
from nightscore.config.overrides import apply_overrides
from nightscore.config.project import Project, load_project
from nightscore.context import Context
from nightscore.dataset.labeled import LabeledDataset
from nightscore.model.model import Model
from nightscore.promotion.gate import evaluate_gate
from nightscore.steps.promote import promote_version
from nightscore.steps.train import train_model
from nightscore.steps.training_data import open_data_table, open_dataset, read_rows_outside_scopes
from nightscore.training.fit import TrainingResult, fit_and_evaluate
from nightscore.training.preparation import load_problem, open_training_dataset

SCENARIOS = ("stable", "slow drift", "abrupt change", "overfitted challengers", "upstream outage")
SEED_COUNT = 3
BIAS_SEED_COUNT = 40
KEY_COUNT = 5000
KEYS = ["id"]
FEATURES = [f"x{index}" for index in range(6)]
# A 30-day label and a 90-day window, at one sixth of the length.
HORIZON = 5
WINDOW = 15
RUN_COUNT = 24
FIRST_RUN = WINDOW + HORIZON - 1  # the first day index with a full window of matured labels
DAY_COUNT = FIRST_RUN + RUN_COUNT + HORIZON
FIRST_DAY = date(2024, 1, 1)
CHANGE_DAY = FIRST_RUN + 2
OUTAGE_DAYS = range(CHANGE_DAY, CHANGE_DAY + 5)
OVERFITTED_PARAMS = (
    "params={max_depth: 10, eta: 0.3, num_boost_round: 30, early_stopping_rounds: 0}"
)


@dataclass(frozen=True)
class History:
    """For each day, the features of every key and the true probability of its label."""

    project: Project
    tables: list[pa.Table]
    probabilities: np.ndarray

    def compute_expected_loss(self, model: Model, day_indices: range) -> float:
        """Return the log loss of `model` on `day_indices`, free of the labels' sampling noise."""
        scores, probabilities = self._score_days(model, day_indices)
        losses = -probabilities * np.log(scores) - (1 - probabilities) * np.log1p(-scores)
        return float(losses.mean())

    def compute_expected_auc(self, model: Model, day_indices: range) -> float:
        """Return the AUC of `model`, counting each row in both classes by their probabilities."""
        scores, probabilities = self._score_days(model, day_indices)
        y_true = np.repeat([1, 0], len(scores))
        weights = np.concatenate([probabilities, 1 - probabilities])
        return float(roc_auc_score(y_true, np.tile(scores, 2), sample_weight=weights))

    def _score_days(self, model: Model, day_indices: range) -> tuple[np.ndarray, np.ndarray]:
        table = pa.concat_tables(self.tables[index] for index in day_indices)
        return model.predict(table), self.probabilities[day_indices].ravel()


@dataclass
class Totals:
    """Each policy's served loss, and the decisions on challengers that are no better."""

    losses: dict[str, float] = field(
        default_factory=lambda: dict.fromkeys(("gate", "always", "never"), 0.0)
    )
    false_promotions: list[bool] = field(default_factory=list)


def run() -> Iterator[Measurement]:
    false_promotions = []
    for scenario in SCENARIOS:
        totals = Totals()
        for seed in range(SEED_COUNT):
            replay_history(generate_history(scenario, seed), scenario, totals)
        best_loss = min(totals.losses["always"], totals.losses["never"])
        for policy, loss in totals.losses.items():
            excess = 100 * (loss / best_loss - 1)
            yield Measurement(f"{scenario}, {policy}: log loss over the better policy", excess, "%")
        yield summarize_decisions(scenario, totals.false_promotions)
        false_promotions += totals.false_promotions
    yield summarize_decisions("all scenarios", false_promotions)
    biases = 1000 * np.array([measure_auc_bias(seed) for seed in range(BIAS_SEED_COUNT)])
    yield Measurement("holdout AUC minus AUC on later days", biases.mean(), "thousandths")
    standard_error = biases.std(ddof=1) / np.sqrt(len(biases))
    yield Measurement("its standard error", standard_error, "thousandths")


def summarize_decisions(subject: str, false_promotions: list[bool]) -> Measurement:
    name = f"{subject}: promoted, of {len(false_promotions)} challengers that are no better"
    return Measurement(name, 100 * sum(false_promotions) / max(1, len(false_promotions)), "%")


def replay_history(history: History, scenario: str, totals: Totals) -> None:
    """Add to `totals` the runs of `history`, which all start from the same first champion."""
    overfitted_project = apply_overrides(history.project, "model", [OVERFITTED_PARAMS])
    context = Context(history.project) if scenario == "upstream outage" else None
    first_dataset = open_window(history.project, FIRST_RUN, context)
    first = champion = train_challenger(history.project, first_dataset)
    register_champion(context, FIRST_RUN)
    for index in range(FIRST_RUN + 1, FIRST_RUN + RUN_COUNT + 1):
        is_overfitted = scenario == "overfitted challengers" and index % 2 == 0
        project = overfitted_project if is_overfitted else history.project
        dataset = open_window(project, index, context)
        challenger = train_challenger(project, dataset)
        passed = run_gate(project, dataset, challenger, champion)
        later_days = range(index, index + HORIZON)
        challenger_loss = history.compute_expected_loss(challenger.model, later_days)
        if challenger_loss >= history.compute_expected_loss(champion.model, later_days):
            totals.false_promotions.append(passed)
        if passed:
            champion = challenger
            register_champion(context, index)
        if scenario == "upstream outage" and index in OUTAGE_DAYS:
            continue  # the checks block these days under every policy
        for policy, result in (("gate", champion), ("always", challenger), ("never", first)):
            scored_day = range(index, index + 1)
            totals.losses[policy] += history.compute_expected_loss(result.model, scored_day)


def measure_auc_bias(seed: int) -> float:
    history = generate_history("stable", SEED_COUNT + seed)
    project = apply_overrides(history.project, "model", ["refit=false"])
    result = train_challenger(project, open_window(project, FIRST_RUN))
    later_auc = history.compute_expected_auc(result.model, range(FIRST_RUN, FIRST_RUN + HORIZON))
    return result.evaluation.metrics["auc"] - later_auc


def open_window(project: Project, day_index: int, context: Context | None = None) -> LabeledDataset:
    """Open the labeled days of a run. With a `context`, those that fail the checks are left out."""
    run_date = FIRST_DAY + timedelta(day_index)
    if context:
        return open_dataset(context, "model", run_date)
    settings = project.get_model("model")
    return open_training_dataset(open_data_table(Context(project), settings), settings, run_date)


def register_champion(context: Context | None, day_index: int) -> None:
    """Repeat a run's training with the real steps, and promote the version."""
    if context:
        train_model(context, "model", FIRST_DAY + timedelta(day_index))
        promote_version(context, "model", force=True)


def train_challenger(project: Project, dataset: LabeledDataset) -> TrainingResult:
    return fit_and_evaluate(load_problem(dataset, project.get_model("model"), KEYS))


def run_gate(
    project: Project, dataset: LabeledDataset, challenger: TrainingResult, champion: TrainingResult
) -> bool:
    settings = project.get_model("model")
    scopes = [challenger.scope, champion.scope]
    rows = read_rows_outside_scopes(dataset, settings, scopes, FEATURES, KEYS)
    models = (challenger.validation_model, champion.validation_model)
    return evaluate_gate(*models, rows, settings, KEYS).passed


def generate_history(scenario: str, seed: int) -> History:
    """Write a project with daily snapshots of the same keys, labeled by an event within HORIZON.

    Features change a little from day to day, so that a model can recognize a key. Each key also
    has a risk that no feature shows. The history's tables never contain the outage.
    """
    rng = np.random.default_rng([SCENARIOS.index(scenario), seed])
    day_count = DAY_COUNT + HORIZON
    noise = rng.normal(scale=0.05, size=(day_count, KEY_COUNT, len(FEATURES)))
    values = (rng.normal(size=(KEY_COUNT, len(FEATURES))) + noise).astype(np.float32)
    # The main effect rotates from x0 towards x3: by 60 degrees in all, or by as much at once.
    progress = np.zeros(day_count)
    if scenario == "slow drift":
        progress = np.linspace(0, 1, day_count)
    if scenario == "abrupt change":
        progress[CHANGE_DAY:] = 1
    angles = progress[:, None] * np.pi / 3
    x0, x1, x2, x3 = values.transpose(2, 0, 1)[:4]
    hidden_risk = rng.normal(scale=0.3, size=KEY_COUNT)
    margins = 0.8 * (np.cos(angles) * x0 + np.sin(angles) * x3) - 0.4 * x1 + 0.4 * (x2 > 0.5)
    hazards = expit(margins + hidden_risk - 3.8)
    events = rng.random(hazards.shape) < hazards

    root = CACHE_DIRECTORY / f"daily_loop/{SCENARIOS.index(scenario)}-{seed % SEED_COUNT}"
    project = create_project(root)
    tables = []
    probabilities = np.empty((DAY_COUNT, KEY_COUNT))
    for index in range(DAY_COUNT):
        label_window = slice(index + 1, index + 1 + HORIZON)
        probabilities[index] = 1 - (1 - hazards[label_window]).prod(axis=0)
        columns = dict(zip(FEATURES, values[index].T.copy(), strict=True))
        columns |= {"id": np.arange(KEY_COUNT), "event": events[label_window].any(axis=0)}
        tables.append(pa.table(columns))
        if scenario == "upstream outage" and index in OUTAGE_DAYS:
            columns["x0"] = pa.nulls(KEY_COUNT, pa.float32())
        pq.write_table(pa.table(columns), root / f"data/{FIRST_DAY + timedelta(index)}.parquet")
    return History(project, tables, probabilities)


def create_project(root: Path) -> Project:
    shutil.rmtree(root, ignore_errors=True)
    (root / "models").mkdir(parents=True)
    (root / "data").mkdir()
    data = "data/{date}.parquet"
    job = {"input": data, "keys": KEYS, "models": ["model"], "output": "scores"}
    model = {"algorithm": "xgboost", "data": data, "label": "event"}
    model |= {"window": f"{WINDOW}d", "label_delay": f"{HORIZON}d"}
    (root / "nightscore.yaml").write_text(json.dumps({"jobs": {"daily": job}}))
    (root / "models/model.yaml").write_text(json.dumps(model))
    return load_project(root)
