"""The booster inside an export, tested without Spark."""

import json

import numpy as np
import pytest
import xgboost

from conversion import model_fixtures
from nightscore.config.exports import Export
from nightscore.conversion.exporters.pipeline import write_export
from nightscore.conversion.exporters.portable import build_margin_json, build_portable_json
from nightscore.conversion.parity.test_inputs import generate_test_rows
from nightscore.errors import ModelError
from nightscore.model.booster import XGBoostPredictor
from nightscore.model.features import Feature
from nightscore.model.model import Model


def predict_margins(content, model, table):
    values = np.empty((len(model.features), len(table)), np.float32)
    for feature, row in zip(model.features, values, strict=True):
        feature.encode(table[feature.name], row)
    max_value = np.finfo(np.float32).max
    matrix = xgboost.DMatrix(values.T.clip(-max_value, max_value), nthread=1)
    return xgboost.Booster(model_file=bytearray(content)).predict(matrix, output_margin=True)


@pytest.mark.parametrize("name", model_fixtures.XGBOOST_CASES)
def test_portable_json_keeps_margins_without_fields_that_old_readers_ignore(name):
    model = model_fixtures.make_xgboost_case(name).model
    table = generate_test_rows(model)
    content = build_portable_json(model.predictor, is_classifier=model.predictor.link == "sigmoid")
    expected = model.margins(table)

    # gblinear adds its bias before the terms in one release and after them in another.
    tolerance = 1e-6 if name == "gblinear" else 0
    np.testing.assert_allclose(
        predict_margins(content, model, table), expected, rtol=0, atol=tolerance
    )
    assert b"weight_drop" not in content
    assert b"best_iteration" not in content
    assert "[" not in json.loads(content)["learner"]["learner_model_param"]["base_score"]
    for output_index in range(model.predictor.n_outputs if expected.ndim == 2 else 0):
        actual = predict_margins(build_margin_json(model.predictor, output_index), model, table)
        np.testing.assert_array_equal(actual, expected[:, output_index])


def test_generated_rows_detect_a_threshold_moved_by_one_float32_step():
    model = model_fixtures.make_xgboost_case("rare positives").model
    table = generate_test_rows(model)
    for tree_index in range(3):
        for direction in (-np.inf, np.inf):
            document = json.loads(json.dumps(model.predictor.document))
            tree = document["learner"]["gradient_booster"]["model"]["trees"][tree_index]
            node = np.flatnonzero(np.not_equal(tree["left_children"], -1))[-1]
            moved = np.nextafter(np.float32(tree["split_conditions"][node]), np.float32(direction))
            tree["split_conditions"][node] = float(moved)
            other = Model(model.features, XGBoostPredictor.from_document(document), model.classes)
            assert (other.margins(table) != model.margins(table)).any()


@pytest.mark.parametrize(
    ("name", "generation"),
    [("multiclass", "3"), ("two-class softprob", "2.1"), ("two-class softprob", "1.7")],
)
def test_export_rejects_a_bare_stage_that_its_loader_would_misread(name, generation, tmp_path):
    export = Export(target="xgboost4j", generation=generation)
    with pytest.raises(ModelError, match="Export the whole pipeline"):
        write_export(model_fixtures.make_xgboost_case(name).model, export, tmp_path, bare=True)
    assert not list(tmp_path.iterdir())


def test_xgboost4j_export_rejects_a_split_at_infinity(tmp_path):
    model = model_fixtures.make_xgboost_case("binary").model
    document = json.loads(json.dumps(model.predictor.document))
    document["learner"]["gradient_booster"]["model"]["trees"][0]["split_conditions"][0] = np.inf
    changed = Model(model.features, XGBoostPredictor.from_document(document), model.classes)
    with pytest.raises(ModelError, match="rejects infinity"):
        write_export(changed, Export(target="xgboost4j"), tmp_path)


def test_export_rejects_a_name_that_spark_sql_substitutes(tmp_path):
    model = model_fixtures.make_xgboost_case("binary").model
    renamed = Model((Feature("${x}"), *model.features[1:]), model.predictor, model.classes)
    with pytest.raises(ModelError, match="Rename the column"):
        write_export(renamed, Export(target="xgboost-spark"), tmp_path)
