"""Models that each exercise a encoded loader fault, with rows and the source library's scores."""

from dataclasses import dataclass
from decimal import Decimal
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import xgboost
from sklearn.linear_model import LogisticRegression

import nightscore
from nightscore.conversion.exporters.pipeline import write_export
from nightscore.conversion.parity.test_inputs import generate_test_rows
from nightscore.conversion.parity.verification import ParityCase
from nightscore.model.features import Feature
from nightscore.model.linear import LinearPredictor
from nightscore.model.model import Model

ROW_COUNT = 600
SPECIAL_NAMES = ["a.b", "total spend", "age<30", "x[0]", "back`tick", "prediction", "nightscore_0"]
SPECIAL_LEVELS = ("", "it's", "back\\slash", "naïve ☃", "${user.name}", "__THIS__", "two\nlines")


@dataclass(frozen=True)
class Case:
    original: object
    model: Model
    table: pa.Table
    expected: np.ndarray

    def export_for_parity(self, export, directory, bare=False):
        layout = write_export(self.model, export, directory, bare=bare)
        generated_rows = generate_test_rows(self.model)
        return ParityCase(self.model, directory, layout, [self.table, generated_rows])


def make_rows():
    """Half the rows are mostly zeros, and a zero means the opposite of a null."""
    rng = np.random.default_rng(7)
    values = rng.normal(size=(ROW_COUNT, 12))
    values[: ROW_COUNT // 2] *= rng.random((ROW_COUNT // 2, 12)) < 0.1
    values[rng.random(ROW_COUNT) < 0.2, 0] = np.nan
    log_odds = 2 * np.isnan(values[:, 0]) - 2 * (values[:, 0] == 0) + values[:, 1] - values[:, 10]
    frame = pd.DataFrame(values, columns=[f"f{index}" for index in range(12)])
    return frame, log_odds + rng.logistic(size=ROW_COUNT)


def _make_labeler(*quantiles):
    """Return a function that labels each value with the number of `quantiles` below it."""
    return lambda log_odds: np.digitize(log_odds, np.quantile(log_odds, quantiles))


_SKEWED_LABELER = _make_labeler(0.7, 0.93)
_LABELERS_AND_PARAMS = {
    "binary": (_make_labeler(0.5), {}),
    "rare positives": (_make_labeler(0.98), {"n_estimators": 3}),
    "multiclass": (_SKEWED_LABELER, {}),
    "softmax": (_SKEWED_LABELER, {"objective": "multi:softmax"}),
    "two-class softprob": (_make_labeler(0.7), {"objective": "multi:softprob", "num_class": 2}),
    "vector leaves": (_SKEWED_LABELER, {"multi_strategy": "multi_output_tree"}),
    "dart": (_make_labeler(0.5), {"booster": "dart", "rate_drop": 0.3}),
    "early stopped": (
        _make_labeler(0.5),
        {"n_estimators": 60, "eta": 1, "early_stopping_rounds": 50},
    ),
    "forest": (_make_labeler(0.5), {"num_parallel_tree": 3, "subsample": 0.7}),
    "sentinel": (_make_labeler(0.5), {"missing": -999}),
    "categorical": (_make_labeler(0.5), {"enable_categorical": True, "max_cat_to_onehot": 1}),
    "logitraw": (_make_labeler(0.7), {"objective": "binary:logitraw"}),
    "gblinear": (_make_labeler(0.3), {"booster": "gblinear", "max_depth": None}),
    "regression": (lambda log_odds: 100 * log_odds + 1234.5, {"objective": "reg:absoluteerror"}),
    "poisson": (lambda log_odds: np.abs(log_odds).round(), {"objective": "count:poisson"}),
    "hinge": (_make_labeler(0.5), {"objective": "binary:hinge"}),
}
XGBOOST_CASES = list(_LABELERS_AND_PARAMS)


@cache
def make_xgboost_case(name):
    make_labels, params = _LABELERS_AND_PARAMS[name]
    frame, log_odds = make_rows()
    if name == "sentinel":
        frame.loc[::2] = frame.loc[::2].fillna(-999)
    if name == "categorical":
        quintile = _make_labeler(0.2, 0.4, 0.6, 0.8)(log_odds + frame.f2.to_numpy())
        frame["plan"] = pd.Categorical(np.array(["pro", "", "basic", None, "plus"])[quintile])
        frame["tier"] = pd.Categorical(
            np.array([30, -5, 10])[_make_labeler(0.3, 0.6)(log_odds - frame.f3)]
        )
    is_regressor = name in ("regression", "poisson", "hinge")
    estimator_class = xgboost.XGBRegressor if is_regressor else xgboost.XGBClassifier
    original = estimator_class(**{"n_estimators": 8, "max_depth": 3, "n_jobs": 1} | params)
    labels = make_labels(log_odds)
    original.fit(frame[::2], labels[::2], eval_set=[(frame[1::2], labels[1::2])], verbose=False)
    expected = original.predict(frame) if is_regressor else original.predict_proba(frame)
    if name == "logitraw":  # XGBoost's predict_proba gives the margin
        expected = 1 / (1 + np.exp(-expected))
    if expected.shape[1:] == (2,) and "num_class" not in params:
        expected = expected[:, 1]
    return Case(
        original, nightscore.load(original, rounds="best"), pa.Table.from_pandas(frame), expected
    )


def make_logistic_case(n_classes):
    frame, log_odds = make_rows()
    frame = frame.fillna(0)
    labels = np.array(["low", "mid", "top"])[_make_labeler(*[0.4, 0.8][: n_classes - 1])(log_odds)]
    original = LogisticRegression().fit(frame, labels)
    expected = original.predict_proba(frame)
    expected = expected[:, 1] if n_classes == 2 else expected
    return Case(original, nightscore.load(original), pa.Table.from_pandas(frame), expected)


def make_mixed_type_case(algorithm):
    """Every column type, with names and levels that need escaping in SQL."""
    rng = np.random.default_rng(3)
    codes = rng.integers(0, 9, ROW_COUNT)
    tiers = rng.integers(0, 4, ROW_COUNT)
    numbers = np.column_stack(
        [
            rng.normal(size=ROW_COUNT).round(4),
            rng.integers(0, 2, ROW_COUNT),
            2**24 + rng.integers(0, 9, ROW_COUNT),
            rng.choice([-999, 0, 1.5, np.nan], ROW_COUNT),
        ]
    )
    columns = [
        pa.array([Decimal(f"{value:.4f}") for value in numbers[:, 0]], pa.decimal128(18, 4)),
        pa.array(numbers[:, 1] == 1),
        pa.array(numbers[:, 2].astype(np.int64)),
        pa.array(numbers[:, 3], from_pandas=True),
        pa.array([*SPECIAL_LEVELS, "never seen", None]).take(codes),
        pa.array([7, -1, 0, 5], pa.int16()).take(tiers),
        pa.array(["anything"] * ROW_COUNT),
    ]
    numbers[numbers == -999] = np.nan
    feature_params = [{}, {}, {}, {"sentinels": (-999.0,)}]
    feature_params += [{"levels": levels} for levels in (SPECIAL_LEVELS, (7, -1, 0), ())]
    features = tuple(
        Feature(name, **params) for name, params in zip(SPECIAL_NAMES, feature_params, strict=True)
    )
    if algorithm == "xgboost":
        encoded = [np.where(codes < 7, codes, np.nan), np.where(tiers < 3, tiers, np.nan)]
        matrix = np.column_stack([numbers, *encoded, np.full(ROW_COUNT, np.nan)])
        original = xgboost.XGBClassifier(
            n_estimators=15, n_jobs=1, feature_types=list("qqqqccq"), enable_categorical=True
        ).fit(matrix, rng.integers(0, 2, ROW_COUNT))
        predictor = nightscore.load(original, features=SPECIAL_NAMES).predictor
        expected = original.predict_proba(matrix)[:, 1]
    else:
        original = None
        weights = rng.normal(size=14)
        fills = np.array([0, 0, 2**24, 2.5, 0, 0, 0])
        intercept = -weights[2] * 2**24
        matrix = np.column_stack(
            [np.nan_to_num(numbers, nan=2.5), np.eye(9)[codes, :7], np.eye(4)[tiers, :3]]
        )
        predictor = LinearPredictor(weights[None], np.array([intercept]), fills.astype(float))
        expected = 1 / (1 + np.exp(-(matrix @ weights + intercept)))
    model = Model(features, predictor, ("no", "it's a yes"), threshold=0.4)
    return Case(original, model, pa.table(columns, names=SPECIAL_NAMES), expected)


def assert_close(actual, expected):
    """XGBoost's outputs are float32, so large values are compared relatively."""
    np.testing.assert_allclose(actual, expected, rtol=5e-7, atol=5e-7)
