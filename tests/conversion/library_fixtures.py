"""Training rows and boundary rows for comparing an imported model with its own library."""

import numpy as np
import pandas as pd
from hypothesis import settings
from hypothesis import strategies as st

import nightscore

ROW_COUNT = 400
NUMERIC_COLUMNS = ["total spend", "count", "close", "sparse"]
SEEDS = st.integers(0, 2**32 - 1)
quick = settings(max_examples=3, derandomize=True, deadline=None)


def make_frame():
    """Return rows with NaN, zeros, integers above 2**24 and close doubles, and a signal."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "total spend": np.where(
                rng.random(ROW_COUNT) < 0.2, np.nan, rng.normal(size=ROW_COUNT)
            ),
            "plan": rng.choice(
                ["pro", "basic", "plus", "rare", None], ROW_COUNT, p=[0.3, 0.3, 0.2, 0.02, 0.18]
            ),
            "count": 2**24 + rng.integers(0, 8, ROW_COUNT),
            "close": 1 + rng.integers(0, 8, ROW_COUNT) * 1e-9,
            "tier": rng.choice([30, -5, 10, 7], ROW_COUNT),
            "sparse": rng.normal(size=ROW_COUNT) * (rng.random(ROW_COUNT) < 0.5),
        }
    )
    signal = (
        frame["total spend"].fillna(2)
        + 2 * (frame.plan == "basic")
        - 2 * frame.plan.isna()
        + (frame["count"] % 2)
        + 3e8 * (frame.close - 1)
        + 2 * (frame.tier == 10)
        + 2 * (frame["sparse"] == 0)
        + rng.normal(size=ROW_COUNT) / 4
    )
    return frame, signal.to_numpy()


FRAME, SIGNAL = make_frame()
TARGETS = {
    "binary": np.where(np.median(SIGNAL) < SIGNAL, "yes", "no"),
    "multiclass": 5 * np.digitize(SIGNAL, np.quantile(SIGNAL, [0.4, 0.8])),
    "regression": np.exp(SIGNAL / 4),
}


def make_boundary_rows(model, frame, seed, *, has_nan=True):
    """Return rows like `frame`, with values on and beside the thresholds of `model`.

    They also have zeros, unseen levels and, with `has_nan`, NaN.
    """
    rng = np.random.default_rng(seed)
    rows = frame.sample(600, replace=True, random_state=rng).reset_index(drop=True)
    forest = getattr(model.predictor, "forest", None)
    for name in frame.columns:
        is_replaced = rng.random(len(rows)) < 0.4
        if name in NUMERIC_COLUMNS:
            pool = [0.0, -0.0, 1e-36, -1e-35, 1.1e-35, *([np.nan] if has_nan else [])]
            for index, feature in enumerate(model.features if forest else ()):
                if feature.name.replace("_", " ") == name and not feature.steps:
                    splits = forest.numeric_splits
                    thresholds = forest.threshold[splits[forest.feature[splits] == index]]
                    pool += list_neighbors(thresholds[np.isfinite(thresholds)])
            rows[name] = np.where(is_replaced, rng.choice(pool, len(rows)), rows[name])
        else:
            values = rows[name].astype(object)
            values = values.mask(
                is_replaced & (rng.random(len(rows)) < 0.3), 99 if name == "tier" else "new"
            )
            rows[name] = values.astype(
                "category" if frame[name].dtype == "category" else frame[name].dtype
            )
    return rows


def list_neighbors(thresholds):
    """Return `thresholds`, and the next float32 and float64 values on both sides."""
    neighbors = thresholds.astype(float).tolist()
    for dtype in (np.float32, np.float64):
        for direction in (-np.inf, np.inf):
            neighbors += np.nextafter(thresholds.astype(dtype), dtype(direction)).tolist()
    return neighbors


def predict_scores(estimator, rows):
    """Return the library's scores in the shape of `Model.predict`."""
    if not hasattr(estimator, "predict_proba"):
        return estimator.predict(rows)
    probabilities = estimator.predict_proba(rows)
    return probabilities[:, 1] if probabilities.shape[1] == 2 else probabilities


def save_and_load(model, directory):
    model.save(directory / "saved.json")
    return nightscore.load(directory / "saved.json")
