"""Runs the default checks over a history of days, with the scan's own statistics code.

Nothing is written, so thousands of damaged copies of a day take seconds.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from nightscore.config.monitoring import CheckSettings
from nightscore.monitoring.checks import run_checks
from nightscore.monitoring.findings import CheckFinding
from nightscore.monitoring.recent_days import RECENT_DAY_COUNT
from nightscore.scoring.batch import BatchScorer, NamedModel
from nightscore.scoring.statistics import ScanStatistics

MAIN_FEATURE_COUNT = 3


@dataclass
class Replay:
    """A job with `keys`, and the days that it has published."""

    keys: Sequence[str]
    published: list[Any] = field(default_factory=list)
    _scorers: dict[int, tuple[Sequence[NamedModel], BatchScorer]] = field(default_factory=dict)

    def check_day(
        self, day: date, table: pa.Table, models: Sequence[NamedModel]
    ) -> tuple[Any, list[CheckFinding]]:
        """Return the statistics of `table` under `models`, and their findings as `day`."""
        if id(models) not in self._scorers:
            self._scorers[id(models)] = (models, BatchScorer(models, self.keys))
        scorer = self._scorers[id(models)][1]
        statistics = ScanStatistics(models, scorer.features, self.keys)
        for batch in table.select(scorer.columns).combine_chunks().to_batches(scorer.batch_rows):
            scorer.score(batch, scorer.get_output_schema(table.schema), statistics)
        manifest: Any = {"date": str(day), "rows": len(table)}
        manifest |= statistics.to_manifest_entries(models, scorer.features)
        recent_days = self.published[-RECENT_DAY_COUNT:]
        return manifest, run_checks(manifest, models, recent_days, CheckSettings())

    def publish_day(
        self, day: date, table: pa.Table, models: Sequence[NamedModel]
    ) -> list[CheckFinding]:
        """Check and publish `table`, and return its findings. An operator releases any block."""
        manifest, findings = self.check_day(day, table, models)
        manifest["checks"] = [finding.to_entry() for finding in findings]
        if is_blocked(findings):
            manifest["released"] = {}
        self.published.append(manifest)
        return findings


def is_blocked(findings: Sequence[CheckFinding]) -> bool:
    return any(finding.level == "block" for finding in findings)


def rank_features(models: Sequence[NamedModel]) -> list[str]:
    """Return the features that the first of `models` relies on, the most important first."""
    assert models[0].baseline
    baselines = models[0].baseline.features
    names = [name for name in baselines if baselines[name].importance >= 0.01]
    return sorted(names, key=lambda name: -baselines[name].importance)


def inject_faults(
    table: pa.Table, features: Sequence[str], rng: np.random.Generator
) -> Iterator[tuple[str, str, pa.Table]]:
    """Yield the kind, the subject and the result of each fault, for the ranked `features`.

    A feature fault hits one of the `MAIN_FEATURE_COUNT` most important features that it applies
    to. It is swapped with another one of the same type.
    """
    row_count = len(table)
    yield "doubled rows", "", pa.concat_tables([table, table])
    fraction = np.exp(rng.uniform(np.log(0.02), np.log(0.9)))
    repeated = rng.choice(row_count, max(3, int(fraction * row_count)), replace=False)
    yield "2% to 90% of rows repeated", "", pa.concat_tables([table, table.take(repeated)])

    def choose_feature(is_suitable: Callable[[pa.ChunkedArray], bool]) -> str:
        names = [name for name in features if is_suitable(table[name])]
        return str(rng.choice(names[:MAIN_FEATURE_COUNT]))

    # Multiplying a column that is zero in nearly all rows changes nearly nothing.
    name = choose_feature(
        lambda column: _is_number(column) and _count_nonzero(column) > row_count / 10
    )
    scaled = pc.multiply(table[name].cast(pa.float64()), 100)
    yield "a feature times 100", name, _replace_columns(table, {name: scaled})

    name = choose_feature(lambda column: column.null_count < 0.3 * row_count)
    is_null = rng.permutation(row_count) < rng.uniform(0.6, 0.999) * row_count
    masked = pc.if_else(is_null, None, table[name])
    yield "a feature 60% to 99.9% null", name, _replace_columns(table, {name: masked})

    def list_partners(column: pa.ChunkedArray) -> list[str]:
        names = [name for name in features if _is_number(table[name]) == _is_number(column)]
        return [name for name in names if not table[name].equals(column)]

    name = choose_feature(lambda column: bool(list_partners(column)))
    partner = str(rng.choice(list_partners(table[name])))
    swapped = _replace_columns(table, {name: table[partner], partner: table[name]})
    yield "two swapped columns", f"{name} and {partner}", swapped


def _is_number(column: pa.ChunkedArray) -> bool:
    return pa.types.is_integer(column.type) or pa.types.is_floating(column.type)


def _count_nonzero(column: pa.ChunkedArray) -> int:
    return pc.sum(pc.not_equal(column, 0)).as_py() or 0


def _replace_columns(table: pa.Table, columns: Mapping[str, pa.ChunkedArray]) -> pa.Table:
    return pa.table({name: columns.get(name, table[name]) for name in table.column_names})
