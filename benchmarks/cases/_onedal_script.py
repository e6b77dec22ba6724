"""A tuned scoring script, on all cores: `_onedal_script.py INPUT OUTPUT MODEL...`."""

import sys
from pathlib import Path

import daal4py
import polars as pl
import xgboost

input_directory, output_path, *model_paths = map(Path, sys.argv[1:])
models = {
    path.stem: daal4py.mb.convert_model(xgboost.Booster(model_file=path)) for path in model_paths
}
frames = []
for path in sorted(input_directory.glob("*.parquet")):
    frame = pl.read_parquet(path)
    matrix = frame.drop("key").to_numpy(order="c")
    scores = {name: model.predict_proba(matrix)[:, 1] for name, model in models.items()}
    frames.append(pl.DataFrame({"key": frame["key"], **scores}))
pl.concat(frames).write_parquet(output_path, compression="uncompressed")
