"""Renders the report: one HTML page that has no script and needs no other file."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from importlib.resources import files
from typing import Any

import jinja2

from nightscore.model.baseline import Baseline, ColumnBaseline
from nightscore.monitoring.alerts import Alert, Verdict
from nightscore.monitoring.baselines import format_bin_ranges
from nightscore.monitoring.charts import draw_time_series
from nightscore.monitoring.column_checks import PSI_LIMIT_FACTOR, parse_histogram
from nightscore.monitoring.findings import describe_shadow
from nightscore.registry.accuracy_log import AccuracyRecord
from nightscore.registry.blocked_days import BlockedDay
from nightscore.registry.history import HistoryEntry
from nightscore.scoring.statistics import get_default_score_bins
from nightscore.tables.manifest import HistogramEntry, Manifest, ModelEntry

type _TemplateValues = dict[str, Any]

_MAX_LISTED_FEATURES = 6
_MIN_REFERENCE_PSI = 0.1  # keeps a small shift of a very stable feature from ranking first


@dataclass(frozen=True)
class ModelView:
    """The data of one model's section."""

    name: str
    baseline: Baseline | None  # of the version that scored the latest day
    accuracy_records: list[AccuracyRecord]
    history: list[HistoryEntry]


@dataclass(frozen=True)
class JobView:
    """The data of one job's sections."""

    name: str
    manifests: dict[date, Manifest]
    blocks: list[BlockedDay]
    models: list[ModelView]


def render_report(
    title: str, day: date, verdict: Verdict, alerts: Sequence[Alert], jobs: Sequence[JobView]
) -> str:
    """Return the page named `title`, with the `verdict` on `day`, the `alerts` and the `jobs`."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["as"] = format
    template = environment.from_string((files(__package__) / "report.html").read_text("utf-8"))
    job_values = [_describe_job(job) for job in jobs]
    return template.render(title=title, day=day, verdict=verdict, alerts=alerts, jobs=job_values)


def _describe_job(job: JobView) -> _TemplateValues:
    latest = job.manifests[max(job.manifests)] if job.manifests else None
    values = {
        "name": job.name,
        "latest": latest,
        "published_count": len(job.manifests),
        "blocked_count": len(job.blocks),
        "models": [_describe_model(model, latest) for model in job.models],
    }
    if latest is None:
        return values
    row_counts = {day: manifest["rows"] for day, manifest in job.manifests.items()}
    blocked_row_counts = {block.date: block.row_count for block in job.blocks}
    seconds = {day: manifest["seconds"]["score"] for day, manifest in job.manifests.items()}
    return values | {
        "row_chart": draw_time_series(row_counts, failures=blocked_row_counts, from_zero=True),
        "duration_chart": draw_time_series(seconds, from_zero=True),
    }


def _describe_model(model: ModelView, manifest: Manifest | None) -> _TemplateValues:
    values: _TemplateValues = {
        "name": model.name,
        "version": None,
        "has_baseline": model.baseline is not None,
        "score": None,
        "shadow": None,
        "margin_change": None,
        "accuracy": _describe_accuracy(model),
        "history": model.history[::-1],
    }
    if manifest is None or model.name not in manifest["models"]:
        return values
    model_entry = manifest["models"][model.name]
    values["version"] = model_entry["version"]
    if shadow := manifest.get("shadows", {}).get(model.name):
        values["shadow"] = f"v{shadow['version']}: {describe_shadow(shadow)}"
    if statistics := manifest.get("statistics", {}).get(model.name):
        values["margin_change"] = statistics.get("margin_change")
        score_baseline = model.baseline.score if model.baseline else None
        bin_names = _get_default_score_bin_names(model_entry)
        values["score"] = _describe_column(statistics["score"], score_baseline, bin_names)
        feature_baselines = model.baseline.features if model.baseline else {}
        features = [
            {"name": name, **_describe_column(entry, feature_baselines.get(name))}
            for name, entry in statistics["features"].items()
        ]
        features.sort(key=lambda feature: (-feature["relative_psi"], -feature["null_fraction"]))
        values["features"] = features[:_MAX_LISTED_FEATURES]
    return values


def _get_default_score_bin_names(model_entry: ModelEntry) -> list[str]:
    if model_entry["task"] == "multiclass":
        return [str(label) for label in model_entry["classes"]]
    return format_bin_ranges(get_default_score_bins(model_entry["task"], 0).edges)


def _describe_column(
    entry: HistogramEntry, baseline: ColumnBaseline | None, default_bin_names: Sequence[str] = ()
) -> _TemplateValues:
    histogram = parse_histogram(entry)
    names = list(baseline.names if baseline else default_bin_names)
    names += [""] * (len(histogram.counts) - len(names)) + ["null", "unseen"]
    training_fractions = baseline.histogram.shares if baseline else [0] * len(names)
    bins = [
        (name, fraction, training_fraction)
        for name, fraction, training_fraction in zip(
            names, histogram.shares, training_fractions, strict=False
        )
        if fraction or training_fraction
    ]
    psi = entry["psi"] or 0
    daily_psi = baseline.daily_psi if baseline else 0
    relative_psi = psi / max(daily_psi, _MIN_REFERENCE_PSI)
    is_calendar = baseline and baseline.is_constant_on_some_days and histogram.only is not None
    if is_calendar and psi <= PSI_LIMIT_FACTOR * daily_psi:
        relative_psi = 0  # a column such as the weekday has a high PSI every day
    return {
        "psi": entry["psi"],
        "daily_psi": daily_psi,
        "relative_psi": relative_psi,
        "null_fraction": histogram.shares[-2],
        "unseen_fraction": histogram.shares[-1],
        "bins": bins,
        "max_fraction": max(max(fractions) for _, *fractions in bins),
    }


def _describe_accuracy(model: ModelView) -> _TemplateValues | None:
    records = [record for record in model.accuracy_records if record.primary_metric]
    if not records:
        return None
    metric = records[-1].primary_metric

    def get_series(name: str) -> dict[date, float]:
        return {record.date: record.metrics[name] for record in records if name in record.metrics}

    chart = draw_time_series(
        get_series(str(metric)),
        expected=get_series(f"holdout_{metric}"),
        events=sorted((entry.effective_date, f"v{entry.version}") for entry in model.history),
    )
    return {"latest": records[-1], "chart": chart}
