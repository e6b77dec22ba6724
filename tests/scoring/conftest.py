import numpy as np
import pandas as pd
import pytest

from nightscore.execution.local import LocalExecutor
from nightscore.execution.spark.executor import SparkExecutor
from support import train_booster

FEATURE_NAMES = ["a.b", "total spend", "tick`s", "prediction", *(f"f{n}" for n in range(1, 13))]


@pytest.fixture(params=["local", "spark"])
def executor(request):
    """Each executor, with two cores."""
    if request.param == "local":
        return LocalExecutor(thread_count=2)
    request.getfixturevalue("spark")
    return SparkExecutor()


@pytest.fixture(scope="session")
def rows():
    """Keys near 2**63. Half the rows are mostly zeros, and zero and null have different effects."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(6000, len(FEATURE_NAMES)))
    values[:3000][rng.random((3000, len(FEATURE_NAMES))) < 0.9] = 0
    values[rng.random(6000) < 0.2, 0] = np.nan
    frame = pd.DataFrame(values, columns=FEATURE_NAMES)
    return frame.assign(key=2**63 - 1 - np.arange(6000))


@pytest.fixture(scope="session")
def boosters(rows):
    matrix = rows[FEATURE_NAMES].to_numpy()
    signal = np.isnan(matrix[:, 0]) - (matrix[:, 0] == 0) * 1.0 + matrix[:, 1:].sum(axis=1) / 4
    classes = np.digitize(signal, [-0.7, 0.5])
    return {
        "churn": train_booster(matrix, signal > 0, names=FEATURE_NAMES),
        "tier": train_booster(
            matrix, classes, names=FEATURE_NAMES, objective="multi:softmax", num_class=3
        ),
        "spend": train_booster(matrix, abs(signal), names=FEATURE_NAMES, objective="count:poisson"),
    }


@pytest.fixture(scope="session")
def model_files(boosters, tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    for name, booster in boosters.items():
        booster.save_model(directory / f"{name}.json")
    return [str(directory / f"{name}.json") for name in boosters]


@pytest.fixture(scope="session")
def assert_scores_match(rows, boosters):
    """Asserts that every key occurs once, with the scores that XGBoost computes for its row."""
    from scipy.special import softmax

    def assert_match(scores):
        assert sorted(scores.key) == sorted(rows.key)
        scores = scores.set_index("key").loc[rows.key]
        assert list(scores) == ["churn", "tier", "tier_proba", "spend"]
        for name in ("churn", "spend"):
            expected = boosters[name].inplace_predict(rows[FEATURE_NAMES])
            np.testing.assert_allclose(scores[name], expected, atol=1e-6)
        margins = boosters["tier"].inplace_predict(rows[FEATURE_NAMES], predict_type="margin")
        np.testing.assert_allclose(np.stack(scores.tier_proba), softmax(margins, 1), atol=1e-6)
        np.testing.assert_array_equal(scores.tier, margins.argmax(axis=1))

    return assert_match
