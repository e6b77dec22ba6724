"""`convert`, `import`, and the `exports` setting."""

import json

import numpy as np
import pandas as pd
import pytest
import xgboost

import nightscore
from conversion import model_fixtures
from nightscore.cli import app
from nightscore.errors import ModelError, NightscoreError, SettingsError
from support import CHURN, make_customers, write_parquet


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model_fixtures.make_xgboost_case("sentinel").original.save_model(tmp_path / "model.ubj")

    def run_command(command):
        app([*command.split(), "--verbose"], standalone_mode=False)
        return capsys.readouterr().out

    return run_command


def test_convert_prints_the_feature_order_of_a_bare_stage(run_command):
    output = run_command(
        "convert model.ubj --to xgboost4j --generation 2.1 --bare --missing -999 --out o"
    )
    assert "XGBoostClassificationModel.load" in output
    assert "10  f10: NaN for null or -999" in output


def test_convert_replaces_only_an_earlier_export(run_command, tmp_path):
    run_command("convert model.ubj --to xgboost4j --bare --out o")
    result = json.loads(run_command("convert model.ubj --to xgboost-spark --out o --json"))
    assert result["layout"]["score_column"] == "probability"
    assert not (tmp_path / "o/data").exists()

    (tmp_path / "o/notes.txt").write_text("mine")
    for output_path in ("o", ".", "model.ubj"):
        with pytest.raises(SettingsError, match="other than an earlier export"):
            run_command(f"convert model.ubj --to xgboost4j --out {output_path}")
    assert (tmp_path / "o/notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--to onnx", "'xgboost4j', but found 'onnx'"),
        ("--to spark-ml", "Use xgboost-spark or xgboost4j"),
        ("--to xgboost-spark --generation 2.1", "for the target xgboost4j only"),
        ("--to xgboost4j --generation 0.9", "'1.7', but found '0.9'"),
        ("--to xgboost4j --prefix a.b", "prefix 'a.b' is not valid"),
        ("--to xgboost4j --verify", "needs its jars"),
        ("--to xgboost4j --verify --jars nowhere", "no jar at nowhere"),
        ("--to xgboost-spark --verify --python ./nowhere", "Cannot verify with ./nowhere"),
        ("--to xgboost-spark --verify --java ./nowhere", "java option is './nowhere'"),
        ("--to xgboost4j --out s3://bucket/model", "local directory"),
    ],
)
def test_convert_writes_nothing_for_invalid_options(run_command, tmp_path, options, message):
    with pytest.raises(NightscoreError, match=message):
        run_command(f"convert model.ubj --out o {options}")
    assert [path.name for path in tmp_path.iterdir()] == ["model.ubj"]


def test_import_registers_a_challenger_with_its_options(run_command, make_project, tmp_path):
    make_project({"churn": CHURN, "spend": CHURN | {"task": "regression"}})
    case = model_fixtures.make_xgboost_case("sentinel")

    assert "imported version 1" in run_command(
        "import churn model.ubj --missing -999 --classes no,yes"
    )

    model = nightscore.load("churn@challenger")
    model_fixtures.assert_close(model.predict(case.table), case.expected)
    assert model.classes == ("no", "yes")
    with pytest.raises(ModelError, match="the task of spend is regression"):
        run_command("import spend model.ubj")
    with pytest.raises(SettingsError, match="not a valid name"):
        run_command("import a/b model.ubj")
    with pytest.raises(ModelError, match=r"write \./models"):
        nightscore.load("models")


def test_exports_setting_is_parsed_and_validated(make_project):
    def parse_exports(exports):
        return make_project({"churn": CHURN | {"exports": exports}}).models["churn"].exports

    exports = parse_exports(
        ["xgboost-spark", {"target": "xgboost4j", "generation": 2.1, "jars": "jars"}]
    )
    assert [export.name for export in exports] == ["xgboost-spark", "xgboost4j-2.1"]
    with pytest.raises(SettingsError, match="verified with its jars"):
        parse_exports("xgboost4j")
    with pytest.raises(SettingsError, match="listed twice"):
        parse_exports(["spark-ml", "spark-ml"])


def test_project_methods_take_the_import_options(make_project, tmp_path):
    make_project({})
    rows = make_customers()
    matrix = rows[["spend", "visits"]].to_numpy()
    booster = xgboost.train({"objective": "binary:logistic"}, xgboost.DMatrix(matrix, rows.churned))
    path = str(tmp_path / "unnamed.json")
    booster.save_model(path)
    project = nightscore.Project(tmp_path)
    options = {"features": rows.columns[1:3], "classes": np.array([3, 7])}

    converted = project.convert(path, to="xgboost4j", out=tmp_path / "o", prefix="p_", **options)
    assert nightscore.load(converted["folder"]).classes == (3, 7)
    table = write_parquet(tmp_path / "rows", rows)
    project.predict(path, input=table, key="id", output=tmp_path / "p", executor="local", **options)
    expected = booster.predict(xgboost.DMatrix(matrix))
    np.testing.assert_allclose(pd.read_parquet(tmp_path / "p").unnamed, expected, atol=1e-6)
    with pytest.raises(SettingsError, match="either --date, or --from"):
        project.deliver(date="2024-03-10", from_date="2024-03-01")


def test_model_saved_in_the_home_directory_keeps_its_report(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    model = nightscore.train(make_customers(), "churned", keys="id", params=CHURN["params"])
    model.save("~/model.json")
    assert nightscore.load("~/model.json").metrics == model.metrics != {}
