"""The findings of the checks, and their text for messages and the report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from nightscore.tables.manifest import CheckEntry, Manifest, ShadowEntry

_MAX_LISTED_FINDINGS = 5
_MAX_FINDING_LENGTH = 400  # also keeps a block within the length limit of an MLflow tag


@dataclass(frozen=True)
class CheckFinding:
    """One failed check. `check` is the name of its setting."""

    check: str
    message: str
    model: str | None = None
    column: str | None = None
    level: str = "block"  # "block", "warn", or "released" once an operator has overridden it

    @classmethod
    def from_entry(cls, entry: CheckEntry) -> Self:
        """Parse an `entry` of a manifest's `checks`."""
        return cls(**entry)

    def to_entry(self) -> CheckEntry:
        """Return this finding as an entry of a manifest's `checks`."""
        return CheckEntry(
            check=self.check,
            message=self.message,
            model=self.model,
            column=self.column,
            level=self.level,
        )

    def __str__(self) -> str:
        return f"{self.model}: {self.message}" if self.model else self.message


def summarize_findings(findings: Sequence[CheckFinding]) -> list[str]:
    """Return the text of the first few `findings`, and a count of the rest."""
    lines = [str(finding)[:_MAX_FINDING_LENGTH] for finding in findings[:_MAX_LISTED_FINDINGS]]
    if omitted_count := len(findings) - len(lines):
        lines.append(f"and {omitted_count:,} more")
    return lines


def read_findings(manifest: Manifest, level: str) -> list[str]:
    """Return the summary of the findings in `manifest` that have `level`."""
    entries = [entry for entry in manifest.get("checks", ()) if entry["level"] == level]
    return summarize_findings([CheckFinding.from_entry(entry) for entry in entries])


def describe_release(manifest: Manifest) -> str:
    """Return who released the day of `manifest`, and which findings that overrode."""
    reasons = "; ".join(read_findings(manifest, "released"))
    return f"released by {manifest['released']['by']} despite these findings: {reasons}"


def describe_shadow(shadow: ShadowEntry) -> str:
    """Return the agreement of a `shadow` model with its champion, as text."""
    values = {
        "rank correlation {:.3f}": shadow.get("rank_correlation"),
        "top-decile overlap {:.1%}": shadow.get("top_decile_overlap"),
        "the same class for {:.1%}": shadow.get("same_class"),
    }
    parts = [template.format(value) for template, value in values.items() if value is not None]
    return f"{', '.join(parts) or 'no scores to compare'} on {shadow['rows']:,} rows"


def format_manifest_warnings(manifest: Manifest) -> list[str]:
    """Return one line for the release, each warning and each shadow model in `manifest`."""
    lines = [f"Warning: {describe_release(manifest)}"] if "released" in manifest else []
    lines += [f"Warning: {finding}" for finding in read_findings(manifest, "warn")]
    for name, shadow in manifest.get("shadows", {}).items():
        lines.append(f"Shadow {name} v{shadow['version']}: {describe_shadow(shadow)}")
    return lines
