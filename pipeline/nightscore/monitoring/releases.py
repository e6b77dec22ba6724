"""Decides whether an operator's release applies to the findings of a new scan.

A release accepts the data that was blocked and nothing else. That data is identified by the
statistics behind each finding, never by message text, which can change between releases.
"""

import hashlib
import json
from collections.abc import Sequence

from nightscore.monitoring.findings import CheckFinding
from nightscore.registry.blocked_days import BlockedDay
from nightscore.tables.manifest import Manifest

# These depend on the baseline, or on a sample that differs with the number of tasks.
_DERIVED_KEYS = ("psi", "exceeds")
_DIGEST_PREFIX = "v2-"  # a digest without it is a hash of message text, and cannot be recomputed


def hash_findings(manifest: Manifest, findings: Sequence[CheckFinding]) -> str:
    """Return a digest of the row count in `manifest` and of the statistics behind `findings`."""
    entries = sorted(
        json.dumps([finding.check, finding.model, finding.column, _get_evidence(manifest, finding)])
        for finding in findings
    )
    digest = hashlib.sha256(json.dumps([manifest["rows"], entries]).encode())
    return _DIGEST_PREFIX + digest.hexdigest()[:16]


def matches_block(manifest: Manifest, findings: Sequence[CheckFinding], block: BlockedDay) -> bool:
    """Return whether the blocking `findings` in `manifest` are the ones that caused `block`."""
    if block.findings_digest.startswith(_DIGEST_PREFIX):
        return block.findings_digest == hash_findings(manifest, findings)
    # Such a block has only its row count and its reasons, which name each column or model.
    reasons = "\n".join(block.reasons)
    is_truncated = block.reasons[-1].startswith("and ")
    subjects = [repr(item.column) if item.column else item.model or "" for item in findings]
    are_all_named = all(subject in reasons for subject in subjects)
    return block.row_count == manifest["rows"] and (are_all_named or is_truncated)


def matches_release(
    manifest: Manifest, findings: Sequence[CheckFinding], published: Manifest
) -> bool:
    """Return whether `published` was released with the data that has `findings` in `manifest`."""
    if "released" not in published or published["rows"] != manifest["rows"]:
        return False
    # A manifest of an earlier release lacks some statistics, and those are not compared.
    for finding in findings:
        evidence = _get_evidence(manifest, finding)
        released_evidence = _get_evidence(published, finding)
        if not released_evidence or not released_evidence.items() <= evidence.items():
            return False
    return True


def _get_evidence(manifest: Manifest, finding: CheckFinding) -> dict[str, object]:
    """Return the statistics in `manifest` that `finding` is about."""
    if finding.model is None:
        evidence: dict[str, object] = {"null_keys": manifest.get("null_keys", {})}
        return evidence | dict(manifest.get("key_sample", {}))
    statistics = manifest.get("statistics", {}).get(finding.model)
    if statistics is None:
        return {}
    entry = statistics["features"].get(finding.column) if finding.column else statistics["score"]
    return {key: value for key, value in (entry or {}).items() if key not in _DERIVED_KEYS}
