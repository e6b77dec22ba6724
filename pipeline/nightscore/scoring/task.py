"""The work of one task: score batches, collect their statistics, and write one file."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from nightscore.errors import DataError
from nightscore.scoring.batch import BatchScorer
from nightscore.scoring.output import OutputWriter
from nightscore.scoring.percentiles import read_scores
from nightscore.scoring.quantiles import QuantileAccumulator, QuantileSummary
from nightscore.scoring.statistics import ScanStatistics
from nightscore.tables.sinks.base import OutputFile
from nightscore.tables.source import FileSplit, Reader, prefix_errors
from nightscore.tables.splits import LocatedBatch, iter_located_batches

_MAX_COALESCED_BATCHES = 64


@dataclass(frozen=True)
class TaskResult:
    output_file: OutputFile
    statistics: ScanStatistics
    quantiles: dict[str, QuantileSummary]  # by model name


@dataclass(frozen=True)
class ScoringTask:
    """The picklable state that all tasks of a scan share. Running a task does not modify it."""

    scorer: BatchScorer
    writer: OutputWriter
    empty_statistics: ScanStatistics
    # The models that get percentiles. If there are any, tasks write spill files for a second pass.
    ranked_models: Sequence[str] = ()

    def score_splits(
        self, reader: Reader, indexed_splits: tuple[int, list[FileSplit]]
    ) -> TaskResult:
        """Score the task's splits. `indexed_splits` is the task's index and its splits."""
        task_index, splits = indexed_splits
        scorer = self.scorer
        # A category is looked up once for each distinct value if its column stays encoded.
        text_columns = {feature.name for feature in scorer.features if feature.is_text}
        file_format = reader.format.with_dictionary_columns(list(text_columns - set(scorer.keys)))
        reader = replace(reader, format=file_format)
        batches = iter_located_batches(reader, splits, scorer.columns, scorer.batch_rows)
        return self.score_batches(batches, task_index)

    def score_batches(self, batches: Iterable[LocatedBatch], task_index: int) -> TaskResult:
        """Score `batches` into a file whose name no other attempt of task `task_index` uses."""
        statistics = self.empty_statistics.copy_for_task(task_index)
        accumulators = {name: QuantileAccumulator() for name in self.ranked_models}
        column_count = len(self.scorer.keys) + len(self.scorer.score_fields)
        schema = pa.schema(list(self.writer.schema)[:column_count])

        def iter_scores() -> Iterator[pa.RecordBatch]:
            for group in _group_small_batches(batches, self.scorer.batch_rows // 8):
                scores = self._score_group(group, schema, statistics)
                for name, accumulator in accumulators.items():
                    accumulator.update(read_scores(scores[name]))
                yield scores

        if self.ranked_models:
            output_file = self.writer.write_spill_file(iter_scores(), schema)
        else:
            output_file = self.writer.write_parquet(iter_scores())
        quantiles = {
            name: accumulator.build_summary() for name, accumulator in accumulators.items()
        }
        return TaskResult(output_file, statistics, quantiles)

    def _score_group(
        self, group: list[LocatedBatch], schema: pa.Schema, statistics: ScanStatistics
    ) -> pa.RecordBatch:
        batches = [batch for _, batch in group]
        try:
            combined = pa.concat_batches(batches) if len(batches) > 1 else batches[0]
            return self.scorer.score(combined, schema, statistics)
        except DataError:
            # Score each batch separately, so that the error names the file that caused it.
            for location, batch in group:
                with prefix_errors(location):
                    self.scorer.score(batch, schema, statistics)
            raise


def _group_small_batches(
    batches: Iterable[LocatedBatch], min_rows: int
) -> Iterator[list[LocatedBatch]]:
    """Group consecutive batches of fewer than `min_rows` rows that can be concatenated.

    The fixed cost of scoring a batch equals that of thousands of rows.
    """
    group: list[LocatedBatch] = []
    row_count = 0
    for location, batch in batches:
        if group and (len(batch) >= min_rows or not _can_concat(group[-1][1].schema, batch.schema)):
            yield group
            group = []
            row_count = 0
        group.append((location, batch))
        row_count += len(batch)
        if row_count >= min_rows or len(group) == _MAX_COALESCED_BATCHES:
            yield group
            group = []
            row_count = 0
    if group:
        yield group


def _can_concat(first: pa.Schema, second: pa.Schema) -> bool:
    # The union of two dictionaries may overflow their index type.
    return first.equals(second) and not any(map(pa.types.is_dictionary, first.types))
