"""Blocked days, stored in MLflow so that any machine can list or release them."""

import datetime
import json
from dataclasses import dataclass
from typing import Any

from nightscore.errors import ModelError
from nightscore.registry.store import Registry
from nightscore.serialization import from_document, stored_as, to_document

FORMAT_VERSION = 1
_BLOCK_TAG = "nightscore.block"
_BLOCK_FILTER = f"tags.`{_BLOCK_TAG}` != ''"


@dataclass(frozen=True, kw_only=True)
class BlockedDay:
    """A day that failed the checks.

    The block is active while `manifest_digest` identifies the day's published manifest. That is
    None if the day was not published.
    """

    date: datetime.date
    row_count: int = stored_as("rows")
    reasons: list[str]
    findings_digest: str = stored_as("digest")  # a release accepts only these findings
    manifest_digest: str | None = stored_as("seen")
    versions: dict[str, int]
    shadows: dict[str, int]
    metadata: dict[str, Any] = stored_as("about")  # for the manifest


def write_blocked_day(registry: Registry, experiment: str, block: BlockedDay) -> None:
    """Store `block` as a new run in `experiment`."""
    text = json.dumps({"format": FORMAT_VERSION, **to_document(block)}, ensure_ascii=False)
    with registry.start_run(experiment, f"blocked {block.date}", {_BLOCK_TAG: text}):
        pass


def read_blocked_days(registry: Registry, experiment: str) -> dict[datetime.date, BlockedDay]:
    """Return each day's latest block in `experiment`, whether or not it is active."""
    runs = reversed(registry.search_runs(experiment, _BLOCK_FILTER))
    blocks = (_parse_block(run.data.tags[_BLOCK_TAG], experiment) for run in runs)
    return {block.date: block for block in blocks}


def delete_blocked_days(registry: Registry, experiment: str, through: datetime.date) -> None:
    """Delete the blocks in `experiment` of all days up to and including `through`."""
    for run in registry.search_runs(experiment, _BLOCK_FILTER):
        if _parse_block(run.data.tags[_BLOCK_TAG], experiment).date <= through:
            with registry.translate_errors():
                registry.client.delete_run(run.info.run_id)


def _parse_block(text: str, experiment: str) -> BlockedDay:
    document = json.loads(text)
    if document["format"] != FORMAT_VERSION:
        raise ModelError(
            f"A block in the experiment {experiment} has format {document['format']}, "
            "which a newer nightscore wrote. Upgrade nightscore."
        )
    return from_document(BlockedDay, document, date=datetime.date.fromisoformat(document["date"]))
