"""`nightscore.score` on a Spark DataFrame: its optional columns and its warnings."""

import numpy as np
import pandas as pd
import pytest

import nightscore
from nightscore.errors import SettingsError

ROWS = pd.DataFrame({"plan": ["basic", "pro"] * 100, "spend": np.arange(200.0), "y": [0, 1] * 100})


@pytest.fixture(scope="module")
def model():
    return nightscore.train(ROWS, "y", params={"num_boost_round": 3})


def test_score_keeps_input_columns(spark, model):
    rows = [([1, 2], " pro", 1.0, {"a": 1}), (None, "basic", None, None)]
    frame = spark.createDataFrame(
        rows, "`a.b` array<int>, Plan string, spend double, m map<string, int>"
    )
    result = nightscore.score(frame.coalesce(1), model, keep_columns=True)

    assert result.columns == ["a.b", "Plan", "spend", "m", "score"]
    expected = model.predict(pd.DataFrame({"plan": ["pro", "basic"], "spend": [1, np.nan]}))
    assert result.collect() == [(*row, score) for row, score in zip(rows, expected, strict=True)]
    with pytest.raises(SettingsError, match="keep_columns"):
        nightscore.score(frame, model)


def test_score_warns_on_driver_when_most_values_are_unseen(spark, model):
    frame = spark.range(4, numPartitions=1).selectExpr("id", "'PRO' AS plan", "1.0 AS spend")
    with pytest.warns(UserWarning, match="Most values of column 'plan'"):
        nightscore.score(frame, model, keys="id").collect()
