"""A plain scoring script, on all cores: `_xgboost_script.py INPUT OUTPUT MODEL...`."""

import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xgboost

input_directory, output_path, *model_paths = map(Path, sys.argv[1:])
boosters = {path.stem: xgboost.Booster(model_file=path) for path in model_paths}
batches = []
for batch in pq.read_table(input_directory).to_batches():
    matrix = np.asarray(batch.drop_columns("key").to_tensor(null_to_nan=True))
    scores = {
        name: booster.inplace_predict(matrix, validate_features=False)
        for name, booster in boosters.items()
    }
    batches.append(pa.record_batch({"key": batch["key"], **scores}))
pq.write_table(pa.Table.from_batches(batches), output_path, use_dictionary=False)
