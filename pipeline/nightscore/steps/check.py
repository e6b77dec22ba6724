"""Finds problems with a project's settings, data and services before a long run. Writes nothing."""

import socket
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from itertools import islice
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

import pyarrow as pa

from nightscore.config.locations import Location
from nightscore.config.project import load_project
from nightscore.context import Context
from nightscore.conversion.exporters.pipeline import check_export_target
from nightscore.dataset.days import InputTable
from nightscore.dataset.window import find_latest_day
from nightscore.errors import NightscoreError, ServiceError, redact_secrets, suggest_name
from nightscore.execution.spark.session import find_java
from nightscore.model.columns import find_columns
from nightscore.model.features import Feature
from nightscore.model.model import Model
from nightscore.model.predicates import parse_predicate
from nightscore.model_refs import load_version
from nightscore.registry.connection import get_tracking_uri
from nightscore.registry.sqlite_store import SQLITE_PREFIX
from nightscore.registry.store import CHAMPION, Registry
from nightscore.steps.training_data import get_default_run_date, load_check_problem, open_dataset
from nightscore.tables.dates import DateColumn
from nightscore.tables.files import SparkRequiredError
from nightscore.tables.formats.dated import select_days
from nightscore.tables.postgres import connect_postgres
from nightscore.tables.readers import get_column_types, open_source
from nightscore.tables.source import prefix_errors
from nightscore.training.leakage import find_leaky_features

_SAMPLE_BATCH_COUNT = 4
_CONNECT_TIMEOUT_SECONDS = 5
_DEFAULT_PORTS = {"spark": 7077, "k8s": 443}

type Level = Literal["ok", "warning", "error"]
type CheckMessages = Iterator[tuple[Level, str]]
# The features that a job's input must have, by where the requirement comes from.
type _Requirements = dict[str, tuple[Feature, ...]]


@dataclass(frozen=True)
class Diagnostic:
    level: Level
    subject: str
    message: str


def check_project(context: Context, day: date | None = None) -> Iterator[Diagnostic]:
    """Check the services, the profiles, each model and each job, with the data as of `day`."""
    project = context.project
    checker = _ProjectChecker(context, day)
    yield from _collect_diagnostics("MLflow", checker.check_tracking())
    yield from _collect_diagnostics("Spark", checker.check_spark())
    for name in project.profile_names:
        yield from _collect_diagnostics(f"profile {name}", checker.check_profile(name))
    for name in project.models:
        yield from _collect_diagnostics(f"model {name}", checker.check_model(name))
    for name in project.get_job_names():
        yield from _collect_diagnostics(f"job {name}", checker.check_job(name))
        yield from _collect_diagnostics(f"delivery of {name}", checker.check_delivery(name))


def _collect_diagnostics(subject: str, messages: CheckMessages) -> Iterator[Diagnostic]:
    try:
        for level, message in messages:
            yield Diagnostic(level, subject, redact_secrets(message))
    except NightscoreError as error:
        yield Diagnostic("error", subject, redact_secrets(str(error)))


class _ProjectChecker:
    def __init__(self, context: Context, day: date | None) -> None:
        self._context = context
        self._project = context.project
        self._day = day
        self._registry: Registry | None = None  # stays None if it does not exist or answer
        self._next_features: dict[str, tuple[Feature, ...]] = {}  # of each model's next training

    def check_tracking(self) -> CheckMessages:
        uri = get_tracking_uri(self._project)
        if uri.startswith(SQLITE_PREFIX) and not Path(uri.removeprefix(SQLITE_PREFIX)).exists():
            yield "ok", f"The first run will create {uri}."
            return
        self._registry = self._context.registry
        yield "ok", f"{uri} answers."

    def check_spark(self) -> CheckMessages:
        settings = self._project.settings.spark
        master = settings.master or settings.conf.get("spark.master", "local")
        try:
            find_java()
        except ServiceError as error:
            if self._context.executor.name != "local":
                raise
            yield "warning", f"{error} Scoring files works without it, but exports and DAGs do not."
            return
        scheme = master.partition("://")[0]
        if scheme not in _DEFAULT_PORTS:
            yield "ok", f"Java is installed, and the master is {master}."
            return
        # Of several standalone masters, one is enough.
        hosts = master.rpartition("://")[2].split(",")
        if not any(_can_connect(host, _DEFAULT_PORTS[scheme]) for host in hosts):
            raise ServiceError(f"{master} does not answer. Check spark.master, and that it is up.")
        yield "ok", f"{master} answers."

    def check_profile(self, name: str) -> CheckMessages:
        load_project(self._project.root, name)
        yield "ok", "The settings are valid."

    def check_model(self, name: str) -> CheckMessages:
        settings = self._project.get_model(name)
        day = self._day or get_default_run_date(self._project, name)
        for export in settings.exports or ():
            check_export_target(export, settings.algorithm)
        if settings.gate.segments:
            columns = open_dataset(self._context, name, day).get_schema().names
            with prefix_errors("gate.segments"):
                find_columns(list(settings.gate.segments), columns)
        problem = load_check_problem(self._context, name, day)
        self._next_features[name] = problem.features
        size = f"{problem.training_row_count:,} training rows of {len(problem.features):,} features"
        yield "ok", f"{size}, as of {day}."
        for note in problem.notes:
            yield "ok", note
        metric = "an AUC" if problem.classes else "an R2"
        for column, score in find_leaky_features(problem).items():
            message = (
                f"{column!r} alone predicts {settings.label!r} with {metric} of {score:.2f}. "
                "If it is known only after the outcome, list it under exclude."
            )
            yield "warning", message

    def check_job(self, name: str) -> CheckMessages:
        job = self._project.settings.jobs[name]
        requirements: _Requirements = {}
        predicates = []
        for model in job.models:
            if model in self._next_features:
                requirements[f"{model}'s training data"] = self._next_features[model]
            settings = self._project.models.get(model)
            predicates += [settings.where] if settings and settings.where else []
            if champion := self._read_champion(model):
                requirements[f"{model}'s champion"] = champion.features
                predicate = champion.population and champion.population.predicate
                predicates += [predicate] if predicate else []
                if settings and settings.where and settings.where != predicate:
                    message = (
                        f"{model}'s champion scores {predicate or 'all rows'}. The `where` in its "
                        "file applies once a new version is promoted."
                    )
                    yield "warning", message
            elif model not in self._project.models:
                yield "error", f"{model} has no file in models/ and no champion. Add or import it."

        for model in job.percentiles:
            if model in self._project.models and self._project.models[model].task == "multiclass":
                yield "error", f"percentiles: {model} is multiclass. Remove it from the list."

        names = {feature.name for features in requirements.values() for feature in features}
        for ignored in job.checks.ignore if names else ():
            if ignored.casefold() not in map(str.casefold, names):
                hint = suggest_name(ignored, sorted(names))
                yield "warning", f"checks.ignore: {ignored!r} is no feature of its models. {hint}"

        location = self._project.resolve_table(job.input)
        if not isinstance(location, Location):
            yield "warning", "Only Spark can read the input, so it was not checked."
            return
        try:
            last_day = self._project.settings.schedule.get_last_complete_day()
            day = self._day or find_latest_day(InputTable(location, job.read), last_day) or last_day
            self._context.open_sink(name).validate_output(location.for_date(day), day)
            yield from self._check_input(name, location, day, requirements, predicates)
        except SparkRequiredError as reason:
            yield "warning", f"{reason} Only Spark can read it, so it was not checked."

    def check_delivery(self, name: str) -> CheckMessages:
        if settings := self._project.settings.jobs[name].deliver:
            with connect_postgres(settings.postgres) as table:
                table.check_access()
            yield "ok", f"Postgres answers, and {settings.postgres.table} can be written."

    def _read_champion(self, model: str) -> Model | None:
        if self._registry and (version := self._registry.find_version_by_alias(model, CHAMPION)):
            return load_version(self._registry, version).model
        return None

    def _check_input(
        self,
        name: str,
        location: Location,
        day: date,
        requirements: _Requirements,
        predicates: list[str],
    ) -> CheckMessages:
        job = self._project.settings.jobs[name]
        features = [feature for group in requirements.values() for feature in group]
        column_types = get_column_types([], job.passthrough) | get_column_types(features, job.keys)
        source = open_source(location.for_date(day), job.read, column_types)
        if location.date_column:
            source = select_days(source, DateColumn(location.date_column, location.timezone), [day])
        schema = source.schema()
        with prefix_errors(source.name):
            find_columns([*job.keys, *job.passthrough], schema.names)
            for predicate in predicates:
                with prefix_errors("where"):
                    find_columns(parse_predicate(predicate), schema.names)
        error_messages = [
            f"{source.name} differs from {origin}: {mismatch}"
            for origin, group in requirements.items()
            for mismatch in _find_mismatches(group, schema)
        ]
        if error_messages:
            yield from (("error", message) for message in error_messages)
            return
        # A text file shows a wrong type only when its values are read.
        if not sum(map(len, islice(source.iter_batches(list(column_types)), _SAMPLE_BATCH_COUNT))):
            yield "error", f"{source.name} has no rows. Check the job that writes it."
            return
        feature_count = len({feature.name for feature in features})
        yield "ok", f"{source.name} has the keys and {feature_count:,} features."


def _find_mismatches(features: Sequence[Feature], schema: pa.Schema) -> list[str]:
    """Return one message for each column of `features` that is missing or has the wrong type."""
    messages: dict[str, str] = {}
    # Trees have a feature for each entry of a vector column, and these differ only in their steps.
    for feature in dict.fromkeys(replace(feature, steps=()) for feature in features):
        try:
            [index] = find_columns([feature.name], schema.names)
            feature.check_type(schema.types[index])
        except NightscoreError as error:
            messages.setdefault(feature.name, str(error))
    return list(messages.values())


def _can_connect(host: str, default_port: int) -> bool:
    with suppress(OSError, ValueError):
        parts = urlsplit(f"//{host}")
        address = (parts.hostname, parts.port or default_port)
        socket.create_connection(address, _CONNECT_TIMEOUT_SECONDS).close()
        return True
    return False
