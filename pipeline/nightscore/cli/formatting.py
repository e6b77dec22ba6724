"""The text that commands print for the results of steps."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nightscore.scoring.job import ScoreResult
    from nightscore.steps.compare import CompareResult
    from nightscore.steps.convert import ConvertResult
    from nightscore.steps.daily import StepResult
    from nightscore.steps.export import ExportResult
    from nightscore.steps.plan import PlannedDay
    from nightscore.steps.promote import PromotionDecision
    from nightscore.steps.prune import PruningPlan
    from nightscore.steps.status import JobStatus, ModelStatus, Status
    from nightscore.steps.train import TrainingRun
    from nightscore.steps.tune import TuneResult

_MAX_SUMMARY_METRICS = 4
_MAX_COMPARED_METRICS = 6
_MAX_GAPS = 10


def format_table(rows: Sequence[Mapping[str, Any]]) -> str:
    """Return `rows` as aligned columns under their keys: text to the left, numbers to the right."""
    columns = []
    for name, first_value in rows[0].items():
        value_format = ".4f" if isinstance(first_value, float) else ""
        texts = [name, *(format(row[name], value_format) for row in rows)]
        align = str.ljust if isinstance(first_value, str) else str.rjust
        columns.append([align(text, max(map(len, texts))) for text in texts])
    return "\n".join("  " + "  ".join(line).rstrip() for line in zip(*columns, strict=True))


def format_train_result(result: TrainingRun) -> str:
    version = getattr(result, "version", None)
    subject = "an unregistered model" if version is None else f"version {version}"
    text = f"{result.model}: trained {subject} on {result.row_counts['training']:,} rows"
    if metrics := dict(islice(result.metrics.items(), _MAX_SUMMARY_METRICS)):
        text += f"; on {result.row_counts['holdout']:,} held-out rows: {_format_metrics(metrics)}"
    if refit_row_count := result.row_counts.get("refit"):
        text += f"; refitted on {refit_row_count:,} rows"
    return "\n  ".join([text, *result.notes])


def format_tune_result(result: TuneResult) -> str:
    """Return YAML for the model's file, with the search's summary in comments."""
    is_improved = result.best.number > 0
    lines = [
        f"# {result.model}: {result.trial_count} trials, {result.pruned_count} pruned, "
        "evaluated without the holdout",
        f"# now:  {_format_metrics(result.current.metrics)}",
        f"# best: {_format_metrics(result.best.metrics)}",
        f"# Keep this in models/{result.model}.yaml:" if is_improved else "# No trial did better.",
        "params:" if result.best.params else "params: {}",
        *(f"  {name}: {json.dumps(value)}" for name, value in result.best.params.items()),
    ]
    return "\n".join(lines)


def format_compare_result(result: CompareResult) -> str:
    rows = [
        {"model": item.model, "version": item.version, "alias": ", ".join(item.aliases)}
        | dict(islice(item.metrics.items(), _MAX_COMPARED_METRICS))
        for item in result.candidates
    ]
    title = f"On {result.row_count:,} rows that none of them trained on, best first:"
    return "\n".join([title, format_table(rows), *result.notes])


def format_export_result(result: ExportResult) -> str:
    if not result.max_errors:
        return f"{result.model}: exports are turned off"
    errors = ", ".join(f"{name} within {error:.1g}" for name, error in result.max_errors.items())
    return (
        f"{result.model}: exported version {result.version}; on {result.row_count:,} rows, {errors}"
    )


def format_convert_result(result: ConvertResult) -> str:
    layout = result.layout
    lines = [
        f"Wrote {result.directory} for {result.target}",
        f"Load it with {layout.class_name.rpartition('.')[2]}.load. "
        f"Scores are in the column {layout.score_column}.",
    ]
    if layout.features_column:
        lines.append(f"It takes a vector in the column {layout.features_column}, in this order:")
        lines += [f"  {index}  {feature}" for index, feature in enumerate(result.features)]
        if result.target.startswith("xgboost4j"):
            lines.append("Make every vector dense: VectorAssembler's sparse ones are misread.")
    if result.max_error is not None:
        lines.append(
            f"Verified on {result.row_count:,} rows: the maximum error is {result.max_error:.1g}"
        )
    return "\n  ".join(lines)


def format_decision(decision: PromotionDecision) -> str:
    model = decision.model
    if decision.outcome == "awaiting approval":
        return (
            f"{model}: version {decision.version} awaits approval: {decision.reason}\n"
            f"  To approve it, run `nightscore promote {model} --version {decision.version}`."
        )
    return f"{model}: {decision.outcome} version {decision.version}: {decision.reason}"


def format_score_result(result: ScoreResult) -> str:
    from nightscore.monitoring.findings import format_manifest_warnings

    manifest = result.manifest
    models = ", ".join(
        name if entry["version"] is None else f"{name} v{entry['version']}"
        for name, entry in manifest["models"].items()
    )
    lines = [
        f"Scored {manifest['rows']:,} rows with {models} in {manifest['seconds']['score']:.1f} s",
        f"Published {result.location}",
    ]
    if unseen := manifest["unseen_categories"]:
        counts = ", ".join(f"{name} {count:,}" for name, count in unseen.items())
        lines.append(f"Rows with an unseen category, scored as missing: {counts}")
    return "\n  ".join(lines + format_manifest_warnings(manifest))


def format_step_result(result: StepResult) -> str:
    """Return the line or lines that `run` prints for one step."""
    from nightscore.steps.daily import STEP_NAMES

    formatters: dict[str, Any] = {
        "trained": format_train_result,
        "skipped": lambda skipped: f"{skipped.model}: not trained: {skipped.reason}",
        "exported": format_export_result,
        "decision": format_decision,
        "scored": format_score_result,
        "alert": "Alert: {}".format,
        "failed": lambda item: f"{item.subject}: {'blocked' if item.is_blocked else 'failed'}",
    }
    return formatters.get(STEP_NAMES[type(result)], str)(result)


def format_day_counts(days: Sequence[PlannedDay], is_dry_run: bool) -> str:
    counts = Counter(day.state for day in days)
    text = f"Days: {', '.join(f'{count} {state}' for state, count in counts.items())}."
    return f"{text} This was a dry run, so nothing changed." if is_dry_run else text


def format_pruning_plan(plan: PruningPlan) -> str:
    lines = [f"{plan.job}: remove {path}" for path in plan.orphans]
    if len(plan.days) > 1:
        lines.append(f"{plan.job}: remove {len(plan.days)} days, {plan.days[0]} to {plan.days[-1]}")
    elif plan.days:
        lines.append(f"{plan.job}: remove {plan.days[0]}")
    return "\n".join(lines) or f"{plan.job}: nothing to remove"


def format_status(status: Status) -> str:
    lines = ["Models", *map(_format_model_status, status.models)]
    lines += map(_format_job_status, status.jobs)
    lines.append(
        "\n  ".join(["Alerts", *map(str, status.alerts)]) if status.alerts else "No alerts"
    )
    return "\n".join(lines)


def _format_model_status(model: ModelStatus) -> str:
    if not model.champion:
        parts = ["no champion"]
    elif model.effective_date:
        parts = [f"champion v{model.champion} from {model.effective_date}"]
    else:
        parts = [f"champion v{model.champion} (set manually)"]
    if model.age_days is not None:
        parts.append(f"{_format_day_count(model.age_days)} old")
    if model.challenger not in (None, model.champion):
        parts.append(f"challenger v{model.challenger} {model.decision or 'not evaluated'}")
    return f"  {model.name}: {', '.join(parts)}"


def _format_job_status(job: JobStatus) -> str:
    from nightscore.steps.plan import format_versions

    delay = f", {_format_day_count(job.days_behind)} behind" if job.days_behind else ""
    lines = [f"Job {job.name}: {_format_day_count(job.published_day_count)} published{delay}"]
    for day in job.last_days:
        lines.append(f"{day.date}: {day.row_count:,} rows, {format_versions(day.versions)}")
    if gaps := [str(first) if first == last else f"{first} to {last}" for first, last in job.gaps]:
        others = f", and {len(gaps) - _MAX_GAPS} earlier" if len(gaps) > _MAX_GAPS else ""
        lines.append(f"Gaps: {', '.join(gaps[-_MAX_GAPS:])}{others}")
    return "\n  ".join(lines)


def _format_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())


def _format_day_count(count: int) -> str:
    return "1 day" if count == 1 else f"{count:,} days"
