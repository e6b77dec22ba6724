"""XGBoost4J-Spark's released jars, and Spark 3.5. .ci/install/spark-loaders.sh fetches them."""

import json
import os
import subprocess
from pathlib import Path

import pytest

import nightscore
from conversion import model_fixtures
from nightscore.config.exports import Export
from nightscore.conversion.exporters.pipeline import write_export
from nightscore.conversion.parity.verification import TOLERANCE, compute_max_errors
from nightscore.errors import ModelError
from support import TEST_CACHE, get_clean_environment, run_cli

pytestmark = pytest.mark.integration

SPARK_35 = str(TEST_CACHE / "spark35/bin/python")
JAVA_17_HOME = str(TEST_CACHE / "spark35/lib/jvm")


def export_for(jar):
    return Export(
        target="xgboost4j",
        generation="3" if jar.startswith("3") else jar[:3],
        jars=[str(TEST_CACHE / f"xgboost4j-{jar}")],
        python=SPARK_35,
        java=JAVA_17_HOME,
    )


def assert_parity(cases, export, output_directory):
    trials = [
        case.export_for_parity(export, output_directory / str(index), bare=name.startswith("bare"))
        for index, (name, case) in enumerate(cases.items())
    ]
    gaps = dict(zip(cases, compute_max_errors(trials, export), strict=True))
    print(gaps)
    assert {name: gap for name, gap in gaps.items() if gap > TOLERANCE / 2} == {}
    # With the other half of the tolerance, the loader is within it of XGBoost's own scores.
    for case in cases.values():
        model_fixtures.assert_close(case.model.predict(case.table), case.expected)


def make_all_cases():
    cases = {name: model_fixtures.make_xgboost_case(name) for name in model_fixtures.XGBOOST_CASES}
    bare = {f"bare {name}": cases[name] for name in ("rare positives", "poisson")}
    return cases | bare | {"awkward": model_fixtures.make_mixed_type_case("xgboost")}


@pytest.mark.parametrize("jar", ["3.4.0", "3.0.4", "2.1.4", "1.7.6"])
def test_every_kind_of_model_in_the_real_jar(jar, tmp_path):
    export, cases = export_for(jar), make_all_cases()
    if export.generation != "3":
        cases["bare multiclass"] = cases["multiclass"]
    assert_parity(cases, export, tmp_path)


def test_every_kind_of_model_in_xgboost_spark(tmp_path):
    assert_parity(make_all_cases(), Export(target="xgboost-spark"), tmp_path)


def test_logistic_regression_in_spark_35(tmp_path):
    cases = {
        "multinomial": model_fixtures.make_logistic_case(3),
        "awkward": model_fixtures.make_mixed_type_case("logistic"),
    }
    assert_parity(cases, Export(target="spark-ml", python=SPARK_35, java=JAVA_17_HOME), tmp_path)


@pytest.mark.parametrize("jar", ["3.4.0", "2.1.4", "1.7.6"])
def test_what_the_stock_writer_saves_is_read_back(jar, tmp_path):
    export, cases = (
        export_for(jar),
        {name: model_fixtures.make_xgboost_case(name) for name in ("binary", "poisson")},
    )
    for name, case in cases.items():
        write_export(case.model, export, tmp_path / name)
    pairs = [f"{name}={name}-again" for name in cases]
    script = Path(__file__).with_name("save_again.py")
    run_apart(
        export.python, script, f"{export.jars[0]}/*", *pairs, cwd=tmp_path, JAVA_HOME=JAVA_17_HOME
    )

    for name, case in cases.items():
        stage = max((tmp_path / f"{name}-again/stages").iterdir())
        if export.generation == "1.7":
            with pytest.raises(ModelError, match="binary format that XGBoost"):
                nightscore.load(stage)
        else:
            model = nightscore.load(stage, features=case.model.feature_names)
            model_fixtures.assert_close(model.predict(case.table), case.expected)


def test_verify_reports_the_gap_and_keeps_nothing_that_fails(tmp_path):
    model_fixtures.make_xgboost_case("dart").original.save_model(tmp_path / "dart.json")
    command = ["convert", "dart.json", "--to", "xgboost4j", "--verify", "--python", SPARK_35]
    command += ["--jars", TEST_CACHE / "xgboost4j-2.1.4", "--out", "out", "--json"]
    command += ["--java", TEST_CACHE / "spark35/bin/java"]
    environment = os.environ | {"XDG_STATE_HOME": str(tmp_path)}

    wrong = run_cli(*command, cwd=tmp_path, env=environment)
    assert wrong.returncode == 1
    assert "must be of that generation" in wrong.stderr
    assert len(wrong.stderr.splitlines()) == 1
    assert not (tmp_path / "out").exists()

    right = run_cli(*command, "--generation", "2.1", cwd=tmp_path, env=environment)
    assert json.loads(right.stdout)["gap"] < TOLERANCE


def run_apart(*command, cwd, **variables):
    inherited = get_clean_environment()
    done = subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-4000:]
