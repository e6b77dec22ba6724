"""Tunes a model's parameters. Each trial is a child run of the search, and none is registered."""

from dataclasses import dataclass
from datetime import date

from nightscore.context import Context
from nightscore.errors import SettingsError
from nightscore.execution.base import ProgressCallback
from nightscore.metrics.definitions import LOSS_METRIC
from nightscore.registry.run_logging import log_lineage
from nightscore.serialization import stored_as
from nightscore.steps.training_data import get_default_run_date, open_dataset
from nightscore.training.preparation import load_problem
from nightscore.training.tuning import TuningTrial, search_params


@dataclass(frozen=True)
class TuneResult:
    """A finished search. `current` is the trial with the model file's own parameters."""

    model: str
    run_id: str
    trial_count: int = stored_as("trials")
    pruned_count: int = stored_as("pruned")
    current: TuningTrial = stored_as("current")
    best: TuningTrial = stored_as("best")


def tune_model(
    context: Context,
    name: str,
    trial_count: int,
    day: date | None = None,
    on_progress: ProgressCallback | None = None,
) -> TuneResult:
    """Run `trial_count` trials for model `name` as of `day`, calling `on_progress` after each."""
    project = context.project
    settings = project.get_model(name)
    day = day or get_default_run_date(project, name)
    if settings.engine != "local":
        raise SettingsError(
            f"tune runs on one machine, and {name} has engine: {settings.engine}. Tune on a "
            "sample, with --set engine=local --set sample.max_rows=1000000."
        )
    dataset = open_dataset(context, name, day)
    registry = context.registry
    problem = load_problem(dataset, settings, project.get_model_keys(name))
    completed_trials = []
    with registry.start_run(name, f"tune {name} {day}") as run_id:
        log_lineage(registry, run_id, name, dataset.describe())
        for trial in search_params(problem, trial_count):
            tags = {"mlflow.parentRunId": run_id, "pruned": str(not trial.metrics).lower()}
            with registry.start_run(name, f"trial {trial.number}", tags) as trial_run_id:
                registry.log_run_data(trial_run_id, trial.params, _prefix_metrics(trial))
            if trial.metrics:
                completed_trials.append(trial)
            if on_progress:
                on_progress(trial.number + 1, trial_count)
        best = min(completed_trials, key=lambda trial: trial.metrics[LOSS_METRIC[settings.task]])
        params = best.params | {"date": day, "trials": trial_count}
        registry.log_run_data(run_id, params, _prefix_metrics(best))
    pruned_count = trial_count - len(completed_trials)
    return TuneResult(name, run_id, trial_count, pruned_count, completed_trials[0], best)


def _prefix_metrics(trial: TuningTrial) -> dict[str, float]:
    # Without the prefix, MLflow would chart these beside the metrics of the holdout.
    return {f"tuning_{name}": value for name, value in trial.metrics.items()}
