"""A damaged model raises on load, and never causes an out-of-bounds read."""

import copy
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forests import make_edge_case_rows, make_random_booster, make_random_thresholds
from nightscore.errors import DataError, ModelError
from nightscore.model.booster import XGBoostPredictor
from nightscore.model.features import Feature
from nightscore.model.linear import LinearPredictor
from nightscore.model.model import Model
from nightscore.model.storage import load_model, parse_model, save_model
from support import convert_booster

RNG = np.random.default_rng(0)
THRESHOLDS = make_random_thresholds(RNG, [5, 5, 5])
BOOSTER = make_random_booster(RNG, [12, 12], "complete", THRESHOLDS, {2: 6})
ROWS = make_edge_case_rows(RNG, 600, THRESHOLDS, {2: 6})


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("left_children", 23, "outside its tree"),
        ("left_children", -2, "outside its tree"),
        ("right_children", 0, "outside its tree"),
        ("right_children", 1, "two parents|cycle"),
        ("split_indices", 3, "unknown feature"),
        ("split_indices", -1, "unknown feature"),
        ("categories", -1, "out of range"),
        ("categories_segments", 10_000, "set is cut"),
        ("categories_nodes", 22, "no categories"),
    ],
)
def test_from_document_names_an_invalid_index(key, value, cause):
    document = json.loads(BOOSTER.save_raw("json"))
    document["learner"]["gradient_booster"]["model"]["trees"][0][key][0] = value
    with pytest.raises(ModelError, match=cause):
        XGBoostPredictor.from_document(document)


def iter_members(node):
    """Yield (container, key) for every value nested in `node`."""
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from iter_members(node[key])


@pytest.fixture(scope="module", params=["xgboost", "linear"])
def saved_document(request, tmp_path_factory):
    model = convert_booster(BOOSTER)
    if request.param == "linear":
        features = (Feature("f0", sentinels=(-1.0,)), Feature("f1"), Feature("f2", (1, 2, 3)))
        model = Model(features, LinearPredictor(np.ones((1, 5)), np.ones(1), np.ones(3)), (0, 1))
    path = tmp_path_factory.mktemp("model") / "model.json"
    save_model(model, path)
    np.testing.assert_array_equal(load_model(path).predict(ROWS), model.predict(ROWS))
    return json.loads(path.read_text())


@settings(max_examples=400, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 2**32),
    value=st.sampled_from([-1, 0, 1, 7, 2**31, 2**70, 0.5, np.nan, None, "", "9", [], [[1]], {}]),
    should_delete=st.booleans(),
)
def test_parse_model_raises_or_scores_every_row_after_any_single_change(
    saved_document, seed, value, should_delete
):
    document = copy.deepcopy(saved_document)
    members = list(iter_members(document))
    container, key = members[np.random.default_rng(seed).integers(len(members))]
    if should_delete:
        del container[key]
    else:
        container[key] = value
    try:
        model = parse_model(document)
        assert [len(model.predict(rows)) for rows in (ROWS, ROWS[:1])] == [len(ROWS), 1]
    except (ModelError, DataError) as error:
        assert str(error)


def test_parse_model_asks_for_an_upgrade_on_a_newer_format(saved_document):
    with pytest.raises(ModelError, match="Upgrade nightscore"):
        parse_model(saved_document | {"nightscore_model": 99})
