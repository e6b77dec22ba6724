"""A scoring plan: days with pinned versions. It can be stored, so that a retry keeps them."""

import uuid
from collections.abc import Mapping, Sequence
from datetime import date
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from nightscore.context import Context
from nightscore.promotion.champions import pin_shadows, pin_versions, sync_history
from nightscore.promotion.selection import VersionSelector
from nightscore.tables.manifest import Manifest, get_model_versions

type DayState = Literal[
    "to score", "up to date", "missing", "scored", "superseded", "blocked", "failed"
]


class PlannedDay(BaseModel):
    """One day of one job: the versions to score it with, and later the outcome."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    job: str
    date: date
    state: DayState = "to score"
    versions: dict[str, int] = {}
    shadows: dict[str, int] = {}
    replaces: dict[str, int] | None = None  # the versions that were published at planning time
    manifest_digest: str | None = Field(None, alias="seen")  # of that publication
    row_count: int | None = Field(None, alias="rows")
    error: str | None = Field(None, alias="problem")
    warnings: list[str] = Field([], alias="remarks")

    def to_result(self) -> dict[str, Any]:
        """Return the day as `backfill --json` prints it."""
        return self.model_dump(mode="json", exclude={"manifest_digest"})

    def __str__(self) -> str:
        title = f"{self.job} {self.date}: "
        if self.state == "superseded":
            return f"{title}superseded: another run has published it meanwhile"
        if self.error:
            return f"{title}{self.state}: {self.error.removeprefix(title)}"
        text = title + (self.state if self.row_count is None else f"scored {self.row_count:,} rows")
        if self.versions:
            text += f" with {format_versions(self.versions)}"
        if self.replaces:
            text += f", replacing {format_versions(self.replaces)}"
        return "\n  ".join([text, *self.warnings])


class ScoringPlan(BaseModel):
    format: Literal[1] = 1
    run: str = Field(default_factory=lambda: uuid.uuid4().hex[:12])
    backfill: list[str] | None = None  # a backfill's `--use`; None in a daily run
    days: list[PlannedDay]

    @property
    def pending_days(self) -> list[PlannedDay]:
        return [day for day in self.days if day.state == "to score"]


def plan_day(context: Context, job: str, day: date, use: Sequence[str] = ()) -> ScoringPlan:
    """Plan `day` of `job` with the daily run's versions, or with those that `use` selects."""
    manifest = context.open_sink(job).read_manifest(day)
    published = get_model_versions(manifest) if manifest else {}
    if use:
        models = context.project.settings.jobs[job].models
        for name in models:
            sync_history(context, name, day)
        selector = VersionSelector(context, context.project.get_job_names(), use)
        versions = selector.select_versions(models, day, published)
    else:
        versions = pin_versions(context, job, day, published)
    shadows = pin_shadows(context, job, versions)
    return ScoringPlan(days=[PlannedDay(job=job, date=day, versions=versions, shadows=shadows)])


def read_plan_manifest(context: Context, plan: ScoringPlan, day: PlannedDay) -> Manifest | None:
    """Return the manifest of `day`, if an attempt at `plan` published it."""
    manifest = context.open_sink(day.job).read_manifest(day.date)
    return manifest if manifest and manifest.get("run") == plan.run else None


def format_versions(versions: Mapping[str, int]) -> str:
    """Return `versions` as text such as `churn v3, fraud v1`."""
    return ", ".join(f"{name} v{number}" for name, number in versions.items())
