"""Adds percentile columns, which need every score of the day, in a second pass.

The first pass spills its output and summarizes the scores. The second reads only the spill files.
"""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from nightscore.errors import SettingsError
from nightscore.execution.base import Executor
from nightscore.execution.local import raise_if_cancelled
from nightscore.model.features import Feature
from nightscore.model.vectors import to_arrow_array
from nightscore.scoring.batch import NamedModel
from nightscore.scoring.output import OutputWriter
from nightscore.scoring.quantiles import PercentileTable, QuantileSummary
from nightscore.tables.sinks.base import OutputFile


def get_percentile_column(model_name: str) -> str:
    """Return the name of the percentile column of the model `model_name`."""
    return f"{model_name}_percentile"


def build_percentile_fields(models: Sequence[NamedModel], names: Sequence[str]) -> list[pa.Field]:
    """Return the output fields for the percentiles of the `models` that have one of `names`."""
    for named in models:
        if named.name in names and named.model.task == "multiclass":
            raise SettingsError(
                f"`percentiles` lists {named.name!r}, which is multiclass and has no single score "
                "to rank. Remove it from the list."
            )
    return [pa.field(get_percentile_column(name), pa.float64()) for name in names]


def read_scores(column: pa.Array) -> np.ndarray:
    """Return a copy of the score `column` with NaN for null, without importing pandas."""
    scores = np.empty(len(column))
    Feature("score").encode(column, scores)
    return scores


def write_percentiles(
    executor: Executor,
    writer: OutputWriter,
    spill_files: Sequence[OutputFile],
    summaries: Mapping[str, Sequence[QuantileSummary]],
) -> list[OutputFile]:
    """Rewrite `spill_files` with `writer` on `executor`, with a percentile column for each model.

    `summaries` has the summaries of all tasks, by model name.
    """
    tables = {name: PercentileTable.from_summaries(summaries[name]) for name in summaries}
    return executor.run_tasks(partial(_rewrite_file, writer, tables), spill_files)


def _rewrite_file(
    writer: OutputWriter, tables: Mapping[str, PercentileTable], spill_file: OutputFile
) -> OutputFile:
    def iter_batches() -> Iterator[pa.RecordBatch]:
        for batch in writer.read_spill_file(spill_file):
            raise_if_cancelled()
            percentiles = [_compute_percentiles(tables[name], batch[name]) for name in tables]
            yield pa.RecordBatch.from_arrays([*batch.columns, *percentiles], schema=writer.schema)

    return writer.write_parquet(iter_batches())


def _compute_percentiles(table: PercentileTable, column: pa.Array) -> pa.Array:
    """A row whose score is null or NaN has a null percentile."""
    scores = read_scores(column)
    percentiles = table.look_up(scores)
    is_missing = np.isnan(scores)
    if not is_missing.any():
        return to_arrow_array(percentiles)
    validity = np.packbits(~is_missing, bitorder="little")
    buffers = [pa.py_buffer(validity), pa.py_buffer(percentiles)]
    return pa.Array.from_buffers(pa.float64(), len(scores), buffers)
