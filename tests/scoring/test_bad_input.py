"""Bad input produces one message that names the cause, and the previous output is unchanged."""

import shutil

import pytest

from nightscore.errors import NightscoreError
from nightscore.execution.local import LocalExecutor
from nightscore.steps.predict import predict_to_directory
from support import run_cli, write_parquet


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def add_truncated_file(directory, rows):
    (directory / "b.parquet").write_bytes((directory / "part-0.parquet").read_bytes()[:500])


def corrupt_pages(directory, rows):
    data = bytearray((directory / "part-0.parquet").read_bytes())
    data[4:3000] = bytes(2996)
    (directory / "part-0.parquet").write_bytes(data)


def add_null_and_text_files(directory, rows):
    texts = rows[:9].astype({"f7": "str"})
    write_parquet(directory, texts.assign(f7=texts.f7.where(texts.f7 == "")), "a.parquet")
    write_parquet(directory, texts, "c.parquet")


# The expected message, and the function that damages the input directory.
FAULTS = {
    r"c\.parquet: Column 'f7' has the type": add_null_and_text_files,
    "There is no data at": lambda path, _: shutil.rmtree(path),
    "contains no data file": lambda path, _: (path / "part-0.parquet").unlink(),
    "still being written": lambda path, rows: write_parquet(path / "_temporary/0", rows),
    "has no rows": lambda path, rows: write_parquet(path, rows[:0]),
    "Column 'f7' is missing": lambda path, rows: write_parquet(path, rows.drop(columns="f7")),
    "Column 'key' is missing": lambda path, rows: write_parquet(path, rows.drop(columns="key")),
    "'f7' has the type .*string": lambda path, rows: write_parquet(path, rows.astype({"f7": str})),
    r"b\.parquet: Column 'f7' is missing": lambda path, rows: write_parquet(
        path, rows[:9].drop(columns="f7"), "b.parquet"
    ),
    r"b\.parquet: Column 'f7' has the type": lambda path, rows: write_parquet(
        path, rows[:9].astype({"f7": str}), "b.parquet"
    ),
    r"b\.parquet: Key 'key' has type": lambda path, rows: write_parquet(
        path, rows[:9].assign(key="007"), "b.parquet"
    ),
    r"Cannot read .*b\.parquet": add_truncated_file,
    r"Cannot read .*part-0\.parquet": corrupt_pages,
}


@pytest.mark.parametrize("message", FAULTS)
def test_predict_rejects_bad_input_and_keeps_output(executor, rows, model_files, tmp_path, message):
    input_directory = write_parquet(tmp_path / "input", rows)
    output_directory = tmp_path / "out"
    arguments = (model_files[:1], str(input_directory), ["key"], str(output_directory))
    predict_to_directory(*arguments, executor=LocalExecutor())
    previous_files = read_files(output_directory)
    FAULTS[message](input_directory, rows)
    with pytest.raises(NightscoreError, match=message) as raised:
        predict_to_directory(*arguments, executor=executor)
    assert "\n" not in str(raised.value)
    assert read_files(output_directory) == previous_files
    assert [path.name for path in (tmp_path / ".out.staging").iterdir()] == ["lock"]


@pytest.mark.parametrize(
    ("model", "message"),
    [("nowhere.json", "There is no model at"), ("churn", "needs a registry")],
)
def test_predict_command_prints_one_error_line(tmp_path, model, message):
    process = run_cli(
        "predict", "--model", model, "--input=x", "--key=k", "--output=out", cwd=tmp_path
    )
    assert process.returncode == 1
    assert message in process.stderr
    assert len(process.stderr.splitlines()) == 1
    assert not list(tmp_path.iterdir())
