"""Runs the checks before a day is published, and records and lists the days that they block."""

import getpass
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, timedelta
from typing import Any

from nightscore.context import Context
from nightscore.errors import DataError, PublishBlockedError, ServiceError
from nightscore.monitoring.checks import (
    apply_levels,
    check_duplicate_rate,
    run_checks,
)
from nightscore.monitoring.duplicates import find_duplicates, sample_keys
from nightscore.monitoring.findings import CheckFinding, summarize_findings
from nightscore.monitoring.recent_days import RECENT_DAY_COUNT, DayStatistics
from nightscore.monitoring.releases import hash_findings, matches_block, matches_release
from nightscore.registry.blocked_days import (
    BlockedDay,
    delete_blocked_days,
    read_blocked_days,
    write_blocked_day,
)
from nightscore.scoring.batch import NamedModel
from nightscore.tables.manifest import Manifest, ReleaseEntry, get_model_versions, hash_manifest
from nightscore.tables.readers import get_column_types, open_input
from nightscore.tables.source import Source


@dataclass(frozen=True)
class PublishValidator:
    """The validator of a scan that scores `day` of `job` with `models`.

    `metadata` is stored with a block, for the manifest of a later release. `released_block` is the
    block that an operator is releasing. `notes` are further findings for the manifest.
    """

    context: Context
    job: str
    day: date
    models: Sequence[NamedModel]
    metadata: Mapping[str, Any]
    released_block: BlockedDay | None = None
    notes: Sequence[CheckFinding] = ()

    def __call__(self, manifest: Manifest, scores: Source) -> Manifest:
        """Return `manifest` with the findings on it and on `scores`, or raise to block the day."""
        recent_manifests, published = self._read_manifests()
        findings = self._check_day(manifest, scores, recent_manifests)
        result = manifest.copy()
        if blocking := [finding for finding in findings if finding.level == "block"]:
            release = self._find_release(manifest, blocking, published)
            if release is None:
                raise self._record_block(manifest, blocking, published)
            result["released"] = release
            findings = [
                replace(finding, level="released") if finding.level == "block" else finding
                for finding in findings
            ]
        result["checks"] = [finding.to_entry() for finding in [*findings, *self.notes]]
        return result

    def _check_day(
        self, manifest: Manifest, scores: Source, recent_manifests: Sequence[Manifest]
    ) -> list[CheckFinding]:
        settings = self.context.project.settings.jobs[self.job]
        is_dated = self.context.open_input(self.job).is_dated
        findings = run_checks(
            manifest, self.models, recent_manifests, settings.checks, is_dated=is_dated
        )
        others = [finding for finding in findings if finding.check != "duplicate_rate"]
        has_usual_rate = any("key_sample" in recent for recent in recent_manifests)
        if others != findings and not has_usual_rate:
            with suppress(DataError):  # without an earlier day, the finding remains a warning
                reference = self._sample_earlier_day(recent_manifests, is_dated)
                findings = [*check_duplicate_rate(manifest, reference), *others]
        if settings.checks.duplicate_keys != "off":
            message = find_duplicates(self.context.executor, scores, settings.keys)
            findings += [CheckFinding("duplicate_keys", message)] if message else []
        return apply_levels(findings, settings.checks)

    def _sample_earlier_day(
        self, recent_manifests: Sequence[Manifest], is_dated: bool
    ) -> list[DayStatistics]:
        """Sample the keys of the last published day, or else of the previous day's input."""
        settings = self.context.project.settings.jobs[self.job]
        if recent_manifests:
            last_day = date.fromisoformat(recent_manifests[-1]["date"])
            rows = self.context.open_sink(self.job).open_day(last_day)
        elif is_dated:
            location = self.context.open_input(self.job).resolve(self.day - timedelta(days=1))
            rows = open_input(location, get_column_types([], settings.keys), settings.read)
        else:
            return []
        sample = sample_keys(self.context.executor, rows, settings.keys)
        return [{"rows": 0, "key_sample": sample}] if sample["keys"] else []

    def _read_manifests(self) -> tuple[list[Manifest], Manifest | None]:
        """Return the manifests to compare with, oldest first, and the one to be replaced."""
        sink = self.context.open_sink(self.job)
        earlier_days = [day for day in sink.list_days() if day < self.day][-RECENT_DAY_COUNT:]
        manifests = sink.read_manifests([*earlier_days, self.day])
        published = manifests.pop(self.day, None)
        if not earlier_days and published and "released" not in published:
            return [published], published
        return list(manifests.values()), published

    def _find_release(
        self, manifest: Manifest, findings: Sequence[CheckFinding], published: Manifest | None
    ) -> ReleaseEntry | None:
        if self.released_block and matches_block(manifest, findings, self.released_block):
            digest = hash_findings(manifest, findings)
            return ReleaseEntry(by=getpass.getuser(), at=manifest["published_at"], digest=digest)
        if published and matches_release(manifest, findings, published):
            return published["released"]
        return None

    def _record_block(
        self, manifest: Manifest, findings: Sequence[CheckFinding], published: Manifest | None
    ) -> PublishBlockedError:
        block = BlockedDay(
            date=self.day,
            row_count=manifest["rows"],
            reasons=summarize_findings(findings),
            findings_digest=hash_findings(manifest, findings),
            manifest_digest=hash_manifest(published),
            versions=get_model_versions(manifest),
            shadows={name: shadow["version"] for name, shadow in manifest["shadows"].items()},
            metadata=dict(self.metadata),
        )
        remedy = format_release_hint(self.job, self.day)
        try:
            experiment = _get_experiment_name(self.context, self.job)
            write_blocked_day(self.context.registry, experiment, block)
        except ServiceError as error:
            remedy = f"The block was not recorded, so score the day again to release it: {error}"
        prefix = "the input has changed since the block: " if self.released_block else ""
        outcome = "The earlier result is unchanged" if published else "Nothing was published"
        return PublishBlockedError(
            f"{self.job} {self.day}: {prefix}{'; '.join(block.reasons)}. {outcome}. {remedy}"
        )


def format_release_hint(job: str, day: date) -> str:
    """Return the sentence that tells an operator how to unblock `day` of `job`."""
    return f"Fix the input and score again, or run `nightscore release {job} --date {day}`."


def list_active_blocks(context: Context, job: str) -> list[BlockedDay]:
    """Return the blocks of `job` whose day has not been published since, oldest first."""
    blocks = read_blocked_days(context.registry, _get_experiment_name(context, job))
    if not blocks:
        return []
    manifests = context.open_sink(job).read_manifests(list(blocks))
    return [
        block
        for day, block in sorted(blocks.items())
        if block.manifest_digest == hash_manifest(manifests.get(day))
    ]


def delete_blocks(context: Context, job: str, through: date) -> None:
    """Delete the blocks of `job` up to and including the day `through`.

    When a day is pruned, its superseded blocks would otherwise become active again.
    """
    delete_blocked_days(context.registry, _get_experiment_name(context, job), through)


def _get_experiment_name(context: Context, job: str) -> str:
    return f"jobs/{context.project.settings.schedule.name}.{job}"
