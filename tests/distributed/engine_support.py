"""Tables on disk, and one way to train on them with any engine."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pyspark
from scipy import sparse

from nightscore.config.locations import Location
from nightscore.config.training import TrainingSettings
from nightscore.dataset.days import InputTable
from nightscore.model.vectors import convert_scipy_matrix
from nightscore.training.distributed.fit import fit_distributed
from nightscore.training.fit import fit_and_evaluate
from nightscore.training.preparation import load_problem, open_training_dataset
from support import DAY, make_customers

SAMPLES = Path(pyspark.__file__).parent / "data/mllib"
UNEVEN_EDGES = [0, 40, 40, 41, 300, 450, 1000, None]  # seven parts, the second of them empty


def make_settings(data, **settings):
    defaults = {"algorithm": "logistic_regression", "data": str(data), "label": "churned"}
    return TrainingSettings.model_validate(defaults | settings)


def open_data(settings):
    return open_training_dataset(
        InputTable(Location(settings.data, Path()), settings.read), settings, DAY
    )


def train_with_engine(data, keys=("id",), **settings):
    settings = make_settings(data, **settings)
    if settings.engine == "local":
        return fit_and_evaluate(load_problem(open_data(settings), settings, keys))
    return fit_distributed(open_data(settings), settings, keys)


def make_sparse_matrix(row_count, size, per_row, seed=0):
    rng = np.random.default_rng(seed)
    columns = (size * rng.random((row_count, per_row)) ** 4).astype(int).ravel()
    coordinates = (np.repeat(np.arange(row_count), per_row), columns)
    return sparse.csr_array((rng.uniform(0.5, 2, len(columns)), coordinates), (row_count, size))


def make_mixed_table(row_count=1500, seed=0):
    """Numbers with nulls, a constant, a category, a vector, weights, and a label for each task."""
    frame = make_customers(row_count, seed)
    rng = np.random.default_rng(seed)
    frame["constant"] = 3.0
    frame["w"] = rng.choice([0, 0.5, 1, 3], row_count)
    frame["amount"] = 100 + frame.visits + rng.normal(size=row_count)
    frame["tier"] = np.array(["low", "mid", "top"])[frame.churned + (rng.random(row_count) < 0.4)]
    table = pa.Table.from_pandas(frame, preserve_index=False)
    return table.append_column(
        "words", convert_scipy_matrix(make_sparse_matrix(row_count, 12, 2, seed))
    )


def write_parts(directory, table, edges=UNEVEN_EDGES):
    directory.mkdir(parents=True)
    for index in range(len(edges) - 1):
        pq.write_table(table[edges[index] : edges[index + 1]], directory / f"part-{index}.parquet")
    return directory
