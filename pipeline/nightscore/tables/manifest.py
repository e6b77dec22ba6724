"""The manifest: the JSON record that is published with each day of scores.

The keys are a stored format, which docs/formats.md describes.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, Final, NotRequired, TypedDict

from nightscore.errors import DataError

MANIFEST_KEY: Final = "nightscore_manifest"
MANIFEST_VERSION = 1


class ModelEntry(TypedDict):
    """The model version that produced a score column."""

    version: Any  # an integer in a job's manifest; None for a model that is not registered
    source: str
    task: str
    classes: list[Any]
    where: NotRequired[str]  # the score is null in the rows that this predicate does not select


class InputEntry(TypedDict):
    """The table that was scored. Only `location` is known for a table that Spark reads."""

    location: str
    files: NotRequired[int]
    bytes: NotRequired[int]
    fingerprint: NotRequired[str]


class MagnitudeEntry(TypedDict):
    """The geometric mean of a feature's `count` finite, nonzero absolute values."""

    mean: float
    count: int
    checksum: int  # of the signed values, in any order
    precision: NotRequired[int]  # the most significant bits that a value needs: 3 for 5, 24 for 0.1


class KeySampleEntry(TypedDict):
    """The mean number of rows for each of `keys` sampled keys."""

    keys: int
    rows_per_key: float


class HistogramEntry(TypedDict):
    """A column's histogram on the baseline's bins. `psi` is None without a baseline."""

    counts: Sequence[int]
    missing: int
    unseen: int
    only: float | None  # the column's value or category code, if it is constant
    psi: float | None
    magnitude: NotRequired[MagnitudeEntry]  # for a numeric feature of a job's day
    exceeds: NotRequired[list[str]]  # features that were above this one in training, but not now


MarginChangeEntry = TypedDict(
    "MarginChangeEntry",
    {"rows": int, "class": Any, "total": float, "features": dict[str, float]},
)
"""The change in the mean margin since training, in total and by feature, from `rows` rows."""


class StatisticsEntry(TypedDict):
    """The distributions of one model's score and features."""

    score: HistogramEntry
    features: dict[str, HistogramEntry]
    margin_change: NotRequired[MarginChangeEntry]


class ShadowEntry(TypedDict):
    """A shadow model's scores, and their agreement with the champion's on `rows` sampled rows."""

    version: Any
    rows: int
    score: HistogramEntry
    same_class: NotRequired[float]
    rank_correlation: NotRequired[float | None]
    top_decile_overlap: NotRequired[float]


class CheckEntry(TypedDict):
    """A finding that did not block the day. `level` is "warn" or "released"."""

    check: str
    message: str
    model: str | None
    column: str | None
    level: str


class ReleaseEntry(TypedDict):
    """The user who released a blocked day, the time, and the digest of the released findings."""

    by: str
    at: str
    digest: str


class TimingEntry(TypedDict):
    """The duration of each stage, in seconds."""

    plan: float
    spark_start: float
    score: float


class Manifest(TypedDict):
    """What was scored, by which models, and what the checks found."""

    # Added by the sink when it publishes.
    nightscore_manifest: NotRequired[int]
    files: NotRequired[list[str]]
    # Present for a job's day, and absent from the output of `predict`.
    job: NotRequired[str]
    date: NotRequired[str]
    profile: NotRequired[str]
    run: NotRequired[str]
    backfill: NotRequired[list[str]]
    checks: NotRequired[list[CheckEntry]]
    released: NotRequired[ReleaseEntry]
    key_sample: NotRequired[KeySampleEntry]

    rows: int
    keys: list[str]
    passthrough: list[str]
    models: dict[str, ModelEntry]
    input: InputEntry
    route: str
    route_reason: str
    executor: NotRequired[str]
    unseen_categories: dict[str, int]
    null_keys: NotRequired[dict[str, int]]
    statistics: NotRequired[dict[str, StatisticsEntry]]
    shadows: NotRequired[dict[str, ShadowEntry]]
    seconds: TimingEntry
    published_at: str
    nightscore: str


def add_format_version(manifest: Manifest, file_names: Sequence[str]) -> Manifest:
    """Return a copy of `manifest` with the format version and the published `file_names`."""
    return {MANIFEST_KEY: MANIFEST_VERSION, **manifest, "files": list(file_names)}


def serialize_manifest(manifest: Manifest) -> bytes:
    """Encode `manifest` as JSON with one line for each top-level key.

    Full indentation would put every bin of every histogram on its own line.
    """
    lines = (f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in manifest.items())
    return b"{\n%b\n}\n" % ",\n".join(lines).encode()


def parse_manifest(text: bytes | str, location: object) -> Manifest:
    """Decode the JSON `text` and check its format version. Errors name `location`."""
    try:
        manifest = json.loads(text)
        version = manifest[MANIFEST_KEY]
    except (ValueError, LookupError, TypeError) as error:
        raise DataError(
            f"The manifest of {location} is corrupt. Move that day out of the output, and score "
            "it again."
        ) from error
    if version != MANIFEST_VERSION:
        raise create_upgrade_error(location)
    return manifest


def create_upgrade_error(location: object) -> DataError:
    """Return the error for data at `location` whose format version is unknown."""
    return DataError(f"{location} was written by a newer nightscore. Upgrade nightscore.")


def hash_manifest(manifest: Manifest | None) -> str | None:
    """Return a digest of `manifest` that differs between any two publications, or None for None."""
    if manifest is None:
        return None
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()[:16]


def get_model_versions(manifest: Manifest) -> dict[str, int]:
    """Return the version number of each model in `manifest`, by model name."""
    return {name: entry["version"] for name, entry in manifest["models"].items()}
