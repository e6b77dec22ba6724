"""The tags on a registered version, and its record of what it trained on."""

import json
from dataclasses import dataclass
from datetime import date
from typing import Self

from nightscore.dataset.scope import TrainingScope
from nightscore.errors import ModelError
from nightscore.registry.store import Version
from nightscore.serialization import from_document, stored_as, to_document

DECISION_TAG = "nightscore.decision"
GATE_TAG = "nightscore.gate"
PARITY_TAG = "nightscore.parity"
TRAINING_TAG = "nightscore.training"
FORMAT_VERSION = 2


def has_failed_parity(version: Version) -> bool:
    """Return whether an export of `version` failed to reproduce its scores."""
    return version.tags.get(PARITY_TAG) == "failed"


@dataclass(frozen=True)
class Provenance:
    """What a version trained on. After a refit, `scope` describes its validation model."""

    day: date  # the training run's date
    scope: TrainingScope = stored_as("exposure")
    constant: list[float] = stored_as("constant")  # the best score that ignores the features
    is_refitted: bool = False
    refit_through: str | None = None  # the last day of a refit on dated data

    @property
    def last_training_day(self) -> str | None:
        """The last day whose labels the registered model has seen, or None for undated data."""
        return self.refit_through or self.scope.through

    def to_tags(self) -> dict[str, str]:
        """Return the version tags that store this record."""
        document = {"format": FORMAT_VERSION, **to_document(self)}
        if not self.is_refitted and self.scope.label_window == 1:
            # Format 1 describes this version fully, and its readers reject unknown scope keys.
            del document["exposure"]["reserved_through"], document["exposure"]["label_window"]
            document["format"] = 1
        return {TRAINING_TAG: json.dumps(document)}

    @classmethod
    def from_version(cls, version: Version) -> Self | None:
        """Read the record of `version`. An imported version has none."""
        if TRAINING_TAG not in version.tags:
            return None
        document = json.loads(version.tags[TRAINING_TAG])
        if document["format"] > FORMAT_VERSION:
            raise ModelError(
                f"{version.uri} was trained by a newer nightscore. Upgrade nightscore."
            )
        identity = tuple(document["exposure"]["identity"])
        scope = from_document(TrainingScope, document["exposure"], identity=identity)
        return from_document(cls, document, day=date.fromisoformat(document["day"]), scope=scope)
