"""`nightscore.Project`: the command line's commands as methods."""

import datetime
import json
from collections.abc import Mapping, Sequence
from dataclasses import fields
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

from nightscore.config.exports import build_export
from nightscore.config.formats import ReadSettings
from nightscore.config.overrides import apply_overrides
from nightscore.config.parsing import parse_days, validate_settings
from nightscore.config.project import load_project
from nightscore.context import Context
from nightscore.conversion.importers.options import ImportOptions
from nightscore.errors import SettingsError
from nightscore.execution.factory import create_executor
from nightscore.model_refs import resolve_models
from nightscore.scaffold.project import create_project
from nightscore.scoring.job import ScoreResult
from nightscore.serialization import to_document
from nightscore.steps.backfill import plan_backfill
from nightscore.steps.check import check_project
from nightscore.steps.compare import compare_versions
from nightscore.steps.convert import convert_model
from nightscore.steps.daily import run_daily_pipeline, to_step_document
from nightscore.steps.deliver import deliver_range
from nightscore.steps.failures import raise_failures
from nightscore.steps.importing import import_model
from nightscore.steps.monitor_jobs import monitor_jobs
from nightscore.steps.predict import predict_to_directory
from nightscore.steps.promote import promote_version, roll_back_champion
from nightscore.steps.prune import execute_pruning, plan_pruning
from nightscore.steps.report import write_report
from nightscore.steps.score import (
    JobResult,
    deliver_scored_days,
    execute_plan,
    raise_failed_days,
    release_jobs,
    score_jobs,
)
from nightscore.steps.status import get_status, list_promotions
from nightscore.steps.top import write_top_rows
from nightscore.steps.train import train_model, train_without_registering
from nightscore.steps.tune import tune_model

type Date = datetime.date | str
type FilePath = str | PathLike[str]
type Document = dict[str, Any]


class Project:
    """The project in the directory `path`, with the overlay of `profile`.

    Each method runs the command of the same name, takes its options as keyword arguments, and
    returns what `--json` prints. Where the command would exit with 1 or 4, the method raises
    NightscoreError. Every call reads the settings files again.
    """

    def __init__(self, path: FilePath | None = None, profile: str | None = None) -> None:
        self._settings_path = Path(path).expanduser().resolve() if path else None
        project = load_project(self._settings_path, profile)
        self.path = project.root
        self.profile = project.profile

    def __repr__(self) -> str:
        return f"Project({str(self.path)!r}, profile={self.profile!r})"

    @classmethod
    def init(
        cls,
        path: FilePath,
        *,
        data: FilePath | None = None,
        label: str | None = None,
        read: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Create a project in `path` from the table `data`, and return it."""
        location = None if data is None else str(data)
        result = create_project(Path(path), location, label, read=_parse_read(read), **options)
        return cls(result.directory)

    def check(self, *, date: Date | None = None) -> list[Document]:
        """Return the diagnostics as of `date`. Errors are among them, and are not raised."""
        return to_document(list(check_project(self._open(), _parse_optional_date(date))))

    def train(
        self,
        model: str,
        *,
        date: Date | None = None,
        set: Mapping[str, Any] | None = None,
        register: bool = True,
    ) -> Document:
        """Train `model` as of `date`. `set` changes settings, as in `{"params.max_depth": 8}`."""
        step = train_model if register else train_without_registering
        return to_document(step(self._open(model, set), model, _parse_optional_date(date)))

    def tune(
        self,
        model: str,
        *,
        trials: int = 30,
        date: Date | None = None,
        set: Mapping[str, Any] | None = None,
    ) -> Document:
        """Try `trials` parameter sets for `model`. `date` and `set` are as in `train`."""
        _check_positive(trials=trials)
        day = _parse_optional_date(date)
        return to_document(tune_model(self._open(model, set), model, trials, day))

    def compare(self, ref: str, *refs: str | int, date: Date | None = None) -> Document:
        """Evaluate versions on unseen rows, as in `compare("churn", 2, 3)`."""
        day = _parse_optional_date(date)
        return to_document(compare_versions(self._open(), [ref, *map(str, refs)], day))

    def import_model(
        self, model: str, file: FilePath, *, sample: FilePath | None = None, **options: Any
    ) -> Document:
        """Run `import`: register `file` as the challenger. `options` are those of `load`."""
        location = None if sample is None else str(sample)
        import_options = ImportOptions(**options)
        return to_document(import_model(self._open(), model, Path(file), import_options, location))

    def convert(
        self,
        ref: str,
        *,
        to: str,
        out: FilePath,
        bare: bool = False,
        verify: bool = False,
        **options: Any,
    ) -> Document:
        """Export `ref` for the target `to`. `options` are those of `load`, and of `exports`."""
        import_names = options.keys() & {field.name for field in fields(ImportOptions)}
        import_options = ImportOptions(**{name: options.pop(name) for name in import_names})
        [named] = resolve_models([ref], self._open().project, options=import_options)
        export = build_export(to, **options)
        return to_document(convert_model(named.model, export, str(out), bare=bare, verify=verify))

    def promote(
        self,
        model: str,
        *,
        version: int | None = None,
        date: Date | None = None,
        force: bool = False,
    ) -> Document:
        """Run the gate on `version` of `model`. A rejection is returned, and not raised."""
        day = _parse_optional_date(date)
        return to_document(
            promote_version(self._open(), model, version_number=version, day=day, force=force)
        )

    def rollback(
        self, model: str, *, date: Date | None = None, reason: str | None = None
    ) -> Document:
        """Restore the previous champion of `model`, effective from `date`."""
        day = _parse_optional_date(date)
        return to_document(roll_back_champion(self._open(), model, day=day, reason=reason))

    def history(self, model: str) -> list[Document]:
        """Return every change of the champion of `model`, oldest first."""
        return to_document(list_promotions(self._open(), model))

    def score(
        self, job: str | None = None, *, date: Date | None = None, use: str | Sequence[str] = ()
    ) -> list[Document]:
        """Score `date` of `job`, or of every job, with the versions that `use` selects."""
        results = score_jobs(self._open(), job, _parse_optional_date(date), use=_to_list(use))
        return _to_score_documents(results)

    def backfill(
        self,
        from_date: Date,
        to_date: Date,
        job: str | None = None,
        *,
        use: str | Sequence[str] = (),
        overwrite: bool = False,
        dry_run: bool = False,
    ) -> list[Document]:
        """Score `from_date` to `to_date`, inclusive, for `job` or for every job."""
        context = self._open()
        dates = (_parse_date(from_date), _parse_date(to_date))
        plan = plan_backfill(context, job, *dates, use=_to_list(use), overwrite=overwrite)
        days = plan.days if dry_run else list(execute_plan(context, plan))
        raise_failed_days(days, deliver_scored_days(context, days))
        return [day.to_result() for day in days]

    def release(self, job: str | None = None, *, date: Date) -> list[Document]:
        """Publish the blocked `date` of `job`, or of every job."""
        results = release_jobs(self._open(), job, _parse_date(date))
        return _to_score_documents(results)

    def deliver(
        self,
        job: str | None = None,
        *,
        date: Date | None = None,
        from_date: Date | None = None,
        to_date: Date | None = None,
    ) -> list[Document]:
        """Copy the published `date`, or `from_date` to `to_date`, to the job's Postgres table."""
        dates = (_parse_optional_date(from_date), _parse_optional_date(to_date))
        results = deliver_range(self._open(), job, *dates, day=_parse_optional_date(date))
        raise_failures(results)
        return to_document(results)

    def predict(
        self,
        model: str | Sequence[str],
        *,
        input: FilePath,
        key: str | Sequence[str],
        output: FilePath,
        executor: Literal["auto", "local", "spark"] | None = None,
        reasons: int = 0,
        read: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Document:
        """Score the table `input` with one or more models into the directory `output`.

        `executor` defaults to the project's. `options` are those of `load`.
        """
        project = self._open().project
        settings = project.settings
        result = predict_to_directory(
            _to_list(model),
            str(input),
            _to_list(key),
            str(output),
            project=project,
            executor=create_executor(executor or settings.executor, settings.spark),
            reason_count=reasons,
            read=_parse_read(read),
            options=ImportOptions(**options),
        )
        return to_document(result)

    def run(self, *, date: Date | None = None) -> list[Document]:
        """Train, export, promote, score and monitor `date`, and return each step's result."""
        results = list(run_daily_pipeline(self._open(), _parse_optional_date(date)))
        raise_failures(results)
        return [to_step_document(result) for result in results]

    def prune(
        self, job: str | None = None, *, keep: int | str | None = None, yes: bool = False
    ) -> list[Document]:
        """List the days before the last `keep` and the orphaned files, and delete them if `yes`."""
        try:
            keep_days = None if keep is None else parse_days(keep)
        except ValueError as error:
            raise SettingsError(f"keep: {error}") from None
        _check_positive(keep=keep_days)
        context = self._open()
        jobs = context.project.get_job_names(job)
        plans = [plan_pruning(context, name, keep_days) for name in jobs]
        for plan in plans if yes else ():
            execute_pruning(context, plan)
        return to_document(plans)

    def status(self, *, days: int = 7) -> Document:
        """Return the champions, the last `days` published days, the gaps and the alerts."""
        _check_positive(days=days)
        return to_document(get_status(self._open(), days))

    def monitor(
        self, job: str | None = None, *, date: Date | None = None, from_date: Date | None = None
    ) -> Document:
        """Measure the days from `from_date` whose labels have matured by `date`."""
        dates = (_parse_optional_date(date), _parse_optional_date(from_date))
        return to_document(monitor_jobs(self._open(), job, *dates))

    def report(
        self, *, date: Date | None = None, out: FilePath | None = None, days: int = 365
    ) -> Document:
        """Write the HTML report on `date` and the `days` before it to `out`."""
        _check_positive(days=days)
        path = Path(out or self.path / "report.html")
        return to_document(write_report(self._open(), path, _parse_optional_date(date), days))

    def top(
        self,
        model: str,
        *,
        date: Date | None = None,
        n: int | None = None,
        out: FilePath | None = None,
        reasons: int = 0,
        exclude: FilePath | None = None,
        control: float | None = None,
        **options: Any,
    ) -> Document:
        """Write the `n` highest-scoring rows to `out`. The option `--class` is `label` here."""
        _check_positive(n=n, reasons=reasons or None)
        result = write_top_rows(
            self._open(),
            model,
            Path(out) if out else None,
            day=_parse_optional_date(date),
            count=n,
            reason_count=reasons,
            exclude=str(exclude) if exclude else None,
            control_fraction=control,
            **options,
        )
        return to_document(result)

    def _open(
        self, model: str | None = None, overrides: Mapping[str, Any] | None = None
    ) -> Context:
        project = load_project(self._settings_path or self.path, self.profile)
        if model and overrides:
            assignments = [f"{key}={json.dumps(value)}" for key, value in overrides.items()]
            project = apply_overrides(project, model, assignments)
        return Context(project)


def _to_score_documents(results: list[JobResult]) -> list[Document]:
    raise_failures(results)
    return [to_document(result) for result in results if isinstance(result, ScoreResult)]


def _parse_date(value: Date) -> datetime.date:
    if isinstance(value, datetime.datetime):  # which includes a pandas Timestamp
        return value.date()
    try:
        return datetime.date.fromisoformat(str(value))
    except ValueError:
        raise SettingsError(f"{value!r} is not a date. Write it as YYYY-MM-DD.") from None


def _parse_optional_date(value: Date | None) -> datetime.date | None:
    return None if value is None else _parse_date(value)


def _parse_read(options: Mapping[str, Any] | None) -> ReadSettings | None:
    return validate_settings(ReadSettings, dict(options), "read") if options else None


def _to_list(values: str | Sequence[str]) -> list[str]:
    return [values] if isinstance(values, str) else list(values)


def _check_positive(**arguments: int | None) -> None:
    for name, value in arguments.items():
        if value is not None and value < 1:
            raise SettingsError(f"{name} is {value}. Give a number of at least 1.")
