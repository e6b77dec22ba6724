"""One table gives one model, whether it is read from CSV, Parquet or pandas."""

import json
from datetime import date

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import nightscore
from nightscore.config.project import load_project
from nightscore.context import Context
from nightscore.dataset.schema import get_window_schema
from nightscore.errors import DataError, SettingsError
from nightscore.model.features import Feature, is_text
from nightscore.model.storage import load_model
from nightscore.scaffold.project import create_project
from nightscore.steps.training_data import load_check_problem
from nightscore.tables.readers import open_source

ROW_COUNT = 600
FAST = {"params": {"num_boost_round": 5}}


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    plans = rng.choice([" basic", "basic", "pro\u00a0", "pro", " "], ROW_COUNT)
    return pd.DataFrame(
        {
            "id": np.arange(ROW_COUNT),
            "zip": rng.choice(["00501", "02134", "94110"], ROW_COUNT),
            "plan": plans,
            "joined": pd.date_range("2024-01-01", periods=20).astype(str).repeat(30),
            "spend": rng.integers(0, 5000, ROW_COUNT),
            "y": (rng.random(ROW_COUNT) < np.where(np.char.strip(plans) == "pro", 0.8, 0.2)) * 1,
        }
    )


def write_table(frame, path):
    write = frame.to_csv if path.suffix == ".csv" else frame.to_parquet
    write(path, index=False)
    return str(path)


def load_file_problem(frame, path):
    directory = path.parent / path.suffix[1:]
    created = create_project(directory, write_table(frame, path), "y")
    return created, load_check_problem(Context(load_project(directory)), "y", date(2024, 3, 1))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_file_gives_same_features_as_data_frame(frame, tmp_path, suffix):
    with pytest.warns(UserWarning, match="'joined'.*date"):
        model = nightscore.train(frame, "y", keys="id", **FAST)
    _, problem = load_file_problem(frame, tmp_path / f"rows.{suffix}")

    assert problem.features == model.features
    assert [(feature.name, feature.levels) for feature in model.features] == [
        ("zip", ("00501", "02134", "94110")),
        ("plan", ("basic", "pro")),
        ("spend", None),
    ]
    np.testing.assert_array_equal(model.predict(problem.data.table), model.predict(frame))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("template", ["${:,}", "\u20b9{}.50", "{} EUR", "{}%"])
def test_amounts_stored_as_text_are_never_categories(frame, tmp_path, suffix, template):
    frame["spend"] = frame.spend.map(template.format)
    created, problem = load_file_problem(frame, tmp_path / f"rows.{suffix}")

    assert "spend" not in [feature.name for feature in problem.features]
    assert any("'spend'" in note and "categorical" in note for note in created.notes)
    with pytest.raises(DataError, match="'spend' is text, but contains numbers"):
        nightscore.train(frame, "y", keys="id", **FAST)


def test_text_dates_are_features_only_if_categorical(frame):
    with pytest.raises(SettingsError, match="'joined' contains dates"):
        nightscore.train(frame, "y", features=["joined", "spend"], **FAST)
    model = nightscore.train(frame, "y", features=["joined"], categorical=["joined"], **FAST)
    assert len(model.features[0].levels) == 20


@pytest.mark.parametrize("days", [(["0501"], ["9411"]), (["9411"] * 6000 + ["0501"], ["9411"])])
@pytest.mark.parametrize("order", [1, -1])
def test_leading_zero_on_either_end_of_window_makes_codes(tmp_path, days, order):
    sources = {
        date(2024, 3, index + 1): open_source(
            write_table(pd.DataFrame({"zip": codes, "y": 0}), tmp_path / f"{index}.csv")
        )
        for index, codes in enumerate(days[::order])
    }
    schema = get_window_schema(sources)
    assert is_text(schema.field("zip").type)
    assert schema.field("y").type == pa.float64()


@pytest.mark.parametrize(
    "data_type", [pa.string(), pa.string_view(), pa.dictionary(pa.int32(), pa.string())]
)
def test_only_trimming_feature_ignores_padding(data_type):
    column = pa.array(["a", " b\t", "", None, " c", "  "]).cast(data_type)
    codes = np.empty(len(column))

    assert Feature("x", ("a", "b"), trims_text=True).encode(column, codes) == 1
    np.testing.assert_array_equal(codes, [0, 1, *[np.nan] * 4])
    assert Feature("x", ("a", "b")).encode(column, codes) == 4
    np.testing.assert_array_equal(codes, [0, *[np.nan] * 5])


@pytest.mark.parametrize(("feature", "version"), [("spend", 1), ("plan", 2)])
def test_saved_model_keeps_trimming(frame, tmp_path, feature, version):
    model = nightscore.train(frame, "y", features=[feature], **FAST)
    model.save(tmp_path / "model.json")

    assert json.loads((tmp_path / "model.json").read_text())["nightscore_model"] == version
    assert load_model(tmp_path / "model.json").features == model.features
